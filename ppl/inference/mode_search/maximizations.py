"""Many BFGS maximizations ("climbs") in parallel, so that one density call serves them all.

Each call makes one trial of every climb's line search (Nocedal & Wright, 2006, chapters 6 and 7).
"""

from collections.abc import Callable

import numpy as np

from ppl.numerics.bfgs import DENSE_LIMIT

# Returns the log density and the gradient at each row. The log density is -inf if either is not
# finite.
Evaluate = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

TOLERANCE = 1e-4  # a climb has stalled when the predicted gain of its next step is below this
_MEMORY = 8
_LONGEST_STEP = 16.0  # as a multiple of the quasi-Newton step


def row_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", a, b)


class _DenseCurvature:
    """An estimate of the inverse of minus the Hessian for each climb."""

    def __init__(self, variances: np.ndarray) -> None:
        self.matrices = variances[:, None] * np.eye(variances.shape[1])

    def times(self, vectors: np.ndarray) -> np.ndarray:
        return (self.matrices @ vectors[..., None])[..., 0]

    def learn(self, moves: np.ndarray, changes: np.ndarray, weights: np.ndarray) -> None:
        """The BFGS update. `weights` is 1 / (move · change), or 0 to leave a climb as it is."""
        bent = self.times(changes) * weights[:, None]
        other = moves * (weights * (1 + row_products(changes, bent)) / 2)[:, None] - bent
        pairs = np.concatenate([moves[:, None], other[:, None]], axis=1)
        self.matrices += pairs.mT @ pairs[:, ::-1]

    def covariance(self, row: int) -> np.ndarray:
        return self.matrices[row]

    def reset(self, row: int, covariance: np.ndarray) -> None:
        self.matrices[row] = covariance if covariance.ndim == 2 else np.diag(covariance)

    def keep(self, rows: np.ndarray) -> None:
        self.matrices = self.matrices[rows]


class _LimitedCurvature:
    """The L-BFGS estimate, from a diagonal and the last few steps. It forms no D × D matrix."""

    def __init__(self, variances: np.ndarray) -> None:
        self.variances = variances
        self.steps: list[tuple[np.ndarray, ...]] = []

    def times(self, vectors: np.ndarray) -> np.ndarray:
        shares = []
        for moves, changes, weights in reversed(self.steps):
            shares.append(weights * row_products(moves, vectors))
            vectors = vectors - shares[-1][:, None] * changes
        vectors = vectors * self.variances
        for (moves, changes, weights), share in zip(self.steps, reversed(shares), strict=True):
            vectors += (share - weights * row_products(changes, vectors))[:, None] * moves
        return vectors

    def learn(self, moves: np.ndarray, changes: np.ndarray, weights: np.ndarray) -> None:
        self.steps = [*self.steps[1 - _MEMORY :], (moves, changes, weights)]
        # The diagonal of the BFGS update, after rescaling (Gilbert & Lemaréchal, 1989).
        scale = weights * row_products(changes, self.variances * changes)
        precisions = scale[:, None] / self.variances
        pulls = precisions * moves
        precisions += weights[:, None] * changes**2 - pulls**2 / row_products(pulls, moves)[:, None]
        self.variances = np.where(precisions > 0, 1 / precisions, self.variances)

    def covariance(self, row: int) -> np.ndarray:
        return self.variances[row]

    def reset(self, row: int, covariance: np.ndarray) -> None:
        self.variances[row] = covariance
        for _, _, weights in self.steps:
            weights[row] = 0

    def keep(self, rows: np.ndarray) -> None:
        self.variances = self.variances[rows]
        self.steps = [tuple(array[rows] for array in step) for step in self.steps]


class Climbs:
    """The state of the unfinished climbs, with a row for each. `numbers` are their indices.

    Far below the best start, the objective is replaced by minus the logarithm of its shortfall.
    That has the same modes, and lets a climb cross hundreds of orders of magnitude in a few steps,
    as an explosive model requires.

    The entries of `x` that are `held` stay fixed until `release`.
    """

    def __init__(
        self,
        x: np.ndarray,
        values: np.ndarray,
        gradients: np.ndarray,
        held: np.ndarray | None = None,
    ) -> None:
        self.held = held
        self.numbers, self.x = np.arange(len(x)), x.astype(float)
        self._knee = values.max() - 10 * (x.shape[1] + 10)
        self._softness = max(abs(values.max()), 100.0)
        self._rounding = 8 * np.finfo(gradients.dtype).eps
        self.values, self.gradients = self._softened(values, self._free_part(gradients))
        kind = _DenseCurvature if x.shape[1] <= DENSE_LIMIT else _LimitedCurvature
        self.curvature = kind(self._guess_variances())
        self.sizes = np.ones(len(x))  # the next trial steps, as multiples of the quasi-Newton step

    def _free_part(self, gradients: np.ndarray) -> np.ndarray:
        return gradients if self.held is None else np.where(self.held, 0, gradients)

    def _softened(self, values: np.ndarray, gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if values.min() >= self._knee:
            return values.astype(float), gradients.astype(float)
        shortfall = np.maximum(self._knee - values.astype(float), 0) / self._softness
        softened = np.maximum(values, self._knee) - self._softness * np.log1p(shortfall)
        return softened, gradients / (1 + shortfall)[:, None]

    def _guess_variances(self) -> np.ndarray:
        """Guess a diagonal inverse Hessian for the first step, in each coordinate's own units."""
        slopes = np.abs(self.gradients) + 1e-100
        longest = np.minimum(2 * (1 + np.abs(self.values))[:, None] / slopes, 2 + np.abs(self.x))
        return np.minimum(longest / slopes, 1 + self.x**2)

    def step(self, evaluate: Evaluate) -> np.ndarray:
        """Try one step of each climb's line search. Returns which climbs have stalled."""
        directions = self.curvature.times(self.gradients)
        # Limit the step, so that a poor Hessian estimate cannot send it into another basin.
        reach = (np.abs(directions) / (2 + np.abs(self.x))).max(1)
        sizes = np.fmin(self.sizes, 1 / reach)
        moves = directions * sizes[:, None]
        promised = row_products(self.gradients, moves)
        values, gradients = evaluate(self.x + moves)
        values, gradients = self._softened(values, self._free_part(gradients))
        gains = values - self.values
        is_taken = (gains >= 1e-4 * promised) & (promised > 0)
        taken = is_taken[:, None]
        moves, changes = np.where(taken, moves, 0), np.where(taken, self.gradients - gradients, 0)
        bends = row_products(moves, changes)
        self.curvature.learn(moves, changes, np.where(bends > 1e-8 * promised, 1 / bends, 0))
        self.x, self.gradients = self.x + moves, np.where(taken, gradients, self.gradients)
        self.values = np.where(is_taken, values, self.values)
        # Lengthen the step if the slope has hardly fallen. After a rejected step, backtrack by
        # quadratic interpolation.
        is_straight = is_taken & (bends < 0.1 * promised)
        retreat = sizes * np.fmax(0.1, 0.5 * promised / (promised - gains))
        self.sizes = np.where(is_straight, 4 * sizes, np.where(is_taken, 1, retreat))
        is_level = ~(promised > np.maximum(TOLERANCE, self._rounding * np.abs(self.values)))
        return is_level & ~(is_straight & (sizes < _LONGEST_STEP) & (gains > 0))

    def restart(self, row: int, x: np.ndarray, evaluate: Evaluate, covariance: np.ndarray) -> None:
        """Continue from `x` with a measured covariance, which is a vector if it is diagonal."""
        values, gradients = self._softened(*evaluate(x[None]))
        self.x[row], self.values[row], self.gradients[row] = x, values[0], gradients[0]
        self.curvature.reset(row, covariance)
        self.sizes[row] = 1

    def release(self, evaluate: Evaluate) -> None:
        """Let the held entries move too.

        The other entries keep their estimated curvature, since they would otherwise leave the
        basin.
        """
        rows, held, self.held = np.flatnonzero(self.is_holding), self.held, None
        if held is None or not len(rows):
            return
        self.values[rows], self.gradients[rows] = self._softened(*evaluate(self.x[rows]))
        self.sizes[rows], guesses = 1, self._guess_variances()
        for row in rows.tolist():
            learned = self.curvature.covariance(row)
            variances = np.diag(learned) if learned.ndim == 2 else learned
            self.curvature.reset(row, np.where(held[row], guesses[row], variances))

    @property
    def is_holding(self) -> np.ndarray:
        if self.held is None:
            return np.zeros(len(self.x), bool)
        return np.asarray(self.held.any(1))

    def keep(self, rows: np.ndarray) -> None:
        self.held = None if self.held is None else self.held[rows]
        self.numbers, self.x, self.sizes = self.numbers[rows], self.x[rows], self.sizes[rows]
        self.values, self.gradients = self.values[rows], self.gradients[rows]
        self.curvature.keep(rows)
