"""A factor that keeps a recentred site equally wide for all values of its hyperparameters.

With few binary or count rows in each group, the likelihood is far from normal, and recentring
misjudges how the effects' widths change with their scale. The error is small, but all groups share
it. So it ties the scale to their sum of squares, which Hamiltonian methods change only slowly.

The factor's logarithm is a sum over the hyperparameters, of a quadratic in a bounded function of
each. Its `shape` has the rows (centre, reach, slope, bend). Any values give the correct posterior.
"""

import numpy as np

from ppl.runtime.types import AnyArray
from ppl.structure.graphs.graph import Numbers

SCORES = np.array([-3, -1.5, 0, 1.5, 3])  # where a site's width is measured, in sds from the mode
_REACH = 4  # the sds after which the factor levels off
_LARGEST_CHANGE = 0.5  # of the log width


def no_widening(count: int) -> np.ndarray:
    """Return the factor that changes nothing, for `count` hyperparameters."""
    return np.repeat([[0.0], [1.0], [0.0], [0.0]], count, 1)


def log_widening(hyperparameters: AnyArray, shape: AnyArray) -> Numbers:
    centre, reach, slope, bend = shape
    bounded = _bounded((hyperparameters - centre) / reach)
    return (bounded * (slope + bend * bounded)).sum()


def fit_widening(centre: float, sd: float, widths: np.ndarray) -> np.ndarray:
    """Fit one hyperparameter's column of the shape to the site's `widths` at the `SCORES`."""
    changes = np.log(widths / widths[SCORES == 0])
    if not (np.abs(changes) < _LARGEST_CHANGE).all():  # The measurements are not to be trusted.
        return no_widening(1)[:, 0]
    bounded = _bounded(SCORES / _REACH)
    slope, bend = np.linalg.lstsq(np.column_stack([bounded, bounded**2]), changes)[0]
    return np.array([centre, _REACH * sd, slope, bend])


def _bounded(x: Numbers) -> Numbers:
    return x / (1 + x * x) ** 0.5
