"""The transformer of NPE's flow. Importing this file imports FlowJAX."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flowjax.bijections import AbstractBijection
from jax import Array

_BINS, _REACH, _NARROWEST = 8, 4.0, 1e-3


class ShiftedSpline(AbstractBijection):
    """An affine map, and then a rational-quadratic spline (Durkan et al., 2019) on ±4.

    It picks a bin by a masked sum. The search and gathers of FlowJAX's own spline make training
    several times slower on a CPU. With all of `free` at 0 it is the identity.
    """

    free: Array
    shape: ClassVar[tuple[int, ...]] = ()  # type: ignore[misc]
    cond_shape: ClassVar[None] = None  # type: ignore[misc]

    def __init__(self) -> None:
        self.free = jnp.asarray(np.zeros(3 * _BINS + 1, np.float32))

    def _affine(self) -> tuple[Array, Array]:
        return self.free[0], 3 * jnp.tanh(self.free[1] / 3)  # the shift and the log scale

    def _bin(self, point: Array, side: int) -> list[Array]:
        """The bin whose inputs (side 0) or outputs hold the point: its corner, size and slopes."""
        shares = jax.nn.softmax(self.free[2 : 2 + 2 * _BINS].reshape(2, _BINS))
        sizes = 2 * _REACH * (_NARROWEST + (1 - _BINS * _NARROWEST) * shares)
        starts = sizes @ np.triu(np.ones((_BINS, _BINS), np.float32), 1) - _REACH
        slopes = jnp.pad(
            jnp.exp(5 * jnp.tanh(self.free[2 + 2 * _BINS :] / 5)), 1, constant_values=1
        )
        chosen = np.arange(_BINS) == jnp.sum(point >= starts[side, 1:])
        table = jnp.concatenate([starts, sizes, slopes[None, :-1], slopes[None, 1:]])
        return list(jnp.where(chosen, table, 0).sum(1))

    def transform_and_log_det(self, x: Any, condition: Any = None) -> tuple[Array, Array]:
        shift, log_scale = self._affine()
        x = (x - shift) * jnp.exp(log_scale)
        inside = jnp.clip(x, -_REACH, _REACH)  # the ends have slope 1, as have the tails
        x0, y0, width, height, left, right = self._bin(inside, 0)
        t, slope = (inside - x0) / width, height / width
        below = slope + (left + right - 2 * slope) * t * (1 - t)
        y = y0 + height * (slope * t**2 + left * t * (1 - t)) / below
        rise = (slope / below) ** 2 * (right * t**2 + 2 * slope * t * (1 - t) + left * (1 - t) ** 2)
        return y + (x - inside), log_scale + jnp.log(rise)

    def inverse_and_log_det(self, y: Any, condition: Any = None) -> tuple[Array, Array]:
        inside = jnp.clip(y, -_REACH, _REACH)
        x0, y0, width, height, left, right = self._bin(inside, 1)
        gap, slope = inside - y0, height / width
        bend = gap * (left + right - 2 * slope)
        a, b, c = height * (slope - left) + bend, height * left - bend, slope * gap
        t = 2 * c / (b + jnp.sqrt(jnp.maximum(b**2 + 4 * a * c, 0)))
        shift, log_scale = self._affine()
        x = (x0 + t * width + (y - inside)) * jnp.exp(-log_scale) + shift
        return x, -self.transform_and_log_det(x)[1]
