"""Continuous distributions whose CDFs and quantiles are elementary functions."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.distributions import constraints, special
from ppl.distributions.arrays import ArrayInput, floats
from ppl.distributions.univariate import (
    LocationScale,
    Tails,
    Univariate,
    from_log_sf,
    from_smaller_tail,
)
from ppl.runtime.types import AnyArray


def _hazard_tails(log_hazard: Array) -> Tails:
    """Return both log tails from the log of the cumulative hazard H, where P(X > x) = exp(-H).

    The lower tail stays accurate even where H itself would underflow.
    """
    below = special.log1mexp(-jnp.exp(jnp.clip(log_hazard, -40, 10)))
    return jnp.where(log_hazard < -40, log_hazard, below), -jnp.exp(log_hazard)


def _log_hazard(log_below: Array, log_above: Array) -> Array:
    """Return the log cumulative hazard from both log tails. This inverts `_hazard_tails`."""
    tiny = log_below < -40
    return jnp.where(tiny, log_below, jnp.log(-jnp.where(tiny, -1, log_above)))


class Laplace(LocationScale):
    """The Laplace, or double exponential, distribution.

    Args:
        loc: The mean, which is also the median.
        scale: The mean absolute deviation, which must be positive.

    >>> from ppl import distributions as dist
    >>> float(dist.Laplace(0, 1).variance)
    2.0
    """

    _standard_variance = 2.0
    _standard_entropy = 1 + special.LOG_2

    def _standard_log_density(self, z: Array) -> Array:
        return -jnp.abs(z) - special.LOG_2

    def _standard_tails(self, z: Array) -> Tails:
        return from_smaller_tail(jnp.where(z < 0, z, -z) - special.LOG_2, z < 0)

    def _quantile(self, log_below: Array, log_above: Array) -> Array:
        lower = log_below < log_above
        return self._shift_and_scale(
            jnp.where(lower, log_below + special.LOG_2, -log_above - special.LOG_2)
        )


class Logistic(LocationScale):
    """The logistic distribution, whose CDF is the logistic function.

    Args:
        loc: The mean, which is also the median.
        scale: The scale, which must be positive. The standard deviation is π / √3 times it.

    >>> from ppl import distributions as dist
    >>> float(dist.Logistic(0, 1).cdf(0))
    0.5
    """

    _standard_variance = math.pi**2 / 3
    _standard_entropy = 2.0

    def _standard_log_density(self, z: Array) -> Array:
        return z - 2 * special.softplus(z)

    def _standard_tails(self, z: Array) -> Tails:
        return -special.softplus(-z), -special.softplus(z)

    def _quantile(self, log_below: Array, log_above: Array) -> Array:
        return self._shift_and_scale(log_below - log_above)


class Gumbel(LocationScale):
    """The Gumbel distribution, which is a limiting distribution of a maximum.

    Args:
        loc: The mode, which may be any real number.
        scale: The scale, which must be positive.

    >>> from ppl import distributions as dist
    >>> round(float(dist.Gumbel(0, 1).mean), 4)
    0.5772
    """

    _standard_mean = np.euler_gamma
    _standard_variance = math.pi**2 / 6
    _standard_entropy = 1 + np.euler_gamma

    def _standard_log_density(self, z: Array) -> Array:
        return -z - jnp.exp(-z)

    def _standard_tails(self, z: Array) -> Tails:
        return _hazard_tails(-z)[::-1]

    def _quantile(self, log_below: Array, log_above: Array) -> Array:
        return self._shift_and_scale(-_log_hazard(log_above, log_below))


class Weibull(Univariate):
    """The Weibull distribution of a lifetime, with P(X > x) = exp(-(x / scale) ** concentration).

    Args:
        scale: The scale, which must be positive.
        concentration: The shape parameter, which must be positive. The hazard rises with time if it
            is above 1, and falls if it is below 1.

    >>> from ppl import distributions as dist
    >>> round(float(dist.Weibull(1, 2).log_sf(3)), 4)
    -9.0
    """

    arg_constraints = {"scale": constraints.positive, "concentration": constraints.positive}
    support = constraints.positive
    _domain = constraints.nonnegative
    reparameterised = True
    scale: AnyArray
    concentration: AnyArray

    def __init__(self, scale: ArrayInput, concentration: ArrayInput) -> None:
        super().__init__(scale=scale, concentration=concentration)

    @property
    def _checked_parameters(self) -> tuple[Array, ...]:
        return tuple(map(special.if_positive, floats(self.scale, self.concentration)))

    def log_density(self, value: AnyArray) -> Array:
        value, scale, shape = floats(value, self.scale, self.concentration)
        log_scale, zero = jnp.log(scale), value == 0
        log_hazard = shape * (jnp.log(jnp.where(zero, 1, value)) - log_scale)
        hazard = jnp.exp(jnp.where(zero, -jnp.inf, log_hazard))
        return special.xlogy(shape - 1, value) - hazard + (jnp.log(shape) - shape * log_scale)

    def _tails(self, value: Array) -> Tails:
        scale, shape = self._checked_parameters
        return _hazard_tails(shape * (jnp.log(value) - jnp.log(scale)))

    def _quantile(self, log_below: Array, log_above: Array) -> Array:
        scale, shape = self._checked_parameters
        return special.clip_positive(scale * jnp.exp(_log_hazard(log_below, log_above) / shape))

    @property
    def mean(self) -> Array:
        scale, shape = self._checked_parameters
        return self._per_entry(scale * jnp.exp(lax.lgamma(1 + 1 / shape)))

    @property
    def variance(self) -> Array:
        _, shape = self._checked_parameters
        return self.mean**2 * jnp.expm1(lax.lgamma(1 + 2 / shape) - 2 * lax.lgamma(1 + 1 / shape))

    def entropy(self) -> Array:
        scale, shape = self._checked_parameters
        return self._per_event(np.euler_gamma * (1 - 1 / shape) + jnp.log(scale / shape) + 1)


class Pareto(Univariate):
    """The Pareto distribution, a power law with P(X > x) = (scale / x) ** alpha.

    Args:
        scale: The smallest possible value, which must be positive.
        alpha: The tail index, which must be positive. A smaller one gives a heavier tail.

    >>> from ppl import distributions as dist
    >>> float(dist.Pareto(1, 3).mean)
    1.5
    """

    arg_constraints = {"scale": constraints.positive, "alpha": constraints.positive}
    reparameterised = True
    scale: AnyArray
    alpha: AnyArray

    def __init__(self, scale: ArrayInput, alpha: ArrayInput) -> None:
        super().__init__(scale=scale, alpha=alpha)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.greater_than_eq(self.scale)

    @property
    def _checked_parameters(self) -> tuple[Array, ...]:
        return tuple(map(special.if_positive, floats(self.scale, self.alpha)))

    def log_density(self, value: AnyArray) -> Array:
        value, scale, alpha = floats(value, self.scale, self.alpha)
        log_value = jnp.log(value)
        return jnp.log(alpha) + alpha * (jnp.log(scale) - log_value) - log_value

    def _tails(self, value: Array) -> Tails:
        scale, alpha = self._checked_parameters
        return from_log_sf(-alpha * jnp.log1p((value - scale) / scale))

    def _quantile(self, log_below: Array, log_above: Array) -> Array:
        scale, alpha = self._checked_parameters
        return special.clip_positive(scale * jnp.exp(-log_above / alpha))

    @property
    def mean(self) -> Array:
        scale, alpha = self._checked_parameters
        return self._per_entry(scale * alpha / jnp.maximum(alpha - 1, 0))

    @property
    def variance(self) -> Array:
        _, alpha = self._checked_parameters
        return self.mean**2 / (alpha * jnp.maximum(alpha - 2, 0))

    def entropy(self) -> Array:
        scale, alpha = self._checked_parameters
        return self._per_event(jnp.log(scale / alpha) + 1 + 1 / alpha)
