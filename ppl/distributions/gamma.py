"""The gamma family: waiting times, precisions and variances."""

import jax.numpy as jnp
from jax import Array, lax

from ppl.distributions import constraints, samplers, special
from ppl.distributions.arrays import ArrayInput, as_float, floats
from ppl.distributions.pytree import derived
from ppl.distributions.tails import gamma_tails
from ppl.distributions.univariate import Tails, Univariate, from_log_sf
from ppl.runtime.types import AnyArray, Shape


class Exponential(Univariate):
    """The exponential distribution of the waiting time for an event.

    Args:
        rate: The rate of events, which must be positive. The mean is its reciprocal.

    >>> from ppl import distributions as dist
    >>> float(dist.Exponential(2).mean)
    0.5
    """

    arg_constraints = {"rate": constraints.positive}
    support = constraints.nonnegative
    reparameterised = True
    rate: AnyArray

    def __init__(self, rate: ArrayInput = 1.0) -> None:
        super().__init__(rate=rate)

    @property
    def _rate(self) -> Array:
        return special.if_positive(as_float(self.rate))

    def log_density(self, value: AnyArray) -> Array:
        value, rate = floats(value, self.rate)
        return jnp.log(rate) - rate * value

    def _tails(self, value: Array) -> Tails:
        return from_log_sf(-self._rate * value)

    def _quantile(self, log_below: Array, log_above: Array) -> Array:
        return -log_above / self._rate

    @property
    def mean(self) -> Array:
        return self._per_entry(1 / self._rate)

    @property
    def variance(self) -> Array:
        return self.mean**2

    def entropy(self) -> Array:
        return 1 + jnp.log(self.mean)


class _ShapeAndRate(Univariate):
    """What the gamma and inverse gamma distributions share."""

    arg_constraints = {"concentration": constraints.positive, "rate": constraints.positive}
    support = constraints.positive
    reparameterised = True
    concentration: AnyArray
    rate: AnyArray | float

    def __init__(self, concentration: ArrayInput, rate: ArrayInput = 1.0) -> None:
        super().__init__(concentration=concentration, rate=rate)

    @property
    def _checked_parameters(self) -> tuple[Array, Array]:
        concentration, rate = floats(self.concentration, self.rate)
        return special.if_positive(concentration), special.if_positive(rate)

    def _log_draw(self, key: Array, shape: Shape) -> Array:
        """Draw the logarithm of a gamma variable with these parameters."""
        concentration, rate = self._checked_parameters
        return samplers.log_gamma_draw(key, concentration, shape) - jnp.log(rate)


class Gamma(_ShapeAndRate):
    """The gamma distribution, with mean `concentration / rate`.

    Args:
        concentration: The shape parameter, which must be positive.
        rate: The reciprocal of the scale, which must be positive.

    >>> from ppl import distributions as dist
    >>> float(dist.Gamma(3, 2).mean)
    1.5
    """

    _domain = constraints.nonnegative

    def draw(self, key: Array, shape: Shape) -> Array:
        return special.clip_positive(jnp.exp(self._log_draw(key, shape)))

    def log_density(self, value: AnyArray) -> Array:
        return special.log_gamma_density(*floats(value, self.concentration, self.rate))

    def _tails(self, value: Array) -> Tails:
        concentration, rate = self._checked_parameters
        return gamma_tails(concentration, rate * value)

    @property
    def mean(self) -> Array:
        concentration, rate = self._checked_parameters
        return self._per_entry(concentration / rate)

    @property
    def variance(self) -> Array:
        return self.mean / as_float(self.rate)

    def entropy(self) -> Array:
        concentration, rate = self._checked_parameters
        return self._per_event(special.gamma_entropy(concentration) - jnp.log(rate))


class Chi2(Gamma):
    """The chi-squared distribution.

    Args:
        df: The degrees of freedom, which must be positive.

    >>> from ppl import distributions as dist
    >>> float(dist.Chi2(3).variance)
    6.0
    """

    arg_constraints = {"df": constraints.positive}
    rate = 0.5
    df: AnyArray

    def __init__(self, df: ArrayInput) -> None:
        Univariate.__init__(self, df=df)

    @derived
    def concentration(self) -> AnyArray:  # type: ignore[override]
        return self.df / 2


class InverseGamma(_ShapeAndRate):
    """The inverse gamma distribution: that of the reciprocal of a `Gamma(concentration, rate)`.

    Args:
        concentration: The shape parameter, which must be positive.
        rate: The rate of that gamma, which must be positive. SciPy and Stan call it the scale.

    >>> from ppl import distributions as dist
    >>> float(dist.InverseGamma(3, 2).mean)
    1.0
    """

    def draw(self, key: Array, shape: Shape) -> Array:
        tiny = jnp.finfo(as_float(self.rate).dtype).tiny
        return jnp.clip(jnp.exp(-self._log_draw(key, shape)), tiny, 1 / tiny)

    def log_density(self, value: AnyArray) -> Array:
        value, concentration, rate = floats(value, self.concentration, self.rate)
        if special.is_large(self.concentration, if_traced=False):
            return special.log_gamma_density(1 / value, concentration, rate) - 2 * jnp.log(value)
        normaliser = concentration * jnp.log(rate) - special.log_gamma(concentration)
        return normaliser - (concentration + 1) * jnp.log(value) - rate / value

    def _tails(self, value: Array) -> Tails:
        concentration, rate = self._checked_parameters
        return gamma_tails(concentration, rate / value)[::-1]

    @property
    def mean(self) -> Array:
        concentration, rate = self._checked_parameters
        return self._per_entry(jnp.where(concentration <= 1, jnp.inf, rate / (concentration - 1)))

    @property
    def variance(self) -> Array:
        concentration, _ = self._checked_parameters
        return jnp.where(concentration <= 2, jnp.inf, self.mean**2 / (concentration - 2))

    def entropy(self) -> Array:
        concentration, rate = self._checked_parameters
        standard = special.gamma_entropy(concentration) - 2 * lax.digamma(concentration)
        return self._per_event(standard + jnp.log(rate))
