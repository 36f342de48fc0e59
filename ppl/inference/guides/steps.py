"""The parts of a preconditioned gradient step that do not depend on the guide.

They are pure functions on arrays, which run in NumPy and can also be traced by JAX.
"""

from dataclasses import dataclass

import numpy as np

from ppl.numerics.backend import namespace
from ppl.numerics.metrics import LowRankMetric


def newton_step(
    metric: LowRankMetric, gradient: np.ndarray, rate: float, units: np.ndarray
) -> np.ndarray:
    """A Newton step times `rate`, shortened so that no coordinate moves more than its unit."""
    change = rate * metric.covariance_times(gradient)
    return change / abs(change / units).max(initial=1.0)


@dataclass(frozen=True)
class ControlVariate:
    """A quadratic approximation of the log density, which removes noise from its gradients.

    Its expectation is known, so only the residual adds noise (Miller et al., 2017).

    Attributes:
        metric: The quadratic's curvature, over the latents and then any params of the model.
        weights: The weight of each latent coordinate in this minibatch, which is 1 on average.
    """

    metric: LowRankMetric
    weights: np.ndarray | float = 1.0

    def precision_times(self, offsets: np.ndarray) -> np.ndarray:
        """Multiply each row by the block of the precision that belongs to the latents."""
        count, size = offsets.shape
        if params := len(self.metric.scales) - size:
            xp = namespace(offsets)
            offsets = xp.concatenate([offsets, xp.zeros((count, params))], axis=1)
        return self.metric.precision_times(offsets)[:, :size]

    def quadratic_form(self, offsets: np.ndarray) -> np.ndarray:
        """The squared length of each row under the precision."""
        return (offsets * self.precision_times(offsets)).sum(axis=1)

    def residuals(self, gradients: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """The part of the gradients at these offsets from the mean that the quadratic misses."""
        return gradients + self.weights * self.precision_times(offsets)
