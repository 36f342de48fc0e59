"""Estimating the mass around each local maximum by bridge sampling (Meng & Wong, 1996).

The Laplace estimate can be off by tens of nats on a mode with heavy tails, so no mode is discarded
on that estimate alone.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ppl.inference.mode_search.maxima import LocalMaximum
from ppl.inference.mode_search.region_chains import RegionChains
from ppl.inference.mode_search.regions import Regions
from ppl.inference.mode_search.student_t import MultivariateT
from ppl.numerics.evaluation import Evaluate

# A mode is negligible if an upper bound on its log mass is this far below a lower bound on
# another's.
NEGLIGIBLE = 10.0
# With less overlap, too few proposals from a mode's Student's t would be accepted.
LEAST_OVERLAP = 0.1
_WARMUP_WINDOWS, _TRANSITIONS, _LEAPFROGS = (10, 15, 30), 30, 6
_ALL_TRANSITIONS = sum(_WARMUP_WINDOWS) + _TRANSITIONS
_FREQUENT_CROSSING = 0.04  # a mode is easy to leave if this share of the transitions would leave it
_BRIDGE_STEPS = 24
_FEWEST_SHARED = 5  # the fewest draws that must lie where the Student's t and the density overlap
_LEAST_ERROR = 0.02


class _PilotRun(NamedTuple):
    """Settings of a short run that rules out modes whose log mass is lower by a margin.

    A shorter run needs a larger margin.
    """

    chains: int
    transitions: int
    margin: float
    margin_per_dimension: float


_PILOT_RUNS = _PilotRun(2, 5, 15.0, 1.0), _PilotRun(4, 16, NEGLIGIBLE, 0.25)
_PILOT_LEAPFROGS = 2


@dataclass(frozen=True, eq=False)
class Mode:
    """A local maximum, with the estimates from sampling its region."""

    maximum: LocalMaximum
    log_mass: float
    error: float  # roughly the standard error of `log_mass`
    ellipse: MultivariateT  # fitted to the draws
    overlap: float  # between that Student's t and the density, from 0 to 1
    draws: np.ndarray
    log_step: float  # a log step size for HMC under the metric of the Student's t
    neighbours: list[
        LocalMaximum
    ]  # the maxima whose regions HMC moves to, if it often leaves this one


def estimate_masses(
    evaluate: Evaluate,
    maxima: Sequence[LocalMaximum],
    rng: np.random.Generator,
    budget: float = np.inf,
) -> tuple[list[LocalMaximum], list[Mode]]:
    """Return the non-negligible maxima by decreasing mass, and their modes if there are several.

    A small `budget` of gradient evaluations means fewer chains, and so larger errors.
    """
    if len(maxima) < 2:
        return list(maxima), []
    regions, remaining = Regions.around(maxima), list(range(len(maxima)))
    for pilot in _PILOT_RUNS:
        ruled_out = _clearly_negligible(evaluate, maxima, regions, remaining, pilot, rng)
        remaining = [number for number in remaining if number not in ruled_out]
    if len(remaining) == 1:
        return [maxima[remaining[0]]], []
    modes = _sample_modes(evaluate, maxima, regions, remaining, rng, budget)
    floor = max(mode.log_mass - 3 * mode.error for mode in modes) - NEGLIGIBLE
    kept = [mode for mode in modes if not mode.log_mass + 3 * mode.error < floor]
    kept.sort(key=lambda mode: -mode.log_mass)
    return [mode.maximum for mode in kept], kept if len(kept) > 1 else []


def sample_only_mode(evaluate: Evaluate, maximum: LocalMaximum, rng: np.random.Generator) -> Mode:
    """Sample the only mode of a density, and estimate its mass."""
    return _sample_modes(evaluate, [maximum], Regions.around([maximum]), [0], rng)[0]


def _sample_modes(
    evaluate: Evaluate,
    maxima: Sequence[LocalMaximum],
    regions: Regions,
    chosen: Sequence[int],
    rng: np.random.Generator,
    budget: float = np.inf,
) -> list[Mode]:
    """Sample the regions numbered `chosen`, and estimate the mass of each."""
    affordable = min(64, budget / (_ALL_TRANSITIONS * (_LEAPFROGS + 1)))
    count = int(np.clip(affordable // len(chosen), 4, 16))
    chains = RegionChains(evaluate, maxima, regions, chosen, count)
    for length in _WARMUP_WINDOWS:
        warmup = chains.run(length, _LEAPFROGS, rng)
        chains.adapt_metrics(warmup)
    draws, values, _ = chains.run(_TRANSITIONS, _LEAPFROGS, rng)
    modes = []
    for row, number in enumerate(chosen):
        # Fitting the proposal to separate, earlier draws keeps the estimate unbiased.
        earlier = warmup.positions[row]
        proposal = MultivariateT.fitted(earlier.mean(0), chains.metrics[row], earlier)
        at_draws = values[row] - proposal.log_density(draws[row])
        at_proposals = _log_ratios(evaluate, proposal, regions, number, len(at_draws), rng)
        log_mass, error, overlap = bridge(at_draws.reshape(_TRANSITIONS, -1), at_proposals)
        rates = chains.crossings[row] / (count * _ALL_TRANSITIONS)
        is_neighbour = (rates >= rates.max() / 5) & (rates.sum() > _FREQUENT_CROSSING)
        neighbours = list(itertools.compress(maxima, is_neighbour))
        step = float(chains.log_steps[row])
        modes.append(
            Mode(maxima[number], log_mass, error, proposal, overlap, draws[row], step, neighbours)
        )
    return modes


def _clearly_negligible(
    evaluate: Evaluate,
    maxima: Sequence[LocalMaximum],
    regions: Regions,
    chosen: Sequence[int],
    pilot: _PilotRun,
    rng: np.random.Generator,
) -> list[int]:
    """Those of the regions numbered `chosen` whose log mass is below the best's by the margin."""
    guesses = {number: maxima[number].laplace_log_mass for number in chosen}
    best = max(chosen, key=guesses.__getitem__)
    margin = pilot.margin + pilot.margin_per_dimension * len(maxima[0].x)
    suspects = [number for number in chosen if guesses[number] < guesses[best] - margin]
    if not suspects:
        return []
    proposal = MultivariateT(maxima[best].x, maxima[best].metric, 1.0, 1000.0)
    floor = _log_mean(_log_ratios(evaluate, proposal, regions, best, 16, rng)) - margin
    chains = RegionChains(evaluate, maxima, regions, suspects, pilot.chains)
    draws, values, _ = chains.run(pilot.transitions, _PILOT_LEAPFROGS, rng)
    runs = zip(suspects, draws, values, strict=True)
    return [number for number, *run in runs if _log_mass_bound(maxima[number], *run) < floor]


def _log_mass_bound(maximum: LocalMaximum, draws: np.ndarray, values: np.ndarray) -> float:
    """A rough upper bound on a mode's log mass, from a few draws and their log densities.

    The log mass is the mean log density plus the entropy. The entropy is at most that of a normal
    with the same spread, and the spread is taken to be that of the farthest draw.
    """
    variance = max((maximum.metric.whiten(draws - maximum.x) ** 2).mean(1).max(), 1.0)
    entropy = maximum.metric.log_det + len(maximum.x) / 2 * np.log(2 * np.pi * np.e * variance)
    return values.mean() + entropy


def _log_ratios(
    evaluate: Evaluate,
    proposal: MultivariateT,
    regions: Regions,
    region: int,
    count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Log ratios of the density, restricted to one region, to `proposal`, at draws from it."""
    points = proposal.sample(count, rng)
    ratios = evaluate(points)[0] - proposal.log_density(points)
    return np.where(regions.of(points) == region, ratios, -np.inf)


def _log_mean(logs: np.ndarray) -> float:
    return float(np.logaddexp.reduce(logs.ravel()) - np.log(logs.size))


def bridge(at_draws: np.ndarray, at_proposals: np.ndarray) -> tuple[float, float, float]:
    """Return the bridge estimate of the log mass, its standard error, and the overlap.

    Args:
        at_draws: Log ratios of the density to the proposal, at draws from the density. The shape is
            (transition, chain).
        at_proposals: The same ratios, at draws from the proposal.
    """
    # Importance sampling in each direction gives an approximate upper and lower bound, between
    # which the bridge equation is solved by bisection.
    high = -_log_mean(-at_draws)
    low = max(_log_mean(at_proposals), high - 1e3)
    bottom, top = min(low, high) - 1, max(low, high) + 1
    for _ in range(_BRIDGE_STEPS):
        middle = (bottom + top) / 2
        draw_terms = 1 / (1 + np.exp(at_draws - middle))
        proposal_terms = 1 / (1 + np.exp(middle - at_proposals))
        is_too_low = proposal_terms.mean() > draw_terms.mean()
        bottom, top = (middle, top) if is_too_low else (bottom, middle)
    # The chains are independent of each other, but the draws within one are not.
    independent = draw_terms.mean(0), proposal_terms
    error = np.sqrt(sum(x.var() / x.mean() ** 2 / len(x) for x in independent))
    overlap = min(2 * draw_terms.mean(), 1.0)
    if not overlap * at_draws.size > _FEWEST_SHARED:
        error = max(abs(high - low) / 2, 1)  # only the bounds are known
    return middle, float(error + _LEAST_ERROR), float(overlap)
