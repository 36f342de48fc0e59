"""Finding which missing entries a model reads, entry by entry, from its traced program.

A missing entry must be imputed if an observation or another required value depends on it. Any other
is barren (Shachter, 1986): its density integrates to one, so it can be left out of the fit and
drawn afterwards, given its parents.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions import Distribution, MarkovChain, constraints
from ppl.distributions.arrays import append_axes, as_float, is_concrete, last_axes
from ppl.distributions.bijectors import biject_to
from ppl.distributions.missing import Missing
from ppl.distributions.nesting import parts_of, unwrapped
from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.errors import DataError
from ppl.runtime.jaxpr import blocks
from ppl.runtime.jaxpr.evaluation import run_on_host
from ppl.runtime.jaxpr.reach import Reach
from ppl.runtime.types import AnyArray, Model
from ppl.runtime.user_code.source import at
from ppl.tracing.missing.gaps import Gap, with_fillers
from ppl.tracing.problem import Problem, Values
from ppl.tracing.stand_ins import InputStandIn
from ppl.tracing.unknowns import UnknownParams, blank_latents

_Marks = tuple[jax.Array, jax.Array]  # see `_Marking`
Flags = Mapping[str, np.ndarray]  # for each site, an array of booleans of its shape


class Reading:
    """Traces a model to find what depends on the `missing` entries of some of its sites.

    A missing entry depends on its own parents, so dependence is followed through a series of them.
    """

    def __init__(self, problem: Problem, missing: Flags) -> None:
        self.problem, self.missing = problem, missing
        self._requests: dict[str, Site] = {}  # their arrays are expired tracers
        marks = {name: (np.zeros(x.shape), np.zeros(x.shape)) for name, x in missing.items()}
        traced, layout = blocks.trace_block(self._results, marks, blank_latents(problem), 0.0)
        traced.block = blocks.prune(traced.block)
        self._traced, self._slots = traced, layout.unflatten(traced.block.outputs)
        # Dictionaries are flattened in the order of their keys.
        sources = iter(traced.block.inputs)
        self._marks = {name: (next(sources), next(sources)) for name in sorted(missing)}

    def _results(self, marks: Mapping[str, _Marks], latents: Values, scalar: jax.Array) -> Values:
        def handler(model: Model) -> Model:
            marking = _Marking(InputStandIn(model), self.missing, marks, self._requests)
            return UnknownParams(marking, scalar)

        run = self.problem.trace(latents, in_support=False, handler=handler)
        causes = {name: run[name].value for name in self.problem.of_kind("deterministic")}
        causes |= run.log_terms() | {name: run[name].notes["causes"] for name in self.missing}
        return {"causes": causes, "bounds": {x: run[x].notes["bounds"] for x in self.missing}}

    @cached_property
    def used(self) -> set[str]:
        """The sites whose missing entries enter any computation, even a masked one."""
        reads = self._traced.block.reads()
        return {name for name, marks in self._marks.items() if not reads.isdisjoint(marks)}

    @cached_property
    def _reach(self) -> Reach:
        return Reach(self._traced, [slot for marks in self._marks.values() for slot in marks])

    def ancestors(self, entries: Flags, sites: Collection[str] = ()) -> dict[str, np.ndarray]:
        """Return, by site, the missing entries on which some chosen values depend.

        Args:
            entries: The chosen entries of the sites that have missing values.
            sites: Other sites, all of whose entries are chosen.
        """
        if not self.used:
            return {name: np.zeros_like(flags) for name, flags in self.missing.items()}
        wanted: dict[int, np.ndarray] = {}
        for name, flags in {**dict.fromkeys(sites, np.asarray(True)), **entries}.items():
            slot = self._slots["causes"][name]
            wanted[slot] = wanted.get(slot, np.asarray(False)) | flags
        reached = iter(self._reach.of(wanted))
        return {x: (next(reached) | next(reached)) & self.missing[x] for x in self._marks}

    def gap(self, name: str, imputed: np.ndarray, seen: np.ndarray | None = None) -> Gap:
        """Describe a site's missing entries, and the latent that stands for the `imputed` ones.

        `seen` holds the observed values, with NaN elsewhere. They suggest starting values for the
        latent.
        """
        site, support = self.problem.sites[name], self._support(name, imputed)
        axes = last_axes(support.event_dim)
        events = imputed.any(axes)
        if (partial := events & ~imputed.all(axes)).any():
            raise DataError(
                f"Site {name!r}: its value is partly missing in row "
                f"{np.argwhere(np.atleast_1d(partial))[0, 0]}, but {site.family} needs all of an "
                f"event or none. Set the whole event to NaN.{at(site.line)}"
            )
        if events.any() and self._requests[name].has_own_scale:
            raise DataError(
                f"Site {name!r} has missing values that the model reads, and is under "
                "effects.scale. One imputed value cannot stand for several rows: repeat the rows "
                f"in place of weighting them, or leave out those with gaps.{at(site.line)}"
            )
        latent = f"{name}_missing"
        while latent in self.problem.sites or latent in self.problem.plates:
            latent += "_"
        shape = (max(int(events.sum()), 1), *site.shape[events.ndim :])
        prior = Missing(support, shape, *_location_and_scale(support, seen), states=site.states)
        return Gap(self.missing[name], imputed, latent, prior, site.line)

    def _support(self, name: str, imputed: np.ndarray) -> constraints.Constraint:
        """Return the support of the imputed entries.

        A bound that depends on latents is left out, because the site's own density enforces it.
        """
        support = constraints.elementwise(self._requests[name].distribution.support)
        traced = self._traced
        if not isinstance(support, constraints.Interval):
            return support if is_concrete(support) else constraints.integer
        if isinstance(support, constraints.Circular):
            return support
        dependent = blocks.dependents(traced.block, traced.block.inputs)
        ends: list[Any] = []
        for slot in self._slots["bounds"][name]:
            if slot in dependent or not imputed.any():
                ends.append(None)
                continue
            work = blocks.prune(replace(traced.block, inputs=(), outputs=(slot,)))
            end = run_on_host(work, traced.types, traced.constants, ())[0][imputed]
            ends.append(end[0] if (end == end[0]).all() else end)
        kinds = constraints.IntegerInterval, constraints.WithAtoms, constraints.Interval
        kind = next(kind for kind in kinds if isinstance(support, kind))
        return kind(*ends, open_low=support.open_low, open_high=support.open_high)


def _location_and_scale(
    support: constraints.Constraint, seen: np.ndarray | None
) -> tuple[float, ...]:
    """Return the mean and twice the sd of the observed values, on the unconstrained scale.

    The result is empty if there are no such values, or the support is not a plain interval.
    """
    if seen is None or type(support) is not constraints.Interval:
        return ()
    low, high = np.min(support.bounds[0]), np.max(support.bounds[1])
    inside = seen[(low < seen) & (seen < high)]
    if not len(inside):
        return ()
    inside = inside[:: max(1, len(inside) // 1000)]
    bijector = biject_to(constraints.Interval(low, high))
    traced, _ = blocks.trace_block(bijector.inverse, inside)
    (free,) = run_on_host(traced.block, traced.types, traced.constants, [inside])
    return float(free.mean()), float(2 * free.std() or 2)


class _Marking(Handler):
    """Makes each missing entry a function of its parents and of two marks.

    A mark is an extra input of the traced program, whose influence can be followed through it. The
    first mark reaches the entries of the same event that depend on the missing entry. The second
    reaches whatever reads the site's value. The numbers that result mean nothing: only the
    dependence matters.
    """

    def __init__(
        self,
        model: Model,
        missing: Flags,
        marks: Mapping[str, _Marks],
        requests: dict[str, Site],
    ) -> None:
        super().__init__(model)
        self.missing, self.marks, self.requests = missing, marks, requests

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.name not in self.missing or request.distribution is None:
            return forward(request)
        distribution, shape = request.distribution, request.distribution.shape()
        missing = request.part_of(self.missing[request.name])
        within, returned = (request.part_of(mark) for mark in self.marks[request.name])
        causes = _parents(distribution) + _siblings(request, within, missing)
        if request.kind == "observe":
            request = request.replace(value=with_fillers(request, missing), complete=True)
            causes += as_float(request.value)
        if request.mask is not None:
            causes += append_axes(request.mask, len(shape) - request.mask.ndim)
        self.requests[request.name] = request
        bounds = [jnp.broadcast_to(as_float(end), shape) for end in distribution.support.bounds]
        notes = {"causes": jnp.broadcast_to(causes, shape), "bounds": bounds}
        site = forward(request.replace(notes=notes))
        value = jnp.where(missing, causes + returned, site.value)
        return site.replace(value=value.astype(int if distribution.support.is_discrete else float))


def _parents(distribution: Distribution) -> jax.Array:
    """Return an array in which each entry depends on all the parameters of that entry's
    distribution.
    """
    base = unwrapped(distribution)
    filler = base.support.feasible_like(np.zeros(distribution.shape(), int))
    return append_axes(base.log_prob(filler), base.event_dim)


def _siblings(request: Site, marks: jax.Array, missing: AnyArray) -> jax.Array | float:
    """Sum, for each entry, the marks of the missing entries of the same event that it depends on.

    A state of a Markov chain depends on the earlier states. In any other event that cannot be
    partly marginalised out, every entry depends on all the others.
    """
    base = unwrapped(request.distribution)
    marks = jnp.where(missing, marks, 0.0)
    if chains := parts_of(base, MarkovChain):
        states = marks.sum(last_axes(chains[0].event_dim - 1), keepdims=True)
        return jnp.cumsum(states, marks.ndim - chains[0].event_dim)
    if base.event_shape and (request.kind == "sample" or not base.allows_partial):
        return marks.sum(last_axes(base.event_dim), keepdims=True)
    return 0.0
