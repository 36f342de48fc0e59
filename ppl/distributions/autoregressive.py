"""The stationary autoregressive process."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.distributions import constraints, special
from ppl.distributions.arrays import ArrayInput, as_float, as_shape, to_common_backend
from ppl.distributions.base import Distribution
from ppl.distributions.batched import Parameters
from ppl.distributions.constraints import Constraint
from ppl.distributions.fields import read_loc
from ppl.distributions.markov import MarkovChain
from ppl.distributions.normal import NORMAL_ENTROPY
from ppl.errors import ModelError
from ppl.runtime.types import AnyArray, Shape


def _lower_orders(coefficients: AnyArray) -> list[AnyArray]:
    """Return the coefficients of the best linear predictions from the last 1, 2, ..., p values.

    This is the Levinson-Durbin recursion, run backwards. The last coefficient of each order is a
    partial autocorrelation.
    """
    orders = [coefficients]
    while orders[0].shape[-1] > 1:
        rest, last = orders[0][..., :-1], orders[0][..., -1:]
        orders.insert(0, (rest + last * rest[..., ::-1]) / (1 - last**2))
    return orders


class Stationary(Constraint):
    """The coefficients of stationary autoregressions."""

    event_dim = 1

    def check(self, value: ArrayInput) -> AnyArray:
        xp, value = to_common_backend(value)
        with np.errstate(all="ignore"):
            partial = xp.stack([order[..., -1] for order in _lower_orders(value)], -1)
        return (abs(partial) < 1).all(-1)

    def feasible_like(self, value: ArrayInput) -> AnyArray:
        return np.zeros(np.shape(value))

    def __str__(self) -> str:
        return "stationary, with every partial autocorrelation strictly between -1 and 1"


class Autoregressive(MarkovChain):
    """A stationary autoregressive series of order p, whose whole sequence is one event.

    With x the series less `loc`, x[t] is normal with mean `coefficients[0] * x[t - 1] + ... +
    coefficients[p - 1] * x[t - p]`. The first p values come from the stationary distribution. It is
    a Markov chain of order p, so missing values and forecasts are as for a `MarkovChain`.

    Args:
        coefficients: One for each lag, along the last axis, or a single number for an AR(1). They
            must make the series stationary.
        scale: The standard deviation of the innovations, which must be positive.
        length: The number of values, at least 1.
        loc: The mean, as one number or as one for each time.

    Raises:
        ModelError: If there are no coefficients, `length` is below 1, or `loc` does not match it.

    >>> from ppl import distributions as dist
    >>> dist.Autoregressive(0.6, 0.8, length=3).variance.round(3).tolist()
    [1.0, 1.0, 1.0]
    """

    arg_constraints = {
        "coefficients": Stationary(),
        "scale": constraints.positive,
        "loc": constraints.real_vector,
    }
    reparameterised = True
    coefficients: AnyArray
    scale: AnyArray
    loc: AnyArray
    _traced_step = None

    def __init__(
        self, coefficients: ArrayInput, scale: ArrayInput, length: int, *, loc: ArrayInput = 0.0
    ) -> None:
        (self.length,) = as_shape((length,))
        if self.length < 1:
            raise ModelError("Autoregressive's length is its number of values, so it is 1 or more.")
        lags = self._read("coefficient", coefficients)
        if lags.shape[-1:] == (0,):
            raise ModelError("Autoregressive has no coefficients. For white noise, give it 0.")
        Distribution.__init__(
            self,
            event_shape=self.length,
            coefficients=lags if lags.ndim else lags[None],
            scale=scale,
            loc=read_loc(self, loc, self.length),
        )

    @property
    def states(self) -> tuple[Hashable, ...] | None:
        return None

    @property
    def support(self) -> Constraint:
        return constraints.real_vector

    def parameters(self) -> Parameters:
        return Distribution.parameters(self)

    @property
    def _order(self) -> int:
        return self.coefficients.shape[-1]

    def _predictions(self) -> tuple[list[AnyArray], Array]:
        """Describe the prediction of a value from the k values before it, for each k up to p.

        Returns:
            The coefficients for k = 1, ..., p. Also the standard deviations of the errors for
            k = 0, ..., p, along the last axis. Those are NaN unless the series is stationary.
        """
        orders = _lower_orders(as_float(self.coefficients))
        partial = jnp.stack([order[..., -1] for order in orders], -1)
        log_shrinkage = jnp.log1p(-partial) + jnp.log1p(partial)
        later = np.arange(self._order) >= np.arange(self._order + 1)[:, None]
        ratios = jnp.exp(-0.5 * (log_shrinkage[..., None, :] * later).sum(-1))
        return orders, special.if_positive(as_float(self.scale))[..., None] * ratios

    def _at_each_time(self, by_order: Array) -> Array:
        """Expand an array with an entry for each k, from 0 to p, to one for each time."""
        first, last = by_order[..., : min(self._order, self.length)], by_order[..., -1:]
        rest = jnp.broadcast_to(last, (*last.shape[:-1], self.length - first.shape[-1]))
        return jnp.concatenate([first, rest], -1)

    def _innovations(self, x: Array, orders: list[AnyArray]) -> Array:
        """Return each value less its prediction from the earlier ones."""
        order, length = self._order, self.length
        x = jnp.broadcast_to(x, np.broadcast_shapes(x.shape, (*orders[0].shape[:-1], 1)))
        pieces = [x[..., :1]]
        for time in range(1, min(order, length)):
            predicted = (orders[time - 1] * x[..., :time][..., ::-1]).sum(-1, keepdims=True)
            pieces.append(x[..., time : time + 1] - predicted)
        if length > order:
            rest = x[..., order:]
            for lag in range(1, order + 1):
                rest -= orders[-1][..., lag - 1 : lag] * x[..., order - lag : length - lag]
            pieces.append(rest)
        return jnp.concatenate(pieces, -1)

    def step_log_densities(self, value: AnyArray) -> Array:
        """Return the log density of each value given the earlier ones, with time last."""
        orders, scales = self._predictions()
        innovations = self._innovations(as_float(value) - as_float(self.loc), orders)
        normalisers = self._at_each_time(jnp.log(scales) + special.LOG_SQRT_2PI)
        return -0.5 * (innovations * self._at_each_time(1 / scales)) ** 2 - normalisers

    def log_density(self, value: AnyArray) -> Array:
        return self.step_log_densities(value).sum(-1)

    def draw(self, key: Array, shape: Shape) -> Array:
        return self.redraw(key, np.zeros(shape + self.event_shape), np.zeros(self.length, bool))

    def redraw(self, key: Array, value: AnyArray, kept: AnyArray) -> Array:
        """Keep the values marked in `kept`, and draw each of the others given the earlier ones."""
        (orders, scales), order = self._predictions(), self._order
        shape = np.broadcast_shapes(np.shape(value), np.shape(kept), self.shape())
        # Row k holds the coefficients for a prediction from k values. Lags before the start are 0.
        table = jnp.zeros((order + 1, *orders[-1].shape))
        for known, coefficients in enumerate(orders, 1):
            table = table.at[known, ..., :known].set(coefficients)

        def advance(recent: Array, step: tuple[Array, ...]) -> tuple[Array, Array]:
            known, noise, given, is_kept = step
            x = jnp.where(is_kept, given, (table[known] * recent).sum(-1) + noise)
            return jnp.concatenate([x[..., None], recent[..., :-1]], -1), x

        value, loc = as_float(value), as_float(self.loc)
        noise = self._at_each_time(scales) * jax.random.normal(key, shape)
        by_time = [
            jnp.moveaxis(jnp.broadcast_to(x, shape), -1, 0) for x in (noise, value - loc, kept)
        ]
        steps = (jnp.minimum(jnp.arange(self.length), order), *by_time)
        _, series = lax.scan(advance, jnp.zeros((*shape[:-1], order)), steps)
        return jnp.where(kept, value, loc + jnp.moveaxis(series, 0, -1))

    @property
    def mean(self) -> Array:
        return self._per_entry(self.loc)

    @property
    def variance(self) -> Array:
        return self._per_entry(self._predictions()[1][..., :1] ** 2)

    def entropy(self) -> Array:
        each = self._at_each_time(jnp.log(self._predictions()[1]) + NORMAL_ENTROPY)
        return self._per_event(each.sum(-1))
