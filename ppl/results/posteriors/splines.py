"""The elementwise bijection that ppl's normalising flows use. This module imports FlowJAX."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flowjax.bijections import AbstractBijection
from jax import Array
from jax.typing import ArrayLike

_BINS = 8
_BOUND = 4.0  # The spline covers this distance either side of 0, and is the identity beyond it.
_SMALLEST_BIN = 1e-3  # the smallest share of that range that a bin may have


class ShiftedSpline(AbstractBijection):
    """An affine map followed by a rational-quadratic spline (Durkan et al., 2019) on [-4, 4].

    It selects a bin with a masked sum, because the search and gathers in FlowJAX's own spline make
    training several times slower on a CPU.

    Attributes:
        free: The unconstrained parameters: the shift, the log scale, the bins' widths and heights,
            and the slopes at the inner knots. All zeros give the identity.
    """

    free: Array
    shape: ClassVar[tuple[int, ...]] = ()  # type: ignore[misc]
    cond_shape: ClassVar[None] = None  # type: ignore[misc]

    def __init__(self) -> None:
        self.free = jnp.asarray(np.zeros(3 * _BINS + 1, np.float32))

    def _affine(self) -> tuple[Array, Array]:
        return self.free[0], 3 * jnp.tanh(self.free[1] / 3)  # the shift and the log scale

    def _bin(self, point: Array, side: int) -> list[Array]:
        """Find the bin that holds a point, along the input (`side` 0) or the output (`side` 1).

        Returns:
            The bin's lowest input and output, its width and height, and its slopes at both ends.
        """
        shares = jax.nn.softmax(self.free[2 : 2 + 2 * _BINS].reshape(2, _BINS))
        sizes = 2 * _BOUND * (_SMALLEST_BIN + (1 - _BINS * _SMALLEST_BIN) * shares)
        starts = sizes @ np.triu(np.ones((_BINS, _BINS), np.float32), 1) - _BOUND
        slopes = jnp.pad(
            jnp.exp(5 * jnp.tanh(self.free[2 + 2 * _BINS :] / 5)), 1, constant_values=1
        )
        chosen = np.arange(_BINS) == jnp.sum(point >= starts[side, 1:])
        table = jnp.concatenate([starts, sizes, slopes[None, :-1], slopes[None, 1:]])
        return list(jnp.where(chosen, table, 0).sum(1))

    def transform_and_log_det(
        self, x: ArrayLike, condition: ArrayLike | None = None
    ) -> tuple[Array, Array]:
        shift, log_scale = self._affine()
        x = (x - shift) * jnp.exp(log_scale)
        inside = jnp.clip(x, -_BOUND, _BOUND)  # the slope at the bounds is 1, as in the tails
        x0, y0, width, height, left, right = self._bin(inside, 0)
        t, slope = (inside - x0) / width, height / width
        denominator = slope + (left + right - 2 * slope) * t * (1 - t)
        y = y0 + height * (slope * t**2 + left * t * (1 - t)) / denominator
        derivative = (slope / denominator) ** 2 * (
            right * t**2 + 2 * slope * t * (1 - t) + left * (1 - t) ** 2
        )
        return y + (x - inside), log_scale + jnp.log(derivative)

    def inverse_and_log_det(
        self, y: ArrayLike, condition: ArrayLike | None = None
    ) -> tuple[Array, Array]:
        inside = jnp.clip(y, -_BOUND, _BOUND)
        x0, y0, width, height, left, right = self._bin(inside, 1)
        offset, slope = inside - y0, height / width
        curvature = offset * (left + right - 2 * slope)
        a, b, c = height * (slope - left) + curvature, height * left - curvature, slope * offset
        t = 2 * c / (b + jnp.sqrt(jnp.maximum(b**2 + 4 * a * c, 0)))
        shift, log_scale = self._affine()
        x = (x0 + t * width + (y - inside)) * jnp.exp(-log_scale) + shift
        return x, -self.transform_and_log_det(x)[1]
