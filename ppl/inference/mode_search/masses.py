"""Estimating the mass around each peak by bridge sampling (Meng & Wong, 1996).

The Laplace estimate can be off by tens of nats on a mode with heavy tails, so no mode is discarded
on that estimate alone.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ppl.inference.mode_search.ellipse import Ellipse
from ppl.inference.mode_search.maximizations import Evaluate
from ppl.inference.mode_search.peaks import Peak
from ppl.inference.mode_search.regions import Regions
from ppl.inference.mode_search.walkers import Walkers

# A mode is negligible if an upper bound on its log mass is this far below a lower bound on
# another's.
NEGLIGIBLE = 10.0
_WINDOWS, _TRANSITIONS, _LEAPFROGS = (10, 15, 30), 30, 6
# With less overlap, too few proposals from a mode's Student's t would be accepted.
LEAST_OVERLAP = 0.1
_OFTEN = 0.04  # a mode is easy to leave if this share of the transitions would leave it
_BRIDGE_STEPS = 24
_FEWEST_SHARED = 5  # the fewest draws that must lie where the Student's t and the density overlap
_LEAST_ERROR = 0.02


class _Glance(NamedTuple):
    """Settings of a short run that rules out modes whose log mass is lower by a margin.

    A shorter run needs a larger margin.
    """

    walkers: int
    transitions: int
    margin: float
    margin_per_dimension: float


_GLANCES, _GLANCE_LEAPFROGS = (_Glance(2, 5, 15.0, 1.0), _Glance(4, 16, NEGLIGIBLE, 0.25)), 2


@dataclass(frozen=True, eq=False)
class Mode:
    """A peak, with the estimates from sampling its region."""

    peak: Peak
    log_mass: float
    error: float  # roughly the standard error of `log_mass`
    ellipse: Ellipse  # a Student's t fitted to the draws
    overlap: float  # between that Student's t and the density, from 0 to 1
    draws: np.ndarray
    log_step: float  # a log step size for HMC under the metric of `ellipse`
    outlets: list[Peak]  # the peaks whose regions HMC moves to, if it often leaves this one


def weigh(
    evaluate: Evaluate, peaks: Sequence[Peak], rng: np.random.Generator, budget: float = np.inf
) -> tuple[list[Peak], list[Mode]]:
    """Return the non-negligible peaks by decreasing mass, and their modes if there are several.

    A small `budget` of gradient evaluations means fewer chains, and so larger errors.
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
    """Sample and measure the mode of a peak that has no rival."""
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
        # Fitting the proposal to separate, earlier draws keeps the estimate unbiased.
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
    """Those of the peaks numbered `homes` whose log mass is below the best's by the margin.

    The log mass is the mean log density plus the entropy. The entropy is at most that of a normal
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
        entropy = peak.metric.log_det + dimension / 2 * np.log(2 * np.pi * np.e * variance)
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
    """Log ratios of the density, restricted to one region, to `ellipse`, at draws from it."""
    points = ellipse.sample(count, rng)
    ratios = evaluate(points)[0] - ellipse.log_density(points)
    return np.where(regions.of(points) == home, ratios, -np.inf)


def _log_mean(logs: np.ndarray) -> float:
    return float(np.logaddexp.reduce(logs.ravel()) - np.log(logs.size))


def bridge(inner: np.ndarray, outer: np.ndarray) -> tuple[float, float, float]:
    """Return the bridge estimate of the log mass, its standard error, and the overlap.

    Both arguments are log ratios of the density to the proposal. `inner` is at draws from the
    density, with shape (transition, chain), and `outer` is at draws from the proposal.
    """
    # Importance sampling in each direction gives an approximate upper and lower bound, between
    # which the bridge equation is solved by bisection.
    high = -_log_mean(-inner)
    low = max(_log_mean(outer), high - 1e3)
    bottom, top = min(low, high) - 1, max(low, high) + 1
    for _ in range(_BRIDGE_STEPS):
        middle = (bottom + top) / 2
        from_inner, from_outer = 1 / (1 + np.exp(inner - middle)), 1 / (1 + np.exp(middle - outer))
        bottom, top = (middle, top) if from_outer.mean() > from_inner.mean() else (bottom, middle)
    # The chains are independent of each other, but the draws within one are not.
    error = np.sqrt(sum(x.var() / x.mean() ** 2 / len(x) for x in (from_inner.mean(0), from_outer)))
    overlap = min(2 * from_inner.mean(), 1.0)
    if not overlap * inner.size > _FEWEST_SHARED:
        error = max(abs(high - low) / 2, 1)  # only the bounds are known
    return middle, float(error + _LEAST_ERROR), float(overlap)
