"""Distinguishing an optimum of the ELBO from a point at which an optimiser has merely stopped.

Iterates also stop moving when a learning rate has decayed, a line search fails, or weight decay
balances the gradient. So the test uses the objective itself: a point is not an optimum if a step
along the scaled gradient raises the ELBO on draws that were not used to choose that step.
"""

from collections.abc import Callable

import numpy as np

from ppl.numerics.hessians import measure

_GRADIENT_DRAWS, _CURVATURE_DRAWS = 32, 8
_MOST_FOR_CURVATURE = 2000  # parameters
_NEWTON_LENGTHS = (1.0, 0.2, 0.01)  # as shares of a full step
_SIGN_LENGTHS = (1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0)  # in the parameters' own units
_FEW = 4  # This many parameters are also tried with the others held fixed.
_STANDARD_ERRORS = 4
_MOST_SCATTER = 1000
_TOLERANCE = 0.1  # in posterior sds, on average over the parameters
_SHARE_OF_CLIMB = 0.02


def can_gain(
    point: np.ndarray,
    gradients: Callable[[np.ndarray, int], np.ndarray],
    elbos: Callable[[list[np.ndarray]], np.ndarray],
    history: np.ndarray | None,
) -> bool:
    """Whether some step from `point` raises the ELBO by significantly more than the tolerance.

    `gradients(x, n)` gives the ELBO's gradient on each of n fixed draws. `elbos(points)` gives its
    value at each point on each of some other, independent fixed draws. For a network, pass the
    ELBO's `history`: its weights never quite converge, so a small share of the total gain is
    tolerated.
    """
    steps = _trial_steps(point, gradients, is_network=history is not None)
    values = elbos([point, *(point + step for step in steps)])
    gains = values[1:] - values[0]
    errors = gains.std(axis=1, ddof=1) / np.sqrt(gains.shape[1])
    # Each parameter that is δ posterior sds from its optimum loses δ²/2 nats.
    allowed = np.array([np.count_nonzero(step) + 3 for step in steps]) * _TOLERANCE**2 / 2
    if history is not None:
        climb = history[-max(len(history) // 4, 1) :].mean() - history[0]
        allowed = np.maximum(allowed, _SHARE_OF_CLIMB * climb)
    # A long step can leave a flow impossible to invert in floating point. Its estimates are then
    # rounding errors of any size, which scatter far more than those of a better guide could.
    spreads = values.std(axis=1)
    is_meaningful = ~(spreads[1:] > _MOST_SCATTER * (1 + spreads[0]))
    return bool(np.any(is_meaningful & (gains.mean(axis=1) - _STANDARD_ERRORS * errors > allowed)))


def _trial_steps(
    point: np.ndarray, gradients: Callable[[np.ndarray, int], np.ndarray], *, is_network: bool
) -> list[np.ndarray]:
    each = np.nan_to_num(gradients(point, _GRADIENT_DRAWS).astype(float))
    gradient, positions = each.mean(axis=0), np.arange(len(point))
    # As in Adam, this is about ±1 for a parameter whose gradient has a steady sign.
    signs = gradient / (np.sqrt(np.mean(each**2, axis=0)) + 1e-300)
    steps = [length * signs for length in _SIGN_LENGTHS]
    if is_network:
        return steps
    # A few parameters may still be far from their optimum when the rest have converged.
    lagging = np.isin(positions, np.argsort(-np.abs(signs))[:_FEW])
    steps += [step * lagging for step in steps] if len(point) > _FEW else []
    # Once a scale has collapsed, rounding hides its gradient. Its logarithm is then far from zero.
    steps += [-point / 10 * (positions == i) for i in np.argsort(-np.abs(point))[:_FEW]]
    if len(point) <= _MOST_FOR_CURVATURE:
        metric = measure(lambda x: gradients(x, _CURVATURE_DRAWS).mean(axis=0, dtype=float), point)
        steps += [length * metric.covariance_times(gradient) for length in _NEWTON_LENGTHS]
    return steps
