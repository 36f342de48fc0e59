"""Maximisation by BFGS and L-BFGS, in NumPy (Nocedal & Wright, 2006, chapters 3, 6 and 7).

We do not use SciPy's because the optimiser must backtrack from non-finite values, be resumable and
expose its curvature estimate, and because importing `scipy.optimize` slows the first fit.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

# Returns the value and the gradient at a point. The value is -inf if either is not finite.
Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]

DENSE_LIMIT = 200  # In more dimensions than this, L-BFGS is used and no D × D matrix is formed.
_MEMORY = 20
_MOST_TRIALS = 40


@dataclass
class Ascent:
    """The state of a BFGS maximisation. `vars(ascent)` holds only arrays, numbers and lists."""

    x: np.ndarray
    value: float
    gradient: np.ndarray
    tolerance: float = 1e-6  # on the predicted further increase of the value
    steps: int = 0
    converged: bool = False
    stuck: bool = False  # no step increases the value, though the gradient has not vanished
    value_at_restart: float = -np.inf
    # A square root of the inverse of minus the Hessian. It is set on convergence, if the dimension
    # is at most `DENSE_LIMIT`.
    root: Any = None
    inverse_hessian: Any = None
    moves: list[np.ndarray] = field(default_factory=list)
    changes: list[np.ndarray] = field(default_factory=list)  # of minus the gradient

    @property
    def finished(self) -> bool:
        return self.converged or self.stuck

    def run(self, objective: Objective, most_steps: int) -> "Ascent":
        while not self.finished and self.steps < most_steps:
            self.step(objective)
        return self

    def step(self, objective: Objective) -> None:
        self.steps += 1
        direction = self._direction()
        promised = float(self.gradient @ direction)
        has_curvature = self.inverse_hessian is not None or bool(self.moves)
        settled = promised == 0 or (has_curvature and 0 < promised < self._resolution())
        if settled or not self._search(objective, direction, promised):
            self._confirm(objective, promised)

    def _resolution(self) -> float:
        """The smallest increase that counts: the tolerance, or the value's rounding error."""
        return max(self.tolerance, 8 * np.finfo(self.gradient.dtype).eps * abs(self.value))

    def _guess_variances(self) -> np.ndarray:
        """Guess a diagonal inverse Hessian for the first step.

        Each coordinate is treated as if it alone were responsible for the low value. The guess
        respects each coordinate's units, so a coefficient on timestamps does not stall the others.
        """
        slope = np.abs(self.gradient.astype(float)) + 1e-100
        longest_move = np.minimum(2 * (1 + abs(self.value)) / slope, 2 + np.abs(self.x))
        return np.minimum(longest_move / slope, 1)

    def _direction(self) -> np.ndarray:
        gradient = self.gradient.astype(float)
        if self.inverse_hessian is not None:
            return self.inverse_hessian @ gradient
        if not self.moves:
            return self._guess_variances() * gradient
        pairs = [(s, y, 1 / (s @ y)) for s, y in zip(self.moves, self.changes, strict=True)]
        weights = []
        for move, change, inverse in reversed(pairs):
            weights.append(inverse * (move @ gradient))
            gradient -= weights[-1] * change
        gradient /= pairs[-1][2] * (self.changes[-1] @ self.changes[-1])
        for (move, change, inverse), weight in zip(pairs, reversed(weights), strict=True):
            gradient += (weight - inverse * (change @ gradient)) * move
        return gradient

    def _search(self, objective: Objective, direction: np.ndarray, slope: float) -> bool:
        """Search for a step that meets the weak Wolfe conditions, or at least raises the value.

        Returns whether a step was taken.
        """
        if not 0 < slope < np.inf:
            return False
        # The first trial is short, so that a poor Hessian estimate cannot send it to another mode.
        size = min(1.0, 1 / (np.abs(direction) / (2 + np.abs(self.x))).max())
        low, high, best = 0.0, np.inf, None
        for _ in range(_MOST_TRIALS):
            x = self.x + size * direction
            value, gradient = objective(x)
            gain = value - self.value
            if not gain >= 1e-4 * size * slope or (best is not None and value <= best[1]):
                if best is not None or size * slope < 0.01 * self._resolution():
                    break
                # Backtrack by quadratic interpolation, to no less than a tenth of the step.
                high, size = size, size * max(0.1, 0.5 * size * slope / (size * slope - gain))
                continue
            low, best = size, (x, value, gradient)
            if gradient @ direction < 0.9 * slope or high < np.inf:
                break
            size = 4 * low
        if best is not None:
            self._learn(best[0] - self.x, self.gradient - best[2])
            self.x, self.value, self.gradient = best
        return best is not None

    def _learn(self, move: np.ndarray, change: np.ndarray) -> None:
        curvature = float(move @ change)
        if not 1e-300 < curvature < 1e300 or float(np.abs(change).max()) > 1e150:
            return
        if len(move) > DENSE_LIMIT:
            self.moves = [*self.moves[1 - _MEMORY :], move]
            self.changes = [*self.changes[1 - _MEMORY :], change]
            return
        if self.inverse_hessian is None:
            self.inverse_hessian = np.diag(self._guess_variances())
        bent = self.inverse_hessian @ change / curvature
        update = move[:, None] * (move * (1 + change @ bent) / (2 * curvature) - bent)
        self.inverse_hessian = self.inverse_hessian + update + update.T

    def _confirm(self, objective: Objective, promised: float) -> None:
        """Check convergence with a measured Hessian, since BFGS knows only directions it tried."""
        if len(self.x) > DENSE_LIMIT:
            self.converged = 0 <= promised < 1e3 * self._resolution()
            self.stuck = not self.converged and not self.moves
            self.moves, self.changes = [], []
            return
        guess = np.eye(len(self.x)) if self.inverse_hessian is None else self.inverse_hessian
        root, is_peak = measure_curvature(objective, self.x, self.gradient, guess)
        if root is None:
            self._start_afresh()
            return
        self.inverse_hessian = root @ root.T
        direction = self._direction()
        promised = float(self.gradient @ direction)
        if promised < self._resolution() or not self._search(objective, direction, promised):
            self.converged = is_peak and promised < 1e3 * self._resolution()
            self.root = root if self.converged else None
            if not self.converged:
                self._start_afresh()

    def _start_afresh(self) -> None:
        """Restart without the Hessian estimate, or give up if the last restart gained little."""
        self.stuck = self.value - self.value_at_restart < 1
        if not self.stuck:
            self.inverse_hessian, self.value_at_restart = None, self.value


def measure_curvature(
    objective: Objective, x: np.ndarray, gradient: np.ndarray, covariance: np.ndarray
) -> tuple[Any, bool]:
    """Return a square root of the inverse of |Hessian|, and whether it is negative definite.

    Finite differences are taken along the axes of a guess at the `covariance`, which keeps them
    accurate on badly scaled problems. The root is None if they leave the support.
    """
    scales = np.sqrt(np.abs(np.diag(covariance))) + 1e-150
    if not np.isfinite(covariance).all():
        return None, False
    variances, axes = np.linalg.eigh(covariance / scales / scales[:, None])
    root = scales[:, None] * axes * np.sqrt(np.maximum(variances, 1e-12))
    eps = float(np.finfo(gradient.dtype).eps)
    for _ in range(4):
        # Far from the origin, a step must be long enough to survive rounding.
        grain = (eps * np.abs(x) / np.sqrt((root**2).sum(1))).max(initial=0)
        size = max(0.1 * eps**0.2, 1e3 * grain)
        results = [objective(x + size * axis) for axis in root.T]
        if not all(value > -np.inf for value, _ in results):
            return None, False
        changes = np.array([gradient - moved for _, moved in results]).reshape(root.shape)
        product = changes @ root / size
        curvatures, axes = np.linalg.eigh((product + product.T) / 2)
        root = root @ axes / np.sqrt(np.maximum(np.abs(curvatures), 1e-6))
        if (np.abs(curvatures) > 1e-4).all() and (np.abs(curvatures) < 1e4).all():
            return root, bool((curvatures > 0).all())
    return root, False
