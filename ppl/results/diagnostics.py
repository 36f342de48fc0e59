"""Convergence diagnostics of Markov chains (Vehtari, Gelman, Simpson, Carpenter & Bürkner, 2021).

Each function takes draws of shape (chain, draw, ...) and returns an array of the trailing shape.
It holds NaN where there is nothing to judge: an element that never varies or is not finite, or
chains of fewer than four draws.
"""

import functools
import statistics
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_CHUNK_ENTRIES = 2**17  # few enough for the temporaries to stay in the cache
_FEWEST_DRAWS = 4
_ROUNDING = 1e-20
_TAILS = (0.05, 0.95)


class Convergence(NamedTuple):
    """The diagnostics of each element of a site."""

    rhat: np.ndarray
    ess_bulk: np.ndarray
    ess_tail: np.ndarray


def convergence(draws: np.ndarray) -> Convergence:
    """Rank-normalised split R-hat, and the effective sample sizes of the bulk and of the tails.

    >>> draws = np.random.default_rng(0).normal(size=(4, 1000))
    >>> bool(convergence(draws).rhat < 1.01)
    True
    """
    return Convergence(*_for_each_element(_convergence, 3, draws))


def nested_rhat(draws: np.ndarray, superchains: int) -> np.ndarray:
    """R-hat between groups of chains, where chain n began as chain n % superchains did.

    It shows if the starts are forgotten, however short each chain is (Margossian et al., 2024).
    """

    def nested(chains: np.ndarray) -> list[np.ndarray]:
        groups = _normal_scores(chains).reshape(len(chains), -1, superchains, chains.shape[2])
        means = groups.mean(3)
        within = means.var(1, ddof=1) + groups.var(3, ddof=1).mean(1)
        return [np.sqrt(1 + _ratio(means.mean(1).var(1, ddof=1), within.mean(1)))]

    return _for_each_element(nested, 1, draws[: len(draws) // superchains * superchains])[0]


def ess(draws: np.ndarray) -> np.ndarray:
    """The effective sample size of the mean."""
    return _for_each_element(lambda chains: [_ess(_split(chains))], 1, draws)[0]


def mcse(draws: np.ndarray) -> np.ndarray:
    """The Monte Carlo standard error of the mean."""

    def error(chains: np.ndarray) -> list[np.ndarray]:
        return [chains.std((1, 2), ddof=1) / np.sqrt(_ess(_split(chains)))]

    return _for_each_element(error, 1, draws)[0]


def _for_each_element(
    statistic: Callable[[np.ndarray], list[np.ndarray]], count: int, draws: np.ndarray
) -> list[np.ndarray]:
    """Apply a statistic of arrays (element, chain, draw), a bounded number of elements at once."""
    chains, length, *shape = draws.shape
    size = int(np.prod(shape))
    results = np.full((count, size), np.nan)
    if chains and length >= _FEWEST_DRAWS:
        flat, step = (
            draws.reshape(chains, length, size),
            max(1, _CHUNK_ENTRIES // (chains * length)),
        )
        for start in range(0, size, step):
            part = np.array(flat[..., start : start + step].transpose(2, 0, 1), float, order="C")
            usable = np.isfinite(part).all((1, 2)) & (part != part[:, :1, :1]).any((1, 2))
            if usable.any():
                with np.errstate(all="ignore"):
                    results[:, start + np.flatnonzero(usable)] = statistic(part[usable])
    return [result.reshape(shape) for result in results]


def _convergence(chains: np.ndarray) -> list[np.ndarray]:
    halves = _split(chains)
    ordered = np.sort(chains.reshape(len(chains), -1))
    low, median, high = (_quantile(ordered, q)[:, None, None] for q in (_TAILS[0], 0.5, _TAILS[1]))
    bulk, folded = _normal_scores(halves), _normal_scores(np.abs(halves - median))
    tails = (_ess((halves <= limit).astype(float)) for limit in (low, high))
    return [np.fmax(_rhat(bulk), _rhat(folded)), _ess(bulk), np.fmin(*tails)]


def _quantile(ordered: np.ndarray, q: float) -> np.ndarray:
    below, share = divmod(q * (ordered.shape[1] - 1), 1)
    lower, upper = ordered[:, int(below)], ordered[:, int(below) + 1]
    return lower + share * (upper - lower)


def _split(chains: np.ndarray) -> np.ndarray:
    """Count each half of a chain as a chain, so that a drift shows as disagreement."""
    half = chains.shape[2] // 2
    return np.concatenate([chains[..., :half], chains[..., -half:]], axis=1)


def _normal_scores(chains: np.ndarray) -> np.ndarray:
    """Replace the draws by the normal quantiles of their ranks. Ties share their mean rank."""
    flat = chains.reshape(len(chains), -1)
    count = flat.shape[1]
    order = (np.argsort(flat) + count * np.arange(len(flat))[:, None]).ravel()
    ordered = flat.ravel()[order]
    begins_run = np.r_[True, ordered[1:] != ordered[:-1]]
    begins_run[::count] = True
    starts = np.flatnonzero(begins_run)
    lengths = np.diff(starts, append=flat.size)
    scores = np.empty(flat.size)
    scores[order] = np.repeat(_score_table(count)[2 * (starts % count) + lengths - 1], lengths)
    return scores.reshape(chains.shape)


@functools.lru_cache(maxsize=4)
def _score_table(count: int) -> np.ndarray:
    """The scores of the ranks 1, 1.5, 2, ..., `count`, with Blom's offset."""
    levels = (np.arange(2, count + 2) / 2 - 3 / 8) / (count + 1 / 4)
    lower = np.array(list(map(statistics.NormalDist().inv_cdf, levels.tolist())))
    return np.concatenate([lower, -lower[-2::-1]])


def _rhat(chains: np.ndarray) -> np.ndarray:
    length = chains.shape[2]
    within = chains.var(2, ddof=1).mean(1)
    return np.sqrt((length - 1) / length + _ratio(chains.mean(2).var(1, ddof=1), within))


def _ratio(between: np.ndarray, within: np.ndarray) -> np.ndarray:
    """Of two variances of normal scores. Chains that stand still leave only rounding in them."""
    return np.where(between > _ROUNDING, between, 0) / np.where(within > _ROUNDING, within, 0)


def _ess(chains: np.ndarray) -> np.ndarray:
    """The effective sample size, by the initial monotone sequence of Geyer (1992)."""
    total = chains.shape[1] * chains.shape[2]
    correlation = _autocorrelation(chains)
    last = max(0, (chains.shape[2] - 3) // 2)
    even = correlation[:, : 2 * last + 1 : 2]
    pairs = even + correlation[:, 1 : 2 * last + 2 : 2]
    is_kept = np.logical_and.accumulate(pairs > 0, axis=1)
    is_kept[:, -1] = False
    stop = np.arange(len(chains)), is_kept.sum(1)
    time = -1 + 2 * np.where(is_kept, np.minimum.accumulate(pairs, axis=1), 0).sum(1)
    time += np.where((even[stop] > 0) | (pairs[stop] >= 0), even[stop], 0)
    return np.where(np.isnan(pairs[:, 0]), np.nan, total / np.maximum(time, 1 / np.log10(total)))


def _autocorrelation(chains: np.ndarray) -> np.ndarray:
    """At each lag, over all the chains, against a variance that counts their disagreement."""
    length, means = chains.shape[2], chains.mean(2)
    padded = 1 << (2 * length - 1).bit_length()
    spectrum = np.fft.rfft(chains - means[..., None], padded)
    power = (spectrum.real**2 + spectrum.imag**2).mean(1)
    covariance = np.fft.irfft(power, padded)[:, :length] / length
    within = covariance[:, :1] * length / (length - 1)
    pooled = covariance[:, :1] + means.var(1, ddof=1, keepdims=True)
    correlation = 1 - (within - covariance) / pooled
    correlation[:, 0] = 1
    return correlation
