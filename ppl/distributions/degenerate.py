"""Two degenerate distributions: an improper flat density, and a point mass."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.distributions import constraints
from ppl.distributions.arrays import (
    ArrayInput,
    ShapeInput,
    as_float,
    as_shape,
    floats,
    is_concrete,
    last_axes,
)
from ppl.distributions.base import Distribution
from ppl.distributions.batched import Parameters
from ppl.distributions.constraint import Bound
from ppl.distributions.constraints import Constraint
from ppl.errors import ModelError
from ppl.runtime.types import AnyArray, Shape


class Flat(Distribution):
    """An improper prior, whose density is 1 all over its support. Nothing can be drawn from it.

    Args:
        support: One of `dist.constraints`. By default it is the real line.
        shape: The shape of a value, including the support's own axes, such as that of a simplex.

    Raises:
        ModelError: If `support` is not a constraint, or `shape` has too few axes for it.

    >>> from ppl import distributions as dist
    >>> dist.Flat(dist.constraints.simplex, (5, 3)).batch_shape
    (5,)
    """

    support: Constraint = constraints.real

    def __init__(self, support: Constraint = constraints.real, shape: ShapeInput = ()) -> None:
        if not isinstance(support, Constraint):
            raise ModelError(f"Flat's support must be one of `dist.constraints`, not {support!r}.")
        shape = as_shape(shape)
        shape = self._common_shape(
            shape=shape, low=np.shape(support.bounds[0]), high=np.shape(support.bounds[1])
        )
        split = len(shape) - support.event_dim
        if split < 0:
            raise ModelError(
                f"Values that are {support} have {support.event_dim} or more axes, "
                f"but Flat's shape is {shape}. Pass `shape=`."
            )
        self.support = support
        super().__init__(shape[:split], shape[split:])

    def parameters(self) -> Parameters:
        entries = constraints.elementwise(self.support)
        if isinstance(entries, constraints.Interval):
            yield from limit_parameters(entries.low, entries.high, entries.is_discrete)

    def draw(self, key: Array, shape: Shape) -> Array:
        raise ModelError(
            "Flat is improper, so nothing can be drawn from it. "
            "Give the site a proper prior, or fix its value with `ppl.condition`."
        )

    def log_density(self, value: AnyArray) -> Array:
        return jnp.zeros(np.shape(value)[: np.ndim(value) - self.event_dim])


def limit_parameters(low: Bound | None, high: Bound | None, may_be_equal: bool) -> Parameters:
    """Yield a lower and an upper limit as parameters, with constraints that keep them in order.

    Either limit may be None or infinite.
    """
    if low is not None:
        yield "low", low, constraints.extended_real
    if high is not None:
        yield "high", high, constraints.ExtendedReal(low, open_low=not may_be_equal)


class Delta(Distribution):
    """A point mass. In a guide it gives a point estimate.

    Args:
        v: The point, which must be finite.
        log_density: What `log_prob` returns at the point.
        event_dim: How many of the last axes of `v` make up one event.

    Raises:
        ModelError: If `v` has fewer than `event_dim` axes.

    >>> from ppl import distributions as dist
    >>> dist.Delta(2.0).log_prob([2.0, 3.0]).tolist()
    [0.0, -inf]
    """

    arg_constraints = {"v": constraints.real, "log_weight": constraints.extended_real}
    reparameterised = True
    v: AnyArray
    log_weight: AnyArray

    def __init__(
        self, v: ArrayInput = 0.0, log_density: ArrayInput = 0.0, event_dim: int = 0
    ) -> None:
        self.v = self._read("v", v)
        split = self.v.ndim - event_dim
        if not 0 <= split <= self.v.ndim:
            raise ModelError(f"Delta's v of shape {self.v.shape} has no {event_dim} event axes.")
        super().__init__(self.v.shape[:split], self.v.shape[split:], log_weight=log_density)

    @property
    def support(self) -> Constraint:
        return constraints.independent(constraints.real, self.event_dim)

    @property
    def _effective_support(self) -> Constraint:
        is_whole = np.all(np.asarray(self.v) % 1 == 0) if is_concrete(self.v) else self._is_integer
        kind = constraints.IntegerInterval if is_whole else constraints.WithAtoms
        return constraints.independent(kind(self.v, self.v), self.event_dim)

    def _is_atom(self, value: ArrayInput) -> AnyArray | bool:
        return True

    @property
    def _is_integer(self) -> bool:
        return not jnp.issubdtype(self.v.dtype, jnp.floating)

    def draw(self, key: Array, shape: Shape) -> Array:
        point = self.v if self._is_integer else as_float(self.v)
        return jnp.broadcast_to(point, shape + self.event_shape)

    def log_density(self, value: AnyArray) -> Array:
        value, point, log_weight = floats(value, self.v, self.log_weight)
        return jnp.where(jnp.all(value == point, last_axes(self.event_dim)), log_weight, -jnp.inf)

    def log_cdf(self, value: ArrayInput) -> Array:
        if self.event_shape:
            raise self._undefined("cdf for vectors")
        return self._per_event(jnp.where(as_float(value) >= as_float(self.v), 0.0, -jnp.inf))

    def icdf(self, q: ArrayInput) -> Array:
        q = as_float(q)
        return self._per_entry(jnp.where((q >= 0) & (q <= 1), as_float(self.v), jnp.nan))

    @property
    def mean(self) -> Array:
        return self._per_entry(self.v)

    @property
    def variance(self) -> Array:
        return self._per_entry(0.0)

    def entropy(self) -> Array:
        return self._per_event(-as_float(self.log_weight))
