"""Whether the chains have moved between the modes that the search found."""

from collections.abc import Mapping

import numpy as np

from ppl.inference.mode_search import Modes
from ppl.inference.mode_search.comparing import (
    differing_sites,
    is_distorted,
    percent,
    unfinished_search,
)

# The chains must enter a mode this often, in total, for the draws to estimate its weight.
_FEWEST_ENTRIES = 10
MOST_MISSED = 0.02  # the share of the posterior mass that may be missed or in doubt


def warning_about_modes(modes: Modes, regions: np.ndarray, slices: Mapping[str, slice]) -> str:
    """A warning if the draws may weight the modes wrongly, or "".

    `regions` gives the index of the mode that each draw belongs to, with shape (chain, draw).
    """
    count, sites = len(modes.competing), differing_sites(slices, modes.maxima[0], modes.maxima[1:])
    observed, groups = np.bincount(regions.ravel(), minlength=count) / regions.size, modes.groups
    if len(set(groups)) == 1:
        return ""  # no mode traps a chain, so the usual diagnostics hold
    if not modes.is_complete:
        return unfinished_search(modes, slices, "draws")
    visited = groups[regions]
    entries = np.bincount(visited[:, 1:][np.diff(visited) != 0], minlength=count)
    is_seldom_entered = (entries[groups] < _FEWEST_ENTRIES) & (groups != groups[observed.argmax()])
    expected = modes.shares_favoring(is_seldom_entered)
    share_in_doubt = np.maximum(expected, observed) @ is_seldom_entered
    if share_in_doubt > MOST_MISSED or (
        is_seldom_entered.any() and is_distorted(modes, observed, expected)
    ):
        return (
            f"The posterior has {count} separate modes, which differ in {sites}, and the chains "
            f"do not move between them. The heaviest holds {percent(modes.shares[0])} of the "
            f"mass, and has {percent(observed[0])} of the draws."
        )
    return ""
