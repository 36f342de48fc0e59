"""The normal distribution and its close relatives."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.distributions import constraints, special
from ppl.distributions.arrays import ArrayInput, as_float, floats
from ppl.distributions.tails import log_normal_cdf, normal_quantile
from ppl.distributions.univariate import LocationScale, Tails, Univariate, from_smaller_tail
from ppl.runtime.types import AnyArray, Shape

NORMAL_ENTROPY = 0.5 + special.LOG_SQRT_2PI


class Normal(LocationScale):
    """The normal, or Gaussian, distribution.

    Args:
        loc: The mean, which may be any real number.
        scale: The standard deviation, which must be positive.

    >>> from ppl import distributions as dist
    >>> round(float(dist.Normal(0, 1).log_cdf(-40)), 2)
    -804.61
    """

    _standard_variance = 1.0
    _standard_entropy = NORMAL_ENTROPY

    def draw(self, key: Array, shape: Shape) -> Array:
        return self._shift_and_scale(jax.random.normal(key, shape))

    def log_density(self, value: AnyArray) -> Array:
        z = self._standardise(value)
        return -0.5 * (z * z) - (jnp.log(as_float(self.scale)) + special.LOG_SQRT_2PI)

    def _standard_tails(self, z: Array) -> Tails:
        return log_normal_cdf(z), log_normal_cdf(-z)

    def _quantile(self, log_below: Array, log_above: Array) -> Array:
        return self._shift_and_scale(normal_quantile(log_below, log_above))


class HalfNormal(Univariate):
    """The distribution of the absolute value of a `Normal(0, scale)`.

    Args:
        scale: The standard deviation of that normal, which must be positive.

    >>> from ppl import distributions as dist
    >>> round(float(dist.HalfNormal(1).log_prob(0)), 4)
    -0.2258
    """

    arg_constraints = {"scale": constraints.positive}
    support = constraints.nonnegative
    reparameterised = True
    scale: AnyArray

    def __init__(self, scale: ArrayInput = 1.0) -> None:
        super().__init__(scale=scale)

    @property
    def _scale(self) -> Array:
        return special.if_positive(as_float(self.scale))

    def draw(self, key: Array, shape: Shape) -> Array:
        return self._scale * jnp.abs(jax.random.normal(key, shape))

    def log_density(self, value: AnyArray) -> Array:
        value, scale = floats(value, self.scale)
        z = value * (1 / scale)
        return -0.5 * (z * z) - (jnp.log(scale) + (special.LOG_SQRT_2PI - special.LOG_2))

    def _tails(self, value: Array) -> Tails:
        z = value / self._scale
        below = jnp.log(lax.erf(z * math.sqrt(0.5)))
        return from_smaller_tail(jnp.where(z < 1, below, log_normal_cdf(-z) + special.LOG_2), z < 1)

    def _quantile(self, log_below: Array, log_above: Array) -> Array:
        near = math.sqrt(2) * lax.erf_inv(jnp.exp(jnp.minimum(log_below, -0.5)))
        far = -normal_quantile(log_above - special.LOG_2, jnp.zeros_like(log_above))
        return self._scale * jnp.where(log_below < -1, near, far)

    @property
    def mean(self) -> Array:
        return self._per_entry(self._scale * math.sqrt(2 / math.pi))

    @property
    def variance(self) -> Array:
        return self._per_entry(self._scale**2 * (1 - 2 / math.pi))

    def entropy(self) -> Array:
        return self._per_event(jnp.log(self._scale) + (NORMAL_ENTROPY - special.LOG_2))


class LogNormal(Univariate):
    """The distribution of a positive number whose logarithm is normal.

    Args:
        loc: The mean of the logarithm.
        scale: The standard deviation of the logarithm, which must be positive.

    >>> from ppl import distributions as dist
    >>> float(dist.LogNormal(0, 1).cdf(1))
    0.5
    """

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    support = constraints.positive
    reparameterised = True
    loc: AnyArray
    scale: AnyArray

    def __init__(self, loc: ArrayInput = 0.0, scale: ArrayInput = 1.0) -> None:
        super().__init__(loc=loc, scale=scale)

    @property
    def _logarithm(self) -> Normal:
        """The normal distribution of the logarithm."""
        return Normal(self.loc, self.scale)

    def draw(self, key: Array, shape: Shape) -> Array:
        return special.clip_positive(jnp.exp(self._logarithm.draw(key, shape)))

    def log_density(self, value: AnyArray) -> Array:
        log_value = jnp.log(as_float(value))
        return self._logarithm.log_density(log_value) - log_value

    def _tails(self, value: Array) -> Tails:
        return self._logarithm._tails(jnp.log(value))

    def _quantile(self, log_below: Array, log_above: Array) -> Array:
        return jnp.exp(self._logarithm._quantile(log_below, log_above))

    @property
    def mean(self) -> Array:
        return self._per_entry(jnp.exp(self._logarithm.mean + self._logarithm.variance / 2))

    @property
    def variance(self) -> Array:
        return self.mean**2 * jnp.expm1(self._logarithm.variance)

    def entropy(self) -> Array:
        return self._per_event(self._logarithm.entropy() + self._logarithm.mean)


class SkewNormal(LocationScale):
    """Azzalini's skew normal, of density 2 φ(z) Φ(skewness × z) / scale at z = (x - loc) / scale.

    Args:
        loc: The location, which is the mean only if `skewness` is 0.
        scale: The scale, which must be positive.
        skewness: The shape parameter, any real number. A positive one gives a longer right tail. It
            is not the standardised third moment.

    >>> from ppl import distributions as dist
    >>> round(float(dist.SkewNormal(0, 1, skewness=1).cdf(0)), 4)
    0.25
    """

    arg_constraints = LocationScale.arg_constraints | {"skewness": constraints.real}
    skewness: AnyArray

    def __init__(
        self, loc: ArrayInput = 0.0, scale: ArrayInput = 1.0, skewness: ArrayInput = 0.0
    ) -> None:
        Univariate.__init__(self, loc=loc, scale=scale, skewness=skewness)

    def draw(self, key: Array, shape: Shape) -> Array:
        first, second = jax.random.normal(key, (2, *shape))
        skewness = as_float(self.skewness)
        return self._shift_and_scale((skewness * jnp.abs(first) + second) / jnp.hypot(1, skewness))

    def _standard_log_density(self, z: Array) -> Array:
        return _log_skew_density(z, as_float(self.skewness))

    def _standard_tails(self, z: Array) -> Tails:
        return _skew_tails(z, as_float(self.skewness))

    @property
    def _standard_mean(self) -> Array:
        skewness = as_float(self.skewness)
        return math.sqrt(2 / math.pi) * skewness / jnp.hypot(1, skewness)

    @property
    def _standard_variance(self) -> Array:
        return 1 - self._standard_mean**2

    @property
    def _standard_entropy(self) -> Array:
        skewness = as_float(self.skewness)
        distance, log_weights = _half_line_rule(1 / jnp.hypot(1, skewness))
        log_cdfs = (log_normal_cdf(sign * skewness[..., None] * distance) for sign in (1, -1))
        weights = 2 * jnp.exp(log_weights - 0.5 * distance**2 - special.LOG_SQRT_2PI)
        terms = -sum(weights * jnp.exp(log_cdf) * log_cdf for log_cdf in log_cdfs)
        return NORMAL_ENTROPY - special.LOG_2 + jnp.sum(terms, -1)


def _log_skew_density(z: Array, skewness: Array) -> Array:
    """Return the log density of the standard skew normal distribution."""
    return -0.5 * (z * z) + log_normal_cdf(skewness * z) + (special.LOG_2 - special.LOG_SQRT_2PI)


def _half_line_rule(length: Array) -> tuple[Array, Array]:
    """Return quadrature nodes and log weights on (0, ∞), for a decay over about `length`."""
    step = 1 / 8
    t = np.arange(-3.5, 4.2, step)  # a double-exponential rule (Takahasi and Mori 1974)
    log_nodes = as_float(t - np.exp(-t)) + jnp.log(length)[..., None]
    return jnp.exp(log_nodes), log_nodes + as_float(np.log(step * (1 + np.exp(-t))))


@jax.jit
def _skew_tails(z: Array, skewness: Array) -> Tails:
    """Return both log tails of the standard skew normal distribution.

    The light tail is integrated numerically from -|z|. For positive z and skewness, the CDF is that
    integral plus the CDF of a half normal.
    """
    # Reflect the cases of negative skewness, so that the light tail is always the lower one.
    is_right_skewed = skewness >= 0
    z, skewness = jnp.where(is_right_skewed, z, -z), jnp.where(is_right_skewed, skewness, -skewness)
    left = z <= 0
    start = jnp.where(left, z, -z)
    steepness = jnp.hypot(1, skewness)
    distance, log_weights = _half_line_rule(1 / (steepness - start * steepness**2))
    density = _log_skew_density(start[..., None] - distance, skewness[..., None])
    light = jax.nn.logsumexp(density + log_weights, -1)
    half_below, half_above = HalfNormal()._tails(jnp.where(left, 1, z))
    right_below = special.logaddexp(half_below, light)
    right_above = half_above + special.log1mexp(jnp.where(left, -1, light - half_above))
    lower = left | (right_below < right_above)
    smaller = jnp.where(left, light, jnp.where(lower, right_below, right_above))
    return from_smaller_tail(smaller, lower == is_right_skewed)
