"""Searching along rays from a peak, for modes beyond the range of the prior.

With heavy tails, a conflict between the prior and the data can give each a mode of its own.
"""

import numpy as np

from ppl.inference.mode_search.layout import Layout
from ppl.inference.mode_search.maximizations import Evaluate, row_products
from ppl.inference.mode_search.peaks import LEVEL, Peak

_NEAREST, _FARTHEST = 3.0, 1000.0  # standard deviations
# Sites with bounded support are scanned only to make up the smaller number.
_FEWEST_SITES, _MOST_SITES = 4, 8
_POINTS, _FEWEST_ON_RAY, _MOST_ON_RAY = 256, 24, 48
_MOST_ENTRIES = 64  # the most entries that are tried one at a time
_MOST_STARTS = 16


def scan_outward(evaluate: Evaluate, peak: Peak, layout: Layout) -> np.ndarray:
    """Return starts that are separated from a peak by a valley. There are usually none.

    All entries of a site move at once, so one batch of points serves a site of any size.
    """
    real = sorted(layout.real, key=lambda part: part.start - part.stop)[:_MOST_SITES]
    sites = (real + layout.bounded)[: max(len(real), _FEWEST_SITES)]
    rays = np.zeros((len(sites), len(peak.x)))
    for ray, part in zip(rays, sites, strict=True):
        ray[part] = peak.metric.scales[part]
    rays = np.concatenate([rays, -rays])
    count = int(np.clip(_POINTS // len(rays), _FEWEST_ON_RAY, _MOST_ON_RAY))
    offsets = rays[:, None] * np.geomspace(_NEAREST, _FARTHEST, count)[:, None]
    values, gradients = evaluate(peak.x + offsets.reshape(-1, len(peak.x)))
    slopes = offsets * gradients.reshape(offsets.shape)
    slopes[~(values.reshape(offsets.shape[:2]) > -np.inf)] = 0
    whole = offsets[_turns_outward(slopes.sum(2))]
    single = _single_moves(evaluate, peak, offsets, _turns_outward(slopes))
    if len(single) > 1:  # several entries may each be in conflict with the prior
        farthest = np.take_along_axis(single, np.abs(single).argmax(0)[None], 0)
        single = np.concatenate([farthest, single])
    return peak.x + np.concatenate([whole, single])[:_MOST_STARTS]


def _turns_outward(slopes: np.ndarray) -> np.ndarray:
    """Marks where each ray, along axis 1, first rises after it has fallen."""
    rises = (slopes > LEVEL) & np.logical_or.accumulate(slopes < 0, axis=1)
    return rises & (rises.cumsum(1) == 1) if rises.any() else rises


def _single_moves(
    evaluate: Evaluate, peak: Peak, offsets: np.ndarray, turns: np.ndarray
) -> np.ndarray:
    """The offsets of the entries whose gradient points outward even if they move alone."""
    rays, steps, entries = (index[:_MOST_ENTRIES] for index in np.nonzero(turns))
    moves = np.zeros((len(entries), len(peak.x)))
    if not len(moves):
        return moves
    moves[np.arange(len(moves)), entries] = offsets[rays, steps, entries]
    values, gradients = evaluate(peak.x + moves)
    order = np.argsort(-values)
    return moves[order][((row_products(moves, gradients) > LEVEL) & (values > -np.inf))[order]]
