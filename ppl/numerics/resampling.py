"""Resampling weighted draws."""

import numpy as np


def systematic_resample(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Choose `count` indices, in ascending order, by systematic resampling (Kitagawa, 1996).

    The number of copies of each index is within 1 of its expectation. The weights need not sum to
    one, and an index whose weight is zero is never chosen.

    >>> systematic_resample(np.array([1.0, 0.0, 3.0]), 4, np.random.default_rng(0))
    array([0, 2, 2, 2])
    """
    totals = np.cumsum(weights)
    positions = (np.arange(count) + rng.random()) / count * totals[-1]
    # Rounding can put the last position on the total, which is beyond every index.
    last_positive = np.searchsorted(totals, totals[-1])
    return np.minimum(np.searchsorted(totals, positions, "right"), last_positive)
