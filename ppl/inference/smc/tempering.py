"""Tempered SMC: reweight, resample and move, up to the posterior (Del Moral, Doucet & Jasra, 2006).

Each increase of the inverse temperature (`beta`) keeps a fixed share of the effective sample size
(Jasra et al., 2011). The moves are tuned on the particles themselves, and repeat until the
particles are decorrelated from their previous positions (Buchholz, Chopin & Jacob, 2021).
"""

from typing import NamedTuple

import numpy as np

from ppl.errors import InferenceError
from ppl.inference.smc.lost_modes import ModeRecovery
from ppl.inference.smc.moves import Mover, Particles
from ppl.inference.smc.proposals import LARGEST_DIMENSION, fit_normal_mixture
from ppl.numerics.metric_estimation import fisher_metric
from ppl.numerics.metrics import LowRankMetric
from ppl.numerics.resampling import systematic_resample
from ppl.runtime.types import PyTree

_ESS_FRACTION = 0.95  # small increases need more stages, but give a far less noisy evidence
_MOST_STAGES = 2000
_TARGET_ACCEPTANCE = 0.7
_MOST_LEAPFROGS, _MOST_MOVES = 48, 30
_FURTHER_SETS = 3  # extra sets of posterior draws, which cost little next to the tempering
_INDEPENDENCE_MOVES = 2  # independence proposals in each move
# The moves stop once the correlation with the previous stage is below this. The second value is for
# the final stage.
_CORRELATION, _FINAL_CORRELATION = 0.5, 0.1
_LEAST_PROGRESS = 0.02  # the moves also stop once they reduce the correlation by less than this
STUCK_CORRELATION = 0.9  # above which the particles count as having stopped moving
_PLAIN_FIELDS = ("log_step_size", "draws", "families", "bridge_error", "mode_warning")


def _ess_fraction(log_weights: np.ndarray) -> float:
    weights = np.exp(log_weights - log_weights.max())
    return float(weights.mean() ** 2 / (weights**2).mean())


def next_increment(log_likelihoods: np.ndarray, most: float) -> float:
    """The increase in `beta`, at most `most`, that keeps `_ESS_FRACTION` of the ESS."""
    # Any increase gives zero weight to a particle whose likelihood is zero.
    log_likelihoods = log_likelihoods[log_likelihoods > -np.inf]
    if _ess_fraction(most * log_likelihoods) >= _ESS_FRACTION:
        return most
    low, high = -700.0, np.log(most)
    for _ in range(24):
        middle = (low + high) / 2
        is_kept = _ess_fraction(np.exp(middle) * log_likelihoods) >= _ESS_FRACTION
        low, high = (middle, high) if is_kept else (low, middle)
    return float(np.exp(low))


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
    return _ranks(
        np.column_stack([particles.log_likelihood, particles.log_density, particles.gradient])
    )


class Stage(NamedTuple):
    """The record of one stage of the tempering."""

    beta: float
    log_evidence: float  # of the tempered density at `beta`
    variance: float  # what the stage's weights add to the variance of the log evidence
    correlation: float  # with the previous stage, after the moves


class Tempering:
    """The particles on their way to the posterior. Each stage has a random stream of its own."""

    total = None

    def __init__(self, mover: Mover, recovery: ModeRecovery, x: np.ndarray, seed: int) -> None:
        self.mover, self.recovery, self.seed = mover, recovery, seed
        self.bridge_error: float | None = None  # of the log evidence, if bridge sampling gave it
        self.mode_warning: str | None = None
        self.particles, self.draws = mover.at(x, 0.0), x[np.isfinite(x).all(1)]
        self.families = np.arange(len(x))  # the draw of the prior that each particle descends from
        self.metric = LowRankMetric.diagonal(np.ones(x.shape[1]))
        self.log_step_size = -0.25 * np.log(x.shape[1]) - 0.5
        self.stages: list[Stage] = []

    @property
    def step(self) -> int:
        return len(self.stages)

    @property
    def beta(self) -> float:
        return float(self.stages[-1].beta) if self.step else 0.0

    @property
    def finished(self) -> bool:
        return self.beta == 1

    def status(self) -> str:
        return f"inverse temperature {self.beta:.2g}"

    def advance(self, most: int) -> None:
        if self.step == _MOST_STAGES:
            raise InferenceError(
                f"smc.fit has reached only an inverse temperature of {self.beta:.2g} in "
                f"{_MOST_STAGES:,} stages. "
                "Give the latents priors nearer to the posterior, or use mcmc.fit."
            )
        rng = np.random.default_rng([self.step, self.seed])
        log_likelihoods = self.particles.log_likelihood
        increment = next_increment(log_likelihoods, 1 - self.beta)
        beta = 1.0 if increment == 1 - self.beta else self.beta + increment
        highest = increment * log_likelihoods.max()
        weights = np.exp(increment * log_likelihoods - highest)
        log_evidence = (
            (self.stages[-1].log_evidence if self.step else 0) + highest + np.log(weights.mean())
        )
        variance = weights.var() / weights.mean() ** 2 / len(weights)
        with np.errstate(all="ignore"):
            parents = systematic_resample(weights, len(weights), rng)
            self.particles = self.mover.at(self.particles.x[parents], beta)
            self.families = self.families[parents]
            correlation = self._mix(beta, rng)
            if beta == 1:
                log_evidence = self._recover_modes(log_evidence, rng)
            self.draws = self.particles.x
            for _ in range(_FURTHER_SETS if beta == 1 else 0):
                self._mix(beta, rng)
                self.draws = np.vstack([self.draws, self.particles.x])
        self.stages.append(Stage(beta, log_evidence, variance, correlation))

    def _recover_modes(self, log_evidence: float, rng: np.random.Generator) -> float:
        """Restore any lost modes, and return the log evidence that includes them."""
        review = self.recovery.review(self.particles, log_evidence, rng)
        self.particles, self.mode_warning = review.particles or self.particles, review.warning
        self.bridge_error = review.error
        return log_evidence if review.log_evidence is None else review.log_evidence

    def _mix(self, beta: float, rng: np.random.Generator) -> float:
        """Move the particles, and return the largest correlation with their previous features."""
        size, dimension = self.particles.x.shape
        self.metric = fisher_metric(self.particles.x, self.particles.gradient, self.metric)
        before, correlations = _features(self.particles), [np.inf, np.inf]
        # Each half proposes from a fit to the other, as a fit to itself would bias the evidence.
        halves = np.array_split(self.particles.x, 2)[::-1] if dimension <= LARGEST_DIMENSION else []
        proposals = [fit_normal_mixture(half, rng) for half in halves]
        noise_level = np.sqrt(2 * np.log(dimension + 1) / size)
        threshold = (_FINAL_CORRELATION if beta == 1 else _CORRELATION) + noise_level
        while correlations[-1] > threshold and len(correlations) < _MOST_MOVES:
            acceptance = self._hmc_move(beta, rng)
            for _ in range(_INDEPENDENCE_MOVES if proposals else 0):
                self.particles = self.mover.independence_move(self.particles, beta, proposals, rng)
            correlations.append(float((before * _features(self.particles)).mean(0).max()))
            if acceptance > 0.5 and correlations[-3] - correlations[-1] < _LEAST_PROGRESS:
                break
        return correlations[-1]

    def _hmc_move(self, beta: float, rng: np.random.Generator) -> float:
        """Make one HMC move, adapt the step size, and return the mean acceptance probability."""
        step, size = np.exp(self.log_step_size), len(self.particles.x)
        count = int(np.clip(np.ceil(2.5 / step), 1, _MOST_LEAPFROGS))
        # Random step sizes vary the trajectory lengths, and suit both narrow and wide modes.
        steps = step * np.where(rng.random(size) < 0.1, 0.1, 1) * rng.uniform(0.2, 1.2, size)
        moved, acceptance = self.mover.hmc_move(
            self.particles, beta, self.metric, steps, count, rng
        )
        self.log_step_size = min(self.log_step_size + 2 * (acceptance - _TARGET_ACCEPTANCE), 0.3)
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
        unrelated_share = 1 - ((np.bincount(self.families) / size) ** 2).sum()
        return unrelated_share / ((totals**2).sum(0) + 1e-300)

    def log_evidence_error(self) -> float:
        """The standard error, treating the weights of successive stages as an AR(1) process."""
        if self.bridge_error is not None:
            return self.bridge_error
        variances = np.array([stage.variance for stage in self.stages])
        correlations = np.clip([stage.correlation for stage in self.stages], 0, STUCK_CORRELATION)
        return float(np.sqrt(np.sum(variances * (1 + correlations) / (1 - correlations))))

    def state(self) -> PyTree:
        return {
            "particles": self.particles._asdict(),
            "metric": vars(self.metric),
            "stages": np.array(self.stages),
            "evaluations": self.mover.evaluations,
            **{name: getattr(self, name) for name in _PLAIN_FIELDS},
        }

    def restore(self, state: PyTree) -> None:
        self.particles = Particles(**state["particles"])
        self.metric = LowRankMetric(**state["metric"])
        self.stages = [Stage(*row) for row in state["stages"]]
        self.mover.evaluations = state["evaluations"]
        vars(self).update({name: state[name] for name in _PLAIN_FIELDS})
