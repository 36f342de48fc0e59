"""Convergence diagnostics of Markov chains (Vehtari, Gelman, Simpson, Carpenter & Bürkner, 2021).

Each public function takes draws of shape (chain, draw, ...) and returns arrays of the trailing
shape. A diagnostic is NaN where it is undefined: for an element that is constant or not finite, and
for chains of fewer than four draws. The private functions take arrays of shape (element, chain,
draw).
"""

import functools
import statistics
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_CHUNK_ENTRIES = 2**17  # few enough for the temporaries to stay in the cache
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
    """Return the fields of `Convergence`. R-hat is the worse of the bulk and the folded one."""
    halves = _split_chains(chains)
    ordered = np.sort(chains.reshape(len(chains), -1))
    low, median, high = (_quantile(ordered, q)[:, None, None] for q in (_TAILS[0], 0.5, _TAILS[1]))
    bulk, folded = _normal_scores(halves), _normal_scores(np.abs(halves - median))
    tails = (_ess((halves <= limit).astype(float)) for limit in (low, high))
    return [np.fmax(_rhat(bulk), _rhat(folded)), _ess(bulk), np.fmin(*tails)]


def _quantile(ordered: np.ndarray, q: float) -> np.ndarray:
    """Return a quantile of each sorted row, by linear interpolation."""
    below, share = divmod(q * (ordered.shape[1] - 1), 1)
    lower, upper = ordered[:, int(below)], ordered[:, int(below) + 1]
    return lower + share * (upper - lower)


def _split_chains(chains: np.ndarray) -> np.ndarray:
    """Treat each half of a chain as a chain, so that a trend shows as disagreement."""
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
    """Return the normal scores of the ranks 1, 1.5, 2, ..., `count`, with Blom's offset."""
    levels = (np.arange(2, count + 2) / 2 - 3 / 8) / (count + 1 / 4)
    lower = np.array(list(map(statistics.NormalDist().inv_cdf, levels.tolist())))
    return np.concatenate([lower, -lower[-2::-1]])


def _rhat(chains: np.ndarray) -> np.ndarray:
    length = chains.shape[2]
    within = chains.var(2, ddof=1).mean(1)
    return np.sqrt((length - 1) / length + _variance_ratio(chains.mean(2).var(1, ddof=1), within))


def _variance_ratio(between: np.ndarray, within: np.ndarray) -> np.ndarray:
    """Divide two variances, treating as zero the rounding error that stuck chains leave."""
    return np.where(between > _ROUNDING, between, 0) / np.where(within > _ROUNDING, within, 0)


def _ess(chains: np.ndarray) -> np.ndarray:
    """Return the effective sample size, by the initial monotone sequence of Geyer (1992)."""
    total = chains.shape[1] * chains.shape[2]
    correlation = _autocorrelation(chains)
    last = max(0, (chains.shape[2] - 3) // 2)
    even = correlation[:, : 2 * last + 1 : 2]
    pairs = even + correlation[:, 1 : 2 * last + 2 : 2]
    # Sum the autocorrelations in pairs of lags, up to the first pair that is not positive.
    is_kept = np.logical_and.accumulate(pairs > 0, axis=1)
    is_kept[:, -1] = False
    stop = np.arange(len(chains)), is_kept.sum(1)
    autocorrelation_time = -1 + 2 * np.where(is_kept, np.minimum.accumulate(pairs, axis=1), 0).sum(
        1
    )
    autocorrelation_time += np.where((even[stop] > 0) | (pairs[stop] >= 0), even[stop], 0)
    return np.where(
        np.isnan(pairs[:, 0]), np.nan, total / np.maximum(autocorrelation_time, 1 / np.log10(total))
    )


def _autocorrelation(chains: np.ndarray) -> np.ndarray:
    """Return the autocorrelation at each lag, averaged over the chains.

    The variance includes that between the chains, so chains that disagree seem highly correlated.
    """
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
