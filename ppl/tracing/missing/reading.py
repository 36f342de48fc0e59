"""Finds which missing entries a model reads, entry by entry, from its traced program.

An entry must be imputed if it is an ancestor of something that counts. Any other is barren
(Shachter, 1986): it integrates to one, and can be drawn afterwards given its parents.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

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
from ppl.runtime.user_code.source import at
from ppl.tracing.missing.gaps import Gap, with_fillers
from ppl.tracing.problem import Problem
from ppl.tracing.stand_ins import OnInputs
from ppl.tracing.unknowns import UnknownParams, blank_latents

Flags = Mapping[str, np.ndarray]  # for each site, an array of booleans of its shape


class Reading:
    """What reads the `missing` entries of some sites. A missing entry reads its own parents."""

    def __init__(self, problem: Problem, missing: Flags) -> None:
        self.problem, self.missing = problem, missing
        self._requests: dict[str, Site] = {}  # their arrays are stale tracers
        marks = {name: (np.zeros(x.shape), np.zeros(x.shape)) for name, x in missing.items()}
        traced, layout = blocks.trace_block(self._results, marks, blank_latents(problem), 0.0)
        traced.block = blocks.prune(traced.block)
        self._traced, self._slots = traced, layout.unflatten(traced.block.outputs)
        # Dictionaries are flattened in the order of their keys.
        sources = iter(traced.block.inputs)
        self._marks = {name: (next(sources), next(sources)) for name in sorted(missing)}

    def _results(self, marks: Mapping[str, Any], latents: Any, scalar: Any) -> dict[str, Any]:
        def handler(model: Callable[..., Any]) -> Callable[..., Any]:
            marking = _Marking(OnInputs(model), self.missing, marks, self._requests)
            return UnknownParams(marking, scalar)

        run = self.problem.trace(latents, in_support=False, handler=handler)
        causes = {name: run[name].value for name in self.problem.of_kind("deterministic")}
        causes |= run.log_terms() | {name: run[name].notes["causes"] for name in self.missing}
        return {"causes": causes, "bounds": {x: run[x].notes["bounds"] for x in self.missing}}

    @cached_property
    def used(self) -> set[str]:
        """The sites whose missing entries take part in any computation, even one that is masked."""
        reads = self._traced.block.reads()
        return {name for name, marks in self._marks.items() if not reads.isdisjoint(marks)}

    @cached_property
    def _reach(self) -> Reach:
        return Reach(self._traced, [slot for marks in self._marks.values() for slot in marks])

    def ancestors(self, entries: Flags, sites: Collection[str] = ()) -> dict[str, np.ndarray]:
        """The missing entries behind these `entries` of the sites with gaps, or other `sites`."""
        if not self.used:
            return {name: np.zeros_like(flags) for name, flags in self.missing.items()}
        wanted: dict[int, np.ndarray] = {}
        for name, flags in {**dict.fromkeys(sites, np.asarray(True)), **entries}.items():
            slot = self._slots["causes"][name]
            wanted[slot] = wanted.get(slot, np.asarray(False)) | flags
        reached = iter(self._reach.of(wanted))
        return {x: (next(reached) | next(reached)) & self.missing[x] for x in self._marks}

    def gap(self, name: str, imputed: np.ndarray, seen: np.ndarray | None = None) -> Gap:
        """Describe a site's gap. Its `seen` values, with NaN elsewhere, suggest where to start."""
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
        prior = Missing(support, shape, *_whereabouts(support, seen), states=site.states)
        return Gap(self.missing[name], imputed, latent, prior, site.line)

    def _support(self, name: str, imputed: np.ndarray) -> constraints.Constraint:
        """The support of the imputed entries. The site itself enforces a bound that moves."""
        support = constraints.elementwise(self._requests[name].distribution.support)
        traced = self._traced
        if not isinstance(support, constraints.Interval):
            return support if is_concrete(support) else constraints.integer
        if isinstance(support, constraints.Circular):
            return support
        moving = blocks.dependents(traced.block, traced.block.inputs)
        ends: list[Any] = []
        for slot in self._slots["bounds"][name]:
            if slot in moving or not imputed.any():
                ends.append(None)
                continue
            work = blocks.prune(replace(traced.block, inputs=(), outputs=(slot,)))
            end = run_on_host(work, traced.types, traced.constants, ())[0][imputed]
            ends.append(end[0] if (end == end[0]).all() else end)
        kinds = constraints.IntegerInterval, constraints.WithAtoms, constraints.Interval
        kind = next(kind for kind in kinds if isinstance(support, kind))
        return kind(*ends, open_low=support.open_low, open_high=support.open_high)


def _whereabouts(support: constraints.Constraint, seen: np.ndarray | None) -> tuple[float, ...]:
    """A centre and a generous spread of the seen values, in unconstrained coordinates."""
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
    """Makes each missing entry a function of its parents and of two marks that can be followed.

    The first mark goes to the entries of the same event that depend on the entry. The second goes
    to whatever reads the site's value.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        missing: Flags,
        marks: Mapping[str, Any],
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


def _parents(distribution: Distribution) -> Any:
    """An array in which each entry depends on all that its distribution does."""
    base = unwrapped(distribution)
    filler = base.support.feasible_like(np.zeros(distribution.shape(), int))
    return append_axes(base.log_prob(filler), base.event_dim)


def _siblings(request: Site, marks: Any, missing: Any) -> Any:
    """For each entry, the marks of the missing entries of its event that it cannot do without."""
    base = unwrapped(request.distribution)
    marks = jnp.where(missing, marks, 0.0)
    if chains := parts_of(base, MarkovChain):
        states = marks.sum(last_axes(chains[0].event_dim - 1), keepdims=True)
        return jnp.cumsum(states, marks.ndim - chains[0].event_dim)
    if base.event_shape and (request.kind == "sample" or not base.allows_partial):
        return marks.sum(last_axes(base.event_dim), keepdims=True)
    return 0.0
