"""Linear changes of coordinates in which the posterior should look like a standard normal."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ppl.inference.guides.covariances import Covariance, Dense, LowRank
from ppl.numerics.hessians import measure
from ppl.numerics.metrics import LowRankMetric

# Gives a row for each point: the log density, and then its gradient.
Evaluate = Callable[[np.ndarray], np.ndarray]

_DRAWS_PER_COORDINATE = 10  # with fewer, a sample covariance is too noisy to whiten by
# the smallest scale relative to a coordinate's size; less would be lost to rounding
_FINEST = 1e-13


@dataclass(frozen=True)
class Whitening:
    """A square root L of a covariance. Its functions take a vector, or rows of vectors."""

    offsets: Callable[[np.ndarray], np.ndarray]  # L z
    gradients: Callable[[np.ndarray], np.ndarray]  # Lᵀ g, the gradient with respect to z

    @classmethod
    def of(cls, covariance: Covariance) -> "Whitening":
        if isinstance(covariance, Dense):
            return cls.of_factor(covariance.factor)
        if not isinstance(covariance, LowRank):
            return cls.of_metric(LowRankMetric.diagonal(covariance.sd))
        own = np.exp(covariance.log_own)
        _, widths, directions = np.linalg.svd(covariance.loadings / own, full_matrices=False)
        return cls.of_metric(LowRankMetric(own, directions, np.sqrt(1 + widths**2)))

    @classmethod
    def of_factor(cls, factor: np.ndarray) -> "Whitening":
        return cls(lambda white: white @ factor.T, lambda gradient: gradient @ factor)

    @classmethod
    def of_metric(cls, metric: LowRankMetric) -> "Whitening":
        return cls(metric.unwhiten, metric.whiten_gradients)

    @classmethod
    def of_draws(cls, draws: np.ndarray) -> "Whitening":
        """From the covariance of some draws, or from their sds if there are too few for that."""
        count, dimension = draws.shape
        centre = draws.mean(axis=0)
        scale = np.maximum(draws.std(axis=0), _FINEST * np.abs(centre) + 1e-100)
        if count < _DRAWS_PER_COORDINATE * dimension:
            return cls.of_metric(LowRankMetric.diagonal(scale))
        standard = (draws - centre) / scale
        correlation = standard.T @ standard / count
        np.fill_diagonal(correlation, 1 + 1e-8)
        return cls.of_factor(scale[:, None] * np.linalg.cholesky(correlation))

    def corrected(self, evaluate: Evaluate, centre: np.ndarray) -> "Whitening":
        """This whitening, adjusted to the curvature of the log density at `centre`.

        The adjustment finds the directions of low curvature that a mean-field guide ignores. Along
        those, chains would otherwise move too slowly to reveal the error.
        """

        def gradient(white: np.ndarray) -> np.ndarray:
            return self.gradients(evaluate((centre + self.offsets(white))[None])[0, 1:])

        metric = measure(gradient, np.zeros(len(centre)))
        return Whitening(
            lambda white: self.offsets(metric.unwhiten(white)),
            lambda gradient: metric.whiten_gradients(self.gradients(gradient)),
        )
