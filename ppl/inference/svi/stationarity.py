"""Telling an optimum of the ELBO from a point at which an optimiser has merely stopped.

Iterates also stand still when a learning rate has decayed, a line search fails, or weight decay
balances the gradient. So the verdict rests on the objective: a point is no optimum if a step along
the scaled gradient gains on draws that played no part in choosing that step.
"""

from collections.abc import Callable

import numpy as np

from ppl.inference.curvature import measure

_GRADIENT_DRAWS, _CURVATURE_DRAWS = 32, 8
_MOST_FOR_CURVATURE = 2000  # parameters
_NEWTON_LENGTHS = (1.0, 0.2, 0.01)  # as shares of a full step
_SIGN_LENGTHS = (1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0)  # in the parameters' own units
_EXTREME_PARAMETERS = 4  # are each moved on their own
_STANDARD_ERRORS = 4
_TOLERANCE = 0.1  # in posterior sds, on average over the parameters
_SHARE_OF_CLIMB = 0.02


def gain_left(
    point: np.ndarray,
    gradients: Callable[[np.ndarray, int], np.ndarray],
    elbos: Callable[[list[np.ndarray]], np.ndarray],
    is_network: bool,
) -> float:
    """How many nats, at least, one step from `point` would gain.

    `gradients(x, n)` gives the ELBO's gradient on each of n fixed draws. `elbos(points)` gives its
    value at each point on each of some other fixed draws, which are independent.
    """
    each = np.nan_to_num(gradients(point, _GRADIENT_DRAWS).astype(float))
    gradient = each.mean(axis=0)
    size = np.sqrt(np.mean(each**2, axis=0))
    # As in Adam, this is about ±1 for a parameter whose gradient has a steady sign.
    steps = [length * gradient / (size + 1e-300) for length in _SIGN_LENGTHS]
    # Once a scale has collapsed, rounding hides its gradient. Its logarithm is then far from zero.
    for position in np.argsort(-np.abs(point))[: 0 if is_network else _EXTREME_PARAMETERS]:
        steps.append(np.where(np.arange(len(point)) == position, -point / 10, 0))
    if not is_network and len(point) <= _MOST_FOR_CURVATURE:
        metric = measure(lambda x: gradients(x, _CURVATURE_DRAWS).mean(axis=0, dtype=float), point)
        steps += [length * metric.solve(gradient) for length in _NEWTON_LENGTHS]
    values = elbos([point, *(point + step for step in steps)])
    gains = values[1:] - values[0]
    errors = gains.std(axis=1, ddof=1) / np.sqrt(gains.shape[1])
    sure = gains.mean(axis=1) - _STANDARD_ERRORS * errors
    return float(np.max(sure, where=np.isfinite(sure), initial=0))


def negligible_gain(size: int, history: np.ndarray | None) -> float:
    """The gain that `size` parameters may leave. A network's is a share of its `history`'s climb.

    A point that is δ posterior sds from the optimum loses δ²/2 nats.
    """
    near = (size + 3) * _TOLERANCE**2 / 2
    if history is None:
        return near
    climb = history[-max(len(history) // 4, 1) :].mean() - history[0]
    return max(near, _SHARE_OF_CLIMB * float(climb))
