"""The search on a `Density`, for engines that approximate the posterior around one point."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ppl.inference.core.target import Target
from ppl.inference.mode_search.comparing import (
    differing_sites,
    is_distorted,
    percent,
    unfinished_search,
)
from ppl.inference.mode_search.copies import LabelCopies
from ppl.inference.mode_search.layout import Layout
from ppl.inference.mode_search.search import Modes, far_below, find_modes

if TYPE_CHECKING:
    from ppl.inference.core.density import Density

_MOST_WORK = 1e10  # as `work_of` counts it; about ten seconds
_NEAR_STARTS = 3  # starts from the usual box, where models overflow less than in the prior's tails


def search_budget(work: float, spent: int = 0) -> float:
    """How many gradients of cost `work` a search may use, after a fit that used `spent`."""
    return max(_MOST_WORK / max(work, 1), spent / 3)


def is_affordable(work: float, dimension: int, spent: int = 0) -> bool:
    """Whether the budget allows the smallest search, whose cost grows with the dimension."""
    return search_budget(work, spent) > min(300 + 30 * dimension, 3000)


def density_modes(density: "Density", seed: int, centre: np.ndarray | None = None) -> Modes:
    """Find the modes in the latents' coordinates, with the params fixed as they are in `centre`.

    `centre` is a point of the density, by default a random one, and is the first start. The search
    takes some 500 to 5,000 gradients, and ten times that if there are several modes. It is quickest
    if the density has a capacity of 16 or more.
    """
    rng, size = np.random.default_rng([seed, 2, 0]), density.latent_size
    centre = density.start(rng) if centre is None else centre
    evaluate = density.given_params(centre)
    start = np.asarray(centre[None, :size], float)
    if not size or not evaluate(start)[0][0] > -np.inf:
        return Modes.unknown(1)
    near = [density.start(rng)[:size] for _ in range(_NEAR_STARTS)]
    is_copy = LabelCopies(density.target, density.params_at(centre))
    layout = Layout.of(density.target.problem, density.target.space.slices)
    starts, budget = np.vstack([start, *near]), search_budget(density.work)
    return find_modes(evaluate, density.starts.disperse, rng, starts, is_copy, layout, budget)


def missed_modes(
    target: Target,
    modes: Modes,
    draws: np.ndarray | None = None,
    values: Callable[[np.ndarray], np.ndarray] = lambda points: points,
) -> str | None:
    """A sentence on the modes that an approximation misses, or None if none of them matter.

    The approximation lies in the mode of the search's first start. One that may cover several modes
    gives its `draws` of the coordinates too. `values` maps those to the quantities that are judged.
    """
    fitted, slices = modes.reached[0], target.space.slices
    if modes.best is None:
        return None
    if fitted is None:
        is_low = modes.final_values[0] < far_below(modes.best.value, target.dimension)
        names = ", ".join(map(repr, list(slices)[:3]))
        return f"The fit of {names} lies far below the posterior's main mode." if is_low else None
    if fitted not in modes.maxima:
        return (
            "The fit lies in a mode that holds almost none of the posterior's mass. The main mode "
            f"differs from it in {differing_sites(slices, fitted, [modes.best])}."
        )
    if modes.regions is None:
        return None
    if not modes.is_complete and len(set(modes.groups)) > 1:
        return unfinished_search(modes, slices, "fit")
    weights = np.array([maximum is fitted for maximum in modes.maxima], float)
    if draws is not None and not modes.has_copies:
        weights = np.bincount(modes.regions.of(draws), minlength=len(weights)) / len(draws)
    is_underweighted = weights < modes.shares
    if not is_distorted(modes, weights, modes.shares_favoring(is_underweighted), values):
        return None
    others = list(itertools.compress(modes.maxima, is_underweighted))
    sites = differing_sites(slices, modes.maxima[int(np.argmax(weights - modes.shares))], others)
    return (
        f"The posterior has {len(weights)} separate modes, which differ in {sites}, and the fit "
        f"misses {percent(np.maximum(modes.shares - weights, 0).sum())} of the mass."
    )
