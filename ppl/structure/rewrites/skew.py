"""A skew correction that makes the posterior of a group-level scale closer to normal.

When the data allow a scale of 0, its logarithm has an exponential left tail, which a sampler
crosses slowly. We sample a coordinate in which the log scale is quadratic on the left, so that this
tail becomes normal.

The transform's `shape` is (centre, width, amount). Any amount of 0 or more gives the correct
posterior.
"""

import numpy as np

from ppl.numerics.backend import namespace
from ppl.runtime.types import AnyArray
from ppl.structure.graphs.graph import Numbers

_SCORES = np.linspace(-2.5, 2.5, 11)
_PROBABILITIES = np.array([0.0062, 0.0228, 0.0668, 0.1587, 0.3085, 0.5])  # Φ of the first six
_LEAST_SKEW = 0.05


def no_skew(shape: tuple[int, ...]) -> np.ndarray:
    """Return the transform that changes nothing, for each entry of a site of this shape."""
    return np.stack([np.zeros(shape), np.ones(shape), np.zeros(shape)])


def apply_skew(
    v: AnyArray, shape: AnyArray | tuple[float, float, float]
) -> tuple[Numbers, Numbers]:
    """Return the log scale at coordinate `v`, and its derivative. Works in NumPy or JAX."""
    centre, width, amount = shape
    z = (v - centre) / width
    root = namespace(z).sqrt(z * z + 1)
    below = (root - z) / 2  # a smooth max(-z, 0)
    return v - amount * width * below**2, 1 + 2 * amount * below**2 / root


def invert_skew(log_scale: np.ndarray, shape: np.ndarray) -> np.ndarray:
    """Invert `apply_skew` by Newton's method, which converges since the transform is concave."""
    v = np.array(log_scale, float)
    for _ in range(60):
        reached, derivative = apply_skew(v, shape)
        if np.abs(log_scale - reached).max() < 1e-9:
            break
        v += (log_scale - reached) / derivative
    return v


def fit_skew(grid: np.ndarray, log_density: np.ndarray) -> np.ndarray:
    """Fit the shape that best maps normal quantiles to those of a density on an increasing grid."""
    fine = np.linspace(grid[0], grid[-1], 400)
    mass = np.cumsum(
        np.exp(np.interp(fine, grid, np.maximum(log_density - log_density.max(), -50)))
    )
    quantiles = np.interp(np.r_[_PROBABILITIES, 1 - _PROBABILITIES[-2::-1]], mass / mass[-1], fine)
    curve = apply_skew(_SCORES, (0, 1, 1))[0] - _SCORES
    design = np.column_stack([np.ones(len(_SCORES)), _SCORES, curve])
    centre, width, amount = np.linalg.lstsq(design, quantiles)[0]
    if not amount > _LEAST_SKEW * width > 0:
        return no_skew(())
    return np.array([centre, width, min(amount / width, 3)])
