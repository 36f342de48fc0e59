"""Standardising simulated values, and detecting data that are far from all the simulations."""

from typing import NamedTuple

import numpy as np

_HEAVY = 8.0  # Tails are heavy if they reach this many interquartile ranges from the median.
_EXAMPLES = 500


class Scaling(NamedTuple):
    """A transformation that standardises each column, after shortening any heavy tails.

    Each field has one entry for each column. They are listed in the order in which they apply.

    Attributes:
        logged: Whether the log is taken, because the column is positive and has heavy tails.
        median: The median, which is then subtracted.
        width: The interquartile range, by which the result is divided.
        squeezed: Whether the arcsinh is then taken, because the tails are still heavy.
        mean: The mean of the result, which is subtracted.
        sd: The standard deviation, by which it is finally divided.
    """

    logged: np.ndarray
    squeezed: np.ndarray
    median: np.ndarray
    width: np.ndarray
    mean: np.ndarray
    sd: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> "Scaling":
        """Estimate the scaling from an array of shape (simulations, columns)."""
        logged = _robust_summary(rows)[2] & (rows > 0).all(0)
        median, width, squeezed = _robust_summary(_log_where(logged, rows))
        transformed = cls(logged, squeezed, median, width, 0 * width, 1 + 0 * width).forward(rows)
        sd = transformed.std(0)
        return cls(
            logged, squeezed, median, width, transformed.mean(0), np.where(sd > 1e-12, sd, 1)
        )

    def forward(self, rows: np.ndarray) -> np.ndarray:
        z = (_log_where(self.logged, rows) - self.median) / self.width
        return (np.where(self.squeezed, np.arcsinh(z), z) - self.mean) / self.sd

    def inverse(self, rows: np.ndarray) -> np.ndarray:
        z = self.mean + self.sd * rows
        with np.errstate(over="ignore"):
            x = self.median + self.width * np.where(self.squeezed, np.sinh(z), z)
            return np.where(self.logged, np.exp(x), x)


def _log_where(columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.where(columns, np.log(np.maximum(rows, np.finfo(float).tiny)), rows)


def _robust_summary(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each column's median, its interquartile range, and whether its tails are heavy."""
    least, low, median, high, most = np.quantile(rows, [0.001, 0.25, 0.5, 0.75, 0.999], axis=0)
    # If over half of the entries are equal, as counts may be, the interquartile range is 0. The
    # width is then the typical distance of the other entries from the median.
    distances = np.abs(rows - median)
    others = [np.median(column[column > 0]) if column.any() else 1.0 for column in distances.T]
    width = np.where(high > low, high - low, others)
    reach = np.maximum(most - median, median - least)
    return median, width, (reach > _HEAVY * width) | (distances.max(0) > _HEAVY**2 * width)


def examples_of(scaled: np.ndarray) -> np.ndarray:
    """Return the few standardised simulations that a fit keeps for `is_unlike`."""
    return scaled[:_EXAMPLES].copy()


def is_unlike(examples: np.ndarray, distance: float) -> bool:
    """Return whether an observation at this distance from the nearest simulation is an outlier.

    It is one if it is much further away than any of the examples is from its nearest neighbour.
    """
    distances = np.array([np.linalg.norm(examples - example, axis=1) for example in examples])
    np.fill_diagonal(distances, np.inf)
    return bool(distance > max(1.5 * distances.min(1).max(), 1.0))


EXTRAPOLATION_WARNING = (
    "The observation is unlike any of the simulations, so the posterior is an extrapolation. "
    "Compare the data with ppl.simulate, and widen the priors or correct the simulator."
)
