"""Vectors of counts with a fixed total."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ppl.distributions import constraints, samplers, special
from ppl.distributions.arrays import ArrayInput, as_float, floats
from ppl.distributions.base import Distribution
from ppl.distributions.bounded import Dirichlet
from ppl.distributions.categorical import Weighted, as_counts
from ppl.distributions.counts import checked_total
from ppl.runtime.types import AnyArray, Shape


class Multinomial(Weighted):
    """The multinomial distribution of how many independent trials fall in each state.

    Args:
        total_count: The number of trials, a whole number of 0 or more.
        probs: The probability of each state, along the last axis. They must sum to 1.
        logits: Their logarithms, up to a constant. Give exactly one of `probs` and `logits`.

    >>> from ppl import distributions as dist
    >>> dist.Multinomial(8, [0.25, 0.75]).mean.tolist()
    [2.0, 6.0]
    """

    arg_constraints = {"total_count": constraints.nonnegative_integer} | Weighted.arg_constraints
    total_count: AnyArray

    def __init__(
        self,
        total_count: ArrayInput = 1,
        probs: ArrayInput | None = None,
        logits: ArrayInput | None = None,
    ) -> None:
        super().__init__(total_count=total_count, **self._one_of(probs=probs, logits=logits))
        self.event_shape = (self._size,)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.multinomial(self.total_count)

    def draw(self, key: Array, shape: Shape) -> Array:
        probs = jnp.broadcast_to(self._probs, shape + self.event_shape)
        return as_counts(samplers.draw_multinomial(key, as_float(self.total_count), probs))

    def log_density(self, value: AnyArray) -> Array:
        counts, log_probs = as_float(value), self.log_probs
        if special.is_large(self.total_count):
            return special.log_multinomial(counts, log_probs)
        log_coefficient = lax.lgamma(checked_total(self.total_count) + 1) - lax.lgamma(
            counts + 1
        ).sum(-1)
        return special.times(counts, log_probs).sum(-1) + log_coefficient

    @property
    def mean(self) -> Array:
        return self._per_entry(checked_total(self.total_count)[..., None] * self._probs)

    @property
    def variance(self) -> Array:
        return self.mean * (1 - self._probs)


class DirichletMultinomial(Distribution):
    """Multinomial counts whose probabilities are drawn from a Dirichlet distribution.

    Args:
        concentration: The Dirichlet's parameters: a positive number for each state, along the last
            axis. A smaller sum gives more overdispersion.
        total_count: The number of trials, a whole number of 0 or more.

    >>> from ppl import distributions as dist
    >>> dist.DirichletMultinomial([1, 3], total_count=8).mean.tolist()
    [2.0, 6.0]
    """

    arg_constraints = Dirichlet.arg_constraints | {"total_count": constraints.nonnegative_integer}
    concentration: AnyArray
    total_count: AnyArray

    def __init__(self, concentration: ArrayInput, total_count: ArrayInput = 1) -> None:
        super().__init__(concentration=concentration, total_count=total_count)
        self.event_shape = self.concentration.shape[-1:]

    @property
    def support(self) -> constraints.Constraint:
        return constraints.multinomial(self.total_count)

    def draw(self, key: Array, shape: Shape) -> Array:
        probs_key, count_key = jax.random.split(key)
        probs = Dirichlet(self.concentration).draw(probs_key, shape)
        return as_counts(samplers.draw_multinomial(count_key, as_float(self.total_count), probs))

    def log_density(self, value: AnyArray) -> Array:
        return special.log_dirichlet_multinomial(*floats(value, self.concentration))

    @property
    def mean(self) -> Array:
        total = checked_total(self.total_count)[..., None]
        return self._per_entry(total * Dirichlet(self.concentration).mean)

    @property
    def variance(self) -> Array:
        total, concentration = floats(self.total_count, self.concentration)
        multiplier = total * (total + concentration.sum(-1))
        return self._per_entry(multiplier[..., None] * Dirichlet(concentration).variance)
