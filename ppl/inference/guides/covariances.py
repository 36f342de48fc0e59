"""The covariances of normal approximations, with their natural-gradient steps, on bare arrays.

Draws are rows. In `step`, `gradients` are those of the log density at the draws made from `noise`.
"""

from dataclasses import dataclass
from typing import Any, Protocol, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from ppl import distributions as dist
from ppl.distributions.arrays import namespace
from ppl.numerics.metrics import LowRankMetric

_LOG_2PI = np.log(2 * np.pi)


class Covariance(Protocol):
    """The covariance of a normal. `arrays` can be averaged, and `type(c)(*arrays)` is c."""

    @property
    def arrays(self) -> tuple[Any, ...]: ...

    @property
    def noise_size(self) -> int: ...

    @property
    def sd(self) -> np.ndarray: ...

    def offsets(self, noise: Any) -> Any:
        """Convert standard normal noise into draws with mean zero and this covariance."""

    def log_density(self, offsets: Any) -> Any: ...

    def entropies(self, noise: np.ndarray, known: "Known") -> np.ndarray:
        """Unbiased estimates of the entropy, whose noise cancels that of the log density."""

    def marginal(self, loc: np.ndarray, part: slice) -> dist.Distribution:
        """The marginal distribution of the coordinates in `part`, with the mean `loc`."""

    def step(self, noise: np.ndarray, gradients: np.ndarray, known: "Known", rate: float) -> Self:
        """One natural-gradient step up the ELBO."""

    def moved(self, shifts: tuple[Any, ...], *, is_guess: bool = False) -> Self:
        """A perturbed covariance, from unconstrained and unitless shifts shaped like `arrays`.

        If this covariance `is_guess`, its sds may be far off, so the shifts of the correlations are
        measured in units of the new sds.
        """


@dataclass(frozen=True)
class Known:
    """A control variate for the gradients, from a quadratic approximation of the log density.

    Its expectation is known, so only the remainder adds noise (Miller et al., 2017).
    """

    metric: LowRankMetric  # over the latents, and then any params
    visits: Any = 1.0  # each coordinate's weight in this minibatch; 1 on average

    def times(self, offsets: np.ndarray) -> np.ndarray:
        size = offsets.shape[-1]
        padded = np.zeros((len(offsets), len(self.metric.scales)))
        padded[:, :size] = offsets
        return self.metric.precision_times(padded)[:, :size]

    def squares(self, offsets: np.ndarray) -> np.ndarray:
        return np.sum(offsets * self.times(offsets), axis=1)

    def remainder(self, gradients: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        return gradients + self.visits * self.times(offsets)


def _entropy(covariance: Covariance) -> float:
    size = len(covariance.sd)
    return size / 2 - covariance.log_density(np.zeros((1, size)))[0]


def _bounded(step: np.ndarray) -> np.ndarray:
    return np.clip(step, -0.5, 0.5)


@dataclass(frozen=True)
class Diagonal:
    log_sd: Any

    @classmethod
    def matching(cls, metric: LowRankMetric, size: int) -> Self:
        """The mean-field fit to the first `size` coordinates of a normal with this precision."""
        return cls(-0.5 * np.log(metric.precision_diagonal[:size]))

    @property
    def arrays(self) -> tuple[Any, ...]:
        return (self.log_sd,)

    @property
    def noise_size(self) -> int:
        return len(self.log_sd)

    @property
    def sd(self) -> Any:
        return namespace(self.log_sd)[0].exp(self.log_sd)

    def offsets(self, noise: Any) -> Any:
        return noise * self.sd

    def whitened(self, offsets: Any) -> tuple[Any, Any]:
        """The noise behind some draws, and the log determinant of the map to it."""
        return offsets / self.sd, -self.log_sd.sum()

    def log_density(self, offsets: Any) -> Any:
        return -0.5 * ((offsets / self.sd) ** 2 + _LOG_2PI).sum(-1) - self.log_sd.sum()

    def entropies(self, noise: np.ndarray, known: Known) -> np.ndarray:
        expected = self.sd**2 @ known.metric.precision_diagonal[: self.noise_size]
        return _entropy(self) + (known.squares(self.offsets(noise)) - expected) / 2

    def marginal(self, loc: np.ndarray, part: slice) -> dist.Distribution:
        return dist.Normal(loc, self.sd[part])

    def step(self, noise: np.ndarray, gradients: np.ndarray, known: Known, rate: float) -> Self:
        offsets = self.offsets(noise)
        slope = np.mean(known.remainder(gradients, offsets) * offsets, axis=0)
        slope += 1 - self.sd**2 * known.metric.precision_diagonal[: self.noise_size]
        return type(self)(self.log_sd + _bounded(0.5 * rate * slope))

    def moved(self, shifts: tuple[Any, ...], *, is_guess: bool = False) -> Self:
        return type(self)(self.log_sd + shifts[0])


@dataclass(frozen=True)
class Dense:
    factor: Any  # lower triangular

    @classmethod
    def matching(cls, metric: LowRankMetric, size: int) -> Self:
        # The factor comes from a QR decomposition, which does not square the condition number.
        root = metric.whiten(np.eye(size, len(metric.scales)) * metric.scales)
        upper = np.linalg.qr(root[::-1].T, mode="r")
        factor = np.tril(np.linalg.inv(upper)[::-1, ::-1])
        return cls(metric.scales[:size, None] * factor * np.sign(np.diag(factor)))

    @property
    def arrays(self) -> tuple[Any, ...]:
        return (self.factor,)

    @property
    def noise_size(self) -> int:
        return len(self.factor)

    @property
    def sd(self) -> np.ndarray:
        return namespace(self.factor)[0].linalg.norm(self.factor, axis=1)

    def offsets(self, noise: Any) -> Any:
        return noise @ self.factor.T

    def whitened(self, offsets: Any) -> tuple[Any, Any]:
        """The noise behind some draws, and the log determinant of the map to it."""
        white = lax.linalg.triangular_solve(self.factor, offsets, lower=True, transpose_a=True)
        return white, -jnp.log(jnp.diag(self.factor)).sum()

    def log_density(self, offsets: Any) -> Any:
        return self.log_density_of(self.whitened(offsets)[0])

    def log_density_of(self, noise: Any) -> Any:
        xp, factor = namespace(self.factor)
        return -0.5 * (noise**2 + _LOG_2PI).sum(-1) - xp.log(xp.diag(factor)).sum()

    def entropies(self, noise: np.ndarray, known: Known) -> np.ndarray:
        return -self.log_density_of(noise)

    def marginal(self, loc: np.ndarray, part: slice) -> dist.Distribution:
        factor = np.transpose(np.linalg.qr(self.factor[part].T, mode="r"))
        return dist.MultivariateNormal(loc, scale_tril=factor * np.sign(np.diag(factor)))

    def step(self, noise: np.ndarray, gradients: np.ndarray, known: Known, rate: float) -> Self:
        # Adding the noise is "sticking the landing" (Roeder, Wu and Duvenaud, 2017).
        slope = (gradients @ self.factor + noise).T @ noise / len(noise)
        slope = 0.5 * rate * (slope + slope.T)
        slope /= max(1.0, np.linalg.norm(slope, axis=1).max(initial=0))
        change = np.tril(slope, -1) + np.diag(np.exp(0.5 * np.diag(slope)))
        return type(self)(self.factor @ change)

    def moved(self, shifts: tuple[Any, ...], *, is_guess: bool = False) -> Self:
        xp, shift = namespace(shifts[0])
        # Scale the off-diagonal shifts so that a whole row has the effect of a single entry.
        below = xp.tril(shift, -1) / np.sqrt(max(len(shift), 1))
        growth = xp.exp(xp.diag(shift))
        below = growth[:, None] * below if is_guess else below
        return type(self)(self.factor @ (below + xp.diag(growth)))


@dataclass(frozen=True)
class LowRank:
    log_own: Any  # the log sd of each coordinate's own noise
    loadings: Any  # a row for each shared direction

    @classmethod
    def matching(cls, metric: LowRankMetric, size: int, rank: int) -> Self:
        """Start from the best diagonal, and widen it along the directions of least curvature."""
        diagonal = Diagonal.matching(metric, size)
        softest = np.argsort(metric.curvatures)[:rank]
        widths = np.sqrt(np.maximum(1 / metric.curvatures[softest] - 1, 0.01))
        loadings = 0.01 * np.random.default_rng(0).normal(size=(min(rank, size), size))
        found = (widths[:, None] * metric.directions[softest] * metric.scales)[: len(loadings)]
        loadings *= diagonal.sd
        loadings[: len(found)] += found[:, :size]
        return cls(diagonal.log_sd, loadings)

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self.log_own, self.loadings

    @property
    def noise_size(self) -> int:
        return sum(self.loadings.shape)

    @property
    def sd(self) -> np.ndarray:
        xp, log_own, loadings = namespace(*self.arrays)
        return xp.sqrt(xp.exp(2 * log_own) + xp.sum(loadings**2, axis=0))

    def offsets(self, noise: Any) -> Any:
        size = len(self.log_own)
        return Diagonal(self.log_own).offsets(noise[..., :size]) + noise[..., size:] @ self.loadings

    def log_density(self, offsets: Any) -> Any:
        xp, log_own, loadings, offsets = namespace(*self.arrays, offsets)
        scaled, white = loadings * xp.exp(-log_own), offsets * xp.exp(-log_own)
        capacitance = xp.eye(len(scaled)) + scaled @ scaled.T
        shared = xp.linalg.solve(capacitance, scaled @ white.T).T  # Woodbury's identity
        distance = ((white - shared @ scaled) ** 2).sum(-1) + (shared**2).sum(-1)
        log_determinant = xp.linalg.slogdet(capacitance)[1] + 2 * log_own.sum()
        return -0.5 * (distance + log_determinant + len(log_own) * _LOG_2PI)

    def entropies(self, noise: np.ndarray, known: Known) -> np.ndarray:
        expected = np.exp(2 * self.log_own) @ known.metric.precision_diagonal[: len(self.log_own)]
        expected += known.squares(self.loadings).sum()
        return _entropy(self) + (known.squares(self.offsets(noise)) - expected) / 2

    def marginal(self, loc: np.ndarray, part: slice) -> dist.Distribution:
        own = np.exp(2 * self.log_own[part])
        return dist.LowRankMultivariateNormal(loc, self.loadings[:, part].T, own)

    def step(self, noise: np.ndarray, gradients: np.ndarray, known: Known, rate: float) -> Self:
        size, own, loadings = len(self.log_own), np.exp(self.log_own), self.loadings
        remainder, scaled = known.remainder(gradients, self.offsets(noise)), loadings / own
        solved = np.linalg.solve(np.eye(len(scaled)) + scaled @ scaled.T, scaled)
        unexplained = np.maximum(1 - np.sum(solved * scaled, axis=0), 1e-3)  # by the loadings
        own_slope = np.mean(remainder * noise[:, :size], axis=0) * own
        own_slope += 1 - np.sum(solved * scaled, axis=0)
        own_slope -= own**2 * known.metric.precision_diagonal[:size]
        slope = noise[:, size:].T @ remainder / len(noise) - known.times(loadings) + solved / own
        change = 0.5 * rate * (slope * own**2 + (slope @ loadings.T) @ loadings)
        change /= max(1.0, 2 * np.abs(change / self.sd).max(initial=0))
        log_own = self.log_own + _bounded(0.5 * rate * own_slope / unexplained)
        return type(self)(log_own, loadings + change)

    def moved(self, shifts: tuple[Any, ...], *, is_guess: bool = False) -> Self:
        loadings = self.loadings + shifts[1] * self.sd
        if is_guess:
            loadings = loadings * namespace(shifts[0])[0].exp(shifts[0])
        return type(self)(self.log_own + shifts[0], loadings)
