"""Ridge regression of the latents on the data, which NPE starts with and ABC ends with."""

import numpy as np

_RIDGES = (1e-9, 1e-4, 1e-3, 1e-2, 0.1, 1.0)  # as shares of a column's variance
_LEAST_GAIN = 0.05  # A target gets no slopes if they explain less than this fraction of it.


def regress(
    features: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the slopes, with the intercepts as a last row, and the leave-one-out residuals.

    Each target gets the ridge penalty with the lowest leave-one-out error, or no slopes at all.
    """
    weights = weights / weights.sum()
    x, y = features - weights @ features, targets - weights @ targets
    sd = np.sqrt(weights @ x**2)
    sd = np.where(sd > 1e-9, sd, np.inf)
    variances, axes = np.linalg.eigh((x / sd).T @ (weights[:, None] * x / sd))
    rotated = x / sd @ axes
    slopes, residuals = np.zeros((x.shape[1], y.shape[1])), y.copy()
    least = (1 - _LEAST_GAIN) * weights @ y**2
    for ridge in _RIDGES:
        inverse = 1 / (np.maximum(variances, 0) + ridge)
        trial = inverse[:, None] * (rotated.T @ (weights[:, None] * y))
        leverage = weights * (1 + rotated**2 @ inverse)
        left_out = (y - rotated @ trial) / np.maximum(1 - leverage, 1e-9)[:, None]
        error = weights @ left_out**2
        better, least = error < least, np.minimum(error, least)
        slopes[:, better] = (axes @ trial / sd[:, None])[:, better]
        residuals[:, better] = left_out[:, better]
    return np.vstack([slopes, weights @ targets - weights @ features @ slopes]), residuals
