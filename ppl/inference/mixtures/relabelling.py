"""Relabelling draws of a mixture to match other draws, which undoes label switching.

Relabelling maps one mode onto another. The ratio of their masses is the mean, over the first mode's
draws, of the ratio of densities after and before. So draws are relabelled only if that importance
weight is 1 at each of them, up to rounding.
"""

import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike

from ppl.inference.mixtures.components import Components, Draws, state_count, swap
from ppl.inference.mixtures.finding import find_mixtures
from ppl.runtime import hosts
from ppl.runtime.precision import float_type
from ppl.structure.dependence.sampled import Sampled
from ppl.structure.graphs.graph import Numbers
from ppl.tracing.problem import Problem

_PROBES = (1.0, -2.0)  # positions, as `Problem.probe_values` takes them
_PROBED_TERMS = 500  # the most terms of each site that a probe evaluates
_IMPORTANCE_DRAWS = 100
_RECHECKED_DRAWS = 5
_MOST_SHARES = 4

Point = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Mixture:
    """A mixture's components. Those with equal numbers in `kinds` may be exchangeable."""

    components: Components
    kinds: np.ndarray
    is_alike_in_data: bool = True  # no probe has shown that the likelihood distinguishes them

    @property
    def is_symmetric(self) -> bool:
        return not self.kinds.any()


class Terms(Sampled):
    """A model's terms: all those of continuous latents, and at most `most` of any other site."""

    def __init__(self, problem: Problem, example: Point, most: float = np.inf) -> None:
        continuous = [name for name, site in problem.latents.items() if not site.discrete]
        log_terms = functools.partial(problem.log_terms, in_support=False)
        super().__init__(log_terms, example, most, whole=continuous)


class Relabeller:
    """Relabels the exchangeable components of a problem's mixtures. Use it in the run's precision.

    Values are by site name, in the sites' own supports. Finite latents may be left out, and other
    entries pass through. In a model without a mixture nothing is ever changed.

    >>> import numpy as np
    >>> import ppl
    >>> from ppl import distributions as dist
    >>> from ppl.tracing.preparation import prepare
    >>> def model():
    ...     mean = ppl.sample("mean", dist.Normal(np.zeros(2), 5))
    ...     ppl.observe("y", dist.Mixture([0.5, 0.5], dist.Normal(mean, 1)), [-3.0, 3.0])
    >>> relabeller = Relabeller(prepare(model, None))
    >>> relabeller.align({"mean": np.array([3.0, -3.0])}, {"mean": np.array([-2.9, 3.1])})
    {'mean': array([-3.,  3.])}
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @functools.cached_property
    def mixtures(self) -> list[Mixture]:
        """The mixtures in the model's structure, except those that a probe shows asymmetric."""
        found = [
            mixture for mixture in map(self._test_symmetry, find_mixtures(self.problem)) if mixture
        ]
        # The rows of another process may tell apart components that these rows do not.
        kinds = hosts.gathered_text(str([mixture.kinds.tolist() for mixture in found]))
        return found if len(set(kinds)) == 1 else []

    def align(self, point: Point, reference: Point) -> dict[str, np.ndarray]:
        """`point` with the labels that bring it nearest to `reference`.

        Two points differ only by labels if one, once aligned, is close to the other.
        """
        own, wanted = ({k: np.asarray(x)[None] for k, x in p.items()} for p in (point, reference))
        return {name: x[0, ...] for name, x in self.align_draws(own, wanted).items()}

    def align_draws(self, draws: Draws, reference: Draws, thorough: bool = True) -> Draws:
        """Relabel one mode's draws by a single permutation, to match `reference`.

        Returns `draws` itself if nothing changes. Unless `thorough`, the symmetry is tested on only
        some terms of a large site, which is enough for comparing modes.
        """
        for mixture in self.mixtures:
            components = mixture.components
            distances = _distances(components, spread(draws), spread(reference))
            order = best_permutation(-distances, mixture.kinds)
            # Chains that each visit every labelling already agree.
            if np.trace(distances) - np.trace(distances[:, order]) < 1:
                continue
            terms = self.all_terms if thorough else self.some_terms
            if not any(self._changes(terms, components, self._points(spread(draws)), order)):
                draws = components.permuted(draws, order)
        return draws

    def log_weights(
        self,
        components: Components,
        draws: Draws,
        order: np.ndarray,
        sites: Collection[str] | None = None,
    ) -> Iterator[float]:
        """How much reordering changes the terms of `sites` at each draw: 0 if only by rounding."""
        return self._changes(self.all_terms, components, self._points(draws), order, sites)

    def rechecked(self, mixture: Mixture, draws: Draws) -> Mixture:
        """The mixture, but with no exchangeable components if the draws refute its symmetry."""
        order = np.arange(mixture.components.count)
        for kind in np.unique(mixture.kinds):
            order[mixture.kinds == kind] = np.roll(order[mixture.kinds == kind], 1)
        if len(set(mixture.kinds)) == len(order):
            return mixture
        points = self._points(spread(draws, _RECHECKED_DRAWS))
        changes = self._changes(self.some_terms, mixture.components, points, order)
        return (
            Mixture(mixture.components, np.arange(len(order)), False) if any(changes) else mixture
        )

    def _points(self, draws: Draws) -> Iterator[Point]:
        """Each draw, with any latents that it lacks filled in."""
        latents = draws.keys() & self.problem.latents.keys()
        for row in range(len(draws[next(iter(latents))])):
            yield self._probes[0] | {name: draws[name][row] for name in latents}

    def _changes(
        self,
        terms: Terms,
        components: Components,
        points: Iterable[Point],
        order: np.ndarray,
        sites: Collection[str] | None = None,
    ) -> Iterator[float]:
        # A reordering may leave a support, as that of an ordered vector. The priors of the
        # continuous latents show this, at far less cost than the likelihood.
        sites = self.problem.sites if sites is None else sites
        priors = {k for k, site in self.problem.latents.items() if k in sites and not site.discrete}
        others = set(sites) - priors
        for point in points:
            moved = permuted(components, point, order)
            before, after = terms(point, priors), terms(moved, priors)
            if _change(before, after) == -np.inf:
                yield -np.inf
            else:
                yield _change(before | terms(point, others), after | terms(moved, others))

    @functools.cached_property
    def _probes(self) -> list[dict[str, np.ndarray]]:
        rng, points = np.random.default_rng(0), [self.problem.probe_values(x) for x in _PROBES]
        for point, (name, site) in itertools.product(points, self.problem.latents.items()):
            if site.finite:
                states = int(site.bounds[0]) + rng.integers(state_count(site), size=site.shape)
                point[name] = np.asarray(states, point[name].dtype)
        return points

    @functools.cached_property
    def all_terms(self) -> Terms:
        """The model's terms, in NumPy."""
        return Terms(self.problem, self._probes[0])

    @functools.cached_property
    def some_terms(self) -> Terms:
        """The terms of the continuous latents, and a bounded number of the other terms."""
        return Terms(self.problem, self._probes[0], _PROBED_TERMS)

    def _is_refuted(
        self, components: Components, order: np.ndarray, sites: Collection[str] | None = None
    ) -> bool:
        """Whether a probe shows that reordering changes the terms of `sites`, by default all."""
        changes = self._changes(self.some_terms, components, self._probes, order, sites)
        return not components.allows(order) or any(changes)

    def _test_symmetry(self, found: Components) -> Mixture | None:
        """Test a mixture's symmetry, at least in its likelihood, with as few `shares` as needed."""
        shares, count = found.shares[:_MOST_SHARES], found.count
        subsets = (x for n in range(len(shares) + 1) for x in itertools.combinations(shares, n))
        options = [replace(found, shares=subset) for subset in subsets]
        if any(len(axes) == 2 for axes in found.axes.values()):
            options += [replace(option, by_triangle=True) for option in options]
        generators = [swap(count, 0, 1), np.roll(np.arange(count), 1)][: count - 1]
        for components in options:
            if not any(self._is_refuted(components, order) for order in generators):
                return Mixture(components, np.zeros(count, int))
        observed = self.problem.of_kind("observe")
        # A mixing weight (share) matters only to the labels' prior or to a factor, so include all
        # that keep the likelihood symmetric.
        for components in sorted(options, key=lambda x: -len(x.shares)):
            if not any(self._is_refuted(components, order, observed) for order in generators):
                return Mixture(components, self._kinds(components))
        kinds = self._kinds(options[0])
        return Mixture(options[0], kinds, False) if len(set(kinds)) < count else None

    def _kinds(self, components: Components) -> np.ndarray:
        """For each component, the first one with which it may be exchangeable."""
        kinds = np.arange(components.count)
        for k in range(1, components.count):
            swaps = ((i, swap(components.count, i, k)) for i in np.unique(kinds[:k]))
            kinds[k] = next((i for i, order in swaps if not self._is_refuted(components, order)), k)
        return kinds


def permuted(components: Components, point: Point, order: Numbers) -> dict[str, np.ndarray]:
    """`Components.permuted`, for a single point."""
    draws = components.permuted({name: x[None] for name, x in point.items()}, order)
    return {name: x[0, ...] for name, x in draws.items()}


def spread(draws: Draws, count: int = _IMPORTANCE_DRAWS) -> Draws:
    """At most `count` evenly spaced draws."""
    return {name: x[:: -(-len(x) // count)] for name, x in draws.items()}


def best_permutation(scores: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """Solve the assignment problem: match rows to columns of their kind, for the best total."""
    scores = np.where(kinds[:, None] == kinds, scores, -np.inf)
    if len(set(best := scores.argmax(1))) == len(scores):
        return best
    from scipy.optimize import linear_sum_assignment  # which takes a second to import

    return linear_sum_assignment(scores, maximize=True)[1]


def _change(before: Point, after: Point) -> float:
    """The change in the sum of some terms, or 0 if adding them in another order could cause it."""
    total, squares = 0.0, 0.0
    for name, terms in before.items():
        differs = (terms != after[name]) & ~(np.isnan(terms) & np.isnan(after[name]))
        old, new = terms[differs].astype(float), after[name][differs].astype(float)
        with np.errstate(invalid="ignore"):
            total, squares = total + (new - old).sum(), squares + (old**2).sum()
    return 0.0 if is_rounding(total, squares**0.5, float_type()) else float(total)


def is_rounding(change: float, size: float, dtype: DTypeLike) -> bool:
    """Whether a sum of terms of this size could change so much by being added in another order."""
    return bool(
        np.isfinite(change) and abs(change) <= 30 * np.finfo(dtype).eps ** 0.75 * (1 + size)
    )


def _distances(components: Components, own: Draws, reference: Draws) -> np.ndarray:
    """The squared distance, in sds, from each component's mean in `reference` to each in `own`."""
    shared = own.keys() & reference.keys()
    parts = [components.coordinates({k: x[k] for k in shared}) for x in (reference, own)]
    if not parts[0]:
        return np.zeros((components.count, components.count))
    wanted, found = (np.concatenate([x[name] for name in parts[0]], -1) for x in parts)
    with np.errstate(all="ignore"):
        variance, centre = (wanted.var(0) + found.var(0)).mean(0), wanted.mean((0, 1))
        if len(wanted) == len(found) == 1:  # single points have only the spread of their components
            variance = (wanted.var(1) + found.var(1))[0] / 100
        rows, columns = (
            np.nan_to_num((x.mean(0) - centre) / np.sqrt(variance), posinf=0, neginf=0)
            for x in (wanted, found)
        )
    return (rows**2).sum(1)[:, None] - 2 * rows @ columns.T + (columns**2).sum(1)
