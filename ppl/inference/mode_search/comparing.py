"""Checking that a fit weights the modes correctly, and the messages for one that does not."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ppl.inference.mode_search.maxima import LocalMaximum
from ppl.inference.mode_search.search import Modes
from ppl.runtime.precision import float_type

# The tolerated shift of a mean, in standard deviations, and the tolerated ratio of sds.
_MOST_SHIFT, _MOST_WIDENING = 0.3, 1.3
_MOST_NAMED = 3


def is_distorted(
    modes: Modes,
    weights: np.ndarray,
    true_weights: np.ndarray,
    values: Callable[[np.ndarray], np.ndarray] = lambda points: points,
) -> bool:
    """Whether weighting the modes by `weights` instead of `true_weights` distorts a mean or sd.

    `values` maps unconstrained points to the quantities that are judged.
    """
    draws = [values(mode.draws) for mode in modes.competing]
    means, variances = np.array([x.mean(0) for x in draws]), np.array([x.var(0) for x in draws])
    sd, true_sd = (
        np.sqrt(w @ (variances + (means - w @ means) ** 2)) for w in (weights, true_weights)
    )
    is_shifted = np.abs((weights - true_weights) @ means) > _MOST_SHIFT * np.minimum(sd, true_sd)
    is_misscaled = np.maximum(sd, true_sd) > _MOST_WIDENING * np.minimum(sd, true_sd)
    varies = true_sd > 100 * np.finfo(float_type()).eps * np.abs(means).max(0)
    return bool(((is_shifted | is_misscaled) & varies).any())


def differing_sites(
    slices: Mapping[str, slice], one: LocalMaximum, others: Sequence[LocalMaximum]
) -> str:
    """The names of the few sites in which other maxima differ most from one, quoted and listed."""
    distances = np.max(
        [np.abs(x.x - one.x) / (x.metric.scales + one.metric.scales) for x in others], 0
    )
    sizes = {name: distances[part].max(initial=0) for name, part in slices.items()}
    ranked = sorted(sizes, key=lambda name: -sizes[name])[:_MOST_NAMED]
    return ", ".join(repr(name) for name in ranked if sizes[name] >= sizes[ranked[0]] / 5)


def unfinished_search(modes: Modes, slices: Mapping[str, slice], result: str) -> str:
    """The warning for a search that was incomplete. `result` is a word for what was fitted."""
    sites = differing_sites(slices, modes.maxima[0], modes.maxima[1:])
    return (
        f"The posterior has at least {len(modes.competing)} separate modes, which differ in "
        f"{sites}. The search for them kept finding new ones, so the {result} may miss some."
    )


def percent(share: float) -> str:
    """A rough percentage, for a message."""
    return "under 1%" if share < 0.01 else "over 99%" if share > 0.99 else f"about {share:.0%}"
