"""Sequential approximate Bayesian computation (ABC).

Each generation proposes near the simulations that came closest to the observation (Beaumont et al.,
2009), with local covariances (Filippi et al., 2013). Simulations from all generations are used,
weighted against the mixture of all the proposals (Cornuet et al., 2012). A regression adjustment
then reduces the bias from the nonzero tolerance (Beaumont, Zhang and Balding, 2002).
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

from ppl.inference.sbi.base import SimulationRun
from ppl.inference.sbi.regression import regress
from ppl.inference.sbi.simulations import BLOCKS, Batch, Simulations, concatenated
from ppl.numerics.resampling import systematic_resample
from ppl.results.posteriors.base import REFERENCE_DRAWS
from ppl.results.posteriors.scaling import EXTRAPOLATION_WARNING, Scaling, examples_of, is_unlike
from ppl.results.posteriors.simulated import Simulated
from ppl.runtime.types import PyTree
from ppl.tracing.problem import Problem

_BLOCKS_PER_GENERATION = 5
_PRIOR_SHARE = 0.1  # of each generation is drawn from the prior, which bounds the weights
_COMPONENTS = 200
_MOST_PROPOSED = 30  # With more coordinates, a mixture of normals is no better than the prior.
_MOST_NEIGHBOURS = 2000
_LARGEST_CHANGE = (
    0.5  # posterior sds by which a mean or an sd may differ from that at zero tolerance
)
_MARGIN = 2.0  # standard errors of that change


def proposed_latents(problem: Problem) -> list[str]:
    """List the latents to propose: the smallest with a density. Others come from their priors."""
    sites = [
        site
        for site in sorted(problem.latents.values(), key=lambda site: site.size)
        if not (site.discrete or site.simulated or site.is_point_mass)
    ]
    totals = np.cumsum([site.size for site in sites])
    return [site.name for site, total in zip(sites, totals, strict=True) if total <= _MOST_PROPOSED]


class Proposal(NamedTuple):
    """A mixture of normals with equal weights."""

    centres: np.ndarray
    cholesky_factors: np.ndarray

    @classmethod
    def around(cls, points: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> Self:
        centres = points[systematic_resample(weights, _COMPONENTS, rng)]
        pool = points[:_MOST_NEIGHBOURS]
        sd, dimension = np.maximum(pool.std(0), 1e-12), points.shape[1]
        count = max(len(pool) // 10, 20 * dimension)
        nearest = cdist(centres / sd, pool / sd).argsort(1)[:, :count]
        offsets = pool[nearest] - centres[:, None]
        covariances = offsets.mT @ offsets / nearest.shape[1] + np.diag(1e-6 * sd**2)
        return cls(centres, np.linalg.cholesky(covariances))

    def sample(self, n: int, rng: np.random.Generator) -> np.ndarray:
        picks = rng.integers(len(self.centres), size=n)
        noise = rng.standard_normal((n, self.centres.shape[1], 1))
        return self.centres[picks] + (self.cholesky_factors[picks] @ noise)[..., 0]

    def log_density(self, points: np.ndarray) -> np.ndarray:
        total = np.full(len(points), -np.inf)
        for centre, inverse in zip(self.centres, np.linalg.inv(self.cholesky_factors), strict=True):
            squares = (((points - centre) @ inverse.T) ** 2).sum(1)
            total = np.logaddexp(total, np.log(inverse.diagonal()).sum() - squares / 2)
        return total - np.log(len(self.centres)) - points.shape[1] / 2 * np.log(2 * np.pi)


def _effective_sizes(weights: np.ndarray) -> np.ndarray:
    """Return the effective sample size of the first weight, of the first two, and so on."""
    return np.cumsum(weights) ** 2 / np.maximum(np.cumsum(weights**2), np.finfo(float).tiny)


class SequentialABC(SimulationRun):
    """A run of ABC, whose `history` is minus the tolerance of each generation.

    `accepted` holds the simulations within the tolerance, nearest first, with their `weights`.
    """

    algorithm = "abc"
    _scaling: Scaling  # of the data, which the first generation sets

    def __init__(self, problem: Problem, total: int, seed: int) -> None:
        names = proposed_latents(problem)
        super().__init__(Simulations(problem, total, seed, names))
        self.particles = int(np.clip(total // 25, 50, 1000) + max(total - 100_000, 0) // 500)
        self._proposed_columns = self.simulations.coordinates.owned_by(names)
        self.accepted: list[Batch] = []  # one batch, once a generation has ended
        self._pending: list[Batch] = []
        self._proposals: list[Proposal] = []
        self._counts = [0]  # of the draws from the prior, and then from each proposal
        self._examples = self.weights = np.zeros(0)

    @property
    def step(self) -> int:
        return self.simulations.done

    @property
    def finished(self) -> bool:
        return self.simulations.blocks == BLOCKS

    def status(self) -> str:
        return f"tolerance {-self.history[-1]:.3g}" if self.history else "from the prior"

    def advance(self, most: int) -> None:
        simulations, size = self.simulations, self.simulations.next_size
        rng = np.random.default_rng([self.seed, 1, simulations.blocks])
        points, is_proposed = np.zeros((size, len(self._proposed_columns))), np.zeros(size, bool)
        if self._proposals:
            is_proposed = rng.random(size) > _PRIOR_SHARE
            points[:, self._proposed_columns] = self._proposals[-1].sample(size, rng)
        self._pending.append(simulations.run_block(points, is_proposed))
        self._counts[0] += int((~is_proposed).sum())
        self._counts[-1] += int(is_proposed.sum())
        if self.finished:
            simulations.require_successes()
        enough = self.finished or simulations.done - simulations.failed >= 2 * self.particles
        if enough and simulations.blocks % _BLOCKS_PER_GENERATION == 0:
            self._lower_tolerance()
            if self._proposed_columns.any() and not self.finished:
                points = self.accepted[0].points[:, self._proposed_columns]
                self._proposals.append(Proposal.around(points, self.weights, rng))
                self._counts.append(0)

    def _offsets(self, batch: Batch) -> np.ndarray:
        observation = self.simulations.observation[self.simulations.present]
        return self._scaling.forward(batch.data) - self._scaling.forward(observation)

    def _lower_tolerance(self) -> None:
        """Lower the tolerance as far as possible while keeping the target effective sample size."""
        batch, self._pending = concatenated([*self.accepted, *self._pending]), []
        if not self.history:
            self._scaling = Scaling.of(batch.data)
            self._examples = examples_of(self._scaling.forward(batch.data))
        distances = np.linalg.norm(self._offsets(batch), axis=1)
        order = distances.argsort(kind="stable")
        order = order[distances[order] <= (-self.history[-1] if self.history else np.inf)]
        weights = self._weights(batch.take(order))
        sizes = _effective_sizes(weights)
        tolerance = distances[order[np.argmax(sizes >= min(self.particles, sizes.max()))]]
        within = distances[order] <= tolerance
        self.accepted, self.weights = [batch.take(order[within])], weights[within]
        self.history.append(-float(tolerance))

    def _weights(self, batch: Batch) -> np.ndarray:
        """Return importance weights: the prior density over the mixture of all proposals."""
        points = batch.points[:, self._proposed_columns]
        ratios = [np.zeros(len(points))]
        ratios += [proposal.log_density(points) - batch.log_prior for proposal in self._proposals]
        # A prior draw on the edge of its support has no density, and no mixture comes near it.
        known = np.nan_to_num(np.array(ratios), nan=-np.inf, posinf=700.0)
        return np.exp(-logsumexp(known, 0, np.array(self._counts)[:, None] / self.step))

    def _adjusted(self, count: int) -> np.ndarray:
        """Return the `count` nearest particles, regression-adjusted to the observed data."""
        batch = self.accepted[0].take(slice(count))
        points, continuous = batch.points.copy(), ~self.simulations.coordinates.discrete
        if continuous.any() and not self._is_extrapolating:
            slopes, residuals = regress(
                self._offsets(batch), points[:, continuous], self.weights[:count]
            )
            points[:, continuous] = slopes[-1] + residuals
        return points

    @property
    def _is_extrapolating(self) -> bool:
        nearest = self._offsets(self.accepted[0].take(slice(1)))
        return is_unlike(self._examples, float(np.linalg.norm(nearest)))

    def posterior(self) -> Simulated | None:
        if not self.accepted:
            return None
        rng, count = np.random.default_rng([self.seed, 2]), len(self.weights)
        picks = rng.permutation(
            systematic_resample(self.weights, max(4 * REFERENCE_DRAWS, count), rng)
        )
        values, possible = self.simulations.coordinates.values(self._adjusted(count)[picks])
        return Simulated({k: x[possible] for k, x in values.items()}, self.simulations.observation)

    def diagnostics(self) -> dict[str, float]:
        size = float(_effective_sizes(self.weights)[-1])
        return {"tolerance": -self.history[-1], "effective_particles": size}

    def warning(self, has_density_check: bool) -> str | None:
        if self._is_extrapolating:
            return EXTRAPOLATION_WARNING
        size = _effective_sizes(self.weights)[-1]
        if size < 0.4 * self.particles:
            return f"ABC is left with {size:.0f} effective particles. Use more simulations."
        if has_density_check:
            return None
        squares = (self._offsets(self.accepted[0]) ** 2).sum(1)
        change, error = _change_at_zero_tolerance(
            self._adjusted(len(squares)), squares, self.weights
        )
        # The extrapolation is noisy, so failing to see a large error is not enough.
        bound = np.nan_to_num(np.maximum(change, error) + _MARGIN * error, nan=np.inf)
        if bound.max() < _LARGEST_CHANGE:
            return None
        name = self.simulations.label(int(bound.max(0).argmax()))
        return (
            f"The posterior of {name} might change by "
            f"{min(bound.max(), 10):.1f} sd with no tolerance, so ABC's answer is rough. Use more "
            'simulations, fewer and better summaries of the data, or method="npe".'
        )

    def state(self) -> PyTree:
        return super().state() | {
            "accepted": [batch._asdict() for batch in self.accepted],
            "pending": [batch._asdict() for batch in self._pending],
            "proposals": [proposal._asdict() for proposal in self._proposals],
            "scaling": self._scaling._asdict() if self.history else None,
            "rest": [self._counts, self._examples, self.weights],
        }

    def restore(self, state: PyTree) -> None:
        super().restore(state)
        self.accepted, self._pending = (
            [Batch(**x) for x in state[key]] for key in ("accepted", "pending")
        )
        self._proposals = [Proposal(**proposal) for proposal in state["proposals"]]
        self._counts, self._examples, self.weights = state["rest"]
        if self.history:
            self._scaling = Scaling(**state["scaling"])


def _change_at_zero_tolerance(
    points: np.ndarray, squares: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate how far each mean (row 0) and sd (row 1) would move at zero tolerance.

    Returns the changes and their standard errors, both in posterior sds. The bias of ABC grows with
    the squared distance from the observation (Barber, Voss and Webster, 2015), so a regression on
    those `squares` predicts the moments at zero distance.
    """
    weights = weights / weights.sum()
    mean, distance = weights @ points, weights @ squares
    sd = np.sqrt(weights @ (points - mean) ** 2)
    # The floor keeps rounding error from looking like spread.
    z = (points - mean) / np.maximum(sd, 1e-9 * (1 + abs(mean)))
    scores = np.stack([z, (z**2 - weights @ z**2) / 2])
    spread = weights @ (squares - distance) ** 2
    if distance > 0 and spread <= 1e-12 * distance**2:  # all are equally far
        return np.zeros((2, len(mean))), np.full((2, len(mean)), np.inf)
    leverage = weights * distance * (distance - squares) / max(spread, np.finfo(float).tiny)
    return np.abs(leverage @ scores), np.sqrt(leverage**2 @ scores**2)
