"""Pareto-smoothed importance sampling for leaving rows out (Vehtari, Gelman & Gabry, 2017).

The draws arrive a few at a time. Only each row's largest weights are smoothed, so only those are
kept, and the rest go into running sums.
"""

import math
from typing import NamedTuple

import numpy as np

from ppl.results.pareto import generalised_pareto

_SHORTEST_TAIL = 5
_HARMLESS_WEIGHT = 10  # times the mean
_CACHED_ENTRIES = 2**16


class Scores(NamedTuple):
    """For each row: its log predictive density when left out and when not, and its Pareto k."""

    elpd: np.ndarray
    in_sample: np.ndarray
    k: np.ndarray


def tail_length(draws: int, efficiency: float) -> int:
    """How many weights are smoothed. Correlated draws say less, so more of them are used."""
    return math.ceil(min(draws / 5, 3 * math.sqrt(draws / efficiency)))


class LeftOut:
    """The importance weights of leaving out each of some rows.

    A draw's weight is its ratio of the posterior's density to that of the distribution it came
    from, over the row's likelihood (Magnusson, Andersen, Jonasson & Vehtari, 2019).
    """

    def __init__(self, rows: int, log_ratios: np.ndarray, tail: int) -> None:
        self._log_ratios, self._seen = log_ratios - log_ratios.max(), 0
        self._is_corrected = bool(self._log_ratios.any())
        # The log weights of the tail and of its cutoff, and the draws that they belong to.
        self._largest = np.full((rows, tail + 1), -np.inf)
        self._draws = np.zeros((rows, tail + 1), np.min_scalar_type(len(log_ratios)))
        self._log_rest, self._log_likelihood = np.full((2, rows), -np.inf)

    def add(self, terms: np.ndarray) -> None:
        """Take in the log likelihoods (draw, row) of the next draws."""
        draws = np.arange(self._seen, self._seen + len(terms), dtype=self._draws.dtype)
        log_ratios = self._log_ratios[draws]
        self._seen += len(terms)
        for rows in self._blocks(len(terms) + self._largest.shape[1]):
            block = np.array(terms[:, rows].T, float, order="C")
            total = _log_sum_exp(log_ratios + block)
            self._log_likelihood[rows] = np.logaddexp(self._log_likelihood[rows], total)
            self._merge(rows, log_ratios - block, np.broadcast_to(draws, block.shape))

    def _merge(self, rows: slice, log_weights: np.ndarray, draws: np.ndarray) -> None:
        count = log_weights.shape[1]
        log_weights = np.hstack([log_weights, self._largest[rows]])
        if self._is_corrected:
            order = np.argpartition(log_weights, count)
            log_weights = np.take_along_axis(log_weights, order, 1)
            draws = np.hstack([draws, self._draws[rows]])
            self._draws[rows] = np.take_along_axis(draws, order[:, count:], 1)
        else:  # all the ratios agree, so it does not matter whose a weight is
            log_weights.partition(count)
        self._largest[rows] = log_weights[:, count:]
        rest = _log_sum_exp(log_weights[:, :count])
        self._log_rest[rows] = np.logaddexp(self._log_rest[rows], rest)

    def scores(self) -> Scores:
        """The result, once all the draws have been added."""
        found = [self._smoothed(rows) for rows in self._blocks(self._largest.shape[1])]
        elpd, k = map(np.concatenate, zip(*found, strict=True))
        return Scores(elpd, self._log_likelihood - np.log(np.exp(self._log_ratios).sum()), k)

    def _smoothed(self, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self._largest[rows])
        raw = np.take_along_axis(self._largest[rows], order, 1)
        log_ratios = self._log_ratios[np.take_along_axis(self._draws[rows], order, 1)]
        smoothed, k = smooth(raw)
        # A raw weight times its likelihood is the draw's ratio, so the rest need no sum of those.
        rest = np.maximum(np.exp(self._log_ratios).sum() - np.exp(log_ratios).sum(1), 1e-300)
        weighted = np.logaddexp(np.log(rest), _log_sum_exp(log_ratios + smoothed - raw))
        log_total = np.logaddexp(self._log_rest[rows], _log_sum_exp(smoothed))
        if self._is_corrected:
            k[is_even(np.exp(raw[:, -1] - log_total), self._seen)] = 0
        return weighted - log_total, k

    def _blocks(self, width: int) -> list[slice]:
        step = max(1, _CACHED_ENTRIES // width)
        return [slice(start, start + step) for start in range(0, len(self._largest), step)]


def is_even(largest_share: np.ndarray, draws: int) -> np.ndarray:
    """Whether the largest of so many weights has too small a share for their tail to matter.

    The ratios of a good approximation heap at the start of a short tail, which then looks heavy.
    """
    return largest_share * draws < _HARMLESS_WEIGHT


def smooth(largest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Replace sorted log weights (row, draw) above the first by quantiles of a fitted Pareto.

    Also returns each row's shape k.
    """
    peak, size = largest[:, -1:], largest.shape[1] - 1
    weights = np.exp(largest - peak)
    cutoff = np.maximum(weights[:, :1], np.finfo(float).tiny)
    lengths = (weights > cutoff).sum(1)
    # Weights that tie at the top, as those of finite latents do, are bounded and need no smoothing.
    is_bounded = (largest == peak).sum(1) >= size / 4
    smoothed, k = largest.copy(), np.where(is_bounded, 0.0, np.inf)
    for length in np.unique(lengths[~is_bounded & (lengths >= _SHORTEST_TAIL)]):
        rows = np.flatnonzero(~is_bounded & (lengths == length))
        with np.errstate(all="ignore"):
            shape, scale = generalised_pareto(weights[rows, -length:] - cutoff[rows])
            log_shares = np.log1p(-np.arange(0.5, length) / length)
            excess = (scale / shape)[:, None] * np.expm1(-shape[:, None] * log_shares)
            quantiles = peak[rows] + np.minimum(np.log(cutoff[rows] + excess), 0)
        fitted = np.isfinite(quantiles).all(1)
        smoothed[rows[fitted], -length:], k[rows[fitted]] = quantiles[fitted], shape[fitted]
    return smoothed, k


def _log_sum_exp(x: np.ndarray) -> np.ndarray:
    """Along the last axis, to about 1e-7: exponentials in 32 bits are several times quicker."""
    peak = np.maximum(x.max(-1), np.finfo(float).min)
    with np.errstate(divide="ignore", over="ignore"):
        return peak + np.log(np.exp(x - peak[..., None], dtype=np.float32).sum(-1, dtype=float))
