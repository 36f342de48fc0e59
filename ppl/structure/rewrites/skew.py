"""A skew correction that makes the posterior of a group-level scale closer to normal.

When the data allow a scale of 0, its logarithm has an exponential left tail, which a sampler
crosses slowly. We sample a coordinate in which the log scale is quadratic on the left, so that this
tail becomes normal.

The code calls this transform a "bend". Its `shape` is (centre, width, amount), and any amount of 0
or more gives the correct posterior.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

_SCORES = np.linspace(-2.5, 2.5, 11)
_LEVELS = np.array([0.0062, 0.0228, 0.0668, 0.1587, 0.3085, 0.5])  # Φ of the first six
_LEAST_BEND = 0.05


def no_bend(shape: tuple[int, ...]) -> np.ndarray:
    return np.stack([np.zeros(shape), np.ones(shape), np.zeros(shape)])


def bend(v: Any, shape: Any) -> tuple[Any, Any]:
    """Return the log scale at coordinate `v`, and its derivative. Works in NumPy or JAX."""
    centre, width, amount = shape
    z = (v - centre) / width
    root = (np if isinstance(z, np.ndarray | float) else jnp).sqrt(z * z + 1)
    below = (root - z) / 2  # a smooth max(-z, 0)
    return v - amount * width * below**2, 1 + 2 * amount * below**2 / root


def unbend(log_scale: np.ndarray, shape: np.ndarray) -> np.ndarray:
    """Invert `bend` by Newton's method, which converges monotonically as `bend` is concave."""
    v = np.array(log_scale, float)
    for _ in range(60):
        reached, slope = bend(v, shape)
        if np.abs(log_scale - reached).max() < 1e-9:
            break
        v += (log_scale - reached) / slope
    return v


def fit_bend(grid: np.ndarray, log_density: np.ndarray) -> np.ndarray:
    """Fit the shape that best maps normal quantiles to those of a density on an increasing grid."""
    fine = np.linspace(grid[0], grid[-1], 400)
    mass = np.cumsum(
        np.exp(np.interp(fine, grid, np.maximum(log_density - log_density.max(), -50)))
    )
    quantiles = np.interp(np.r_[_LEVELS, 1 - _LEVELS[-2::-1]], mass / mass[-1], fine)
    curve = bend(_SCORES, (0, 1, 1))[0] - _SCORES
    design = np.column_stack([np.ones(len(_SCORES)), _SCORES, curve])
    centre, width, amount = np.linalg.lstsq(design, quantiles)[0]
    if not amount > _LEAST_BEND * width > 0:
        return no_bend(())
    return np.array([centre, width, min(amount / width, 3)])
