"""Pareto-smoothed importance sampling for leave-one-out (Vehtari, Gelman & Gabry, 2017).

To bound the memory, the draws are processed a few at a time. Only the largest weights of each row
are smoothed, so only those are stored, and the others are added to running sums.
"""

import math
from typing import NamedTuple

import numpy as np

from ppl.results.pareto import generalised_pareto

_SHORTEST_TAIL = 5
_HARMLESS_WEIGHT = 10  # as a multiple of the mean weight
_CACHED_ENTRIES = 2**16  # few enough for the temporaries to stay in the cache


class Scores(NamedTuple):
    """The leave-one-out results, with an entry for each row.

    Attributes:
        elpd: The row's log predictive density given the other rows.
        in_sample: Its log predictive density given all the rows, itself included.
        k: The Pareto k of its importance weights.
    """

    elpd: np.ndarray
    in_sample: np.ndarray
    k: np.ndarray


def tail_length(draws: int, efficiency: float) -> int:
    """Return how many of the largest weights are smoothed.

    `efficiency` is the effective sample size per draw. Correlated draws need a longer tail.
    """
    return math.ceil(min(draws / 5, 3 * math.sqrt(draws / efficiency)))


class LooAccumulator:
    """Accumulates the importance weights for leaving out each of some rows.

    A draw's weight is p / q divided by the row's likelihood, where p is the posterior and q is the
    distribution that the draw came from (Magnusson, Andersen, Jonasson & Vehtari, 2019).

    Args:
        rows: The number of rows.
        log_ratios: log p - log q at every draw. They are all equal for draws from the posterior.
        tail: The number of weights to smooth in each row.
    """

    def __init__(self, rows: int, log_ratios: np.ndarray, tail: int) -> None:
        self._log_ratios, self._draws_added = log_ratios - log_ratios.max(), 0
        self._is_corrected = bool(self._log_ratios.any())
        # The log weights in each row's tail and the one just below it, and their draws' numbers.
        self._largest = np.full((rows, tail + 1), -np.inf)
        self._draws = np.zeros((rows, tail + 1), np.min_scalar_type(len(log_ratios)))
        # The logs of two running sums: the other weights, and the likelihood times p / q.
        self._log_rest, self._log_likelihood = np.full((2, rows), -np.inf)

    def add(self, terms: np.ndarray) -> None:
        """Add the log likelihoods of the next draws, an array of shape (draw, row)."""
        draws = np.arange(
            self._draws_added, self._draws_added + len(terms), dtype=self._draws.dtype
        )
        log_ratios = self._log_ratios[draws]
        self._draws_added += len(terms)
        for rows in self._blocks(len(terms) + self._largest.shape[1]):
            block = np.array(terms[:, rows].T, float, order="C")
            total = _log_sum_exp(log_ratios + block)
            self._log_likelihood[rows] = np.logaddexp(self._log_likelihood[rows], total)
            self._merge(rows, log_ratios - block, np.broadcast_to(draws, block.shape))

    def _merge(self, rows: slice, log_weights: np.ndarray, draws: np.ndarray) -> None:
        """Keep the largest of the stored and the new weights, and add the others to their sum."""
        count = log_weights.shape[1]
        log_weights = np.hstack([log_weights, self._largest[rows]])
        if self._is_corrected:
            order = np.argpartition(log_weights, count)
            log_weights = np.take_along_axis(log_weights, order, 1)
            draws = np.hstack([draws, self._draws[rows]])
            self._draws[rows] = np.take_along_axis(draws, order[:, count:], 1)
        else:  # every draw has the same ratio, so there is no need to track which is which
            log_weights.partition(count)
        self._largest[rows] = log_weights[:, count:]
        rest = _log_sum_exp(log_weights[:, :count])
        self._log_rest[rows] = np.logaddexp(self._log_rest[rows], rest)

    def scores(self) -> Scores:
        """Return the scores of the rows. Call it after all the draws have been added."""
        found = [self._smoothed(rows) for rows in self._blocks(self._largest.shape[1])]
        elpd, k = map(np.concatenate, zip(*found, strict=True))
        return Scores(elpd, self._log_likelihood - np.log(np.exp(self._log_ratios).sum()), k)

    def _smoothed(self, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        """Smooth the tails of some rows, and return their elpd and Pareto k."""
        order = np.argsort(self._largest[rows])
        raw = np.take_along_axis(self._largest[rows], order, 1)
        log_ratios = self._log_ratios[np.take_along_axis(self._draws[rows], order, 1)]
        smoothed, k = smooth_tail(raw)
        # The elpd is the log of sum(weight * likelihood) / sum(weight). Outside the tail, weight
        # times likelihood is just the draw's ratio p / q, so that part is found by subtraction.
        rest = np.maximum(np.exp(self._log_ratios).sum() - np.exp(log_ratios).sum(1), 1e-300)
        weighted = np.logaddexp(np.log(rest), _log_sum_exp(log_ratios + smoothed - raw))
        log_total = np.logaddexp(self._log_rest[rows], _log_sum_exp(smoothed))
        if self._is_corrected:
            k[has_even_weights(np.exp(raw[:, -1] - log_total), self._draws_added)] = 0
        return weighted - log_total, k

    def _blocks(self, width: int) -> list[slice]:
        """Split the rows into blocks that fit in the cache, if each row has `width` entries."""
        step = max(1, _CACHED_ENTRIES // width)
        return [slice(start, start + step) for start in range(0, len(self._largest), step)]


def has_even_weights(largest_share: np.ndarray, draws: int) -> np.ndarray:
    """Return whether even the largest weight is small, so that a high Pareto k is harmless.

    A good approximation has nearly equal weights. Most of its tail then lies just above the cutoff,
    which can give a high estimate of k.

    Args:
        largest_share: The largest weight divided by the sum of the weights.
        draws: The number of weights.
    """
    return largest_share * draws < _HARMLESS_WEIGHT


def smooth_tail(largest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Replace the largest weights by the quantiles of a generalised Pareto fitted to them.

    Args:
        largest: The largest log weights of each row, in increasing order. The first is the cutoff,
            which is not changed.

    Returns:
        The smoothed log weights, and each row's shape k. It is infinite where the fit failed.
    """
    highest, size = largest[:, -1:], largest.shape[1] - 1
    weights = np.exp(largest - highest)
    cutoff = np.maximum(weights[:, :1], np.finfo(float).tiny)
    lengths = (weights > cutoff).sum(1)
    # Weights that tie at the top, as those of finite latents do, are bounded and need no smoothing.
    is_bounded = (largest == highest).sum(1) >= size / 4
    smoothed, k = largest.copy(), np.where(is_bounded, 0.0, np.inf)
    for length in np.unique(lengths[~is_bounded & (lengths >= _SHORTEST_TAIL)]):
        rows = np.flatnonzero(~is_bounded & (lengths == length))
        with np.errstate(all="ignore"):
            shape, scale = generalised_pareto(weights[rows, -length:] - cutoff[rows])
            log_shares = np.log1p(-np.arange(0.5, length) / length)
            excess = (scale / shape)[:, None] * np.expm1(-shape[:, None] * log_shares)
            quantiles = highest[rows] + np.minimum(np.log(cutoff[rows] + excess), 0)
        fitted = np.isfinite(quantiles).all(1)
        smoothed[rows[fitted], -length:], k[rows[fitted]] = quantiles[fitted], shape[fitted]
    return smoothed, k


def _log_sum_exp(x: np.ndarray) -> np.ndarray:
    """Return log(sum(exp(x))) along the last axis, to an accuracy of about 1e-7.

    The exponentials are taken in float32, which is several times quicker.
    """
    highest = np.maximum(x.max(-1), np.finfo(float).min)
    with np.errstate(divide="ignore", over="ignore"):
        return highest + np.log(
            np.exp(x - highest[..., None], dtype=np.float32).sum(-1, dtype=float)
        )
