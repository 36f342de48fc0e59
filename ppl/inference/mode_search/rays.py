"""Searching along rays from a local maximum, for modes beyond the range of the prior.

With heavy tails, a conflict between the prior and the data can give each a mode of its own.
"""

import numpy as np

from ppl.inference.mode_search.layout import Layout
from ppl.inference.mode_search.maxima import VALUE_TOLERANCE, LocalMaximum
from ppl.numerics.evaluation import Evaluate
from ppl.numerics.quasi_newton import dot

_NEAREST, _FARTHEST = 3.0, 1000.0  # standard deviations
# Sites with bounded support get a ray only to make up the smaller number.
_FEWEST_SITES, _MOST_SITES = 4, 8
_POINTS, _FEWEST_ON_RAY, _MOST_ON_RAY = 256, 24, 48
_MOST_ENTRIES = 64  # the most entries that are tried one at a time
_MOST_STARTS = 16


def starts_along_rays(evaluate: Evaluate, maximum: LocalMaximum, layout: Layout) -> np.ndarray:
    """Return starts that are separated from a maximum by a valley. There are usually none.

    All entries of a site move at once, so one batch of points serves a site of any size.
    """
    real = sorted(layout.real, key=lambda part: part.start - part.stop)[:_MOST_SITES]
    sites = (real + layout.bounded)[: max(len(real), _FEWEST_SITES)]
    rays = np.zeros((len(sites), len(maximum.x)))
    for ray, part in zip(rays, sites, strict=True):
        ray[part] = maximum.metric.scales[part]
    rays = np.concatenate([rays, -rays])
    count = int(np.clip(_POINTS // len(rays), _FEWEST_ON_RAY, _MOST_ON_RAY))
    offsets = rays[:, None] * np.geomspace(_NEAREST, _FARTHEST, count)[:, None]
    values, gradients = evaluate(maximum.x + offsets.reshape(-1, len(maximum.x)))
    # Each entry's share of the derivative along its ray.
    derivatives = offsets * gradients.reshape(offsets.shape)
    derivatives[~(values.reshape(offsets.shape[:2]) > -np.inf)] = 0
    whole = offsets[_first_rise(derivatives.sum(2))]
    single = _single_entry_offsets(evaluate, maximum, offsets, _first_rise(derivatives))
    if len(single) > 1:  # several entries may each be in conflict with the prior
        farthest = np.take_along_axis(single, np.abs(single).argmax(0)[None], 0)
        single = np.concatenate([farthest, single])
    return maximum.x + np.concatenate([whole, single])[:_MOST_STARTS]


def _first_rise(derivatives: np.ndarray) -> np.ndarray:
    """Marks where each ray, along axis 1, first rises after it has fallen."""
    rises = (derivatives > VALUE_TOLERANCE) & np.logical_or.accumulate(derivatives < 0, axis=1)
    return rises & (rises.cumsum(1) == 1) if rises.any() else rises


def _single_entry_offsets(
    evaluate: Evaluate, maximum: LocalMaximum, offsets: np.ndarray, rises: np.ndarray
) -> np.ndarray:
    """The offsets of the entries whose gradient points outward even if they move alone."""
    rays, steps, entries = (index[:_MOST_ENTRIES] for index in np.nonzero(rises))
    moves = np.zeros((len(entries), len(maximum.x)))
    if not len(moves):
        return moves
    moves[np.arange(len(moves)), entries] = offsets[rays, steps, entries]
    values, gradients = evaluate(maximum.x + moves)
    order = np.argsort(-values)
    is_rising = (dot(moves, gradients) > VALUE_TOLERANCE) & (values > -np.inf)
    return moves[order][is_rising[order]]
