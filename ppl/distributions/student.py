"""Student's t and Cauchy distributions, and the distributions of their absolute values."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.distributions import constraints, samplers, special
from ppl.distributions.arrays import ArrayInput, as_float, is_concrete
from ppl.distributions.tails import beta_tails
from ppl.distributions.univariate import LocationScale, Tails, Univariate, from_smaller_tail
from ppl.runtime.types import AnyArray, Shape


def log_student_normaliser(df: Array, dimension: Array | int) -> Array:
    """Return the log density of a standard t distribution at its centre."""
    return special.log_gamma_ratio(df / 2, dimension / 2) - dimension / 2 * jnp.log(math.pi * df)


def student_entropy(df: Array, dimension: int) -> Array:
    """Return the entropy of a standard t distribution."""
    half = dimension / 2
    # Differentiating the ratio gives a difference of digamma functions without cancellation.
    _, digammas = jax.jvp(lambda x: special.log_gamma_ratio(x, half), [df / 2], [jnp.ones_like(df)])
    return (df / 2 + half) * digammas - log_student_normaliser(df, dimension)


def draw_student_multiplier(key: Array, df: Array, shape: Shape) -> Array:
    """Draw sqrt(df / χ²), the factor that turns a normal variable into a t variable."""
    log_multiplier = 0.5 * (jnp.log(df / 2) - samplers.log_gamma_draw(key, df / 2, shape))
    return jnp.exp(jnp.minimum(log_multiplier, math.log(jnp.finfo(df.dtype).max) - 10))


def student_variance(df: Array) -> Array:
    """Return the variance of a standard t: NaN if df <= 1, and infinite if 1 < df <= 2."""
    return special.nan_unless(df > 1, jnp.where(df > 2, df / jnp.where(df > 2, df - 2, 1), jnp.inf))


@jax.jit
def _folded_tails(distance: Array, df: Array) -> Tails:
    """Return both log tails of |T| at a positive distance, for a standard t variable T."""
    log_odds = 2 * jnp.log(distance) - jnp.log(df)
    # More extreme odds would overflow. There the smaller tail is a power of the odds.
    clipped = jnp.clip(log_odds, -60, 60)
    half = jnp.full_like(df, 0.5)
    below, above = beta_tails(half, df / 2, jax.nn.sigmoid(clipped), jax.nn.sigmoid(-clipped))
    beyond = jnp.where(log_odds < 0, 0.5, -df / 2) * (log_odds - clipped)
    return from_smaller_tail(jnp.where(below < above, below, above) + beyond, below < above)


class StudentT(LocationScale):
    """Student's t distribution.

    Args:
        df: The degrees of freedom, which must be positive. Fewer give heavier tails.
        loc: The centre, which may be any real number.
        scale: The scale, which must be positive. It is less than the standard deviation.

    >>> from ppl import distributions as dist
    >>> float(dist.StudentT(4, 0, 1).variance)
    2.0
    """

    arg_constraints = {"df": constraints.positive} | LocationScale.arg_constraints
    df: AnyArray

    def __init__(self, df: ArrayInput, loc: ArrayInput = 0.0, scale: ArrayInput = 1.0) -> None:
        Univariate.__init__(self, df=df, loc=loc, scale=scale)

    def draw(self, key: Array, shape: Shape) -> Array:
        noise_key, multiplier_key = jax.random.split(key)
        multiplier = draw_student_multiplier(multiplier_key, as_float(self.df), shape)
        return self._shift_and_scale(jax.random.normal(noise_key, shape) * multiplier)

    def log_density(self, value: AnyArray) -> Array:
        df = as_float(self.df)
        normaliser = log_student_normaliser(df, 1) - jnp.log(as_float(self.scale))
        z = self._standardise(value) * lax.rsqrt(df)
        # Ordinary data in float64 are far from overflow, and can skip the guard against it.
        cannot_overflow = (
            z.dtype == np.float64
            and is_concrete(value)
            and np.all(np.abs(np.asarray(value)) < 1e50)
        )
        log_kernel = jnp.log1p(z * z) if cannot_overflow else special.log1p_square(z)
        return -0.5 * (df + 1) * log_kernel + normaliser

    def _standard_tails(self, z: Array) -> Tails:
        df = as_float(self.df)
        # The tails of |T| have no gradient at 0, so near 0 the CDF is taken to be linear.
        central = jnp.abs(z) < 1e-8
        _, outside = _folded_tails(jnp.where(central, 1, jnp.abs(z)), df)
        linear_term = 2 * jnp.exp(log_student_normaliser(df, 1)) * jnp.where(central, z, 0)
        tail = jnp.where(central, jnp.log1p(linear_term), outside) - special.LOG_2
        return from_smaller_tail(tail, central | (z < 0))

    @property
    def _standard_mean(self) -> Array:
        return special.nan_unless(as_float(self.df) > 1, 0.0)

    @property
    def _standard_variance(self) -> Array:
        return student_variance(as_float(self.df))

    @property
    def _standard_entropy(self) -> Array:
        return student_entropy(as_float(self.df), 1)


class Cauchy(LocationScale):
    """The Cauchy distribution, whose mean and variance are undefined (NaN).

    Args:
        loc: The median, which may be any real number.
        scale: Half the interquartile range, which must be positive.

    >>> from ppl import distributions as dist
    >>> round(float(dist.Cauchy(0, 1).cdf(1)), 4)
    0.75
    """

    _standard_mean = _standard_variance = math.nan
    _standard_entropy = math.log(4 * math.pi)

    def _standard_log_density(self, z: Array) -> Array:
        return -special.log1p_square(z) - special.LOG_PI

    def _standard_tails(self, z: Array) -> Tails:
        angle = jnp.arctan2(1, jnp.where(z < 0, -z, z))
        return from_smaller_tail(jnp.log(angle) - special.LOG_PI, z < 0)

    def _quantile(self, log_below: Array, log_above: Array) -> Array:
        lower = log_below < log_above
        distance = 1 / jnp.tan(math.pi * jnp.exp(jnp.where(lower, log_below, log_above)))
        return self._shift_and_scale(jnp.where(lower, -distance, distance))


class _Folded(Univariate):
    """The distribution of |X|, where X follows `_unfolded`, which is symmetric about zero."""

    support = constraints.nonnegative
    reparameterised = True
    scale: AnyArray

    @property
    def _unfolded(self) -> LocationScale:
        raise NotImplementedError

    def draw(self, key: Array, shape: Shape) -> Array:
        return jnp.abs(self._unfolded.draw(key, shape))

    def log_density(self, value: AnyArray) -> Array:
        return self._unfolded.log_density(value) + special.LOG_2

    def entropy(self) -> Array:
        return self._per_event(self._unfolded.entropy() - special.LOG_2)


class HalfStudentT(_Folded):
    """The distribution of the absolute value of a `StudentT(df, 0, scale)`.

    Args:
        df: The degrees of freedom, which must be positive. Fewer give heavier tails.
        scale: The scale, which must be positive.

    >>> from ppl import distributions as dist
    >>> round(float(dist.HalfStudentT(4, 1).mean), 4)
    1.0
    """

    arg_constraints = {"df": constraints.positive, "scale": constraints.positive}
    df: AnyArray

    def __init__(self, df: ArrayInput, scale: ArrayInput = 1.0) -> None:
        super().__init__(df=df, scale=scale)

    @property
    def _unfolded(self) -> StudentT:
        return StudentT(self.df, 0.0, self.scale)

    def _tails(self, value: Array) -> Tails:
        return _folded_tails(value / as_float(self.scale), as_float(self.df))

    @property
    def mean(self) -> Array:
        df = as_float(self.df)
        standard = 2 * jnp.exp(log_student_normaliser(df, 1)) * df / jnp.maximum(df - 1, 0)
        return self._per_entry(self._unfolded._checked_scale * standard)

    @property
    def variance(self) -> Array:
        return self._unfolded.variance - self.mean**2


class HalfCauchy(_Folded):
    """The distribution of the absolute value of a `Cauchy(0, scale)`.

    Args:
        scale: The median, which must be positive.

    >>> from ppl import distributions as dist
    >>> round(float(dist.HalfCauchy(5).icdf(0.5)), 4)
    5.0
    """

    arg_constraints = {"scale": constraints.positive}

    def __init__(self, scale: ArrayInput = 1.0) -> None:
        super().__init__(scale=scale)

    @property
    def _unfolded(self) -> Cauchy:
        return Cauchy(0.0, self.scale)

    def _tails(self, value: Array) -> Tails:
        z = value / self._unfolded._checked_scale
        angle = jnp.where(z < 1, jnp.arctan(z), jnp.arctan2(1, z))
        return from_smaller_tail(jnp.log(angle * (2 / math.pi)), z < 1)

    def _quantile(self, log_below: Array, log_above: Array) -> Array:
        lower = log_below < log_above
        tangent = jnp.tan(math.pi / 2 * jnp.exp(jnp.where(lower, log_below, log_above)))
        return self._unfolded._shift_and_scale(jnp.where(lower, tangent, 1 / tangent))

    @property
    def mean(self) -> Array:
        return self._per_entry(math.inf)

    @property
    def variance(self) -> Array:
        return self._per_entry(math.nan)
