"""Newton's method inside a compiled sweep. Each row of the point is an independent block."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_MOST_STEPS = 30
_MOST_HALVINGS = 60
_MOST_PRODUCTS = 30  # of the Hessian with a vector, for one step by conjugate gradients
_LONGEST_STEP = 2.0  # in the logarithm or logit of a constrained parameter
_NEAR = 1e-2  # Stop below this gain. Convergence is then quadratic, and later sweeps finish it.


class Summit(NamedTuple):
    """The result of a maximisation.

    `root @ root.T` is the inverse of minus the Hessian, if that was formed. `gain` is the increase
    that the last step predicted. `is_peak` is false if some direction curves upward.
    """

    point: Array
    root: Array
    gain: Array
    is_peak: Array


def climb(
    objective: Callable[[Array], Array], start: Array, curved: np.ndarray, *, dense: bool
) -> Summit:
    """Maximise `objective` by Newton steps with a backtracking line search.

    `curved` marks the columns that pass through a nonlinear bijector. Unless `dense`, the step
    comes from conjugate gradients, and the Hessian is never formed (Nocedal & Wright, 2006, section
    7.1).
    """

    def step(carry: tuple[Summit, Array, Array]) -> tuple[Summit, Array, Array]:
        (point, root, _, is_peak), count, _ = carry
        (value, slope), change = jax.linearize(jax.value_and_grad(objective), point)

        def bend(direction: Array) -> Array:
            return -change(jnp.broadcast_to(direction, point.shape))[1]

        if dense:
            columns = lax.map(bend, jnp.eye(point.shape[1], dtype=point.dtype))
            root, is_peak = _inverse_root(jnp.moveaxis(columns, 0, -1))
            move = jnp.einsum("bij,bj->bi", root, jnp.einsum("bij,bi->bj", root, slope))
        else:
            move = _conjugate_gradients(bend, slope)
        gain = jnp.vdot(slope, move) / 2
        move = shortened(move, curved)
        length = _backtrack(lambda length: objective(point + length * move), value, gain)
        point = jnp.where(length > 0, point + length * move, point)
        return Summit(point, root, gain, is_peak), count + 1, length > 0

    def goes_on(carry: tuple[Summit, Array, Array]) -> Array:
        summit, count, has_moved = carry
        return has_moved & (summit.gain > _NEAR) & (count < (_MOST_STEPS if dense else 1))

    size = start.shape[1] * dense
    root = jnp.zeros((len(start), size, size), start.dtype)
    first = Summit(start, root, jnp.asarray(np.inf, start.dtype), jnp.asarray(True))
    return lax.while_loop(goes_on, step, (first, jnp.asarray(0), jnp.asarray(True)))[0]


def shortened(move: Array, curved: np.ndarray) -> Array:
    """Shorten each block's step so that it is limited in the `curved` columns."""
    return move / jnp.maximum(1, jnp.abs(move * curved).max(1, keepdims=True) / _LONGEST_STEP)


def _inverse_root(bends: Array) -> tuple[Array, Array]:
    """Return an inverse square root of the curvature, and whether it is that of a maximum.

    Negative eigenvalues are replaced by their absolute values, so that a step leaves a saddle.
    """
    diagonal = jnp.abs(jnp.diagonal(bends, axis1=1, axis2=2))
    scales = lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))
    if bends.shape[-1] == 1:
        return scales[..., None], (bends >= 0).all()
    values, vectors = jnp.linalg.eigh(bends * scales[:, :, None] * scales[:, None, :])
    floor = 100 * np.finfo(bends.dtype).eps
    lengths = lax.rsqrt(jnp.maximum(jnp.abs(values), floor))
    return scales[:, :, None] * vectors * lengths[:, None, :], (values > -(floor**0.5)).all()


def _conjugate_gradients(bend: Callable[[Array], Array], slope: Array) -> Array:
    enough = 1e-6 * jnp.vdot(slope, slope)

    def step(carry: Any) -> Any:
        move, residual, direction, count = carry
        bent, size = bend(direction), jnp.vdot(residual, residual)
        curvature = jnp.vdot(direction, bent)
        length = size / jnp.where(curvature == 0, size, jnp.abs(curvature))
        later = residual - length * bent
        turned = later + jnp.vdot(later, later) / size * direction
        count = jnp.where(curvature > 0, count + 1, _MOST_PRODUCTS)
        return move + length * direction, later, turned, count

    def goes_on(carry: Any) -> Array:
        return (jnp.vdot(carry[1], carry[1]) > enough) & (carry[3] < _MOST_PRODUCTS)

    return lax.while_loop(goes_on, step, (jnp.zeros_like(slope), slope, slope, 0))[0]


def _backtrack(along: Callable[[Array], Array], value: Array, gain: Array) -> Array:
    """Return the first step length of 1, 1/2, 1/4... that does not lower the value, or else 0."""
    # Near the maximum, allow for rounding so that a good step is not rejected.
    rounding = 8 * np.finfo(value.dtype).eps * jnp.abs(value)
    least = value - jnp.where(gain < _NEAR, rounding, 0)
    shortest = 2.0**-_MOST_HALVINGS

    def is_too_long(length: Array) -> Array:
        return ~(along(length) >= least) & (length > shortest)

    length = lax.while_loop(is_too_long, lambda length: length / 2, jnp.ones_like(value))
    return jnp.where(length > shortest, length, 0)
