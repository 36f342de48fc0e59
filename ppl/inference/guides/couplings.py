"""The layers of `guides.Flow`, on bare arrays. Importing this file imports FlowJAX.

Each coordinate of standard normal noise goes through a spline, which shapes its bulk, and a map
that shapes its tails. Affine coupling layers (Dinh, Sohl-Dickstein and Bengio, 2017) then let each
depend on the others. Both directions take one pass, so the density of a draw is cheap.
"""

import functools
from collections.abc import Callable
from typing import ClassVar

import equinox
import jax
import jax.numpy as jnp
import numpy as np
from flowjax.bijections import AbstractBijection, Coupling
from jax import Array
from jax.typing import ArrayLike

from ppl.results.posteriors.splines import ShiftedSpline
from ppl.runtime.types import AnyArray, PyTree

Weights = dict[str, PyTree]

_FEWEST_PAIRS = 2  # of coupling layers
_WIDTH = 32
_MOST_LOG_SCALE = 3.0  # of one layer


class _Affine(AbstractBijection):
    """A shift and a bounded scale. With `free` at 0 it is the identity."""

    free: Array
    shape: ClassVar[tuple[int, ...]] = ()  # type: ignore[misc]
    cond_shape: ClassVar[None] = None  # type: ignore[misc]

    def __init__(self) -> None:
        self.free = jnp.asarray(np.zeros(2, np.float32))

    def _log_scale(self) -> Array:
        return _MOST_LOG_SCALE * jnp.tanh(self.free[1] / _MOST_LOG_SCALE)

    def transform_and_log_det(self, x: ArrayLike, condition: object = None) -> tuple[Array, Array]:
        return (x - self.free[0]) * jnp.exp(-self._log_scale()), -self._log_scale()

    def inverse_and_log_det(self, y: ArrayLike, condition: object = None) -> tuple[Array, Array]:
        return y * jnp.exp(self._log_scale()) + self.free[0], self._log_scale()


def _tails(x: Array, log_powers: Array) -> tuple[Array, Array]:
    """Make each tail grow as a power of x (Jones and Pewsey, 2009). Also give the log Jacobian."""
    power = jnp.exp(jnp.tanh(jnp.where(x < 0, log_powers[0], log_powers[1])))
    angle = jnp.arcsinh(power * x) / power
    return jnp.sinh(angle), jnp.log(jnp.cosh(angle)) - jnp.log1p((power * x) ** 2) / 2


def _inverse_tails(y: Array, log_powers: Array) -> Array:
    power = jnp.exp(jnp.tanh(jnp.where(y < 0, log_powers[0], log_powers[1])))
    return jnp.sinh(power * jnp.arcsinh(y)) / power


def _orders(size: int) -> np.ndarray:
    """For each layer, the coordinates that it conditions on and then those that it transforms.

    Splitting by each binary digit of the positions, in both orders, lets every coordinate influence
    every other. With an odd number of coordinates a layer conditions on the larger half, so the
    middle one is unchanged by both layers of a pair.
    """
    positions, digits = np.arange(size), (size - 1).bit_length()
    orders = []
    for pair in range(max(digits, _FEWEST_PAIRS) if digits else 0):
        order = np.argsort(positions >> pair % digits & 1, kind="stable")
        orders += [order, np.roll(order, (size + 1) // 2)]
    return np.array(orders, np.int32).reshape(-1, size)


class Layers:
    """An invertible map of vectors of one size. Make it outside any trace."""

    def __init__(self, size: int) -> None:
        self.size, self._spline = size, ShiftedSpline()
        orders = _orders(size)
        self._orders = orders, orders.argsort(axis=1).astype(np.int32)
        if size > 1:
            layer = Coupling(
                jax.random.key(0),
                transformer=_Affine(),
                untransformed_dim=(size + 1) // 2,
                dim=size,
                nn_width=_WIDTH,
                nn_depth=2,
                nn_activation=jax.nn.silu,
            )
            self._template, self._rest = equinox.partition(layer, equinox.is_inexact_array)

    def identity(self, rng: np.random.Generator) -> Weights:
        """Random initial weights, but zero in the last layers, so the flow is the identity."""
        shapes = [x.shape for x in jax.tree.leaves(self._template)] if self.size > 1 else []
        sds = [shape[-1] ** -0.5 if len(shape) == 2 else 0.3 for shape in shapes[:-2]] + [0, 0]
        count = len(self._orders[0])
        return {
            "splines": np.zeros((self.size, *self._spline.free.shape)),
            "tails": np.zeros((2, self.size)),
            "couplings": [
                rng.normal(0, sd, (count, *x)) for sd, x in zip(sds, shapes, strict=False)
            ],
        }

    def from_noise(self, weights: Weights, noise: Array) -> Array:
        x = jax.vmap(lambda free, x: self._spline_with(free).inverse(x))(weights["splines"], noise)
        x = _inverse_tails(x, weights["tails"])
        return self._coupled(weights, x, Coupling.inverse_and_log_det, reverse=False)[0]

    def log_density(self, weights: Weights, point: Array) -> Array:
        """The density of `from_noise` at a point, if the noise is standard normal."""
        x, by_couplings = self._coupled(
            weights, point, Coupling.transform_and_log_det, reverse=True
        )
        x, by_tails = _tails(x, weights["tails"])
        splines = jax.vmap(lambda free, x: self._spline_with(free).transform_and_log_det(x))
        noise, by_splines = splines(weights["splines"], x)
        return by_couplings + jnp.sum(by_tails + by_splines + jax.scipy.stats.norm.logpdf(noise))

    def _spline_with(self, free: Array) -> ShiftedSpline:
        return jax.tree.unflatten(jax.tree.structure(self._spline), [free])

    def _coupled(
        self,
        weights: Weights,
        x: Array,
        method: Callable[[Coupling, Array], tuple[Array, Array]],
        *,
        reverse: bool,
    ) -> tuple[Array, Array | float]:
        if self.size == 1:
            return x, 0.0

        def step(
            x: Array, inputs: tuple[list[Array], tuple[AnyArray, AnyArray]]
        ) -> tuple[Array, Array]:
            arrays, (order, back) = inputs
            layer = equinox.combine(
                jax.tree.unflatten(jax.tree.structure(self._template), arrays), self._rest
            )
            y, log_det = method(layer, x[order])
            return y[back], log_det

        x, log_dets = jax.lax.scan(step, x, (weights["couplings"], self._orders), reverse=reverse)
        return x, log_dets.sum()


layers_of = functools.cache(Layers)
