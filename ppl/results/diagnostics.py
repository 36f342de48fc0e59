"""Convergence diagnostics of Markov chains (Vehtari, Gelman, Simpson, Carpenter & Bürkner, 2021).

Each public function takes draws of shape (chain, draw, ...) and returns arrays of the trailing
shape. A diagnostic is NaN where it is undefined: for an element that is constant or not finite, and
for chains of fewer than four draws. The private functions take arrays of shape (element, chain,
draw).
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from ppl.results.autocovariance import MOST_DIRECT_LAGS, means_and_autocovariances
from ppl.results.ranks import normal_scores, sort_rows

_CHUNK_ENTRIES = 2**17  # few enough for the temporaries to stay in the cache
_MOST_THREADS = 4  # More would only wait for the interpreter's lock.
# Most series need only their first few autocorrelations, which cost far less than all of them.
_FIRST_LAGS = (12, MOST_DIRECT_LAGS)
_FEWEST_DRAWS = 4
_ROUNDING = 1e-20  # A smaller variance of normal scores is only rounding error.
_TAILS = (0.05, 0.95)


class Convergence(NamedTuple):
    """The diagnostics of each element of a site."""

    rhat: np.ndarray
    ess_bulk: np.ndarray
    ess_tail: np.ndarray


def convergence(draws: np.ndarray) -> Convergence:
    """Return rank-normalised split R-hat, and the bulk and tail effective sample sizes.

    >>> draws = np.random.default_rng(0).normal(size=(4, 1000))
    >>> bool(convergence(draws).rhat < 1.01)
    True
    """
    return Convergence(*_for_each_element(_convergence, 3, draws))


def nested_rhat(draws: np.ndarray, superchains: int) -> np.ndarray:
    """Return nested R-hat, which compares groups of chains (Margossian et al., 2024).

    Chains whose numbers are equal modulo `superchains` started at the same point, and form a group.
    The groups agree once the chains have forgotten their starts, however short each is.
    """

    def nested(chains: np.ndarray) -> list[np.ndarray]:
        groups = _normal_scores(chains).reshape(len(chains), -1, superchains, chains.shape[2])
        means = groups.mean(3)
        within = means.var(1, ddof=1) + groups.var(3, ddof=1).mean(1)
        return [np.sqrt(1 + _variance_ratio(means.mean(1).var(1, ddof=1), within.mean(1)))]

    return _for_each_element(nested, 1, draws[: len(draws) // superchains * superchains])[0]


def ess(draws: np.ndarray) -> np.ndarray:
    """Return the effective sample size for estimating the mean."""
    return _for_each_element(lambda chains: [_ess(_split_chains(chains))], 1, draws)[0]


def mcse(draws: np.ndarray) -> np.ndarray:
    """Return the Monte Carlo standard error of the mean."""

    def error(chains: np.ndarray) -> list[np.ndarray]:
        return [chains.std((1, 2), ddof=1) / np.sqrt(_ess(_split_chains(chains)))]

    return _for_each_element(error, 1, draws)[0]


def _for_each_element(
    statistic: Callable[[np.ndarray], list[np.ndarray]], count: int, draws: np.ndarray
) -> list[np.ndarray]:
    """Apply a function that returns `count` statistics, to a bounded number of elements at once."""
    chains, length, *shape = draws.shape
    size = int(np.prod(shape))
    results = np.full((count, size), np.nan)
    if chains and length >= _FEWEST_DRAWS:
        flat = draws.reshape(chains, length, size)
        step = max(1, _CHUNK_ENTRIES // (chains * length))

        def fill(start: int) -> None:
            # Transposing is quicker once the elements lie close together.
            part = np.ascontiguousarray(flat[..., start : start + step])
            part = np.ascontiguousarray(part.transpose(2, 0, 1), float)
            low, high = part.min((1, 2)), part.max((1, 2))
            usable = np.flatnonzero((-np.inf < low) & (low < high) & (high < np.inf))
            if usable.size:
                with np.errstate(all="ignore"):
                    results[:, start + usable] = statistic(_rows(part, usable))

        _call_in_threads(fill, range(0, size, step))
    return [result.reshape(shape) for result in results]


def _call_in_threads(function: Callable[[int], None], arguments: range) -> None:
    threads = min(len(arguments), os.cpu_count() or 1, _MOST_THREADS)
    if threads < 2:
        list(map(function, arguments))
        return
    with ThreadPoolExecutor(threads, "ppl-diagnostics") as pool:
        list(pool.map(function, arguments))


def _rows(array: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Return the rows at some ascending positions, without a copy if those are all the rows."""
    return array if len(chosen) == len(array) else array[chosen]


def _convergence(chains: np.ndarray) -> list[np.ndarray]:
    """Return the fields of `Convergence`. R-hat is the worse of the bulk and the folded one."""
    halves = _split_chains(chains)
    ranked = sort_rows(halves.reshape(len(halves), -1))
    # The halves leave out the middle draw of an odd number, but the quantiles include it.
    is_whole = halves.size == chains.size
    ordered = ranked.values if is_whole else np.sort(chains.reshape(len(chains), -1))
    low, median, high = (_quantile(ordered, q)[:, None, None] for q in (_TAILS[0], 0.5, _TAILS[1]))
    bulk, distances = normal_scores(ranked).reshape(halves.shape), halves - median
    folded = _normal_scores(np.abs(distances, out=distances))
    tails = (_ess(halves <= limit) for limit in (low, high))
    return [np.fmax(_rhat(bulk), _rhat(folded)), _ess(bulk), np.fmin(*tails)]


def _quantile(ordered: np.ndarray, q: float) -> np.ndarray:
    """Return a quantile of each sorted row, by linear interpolation."""
    below, share = divmod(q * (ordered.shape[1] - 1), 1)
    lower, upper = ordered[:, int(below)], ordered[:, int(below) + 1]
    return lower + share * (upper - lower)


def _split_chains(chains: np.ndarray) -> np.ndarray:
    """Treat each half of a chain as a chain, so that a trend shows as disagreement."""
    half, is_odd = divmod(chains.shape[2], 2)
    even = np.delete(chains, half, axis=2) if is_odd else chains
    return even.reshape(len(chains), -1, half)


def _normal_scores(chains: np.ndarray) -> np.ndarray:
    return normal_scores(sort_rows(chains.reshape(len(chains), -1))).reshape(chains.shape)


def _rhat(chains: np.ndarray) -> np.ndarray:
    length, means = chains.shape[2], chains.mean(2)
    centred = chains - means[..., None]
    within = np.vecdot(centred, centred).mean(1) / (length - 1)
    return np.sqrt((length - 1) / length + _variance_ratio(means.var(1, ddof=1), within))


def _variance_ratio(between: np.ndarray, within: np.ndarray) -> np.ndarray:
    """Divide two variances, treating as zero the rounding error that stuck chains leave."""
    return np.where(between > _ROUNDING, between, 0) / np.where(within > _ROUNDING, within, 0)


def _ess(chains: np.ndarray) -> np.ndarray:
    """Return the effective sample size, from as few autocorrelations as give the exact result."""
    total, length = chains.shape[1] * chains.shape[2], chains.shape[2]
    times, pending = np.empty(len(chains)), np.arange(len(chains))
    most_lags = 2 * max(0, (length - 3) // 2) + 2
    for lags in (*(lags for lags in _FIRST_LAGS if lags < most_lags), most_lags):
        correlation = _autocorrelation(_rows(chains, pending), lags)
        times[pending], is_cut_short = _autocorrelation_time(correlation)
        if not (pending := pending[is_cut_short]).size:
            break
    return total / np.maximum(times, 1 / np.log10(total))


def _autocorrelation_time(correlation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sum the initial monotone sequence of Geyer (1992). Also say if it outlasts the given lags."""
    even = correlation[:, ::2]
    pairs = even + correlation[:, 1::2]
    # Sum the autocorrelations in pairs of lags, up to the first pair that is not positive.
    is_kept = np.logical_and.accumulate(pairs > 0, axis=1)
    is_cut_short = is_kept[:, -1].copy()
    is_kept[:, -1] = False
    stop = np.arange(len(pairs)), is_kept.sum(1)
    time = -1 + 2 * np.where(is_kept, np.minimum.accumulate(pairs, axis=1), 0).sum(1)
    time += np.where((even[stop] > 0) | (pairs[stop] >= 0), even[stop], 0)
    return np.where(np.isnan(pairs[:, 0]), np.nan, time), is_cut_short


def _autocorrelation(chains: np.ndarray, lags: int) -> np.ndarray:
    """Return the autocorrelation at the first `lags` lags, averaged over the chains.

    The variance includes that between the chains, so chains that disagree seem highly correlated.
    """
    length, (means, covariance) = chains.shape[2], means_and_autocovariances(chains, lags)
    within = covariance[:, :1] * length / (length - 1)
    pooled = covariance[:, :1] + means.var(1, ddof=1, keepdims=True)
    correlation = 1 - (within - covariance) / pooled
    correlation[:, 0] = 1
    return correlation
