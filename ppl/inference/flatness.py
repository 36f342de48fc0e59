"""Finding a direction along which a log density does not fall, without forming its Hessian."""

from collections.abc import Callable

import numpy as np

from ppl.inference.curvature import measure

Gradient = Callable[[np.ndarray], np.ndarray]

_MOST_ITERATIONS = 1000
_LOOK_EVERY = 10  # iterations
_VANISHED = 1e-3  # a standard normal is this small once in a thousand times
_NEARLY_FLAT = 1e-5  # a curvature, where each coordinate's own is about 1


def flat_direction(gradient: Gradient, mode: np.ndarray, eps: float) -> np.ndarray | None:
    """A direction in which the density does not fall from `mode`, in each coordinate's own scale.

    Conjugate gradients minimise dᵀHd from a random d. That takes d to zero if the Hessian is
    regular, and leaves its part in the null space if not. `eps` is the gradient's precision.
    """
    scale = measure(gradient, mode).scale

    def times(direction: np.ndarray, step: float = eps**0.25) -> np.ndarray:
        length = np.linalg.norm(direction)
        shift = step * scale * direction / length
        change = gradient(mode - shift).astype(float) - gradient(mode + shift)
        return change * scale * length / (2 * step)

    def is_flat(direction: np.ndarray) -> bool:
        near, far = (direction @ times(direction, step) for step in (eps**0.2, 1.0))
        near, far = near / (direction @ direction), far / (direction @ direction)
        # A straight line leaves a curved ridge, so there the curvature is zero only close by.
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
        if (iteration < _LOOK_EVERY or iteration % _LOOK_EVERY == 0) and is_flat(point):
            return point
    return point if is_flat(point) else None
