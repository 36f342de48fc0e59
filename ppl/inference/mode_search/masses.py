"""The mass around each peak, by bridge sampling (Meng & Wong, 1996).

Laplace's estimate can be off by tens of nats on a mode with heavy tails, so it decides nothing.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ppl.inference.mode_search.climbs import Evaluate
from ppl.inference.mode_search.ellipse import Ellipse
from ppl.inference.mode_search.peaks import Peak
from ppl.inference.mode_search.regions import Regions
from ppl.inference.mode_search.walkers import Walkers

NEGLIGIBLE = 10.0  # nats between an upper bound of a mode's mass and a lower bound of another's
_WINDOWS, _TRANSITIONS, _LEAPFROGS = (10, 15, 30), 30, 6
LEAST_OVERLAP = 0.1  # with less, too few jumps to a mode's ellipse would be accepted
_OFTEN = 0.04  # a share of the transitions
_BRIDGE_STEPS = 24
_FEWEST_SHARED = 5  # draws where the ellipse and the density overlap
_LEAST_ERROR = 0.02


class _Glance(NamedTuple):
    """A short run that rules out the modes that are lighter by a margin. Shorter runs need more."""

    walkers: int
    transitions: int
    margin: float
    margin_per_dimension: float


_GLANCES, _GLANCE_LEAPFROGS = (_Glance(2, 5, 15.0, 1.0), _Glance(4, 16, NEGLIGIBLE, 0.25)), 2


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
    outlets: list[Peak]  # the peaks to whose regions HMC passes from this one, if it often leaves


def weigh(
    evaluate: Evaluate, peaks: Sequence[Peak], rng: np.random.Generator, budget: float = np.inf
) -> tuple[list[Peak], list[Mode]]:
    """The peaks that are not negligible, heaviest first, and if there are several, their modes.

    A small `budget` of gradients means fewer walkers, and so larger errors.
    """
    if len(peaks) < 2:
        return list(peaks), []
    regions, homes = Regions.around(peaks), list(range(len(peaks)))
    for glance in _GLANCES:
        ruled_out = _too_light(evaluate, peaks, regions, homes, glance, rng)
        homes = [home for home in homes if home not in ruled_out]
    if len(homes) == 1:
        return [peaks[homes[0]]], []
    modes = _measure(evaluate, peaks, regions, homes, rng, budget)
    floor = max(mode.log_mass - 3 * mode.error for mode in modes) - NEGLIGIBLE
    kept = [mode for mode in modes if not mode.log_mass + 3 * mode.error < floor]
    kept.sort(key=lambda mode: -mode.log_mass)
    return [mode.peak for mode in kept], kept if len(kept) > 1 else []


def measure_alone(evaluate: Evaluate, peak: Peak, rng: np.random.Generator) -> Mode:
    """The mode of a peak that has no rival."""
    return _measure(evaluate, [peak], Regions.around([peak]), [0], rng)[0]


def _measure(
    evaluate: Evaluate,
    peaks: Sequence[Peak],
    regions: Regions,
    homes: Sequence[int],
    rng: np.random.Generator,
    budget: float = np.inf,
) -> list[Mode]:
    total = min(64, budget / ((sum(_WINDOWS) + _TRANSITIONS) * (_LEAPFROGS + 1)))
    walkers = Walkers(evaluate, peaks, regions, homes, int(np.clip(total // len(homes), 4, 16)))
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
        log_mass, error, overlap = bridge(inner.reshape(_TRANSITIONS, -1), outer)
        step = float(walkers.log_steps[row])
        rates = walkers.crossings[row] / (walkers.x.shape[1] * (sum(_WINDOWS) + _TRANSITIONS))
        is_outlet = (rates >= rates.max() / 5) & (rates.sum() > _OFTEN)
        outlets = list(itertools.compress(peaks, is_outlet))
        modes.append(
            Mode(peaks[home], log_mass, error, ellipse, overlap, draws[row], step, outlets)
        )
    return modes


def _too_light(
    evaluate: Evaluate,
    peaks: Sequence[Peak],
    regions: Regions,
    homes: Sequence[int],
    glance: _Glance,
    rng: np.random.Generator,
) -> list[int]:
    """Those of the `homes` whose mass is below another's by the margin of a glance.

    The log mass is the mean log density plus the entropy. That is at most the entropy of a normal
    with the same spread, and the spread is taken to be that of the farthest draw.
    """
    dimension, guesses = len(peaks[0].x), {home: peaks[home].laplace_log_mass for home in homes}
    best = max(homes, key=guesses.__getitem__)
    margin = glance.margin + glance.margin_per_dimension * dimension
    light = [home for home in homes if guesses[home] < guesses[best] - margin]
    if not light:
        return []
    ellipse = Ellipse(peaks[best].x, peaks[best].metric, 1.0, 1000.0)
    floor = _log_mean(_log_ratios(evaluate, ellipse, regions, best, 16, rng)) - margin
    walkers = Walkers(evaluate, peaks, regions, light, glance.walkers)
    draws, values, _ = walkers.run(glance.transitions, _GLANCE_LEAPFROGS, rng)

    def most_mass(peak: Peak, draws: np.ndarray, values: np.ndarray) -> float:
        variance = max((peak.metric.whiten(draws - peak.x) ** 2).mean(1).max(), 1.0)
        entropy = peak.metric.log_volume + dimension / 2 * np.log(2 * np.pi * np.e * variance)
        return values.mean() + entropy

    runs = zip(light, draws, values, strict=True)
    return [home for home, *run in runs if most_mass(peaks[home], *run) < floor]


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


def bridge(inner: np.ndarray, outer: np.ndarray) -> tuple[float, float, float]:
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
