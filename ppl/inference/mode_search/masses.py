"""The mass around each peak, by bridge sampling (Meng & Wong, 1996).

Laplace's estimate can be off by tens of nats on a mode with heavy tails, so it decides nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ppl.inference.mode_search.climbs import Evaluate
from ppl.inference.mode_search.ellipse import Ellipse
from ppl.inference.mode_search.peaks import Peak
from ppl.inference.mode_search.regions import Regions
from ppl.inference.mode_search.walkers import Walkers

NEGLIGIBLE = 10.0  # nats between an upper bound of a mode's mass and a lower bound of another's
_GLANCE_WALKERS, _GLANCE_TRANSITIONS, _GLANCE_LEAPFROGS = 2, 6, 2
_WINDOWS, _TRANSITIONS, _LEAPFROGS = (10, 15, 30), 30, 6
_BRIDGE_STEPS = 24
_FEWEST_SHARED = 5  # draws where the ellipse and the density overlap
_LEAST_ERROR = 0.02


@dataclass(frozen=True, eq=False)
class Mode:
    """A peak, with what sampling its region showed."""

    peak: Peak
    log_mass: float
    error: float  # of the log mass: about a standard error
    ellipse: Ellipse  # fitted to the draws
    overlap: float  # of the ellipse and the density, from 0 to 1
    draws: np.ndarray
    log_step: float  # that suits HMC under the ellipse's metric


def weigh(evaluate: Evaluate, peaks: Sequence[Peak], rng: np.random.Generator) -> list[Mode] | Peak:
    """The modes that are not negligible, heaviest first, or the peak if a glance leaves one."""
    regions = Regions.around(peaks)
    homes = _after_a_glance(evaluate, peaks, regions, rng)
    if len(homes) == 1:
        return peaks[homes[0]]
    walkers = Walkers(evaluate, peaks, regions, homes, int(np.clip(64 // len(homes), 4, 16)))
    for length in _WINDOWS:
        earlier, _, gradients = walkers.run(length, _LEAPFROGS, rng)
        walkers.adapt(earlier, gradients)
    draws, values, _ = walkers.run(_TRANSITIONS, _LEAPFROGS, rng)
    modes = []
    for row, home in enumerate(homes):
        # Fitting to earlier draws than those that are weighed keeps the estimate unbiased.
        ellipse = Ellipse.fitted(earlier[row].mean(0), walkers.metrics[row], earlier[row])
        inner = values[row] - ellipse.log_density(draws[row])
        outer = _log_ratios(evaluate, ellipse, regions, home, len(inner), rng)
        log_mass, error, overlap = _bridge(inner.reshape(_TRANSITIONS, -1), outer)
        step = float(walkers.log_steps[row])
        modes.append(Mode(peaks[home], log_mass, error, ellipse, overlap, draws[row], step))
    floor = max(mode.log_mass - 3 * mode.error for mode in modes) - NEGLIGIBLE
    kept = [mode for mode in modes if mode.log_mass + 3 * mode.error > floor]
    return sorted(kept, key=lambda mode: -mode.log_mass)


def _after_a_glance(
    evaluate: Evaluate, peaks: Sequence[Peak], regions: Regions, rng: np.random.Generator
) -> list[int]:
    """The peaks that remain once a very short run has ruled out those that are far too light.

    The log mass is the mean log density plus the entropy, which is at most that of a normal with
    the same spread. The margin allows for a mode many times wider than so short a run shows.
    """
    dimension = len(peaks[0].x)
    best = int(np.argmax([peak.laplace_log_mass for peak in peaks]))
    margin = 3 * NEGLIGIBLE + 2 * dimension
    light = [
        number
        for number, peak in enumerate(peaks)
        if peak.laplace_log_mass < peaks[best].laplace_log_mass - margin
    ]
    if not light:
        return list(range(len(peaks)))
    ellipse = Ellipse(peaks[best].x, peaks[best].metric, 1.0, 1000.0)
    floor = _log_mean(_log_ratios(evaluate, ellipse, regions, best, 32, rng)) - margin
    walkers = Walkers(evaluate, peaks, regions, light, _GLANCE_WALKERS)
    draws, values, _ = walkers.run(_GLANCE_TRANSITIONS, _GLANCE_LEAPFROGS, rng)
    ruled_out = set()
    for row, number in enumerate(light):
        peak = peaks[number]
        variance = max((peak.metric.whiten(draws[row] - peak.x) ** 2).mean(1).max(), 1.0)
        entropy = peak.metric.log_volume + dimension / 2 * np.log(2 * np.pi * np.e * variance)
        if values[row].mean() + entropy < floor:
            ruled_out.add(number)
    return [number for number in range(len(peaks)) if number not in ruled_out]


def _log_ratios(
    evaluate: Evaluate,
    ellipse: Ellipse,
    regions: Regions,
    home: int,
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Of the density within one region to the ellipse's, at draws from the ellipse."""
    points = ellipse.sample(count, rng)
    ratios = evaluate(points)[0] - ellipse.log_density(points)
    return np.where(regions.of(points) == home, ratios, -np.inf)


def _log_mean(logs: np.ndarray) -> float:
    return float(np.logaddexp.reduce(logs.ravel()) - np.log(logs.size))


def _bridge(inner: np.ndarray, outer: np.ndarray) -> tuple[float, float, float]:
    """The log mass, its error and the overlap, from the log ratios of the density to the ellipse.

    `inner`, (transition, walker), is at draws of the density, and `outer` at draws of the ellipse.
    """
    # Importance sampling from either side gives a bound that is seldom far on the wrong side.
    high = -_log_mean(-inner)
    low = max(_log_mean(outer), high - 1e3)
    bottom, top = min(low, high) - 1, max(low, high) + 1
    for _ in range(_BRIDGE_STEPS):
        middle = (bottom + top) / 2
        from_inner, from_outer = 1 / (1 + np.exp(inner - middle)), 1 / (1 + np.exp(middle - outer))
        bottom, top = (middle, top) if from_outer.mean() > from_inner.mean() else (bottom, middle)
    # Only the walkers are independent of each other, not their draws.
    error = np.sqrt(sum(x.var() / x.mean() ** 2 / len(x) for x in (from_inner.mean(0), from_outer)))
    overlap = min(2 * from_inner.mean(), 1.0)
    if not overlap * inner.size > _FEWEST_SHARED:
        error = max(abs(high - low) / 2, 1)  # only the bounds are known
    return middle, float(error + _LEAST_ERROR), float(overlap)
