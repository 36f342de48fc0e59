"""A multivariate Student's t fitted to the draws of one mode, and mixtures of these."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ppl.numerics.metrics import LowRankMetric

_DEGREES_OF_FREEDOM = (2.0, 4.0, 8.0, 16.0, 40.0, 150.0, 1000.0)
_EM_STEPS = 5


@dataclass(frozen=True)
class MultivariateT:
    """A multivariate Student's t whose scale matrix is `scale`² times the metric's covariance."""

    center: np.ndarray
    metric: LowRankMetric
    scale: float
    degrees: float

    @classmethod
    def fitted(
        cls, center: np.ndarray, metric: LowRankMetric, draws: np.ndarray
    ) -> "MultivariateT":
        """Fit the scale and the degrees of freedom to `draws` by maximum likelihood."""
        squares, dimension = (metric.whiten(draws - center) ** 2).sum(1) + 1e-12, len(center)
        candidates = []
        for degrees in _DEGREES_OF_FREEDOM:
            variance = np.median(squares) / dimension
            for _ in range(_EM_STEPS):
                weights = 1 / (degrees + squares / variance)
                variance = weights @ squares / weights.sum() / dimension
            candidates.append(cls(center, metric, math.sqrt(variance), degrees))
        return max(candidates, key=lambda candidate: candidate._at_squares(squares).sum())

    def log_density(self, points: np.ndarray) -> np.ndarray:
        return self._at_squares((self.metric.whiten(points - self.center) ** 2).sum(-1))

    def _at_squares(self, squares: np.ndarray) -> np.ndarray:
        dimension, width = len(self.center), self.degrees * self.scale**2
        power = (self.degrees + dimension) / 2
        constant = math.lgamma(power) - math.lgamma(self.degrees / 2) - self.metric.log_det
        constant -= dimension / 2 * math.log(math.pi * width)
        return constant - power * np.log1p(squares / width)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        radii = self.scale * np.sqrt(self.degrees / rng.chisquare(self.degrees, (count, 1)))
        normals = rng.standard_normal((count, len(self.center)))
        return self.center + self.metric.unwhiten(radii * normals)


@dataclass(frozen=True)
class MultivariateTMixture:
    """A mixture of multivariate Student's t distributions."""

    parts: Sequence[MultivariateT]
    weights: np.ndarray

    def log_density(self, points: np.ndarray) -> np.ndarray:
        terms = np.array([part.log_density(points) for part in self.parts])
        return np.logaddexp.reduce(terms + np.log(self.weights)[:, None])

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        pairs = zip(self.parts, rng.multinomial(count, self.weights), strict=True)
        return rng.permutation(np.concatenate([part.sample(n, rng) for part, n in pairs if n]))
