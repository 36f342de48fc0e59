"""Sorting many rows of draws at once, and replacing draws by the normal scores of their ranks."""

import functools
import statistics
from typing import NamedTuple

import numpy as np

_TINY, _HUGE = 1e-300, np.finfo(float).max


class Sorted(NamedTuple):
    """The rows of a matrix in ascending order, and the flat position that each entry came from."""

    values: np.ndarray
    sources: np.ndarray


def sort_rows(rows: np.ndarray) -> Sorted:
    """Sort each row of a contiguous matrix of float64 numbers, none of which is NaN.

    NumPy's `sort` is several times as fast as its `argsort`. So the last bits of each number are
    replaced by its column, which the sort then carries along.
    """
    count = rows.shape[1]
    column_bits = (1 << (count - 1).bit_length()) - 1
    keys = rows + _TINY  # A zero would become subnormal, and some programs flush those to zero.
    keys.clip(-_HUGE, _HUGE, out=keys)  # An infinity would become NaN.
    sources = keys.view(np.int64)
    sources &= ~column_bits
    sources |= np.arange(count)
    keys.sort()
    sources &= column_bits
    sources += count * np.arange(len(rows))[:, None]
    values = rows.take(sources, mode="wrap")
    # Numbers that differ only in those bits may be out of order. A stable sort mends that quickly.
    for row in np.flatnonzero((values[:, 1:] < values[:, :-1]).any(1)):
        order = values[row].argsort(kind="stable")
        values[row], sources[row] = values[row][order], sources[row][order]
    return Sorted(values, sources)


def normal_scores(rows: Sorted) -> np.ndarray:
    """The normal quantile of each entry's rank, in its old place. Ties share their mean rank."""
    values, sources = rows
    count, table = values.shape[1], _score_table(values.shape[1])
    scores = np.empty(values.size)
    scores[sources.ravel()] = np.tile(table[::2], len(values))
    equals_next = np.zeros(values.shape, bool)
    np.equal(values[:, 1:], values[:, :-1], out=equals_next[:, :-1])
    if (tied := np.flatnonzero(equals_next)).size:
        starts = np.flatnonzero(np.diff(tied, prepend=-2) > 1)
        first, further = tied[starts], np.diff(starts, append=len(tied))
        shared = table[2 * (first % count) + further]
        scores[sources.take(first)] = shared
        scores[sources.take(tied + 1)] = np.repeat(shared, further)
    return scores.reshape(values.shape)


@functools.lru_cache(maxsize=4)
def _score_table(count: int) -> np.ndarray:
    """Return the normal scores of the ranks 1, 1.5, 2, ..., `count`, with Blom's offset."""
    levels = (np.arange(2, count + 2) / 2 - 3 / 8) / (count + 1 / 4)
    lower = np.array(list(map(statistics.NormalDist().inv_cdf, levels.tolist())))
    return np.concatenate([lower, -lower[-2::-1]])
