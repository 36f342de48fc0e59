"""Initial probabilities for the assignments of a mixture.

With uniform probabilities all the components would stay equal, so a start must tell them apart.
"""

import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from ppl.numerics.kmeans import cluster, cluster_counts
from ppl.runtime.types import Shape
from ppl.tracing.problem import Problem

if TYPE_CHECKING:
    from ppl.structure.conjugacy import Plan

_SMOOTHING = 0.02  # mass spread over all clusters, since under EM a zero would stay zero
_BAG_SMOOTHING = 0.6  # larger, since a bag mixes several states and must not be held to one
_JITTER = 1e-3  # the relative size of the noise in a nearly uniform start
_ROWS_PER_STATE = 10

# The kinds of start that are tried in turn, for a site with numeric observations, with bags of
# labels, and with neither.
_WITH_FEATURES = ("clusters", "scaled clusters", "nearly uniform", "subsets", "clusters", "random")
_WITH_BAGS = ("bags", "bags", "nearly uniform", "bags", "subsets", "random")
_OTHERWISE = ("random", "nearly uniform", "subsets")


class AssignmentStarts:
    """Draws initial probabilities for the finite sites of a conjugate `plan` for a `problem`.

    `shapes` gives the shape of each site's probabilities, with the states along the last axis.
    """

    def __init__(self, plan: "Plan", problem: Problem, shapes: Mapping[str, Shape]) -> None:
        # These import the conjugacy analysis, which NUTS must not wait for.
        from ppl.inference.mixtures.bags import bags_of
        from ppl.inference.mixtures.features import features_of

        self._shapes = shapes
        self._bags = functools.cache(functools.partial(bags_of, plan))
        self._features = functools.cache(functools.partial(features_of, plan, problem, shapes))

    def draw(self, site: str, number: int, rng: np.random.Generator) -> np.ndarray:
        """Draw the start with this `number`. Starts vary in kind, to suit different models."""
        shape, features = self._shapes[site], self._features().get(site)
        bags = self._bags(site) if features is None else None
        kinds = _WITH_FEATURES if features is not None else _WITH_BAGS if bags else _OTHERWISE
        kind, count = kinds[number % len(kinds)], shape[-1]
        if bags and kind == "bags":
            labels = cluster_counts(bags.counts, count, rng)[bags.bag_of]
            return _smoothed(labels, count, _BAG_SMOOTHING).reshape(shape)
        if features is not None and kind.endswith("clusters"):
            labels = cluster(features, count, rng, scaled=kind != "clusters", quick=number > 1)
            return _smoothed(labels, count, _SMOOTHING).reshape(shape)
        if kind == "subsets":
            return _from_subsets(math.prod(shape[:-1]), count, rng).reshape(shape)
        # A nearly uniform start lets the priors decide which state is which.
        weights = rng.standard_exponential(shape)
        weights += 1 / _JITTER if kind == "nearly uniform" else 0
        weights /= weights.sum(-1, keepdims=True)
        return weights


def _smoothed(labels: np.ndarray, count: int, smoothing: float) -> np.ndarray:
    return ((1 - smoothing) * np.eye(count) + smoothing / count)[labels]


def _from_subsets(rows: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Give each state extra weight on a few rows, so they differ however many rows there are."""
    weights = np.full((rows, count), 0.1 / count)
    picks = rng.integers(rows, size=(_ROWS_PER_STATE, count))
    np.add.at(weights, (picks, np.arange(count)), 0.9 * rows / picks.size)
    return weights
