"""Finding a direction along which a log density does not fall, without forming its Hessian."""

import numpy as np

from ppl.numerics.evaluation import Gradient
from ppl.numerics.hessians import curvature_metric, curvature_times

_MOST_ITERATIONS = 1000
_TEST_EVERY = 10  # iterations
# the norm at which the iterate counts as zero; a standard normal is this small once in 1,000
_VANISHED = 1e-3
_NEARLY_FLAT = 1e-5  # a curvature, after each coordinate is rescaled to a curvature of about 1


def flat_direction(gradient: Gradient, mode: np.ndarray, eps: float) -> np.ndarray | None:
    """Return a direction in which the density does not fall from `mode`, or None.

    The conjugate gradient method minimizes dᵀHd from a random d. This takes d to zero if the
    Hessian H is nonsingular, and otherwise leaves the part of d in its null space. The direction is
    in rescaled coordinates. `eps` is the floating-point precision of the gradient.
    """
    scale = curvature_metric(gradient, mode).scales

    def times(direction: np.ndarray, step: float = eps**0.25) -> np.ndarray:
        length = np.linalg.norm(direction)
        return curvature_times(gradient, mode, scale * direction / length, step) * scale * length

    def is_flat(direction: np.ndarray) -> bool:
        near, far = (direction @ times(direction, step) for step in (eps**0.2, 1.0))
        near, far = near / (direction @ direction), far / (direction @ direction)
        # A straight line departs from a curved ridge, so its curvature is zero only nearby.
        return bool(abs(far) < 500 * eps or abs(near) < min(_NEARLY_FLAT, far / 100))

    point = np.random.default_rng(0).standard_normal(len(mode))
    residual = -times(point)
    search = residual
    for iteration in range(1, _MOST_ITERATIONS + 1):
        image = times(search)
        if not search @ image > 0:
            # Either this is a saddle, or rounding has taken over and `point` is all that is left.
            if search @ times(search, eps**0.2) < -_NEARLY_FLAT * (search @ search):
                return search
            break
        length = residual @ residual / (search @ image)
        point, previous, residual = point + length * search, residual, residual - length * image
        search = residual + residual @ residual / (previous @ previous) * search
        if np.linalg.norm(point) < _VANISHED:
            return None
        if (iteration < _TEST_EVERY or iteration % _TEST_EVERY == 0) and is_flat(point):
            return point
    return point if is_flat(point) else None
