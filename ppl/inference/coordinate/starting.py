"""Starting points, which must break the symmetry of a mixture or a factor model."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ppl.errors import ModelError
from ppl.inference.coordinate.derived import owner
from ppl.inference.coordinate.sweeps import Sweep
from ppl.inference.mixtures.bags import bags_of
from ppl.numerics.kmeans import cluster, cluster_counts
from ppl.runtime.program import stage
from ppl.structure.conjugacy.families import Arrays, Dirichlet
from ppl.structure.conjugacy.finite import Finite
from ppl.structure.conjugacy.normals import Real
from ppl.tracing.observations import observations
from ppl.tracing.problem import Problem
from ppl.tracing.survey import SiteInfo
from ppl.tracing.unconstrained import checked_init

_DOUBT = 0.02  # mass spread over all clusters, since under EM a zero would stay zero
_BAG_DOUBT = 0.6  # larger, since a bag mixes several states and must not be held to one
_FAINT = 1e-3
_ROWS_PER_STATE = 10


class Start(NamedTuple):
    """An initial state. `holds` lists the sites to keep fixed in each preparatory sweep."""

    state: Arrays
    holds: list[set[str]]


def checked_start(problem: Problem, init: Any) -> tuple[Arrays, Arrays]:
    """The values that `init` gives continuous latents, and the probabilities for finite ones."""
    if init is not None and not isinstance(init, Mapping):
        raise ModelError(f"init takes a mapping from site names to values, not {init!r:.60}.")
    latents = problem.latents
    given = {name: x for name, x in (init or {}).items() if name not in problem.param_names}
    finite = [name for name in given if name in latents and latents[name].finite]
    values = checked_init(latents, {name: x for name, x in given.items() if name not in finite})
    return values, {name: _probabilities(latents[name], given[name]) for name in finite}


def _probabilities(site: SiteInfo, given: Any) -> np.ndarray:
    states = np.arange(site.bounds[0], site.bounds[1] + 1)
    try:
        probs = np.asarray(given, float)
        if probs.shape != (*site.shape, len(states)):
            probs = np.broadcast_to(probs, site.shape)[..., None] == states
        if (probs >= 0).all() and np.allclose(probs.sum(-1), 1, atol=1e-4):
            return probs / probs.sum(-1, keepdims=True)
    except (TypeError, ValueError):
        pass
    raise ModelError(
        f"init gives {site.name!r} {given!r:.60}, but needs states from {states[0]:g} to "
        f"{states[-1]:g} of shape {site.shape}, or their probabilities along a further axis."
    )


class Starter:
    """Draws starts for finite sites and latent factors. The other sites are updated from these."""

    def __init__(self, sweep: Sweep, values: Arrays, probs: Arrays) -> None:
        self._sweep, self._derived = sweep, sweep.derived
        fitted = sweep.derived.problem.latents  # the others are drawn afterwards
        self._values, self._probs = (
            {name: x for name, x in given.items() if name in fitted} for given in (values, probs)
        )
        self._finite = sweep.derived.finite
        self._bags = functools.cache(functools.partial(bags_of, sweep.plan))
        self._check_supports()
        self._factors = set(self._local_factors())
        self.has_factors = bool(self._factors)
        # If there are no competing optima, one start is as good as many.
        self.has_rivals = bool(self._finite) and len(self._derived.units) > 1

    def _check_supports(self) -> None:
        smooth = {site for unit in self._derived.smooth for site in unit.sites}
        for name, value in self._values.items():
            support = self._derived.supports[name]
            is_inside = np.all(stage(support.check, value).on_host(value))
            if is_inside and name in smooth:
                inverse = next(x.maps[name] for x in self._derived.smooth if name in x.maps).inverse
                is_inside = np.isfinite(stage(inverse, value).on_host(value)).all()
            if not (is_inside and np.isfinite(value).all()):
                raise ModelError(
                    f"init gives {name!r} the value {value!s:.80}, but it must be {support}"
                    + (", and not on the boundary." if name in smooth else ".")
                )

    def _local_factors(self) -> Iterator[str]:
        """The real row latents that multiply another real site, as in factor analysis."""
        plan, supports = self._sweep.plan, self._derived.supports
        for node in self._sweep.local:
            for product in self._derived.products_of(node) if isinstance(node, Real) else ():
                others = {x.site for x in product.term.statistics if x.kind == "offset"}
                others |= {x for x in map(owner, product.given) if x in plan.given}
                others -= set(node.sites)
                is_square = len(product.term.of(node.sites)) == 2
                if is_square and any(np.isinf(supports[x].bounds).all() for x in others):
                    yield from node.sites

    @functools.cached_property
    def _features(self) -> tuple[str, np.ndarray] | None:
        """A finite site whose elements have numeric observations, and those observations."""
        plan, problem = self._sweep.plan, self._derived.original
        for site, shape in self._finite.items():
            sources = {
                x.term.source
                for x in plan.products
                if x.term.of([site])
                and (x.given or any(_is_quantity(plan.node_of[y.site]) for y in x.term.statistics))
            }
            observed = problem.of_kind("observe")
            rows = shape[:-1]
            names = [x for x in observed if x in sources and observed[x].shape[: len(rows)] == rows]
            if names and np.prod(rows) >= shape[-1] > 1:
                found = observations(problem)
                columns = [found[name].reshape(np.prod(rows), -1) for name in names]
                return site, columns[0] if len(columns) == 1 else np.hstack(columns)
        return None

    def _drawn(self, site: str, number: int, rng: np.random.Generator) -> np.ndarray:
        """Draw a site's initial probabilities. Starts vary in kind, to suit different models."""
        *rows, count = shape = self._finite[site]
        has_features = self._features is not None and self._features[0] == site
        kinds: tuple[str, ...] = ("random", "faint", "subsets")
        if has_features:
            kinds = ("clusters", "scaled clusters", "faint", "subsets", "clusters", "random")
        elif self._bags(site):
            kinds = ("bags", "bags", "faint", "bags", "subsets", "random")
        kind = kinds[number % len(kinds)]
        if kind == "bags" and (bags := self._bags(site)):
            labels = cluster_counts(bags.counts, count, rng)[bags.owners]
            return ((1 - _BAG_DOUBT) * np.eye(count) + _BAG_DOUBT / count)[labels].reshape(shape)
        if self._features is not None and kind.endswith("clusters"):
            labels = cluster(
                self._features[1], count, rng, scaled=kind != "clusters", quick=number > 1
            )
            return ((1 - _DOUBT) * np.eye(count) + _DOUBT / count)[labels].reshape(shape)
        if kind == "subsets":
            # Each state gets extra weight on a few rows, so the states differ however many rows
            # there are.
            size = int(np.prod(rows))
            weights = np.full((size, count), 0.1 / count)
            picks = rng.integers(size, size=(_ROWS_PER_STATE, count))
            np.add.at(weights, (picks, np.arange(count)), 0.9 * size / picks.size)
            return weights.reshape(shape)
        # A "faint" start is nearly uniform, which lets the priors decide which state is which.
        weights = rng.standard_exponential(shape)
        weights += 1 / _FAINT if kind == "faint" else 0
        weights /= weights.sum(-1, keepdims=True)
        return weights

    def draw(self, number: int, rng: np.random.Generator, *, is_steered: bool = True) -> Start:
        """Draw the start with this `number`. It uses `init` only if `is_steered`."""
        derived, sweep = self._derived, self._sweep
        given_values, given_probs = (self._values, self._probs) if is_steered else ({}, {})

        def free(name: str, shape: tuple[int, ...]) -> np.ndarray:
            if name in derived.plan.given:
                return rng.normal(size=shape) * (_FAINT if number % 2 == 0 else 1)
            return rng.normal(size=shape) * derived.problem.sites[name].is_real

        values = derived.values_at(free) | given_values
        for key in values.keys() & derived.points - set(derived.estimated):
            # A param that starts at all zeros may be at a saddle point, which no update can leave.
            if not values[key].any() and np.isinf(derived.supports[owner(key)].bounds).all():
                values[key] = _FAINT * np.random.default_rng(number).normal(size=values[key].shape)
        chosen = set(given_values) | (set() if number else set(derived.params))
        # Starting values break the symmetry between states only if their sites share a term with
        # the rows' latents. Those of hyperparameters do not.
        steers = [unit for unit in sweep.shared if not chosen.isdisjoint(map(owner, unit.sites))]
        leads = any(derived.are_coupled([x, y]) for x in steers for y in sweep.local)
        probs = {
            site: np.full(shape, 1 / shape[-1]) if leads else self._drawn(site, number, rng)
            for site, shape in self._finite.items()
            if site not in given_probs
        }
        state = derived.state_at(values, probs | given_probs, derived.units)
        everything = {owner(key) for key in state}
        reals = {x for unit in sweep.local if isinstance(unit, Real) for x in unit.sites}
        seeds = set(self._finite) | self._factors | chosen
        holds = []
        if reals - seeds:  # Fit a latent chain to the data before estimating any noise scale.
            locations = {x for unit in sweep.order if isinstance(unit, Real) for x in unit.sites}
            holds.append((everything - locations) | seeds)
        if (probs or self._factors - chosen) and everything - seeds:
            holds.append(seeds)
        if steers:
            holds.append(chosen | set(given_probs))
        return Start(state, holds)


def _is_quantity(node: Any) -> bool:
    """Whether a node describes numbers that can be near each other, rather than mere labels."""
    return not isinstance(node, Finite) and type(node) is not Dirichlet
