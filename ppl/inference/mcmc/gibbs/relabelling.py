"""Aligning the labels of a mixture's chains during warm-up, so that no kept draw is altered.

Only exchangeable components are matched. If the priors distinguish the components, as they do a
rater's classes, a chain is instead started in the labelling that they favour.
"""

import itertools

import numpy as np

from ppl.inference.mcmc.gibbs.sweeps import Sweeper
from ppl.inference.mixtures.components import Components, swap
from ppl.inference.mixtures.relabelling import (
    Mixture,
    Point,
    best_permutation,
    is_rounding,
    permuted,
)

_MOST_SEARCHED = 12  # with up to this many labels, every pair is tried in a swap
_CLEAR_GAIN = 1.0  # in log density


def favoured(sweeper: Sweeper, values: Point) -> Point:
    """Swap pairs of labels for as long as that raises the density.

    This only chooses a start. The convergence check later looks for labellings that the draws miss.
    """
    for mixture in sweeper.joint.relabeller.mixtures:
        if not mixture.is_symmetric and mixture.components.count <= _MOST_SEARCHED:
            values = _best_after_swaps(sweeper, mixture.components, values)
    return values


def _best_after_swaps(sweeper: Sweeper, components: Components, values: Point) -> Point:
    count, current = components.count, _log_density(sweeper, values)
    swaps = [swap(count, *pair) for pair in itertools.combinations(range(count), 2)]
    for _ in range(count):
        earlier = values
        for order in filter(components.allows, swaps):
            swapped = permuted(components, values, order)
            if (new := _log_density(sweeper, swapped)) > current + _CLEAR_GAIN:
                values, current = swapped, new
        if values is earlier:
            break
    return values


def matched(sweeper: Sweeper, values: Point, reference: Point) -> Point:
    """Relabel `values` to match the state `reference`, if that leaves their density unchanged."""
    relabeller = sweeper.joint.relabeller
    for mixture in relabeller.mixtures:
        if mixture.components.labels:
            values = _by_assignments(sweeper, mixture, values, reference)
    return values


def _by_assignments(sweeper: Sweeper, mixture: Mixture, values: Point, reference: Point) -> Point:
    count, labels = mixture.components.count, mixture.components.labels
    own, wanted = (
        np.concatenate([x[name].ravel() - lowest for name, lowest in labels.items()])
        for x in (values, reference)
    )
    agreements = np.bincount(wanted * count + own, minlength=count**2).reshape(count, count)
    order = best_permutation(agreements, mixture.kinds)
    if np.trace(agreements[:, order]) == np.trace(agreements):
        return values
    moved, current = permuted(mixture.components, values, order), _log_density(sweeper, values)
    change = _log_density(sweeper, moved) - current
    return moved if is_rounding(change, abs(current), sweeper.dtype) else values


def _log_density(sweeper: Sweeper, values: Point) -> float:
    """The sweep's log density, or -inf outside the supports, which it does not check."""
    joint = sweeper.joint
    continuous = [name for name in values if not joint.problem.sites[name].discrete]
    priors = joint.relabeller.some_terms(values, continuous).values()
    return sweeper.log_density(values) if all(np.isfinite(x).all() for x in priors) else -np.inf
