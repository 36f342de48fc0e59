"""Tempered SMC: reweight, resample and move, up to the posterior (Del Moral, Doucet & Jasra, 2006).

Each increase of the inverse temperature (`heat`) keeps a fixed share of the effective sample size
(Jasra et al., 2011). The moves are tuned on the particles themselves, and repeat until the
particles are decorrelated from their previous positions (Buchholz, Chopin & Jacob, 2021).
"""

from typing import Any

import numpy as np

from ppl.errors import InferenceError
from ppl.inference.smc.guard import ModeGuard
from ppl.inference.smc.mixture import LARGEST_DIMENSION, fit_normals
from ppl.inference.smc.moves import Mover, Particles
from ppl.numerics.metric_estimation import fisher_metric
from ppl.numerics.metrics import LowRankMetric

_KEPT_SHARE = 0.95  # small increases need more stages, but give a far less noisy evidence
_MOST_STAGES = 2000
_ACCEPTANCE = 0.7
_MOST_LEAPFROGS, _MOST_MOVES = 48, 30
_FURTHER_SETS = 3  # extra sets of posterior draws, which cost little next to the tempering
_JUMPS = 2  # independence proposals in each move
# The moves stop once the correlation with the previous stage is below this. The second value is for
# the final stage.
_MEMORY, _LAST_MEMORY = 0.5, 0.1
_PROGRESS = 0.02  # the moves also stop once they reduce the correlation by less than this


def _effective_share(log_weights: np.ndarray) -> float:
    weights = np.exp(log_weights - log_weights.max())
    return float(weights.mean() ** 2 / (weights**2).mean())


def next_rise(likelihoods: np.ndarray, most: float) -> float:
    """The increase in inverse temperature, at most `most`, that keeps `_KEPT_SHARE` of the ESS."""
    likelihoods = likelihoods[likelihoods > -np.inf]  # any increase gives the others zero weight
    if _effective_share(most * likelihoods) >= _KEPT_SHARE:
        return most
    low, high = -700.0, np.log(most)
    for _ in range(24):
        middle = (low + high) / 2
        is_kept = _effective_share(np.exp(middle) * likelihoods) >= _KEPT_SHARE
        low, high = (middle, high) if is_kept else (low, middle)
    return float(np.exp(low))


def resampled(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Systematic resampling (Kitagawa, 1996): each row comes within 1 of its expected count."""
    edges, count = np.cumsum(weights), len(weights)
    return np.searchsorted(edges, (np.arange(count) + rng.uniform()) / count * edges[-1], "right")


def _ranks(columns: np.ndarray) -> np.ndarray:
    """Standardised ranks, since the tails of a vague prior would sway a plain correlation."""
    ranks = np.argsort(np.argsort(columns, 0), 0) - (len(columns) - 1) / 2
    return ranks / ranks[:, :1].std()


def _features(particles: Particles) -> np.ndarray:
    """The ranks of the quantities whose correlation between stages measures mixing.

    Gradients are used because, unlike positions, they do not distinguish one mode from another. The
    log density is included because it changes slowly in a funnel, where the gradients change
    quickly.
    """
    return _ranks(np.column_stack([particles.likelihood, particles.value, particles.gradient]))


class Tempering:
    """A `Run` for the driver. Each step is a stage, with a random stream of its own."""

    total = None

    def __init__(self, mover: Mover, guard: ModeGuard, x: np.ndarray, seed: int) -> None:
        self.mover, self.guard, self.seed = mover, guard, seed
        # the log evidence's standard error, if from the guard
        self.bridge_error: float | None = None
        self.lost_modes = ""  # the guard's warning
        self.particles, self.draws = mover.at(x, 0.0), x[np.isfinite(x).all(1)]
        self.families = np.arange(len(x))  # the draw of the prior that each particle descends from
        self.metric = LowRankMetric.diagonal(np.ones(x.shape[1]))
        self.log_step = -0.25 * np.log(x.shape[1]) - 0.5
        # For each stage: the inverse temperature, the log evidence so far, the variance that the
        # stage adds to it, and the correlation with the previous stage that remained after the
        # moves.
        self.stages = np.zeros((0, 4))

    @property
    def step(self) -> int:
        return len(self.stages)

    @property
    def heat(self) -> float:
        return float(self.stages[-1, 0]) if self.step else 0.0

    @property
    def finished(self) -> bool:
        return self.heat == 1

    def status(self) -> str:
        return f"inverse temperature {self.heat:.2g}"

    def advance(self, most: int) -> None:
        if self.step == _MOST_STAGES:
            raise InferenceError(
                f"smc.fit has reached only an inverse temperature of {self.heat:.2g} in "
                f"{_MOST_STAGES:,} stages. "
                "Give the latents priors nearer to the posterior, or use mcmc.fit."
            )
        rng, likelihoods = np.random.default_rng([self.step, self.seed]), self.particles.likelihood
        rise = next_rise(likelihoods, 1 - self.heat)
        heat = 1.0 if rise == 1 - self.heat else self.heat + rise
        highest = rise * likelihoods.max()
        weights = np.exp(rise * likelihoods - highest)
        evidence = (self.stages[-1, 1] if self.step else 0) + highest + np.log(weights.mean())
        variance = weights.var() / weights.mean() ** 2 / len(weights)
        with np.errstate(all="ignore"):
            parents = resampled(weights, rng)
            self.particles = self.mover.at(self.particles.x[parents], heat)
            self.families = self.families[parents]
            memory = self._mix(heat, rng)
            if heat == 1:
                evidence = self._review_modes(evidence, rng)
            self.draws = self.particles.x
            for _ in range(_FURTHER_SETS if heat == 1 else 0):
                self._mix(heat, rng)
                self.draws = np.vstack([self.draws, self.particles.x])
        self.stages = np.vstack([self.stages, [heat, evidence, variance, memory]])

    def _review_modes(self, evidence: float, rng: np.random.Generator) -> float:
        """Let the guard restore any lost modes. Returns the log evidence with them."""
        outcome = self.guard.review(self.particles, evidence, rng)
        self.particles, self.lost_modes = outcome.particles or self.particles, outcome.flaw
        if outcome.evidence:
            evidence, self.bridge_error = outcome.evidence
        return evidence

    def _mix(self, heat: float, rng: np.random.Generator) -> float:
        """Move the particles. Returns their highest correlation with where they were."""
        size, dimension = self.particles.x.shape
        self.metric = fisher_metric(self.particles.x, self.particles.gradient, self.metric)
        before, memories = _features(self.particles), [np.inf, np.inf]
        # Each half proposes from a fit to the other, as a fit to itself would bias the evidence.
        halves = np.array_split(self.particles.x, 2)[::-1] if dimension <= LARGEST_DIMENSION else []
        proposals = [fit_normals(half, rng) for half in halves]
        chance = np.sqrt(2 * np.log(dimension + 1) / size)
        enough = (_LAST_MEMORY if heat == 1 else _MEMORY) + chance
        while memories[-1] > enough and len(memories) < _MOST_MOVES:
            acceptance = self._glide(heat, rng)
            for _ in range(_JUMPS if proposals else 0):
                self.particles = self.mover.jump(self.particles, heat, proposals, rng)
            memories.append(float((before * _features(self.particles)).mean(0).max()))
            if acceptance > 0.5 and memories[-3] - memories[-1] < _PROGRESS:
                break
        return memories[-1]

    def _glide(self, heat: float, rng: np.random.Generator) -> float:
        step, size = np.exp(self.log_step), len(self.particles.x)
        count = int(np.clip(np.ceil(2.5 / step), 1, _MOST_LEAPFROGS))
        # Random step sizes vary the trajectory lengths, and suit both narrow and wide modes.
        steps = step * np.where(rng.random(size) < 0.1, 0.1, 1) * rng.uniform(0.2, 1.2, size)
        moved, acceptance = self.mover.glide(self.particles, heat, self.metric, steps, count, rng)
        self.log_step = min(self.log_step + 2 * (acceptance - _ACCEPTANCE), 0.3)
        self.particles = moved
        return acceptance

    def effective_sizes(self) -> np.ndarray:
        """The effective sample size of the final draws in each coordinate.

        It comes from the variance between families, which are the descendants of one prior draw.
        Families are nearly independent, however poorly the moves mix (Chan & Lai, 2013).
        """
        ranks, size = _ranks(self.draws), len(self.families)
        totals = np.zeros((size, ranks.shape[1]))
        np.add.at(totals, self.families, ranks.reshape(-1, *totals.shape).mean(0) / size)
        apart = 1 - ((np.bincount(self.families) / size) ** 2).sum()
        return apart / ((totals**2).sum(0) + 1e-300)

    def state(self) -> dict[str, Any]:
        parts = {"particles": self.particles._asdict(), "metric": vars(self.metric)}
        counts = {"log_step": self.log_step, "evaluations": self.mover.evaluations}
        verdict = {"bridge_error": self.bridge_error, "lost_modes": self.lost_modes}
        return {
            **parts,
            **counts,
            **verdict,
            "stages": self.stages,
            "draws": self.draws,
            "families": self.families,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.particles, self.metric = (
            Particles(**state["particles"]),
            LowRankMetric(**state["metric"]),
        )
        self.log_step, self.stages = state["log_step"], state["stages"]
        self.mover.evaluations, self.draws = state["evaluations"], state["draws"]
        self.families = state.get("families", self.families)
        self.bridge_error, self.lost_modes = state.get("bridge_error"), state.get("lost_modes", "")
