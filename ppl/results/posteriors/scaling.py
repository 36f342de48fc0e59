"""Putting simulated numbers on a common scale, and telling when data are unlike them."""

from typing import NamedTuple

import numpy as np

_HEAVY = 8.0  # a column has heavy tails if it reaches this many interquartile ranges
_EXAMPLES = 500


class Scaling(NamedTuple):
    """Standardises columns. Those with heavy tails first go through a log, or an arcsinh."""

    logged: np.ndarray
    squeezed: np.ndarray
    median: np.ndarray
    width: np.ndarray
    mean: np.ndarray
    sd: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> "Scaling":
        logged = _robust(rows)[2] & (rows > 0).all(0)
        median, width, squeezed = _robust(_log_where(logged, rows))
        tamed = cls(logged, squeezed, median, width, 0 * width, 1 + 0 * width).forward(rows)
        sd = tamed.std(0)
        return cls(logged, squeezed, median, width, tamed.mean(0), np.where(sd > 1e-12, sd, 1))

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


def _robust(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's median and width, and whether its tails are heavy."""
    least, low, median, high, most = np.quantile(rows, [0.001, 0.25, 0.5, 0.75, 0.999], axis=0)
    # Where over half the entries are equal, as counts may be, the others give the width.
    gaps = np.abs(rows - median)
    others = [np.median(gap[gap > 0]) if gap.any() else 1.0 for gap in gaps.T]
    width = np.where(high > low, high - low, others)
    reach = np.maximum(most - median, median - least)
    return median, width, (reach > _HEAVY * width) | (gaps.max(0) > _HEAVY**2 * width)


def examples_of(scaled: np.ndarray) -> np.ndarray:
    return scaled[:_EXAMPLES].copy()


def is_unlike(examples: np.ndarray, distance: float) -> bool:
    """Whether this distance to the nearest simulation is far more than any example's to another."""
    gaps = np.array([np.linalg.norm(examples - example, axis=1) for example in examples])
    np.fill_diagonal(gaps, np.inf)
    return bool(distance > max(1.5 * gaps.min(1).max(), 1.0))


UNLIKE = (
    "The observation is unlike any of the simulations, so the posterior is an extrapolation. "
    "Compare the data with ppl.simulate, and widen the priors or correct the simulator."
)
