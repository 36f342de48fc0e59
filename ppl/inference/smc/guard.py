"""Recovering modes that the particles lost, or never reached, early in the tempering.

Once the particles reach the posterior, its modes are searched for by maximizing. Independence
proposals from a mixture that is fitted to the modes then restore their weights, and bridge sampling
with that mixture gives the evidence.
"""

from dataclasses import dataclass

import numpy as np

from ppl.inference.core.starts import Starts
from ppl.inference.core.target import Target
from ppl.inference.mode_search import Modes, find_modes
from ppl.inference.mode_search.comparing import differing_sites, percent
from ppl.inference.mode_search.copies import LabelCopies
from ppl.inference.mode_search.ellipse import Ellipses
from ppl.inference.mode_search.layout import Layout
from ppl.inference.mode_search.masses import LEAST_OVERLAP, Mode, bridge, measure_alone
from ppl.inference.smc.moves import Mover, Particles
from ppl.runtime.precision import float_type

_SCOUTS = 24  # particles that serve as starts for the mode search
_ROWS = 32  # points in each call, fixed so that the search compiles once
_MOST_SWEEPS = 100
# The tolerated share of particles that cannot jump, and of mass that is missed.
_MOST_STUCK, _MOST_LOST = 0.02, 0.1
_GROUPS = 10  # the particles are split into groups for the standard error of the evidence


@dataclass(frozen=True)
class Outcome:
    """New particles with their log evidence and its error, or a warning (`flaw`), or neither."""

    particles: Particles | None = None
    evidence: tuple[float, float] | None = None
    flaw: str = ""


class ModeGuard:
    """Checks the final particles for lost modes. `prior_draws` are the initial particles."""

    def __init__(self, target: Target, mover: Mover, prior_draws: np.ndarray) -> None:
        self.target, self.mover, self.starts = target, mover, Starts(target)
        self.prior_draws = prior_draws[np.isfinite(prior_draws).all(1)]

    def review(
        self, particles: Particles, log_evidence: float, rng: np.random.Generator
    ) -> Outcome:
        """Compare the final particles and their evidence with the modes that a search finds."""
        scouts = rng.permutation(particles.x)[:_SCOUTS]
        is_copy = LabelCopies(self.target)
        layout = Layout.of(self.target.problem, self.target.space.slices)
        modes = find_modes(self._evaluate, self._disperse, rng, scouts, is_copy, layout)
        strays = [peak for peak in modes.reached if peak and peak not in modes.peaks]
        if modes.best is None or not (modes.rivals or strays):
            return Outcome()
        weighed = modes.rivals or [measure_alone(self._evaluate, modes.best, rng)]
        outcome = None if modes.has_copies else self._reweigh(particles, log_evidence, weighed, rng)
        if outcome:
            return outcome
        lost = _lost_share(modes, weighed, particles.x, log_evidence)
        if lost < _MOST_LOST:
            return Outcome()
        sites = differing_sites(self.target.space.slices, modes.best, modes.peaks[1:] or strays)
        return Outcome(
            flaw=f"The posterior has separate modes, which differ in {sites}, and the particles of "
            f"smc.fit miss {percent(lost)} of the mass, as does the evidence. Constrain the model "
            "so that it has one mode."
        )

    def _reweigh(
        self, particles: Particles, log_evidence: float, modes: list[Mode], rng: np.random.Generator
    ) -> Outcome | None:
        """Jump until the particles have mixed between the modes. None if too many cannot jump."""
        masses, errors = np.array([(mode.log_mass, mode.error) for mode in modes]).T
        shares = np.exp(masses - np.logaddexp.reduce(masses))
        is_poor = np.array([mode.overlap < LEAST_OVERLAP for mode in modes])
        if (shares * np.exp(errors)) @ is_poor > _MOST_STUCK:
            return None
        proposal = Ellipses([mode.ellipse for mode in modes], shares)
        if log_evidence < masses.max() + np.log(_MOST_STUCK):
            # All that the particles found is negligible, and the proposal may not reach them.
            particles = self.mover.at(proposal.sample(len(particles.x), rng), 1.0)
        jumps = np.zeros(len(particles.x))
        for _ in range(_MOST_SWEEPS):
            before, particles = particles, self.mover.jump(particles, 1.0, [proposal], rng)
            jumps += (particles.x != before.x).any(1)
            if np.mean(jumps < 3) < _MOST_STUCK / 4:
                break
        if np.mean(jumps == 0) > _MOST_STUCK or not particles.value.min() > -np.inf:
            return None  # they may lie in a mode that the search missed
        offers = self.mover.at(proposal.sample(len(jumps), rng), 1.0)
        inner, outer = (x.value - proposal.log_density(x.x) for x in (particles, offers))
        usable = len(inner) - len(inner) % _GROUPS
        log_mass, error, _ = bridge(inner[:usable].reshape(-1, _GROUPS), outer[:usable])
        return Outcome(particles, (log_mass, error))

    def _evaluate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        padded = np.resize(points, (len(points) + -len(points) % _ROWS, points.shape[1]))
        parts = [self.mover.at(rows, 1.0) for rows in np.split(padded, len(padded) // _ROWS)]
        values, gradients = (
            np.hstack([x.value for x in parts]),
            np.vstack([x.gradient for x in parts]),
        )
        return values[: len(points)], gradients[: len(points)].astype(float_type())

    def _disperse(self, count: int, rng: np.random.Generator, tied: bool = False) -> np.ndarray:
        if tied:
            return self.starts.disperse(count, rng, tied)
        return self.prior_draws[rng.integers(len(self.prior_draws), size=count)]


def _lost_share(modes: Modes, weighed: list[Mode], x: np.ndarray, log_evidence: float) -> float:
    """The share of the posterior mass that is missing from modes with too few particles."""
    masses, errors = np.array([(mode.log_mass, mode.error) for mode in weighed]).T
    if modes.has_copies or modes.regions is None:
        # The regions cannot assign particles to modes here, so use the modes that were reached by
        # maximizing from some of the particles.
        homes = [peak for peak in modes.reached if peak]
        is_lost = np.array([mode.peak not in homes for mode in weighed])
        shares = np.exp(masses - np.logaddexp.reduce(masses))
        lost = float(shares @ is_lost)
        return lost if (1 - lost) ** len(homes) < 0.02 else 0.0
    given = np.bincount(modes.regions.of(x), minlength=len(weighed)) / len(x)
    due = np.exp(np.minimum(masses - log_evidence, 100))
    # For a mode that has particles, use a lower bound on its mass.
    missing = np.maximum(due * np.exp(-2 * errors * (given > 0)) - given, 0).sum()
    return float(missing / (1 + missing))
