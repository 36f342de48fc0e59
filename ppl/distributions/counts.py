"""Distributions of a single count."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ppl.distributions import constraints, samplers, special
from ppl.distributions.arrays import ArrayInput, as_float, floats
from ppl.distributions.bounded import Beta
from ppl.distributions.categorical import Trials, as_counts
from ppl.distributions.pytree import derived
from ppl.distributions.tails import beta_tails, gamma_tails
from ppl.distributions.univariate import Tails, Univariate, from_log_sf, from_smaller_tail
from ppl.errors import ModelError
from ppl.runtime.internals import is_traced
from ppl.runtime.types import AnyArray, Shape

MAX_TOTAL_COUNT = 1_000_000  # the most terms that BetaBinomial sums for its CDF or entropy


class Count(Univariate):
    """A distribution of a count whose entropy has no closed form, and is found by summation."""

    def entropy(self) -> Array:
        """Sum over the counts around the mean, using every kth count if there are many."""
        mean, sd = lax.stop_gradient((self.mean, jnp.sqrt(self.variance)))
        points = 4096
        first = jnp.maximum(jnp.floor(mean - 12 * sd), 0)
        upper_margin = 40 * jnp.maximum(sd, sd**2 / jnp.maximum(mean, 1e-30)) + 40
        stride = jnp.ceil((mean + upper_margin - first) / points)
        steps = jnp.arange(points).reshape(-1, *[1] * len(self.batch_shape))
        log_mass = self.log_prob(first + stride * steps)
        mass = stride * jnp.exp(log_mass)
        # Skipping counts is accurate only if the probabilities vary smoothly. They then still sum
        # to 1, which serves as the check.
        is_accurate = jnp.abs(mass.sum(0) - 1) < jnp.finfo(mass.dtype).eps ** 0.5
        return special.nan_unless(is_accurate, -special.times(mass, log_mass).sum(0))


class Poisson(Count):
    """The Poisson distribution of a count, whose mean and variance are both `rate`.

    Args:
        rate: The expected count, which must be 0 or more.
        log_rate: Its logarithm, as in Poisson regression. Give exactly one of the two.

    >>> from ppl import distributions as dist
    >>> round(float(dist.Poisson(1e7).log_prob(1e7)), 3)
    -8.978
    """

    arg_constraints = {"rate": constraints.nonnegative, "log_rate": constraints.log_nonnegative}
    support = constraints.nonnegative_integer

    def __init__(
        self, rate: ArrayInput | None = None, *, log_rate: ArrayInput | None = None
    ) -> None:
        super().__init__(**self._one_of(rate=rate, log_rate=log_rate))

    @derived
    def rate(self) -> AnyArray:
        return jnp.exp(as_float(self.log_rate))

    @derived
    def log_rate(self) -> AnyArray:
        return special.safe_log(as_float(self.rate))

    def draw(self, key: Array, shape: Shape) -> Array:
        return as_counts(samplers.draw_poisson(key, jnp.broadcast_to(as_float(self.rate), shape)))

    def log_density(self, value: AnyArray) -> Array:
        large, count = special.is_large(value), as_float(value)
        if "rate" in vars(self):
            rate = as_float(self.rate)
            if large:
                return special.log_poisson(count, special.nan_unless(rate >= 0, rate))
            return special.xlogy(count, rate) - rate - lax.lgamma(count + 1)
        log_rate = as_float(self.log_rate)
        if large:
            return special.log_poisson_from_log_rate(count, log_rate)
        # The `where` avoids 0 × -inf, so that a count of 0 has probability 1 at a rate of 0.
        power = count * jnp.where(count > 0, log_rate, 0)
        return power - jnp.exp(log_rate) - lax.lgamma(count + 1)

    def _tails(self, value: Array) -> Tails:
        below, above = gamma_tails(value + 1, self.mean)[::-1]
        return below, jnp.where(self.mean == 0, -jnp.inf, above)

    @property
    def mean(self) -> Array:
        rate = as_float(self.rate)
        return self._per_entry(special.nan_unless(rate >= 0, rate))

    @property
    def variance(self) -> Array:
        return self.mean


class Binomial(Trials, Count):
    """The binomial distribution of the number of successes in independent trials.

    Args:
        total_count: The number of trials, a whole number of 0 or more.
        probs: The probability of success, from 0 to 1.
        logits: The log odds of success. Give exactly one of `probs` and `logits`.

    >>> from ppl import distributions as dist
    >>> float(dist.Binomial(10, 0.5).variance)
    2.5
    """

    arg_constraints = {"total_count": constraints.nonnegative_integer} | Trials.arg_constraints
    total_count: AnyArray

    def __init__(
        self,
        total_count: ArrayInput = 1,
        probs: ArrayInput | None = None,
        logits: ArrayInput | None = None,
    ) -> None:
        super().__init__(total_count=total_count, **self._one_of(probs=probs, logits=logits))

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.total_count)

    def draw(self, key: Array, shape: Shape) -> Array:
        total = jnp.broadcast_to(as_float(self.total_count), shape)
        return as_counts(samplers.draw_binomial(key, total, *self._outcome_probs))

    def log_density(self, value: AnyArray) -> Array:
        total, successes = checked_total(self.total_count), as_float(value)
        failures = total - successes
        if not special.is_large(self.total_count):
            return self._log_sequence(successes, failures) + _log_choices(total, successes)
        if not self._has_logits:
            return special.log_binomial(successes, failures, *self._outcome_probs)
        return _log_binomial_from_logits(successes, failures, as_float(self.logits))

    def _tails(self, value: Array) -> Tails:
        failures = jnp.maximum(checked_total(self.total_count) - value, 1)
        return beta_tails(value + 1, failures, *self._outcome_probs)[::-1]

    @property
    def mean(self) -> Array:
        return self._per_entry(checked_total(self.total_count) * self._outcome_probs[0])

    @property
    def variance(self) -> Array:
        return self.mean * self._outcome_probs[1]


def checked_total(total_count: ArrayInput) -> Array:
    """Return a number of trials as a float, or NaN if it is not a non-negative integer."""
    total = as_float(total_count)
    return special.nan_unless((total >= 0) & (jnp.floor(total) == total), total)


def _log_choices(total: Array, chosen: Array) -> Array:
    """Return the logarithm of the binomial coefficient."""
    return lax.lgamma(total + 1) - lax.lgamma(chosen + 1) - lax.lgamma(total - chosen + 1)


@jax.jit
def _log_binomial_from_logits(successes: Array, failures: Array, logits: Array) -> Array:
    # Beyond ±60 a probability could underflow. There the log probability is linear in the logit.
    clipped = jnp.clip(logits, -60, 60)
    beyond = -special.times(jnp.where(logits < 0, successes, failures), jnp.abs(logits - clipped))
    probs = jax.nn.sigmoid(clipped), jax.nn.sigmoid(-clipped)
    return special.log_binomial(successes, failures, *probs) + beyond


class Geometric(Trials):
    """The geometric distribution of the number of failures before the first success.

    Args:
        probs: The probability of success, above 0 and at most 1.
        logits: The log odds of success. Give exactly one of `probs` and `logits`.

    >>> from ppl import distributions as dist
    >>> float(dist.Geometric(0.25).mean)
    3.0
    """

    arg_constraints = Trials.arg_constraints | {"probs": constraints.Interval(0, 1, open_low=True)}
    support = constraints.nonnegative_integer

    def __init__(self, probs: ArrayInput | None = None, logits: ArrayInput | None = None) -> None:
        super().__init__(**self._one_of(probs=probs, logits=logits))

    def draw(self, key: Array, shape: Shape) -> Array:
        wait = jnp.log(special.open_uniform(key, shape)) / self._log_outcome_probs[1]
        return as_counts(jnp.floor(jnp.abs(wait)))

    def log_density(self, value: AnyArray) -> Array:
        return self._log_sequence(*floats(1, value))

    def _tails(self, value: Array) -> Tails:
        return from_log_sf((value + 1) * self._log_outcome_probs[1])

    @property
    def mean(self) -> Array:
        success, failure = self._outcome_probs
        return self._per_entry(failure / success)

    @property
    def variance(self) -> Array:
        return self.mean / self._outcome_probs[0]

    def entropy(self) -> Array:
        return self._per_event(-self._log_sequence(*self._outcome_probs) / self._outcome_probs[0])


class NegativeBinomial2(Count):
    """The negative binomial distribution of a count, with variance `mean + mean² / concentration`.

    Args:
        mean: The expected count, which must be 0 or more.
        concentration: The inverse of the overdispersion, which must be positive. As it grows, the
            distribution tends to the Poisson.

    >>> from ppl import distributions as dist
    >>> round(float(dist.NegativeBinomial2(5, 1e8).log_prob(3)), 4)
    -1.9634
    """

    arg_constraints = {"mean": constraints.nonnegative, "concentration": constraints.positive}
    support = constraints.nonnegative_integer
    concentration: AnyArray

    def __init__(self, mean: ArrayInput, concentration: ArrayInput) -> None:
        super().__init__(mean=mean, concentration=concentration)

    @property
    def _parameters(self) -> tuple[Array, ...]:
        return floats(vars(self)["mean"], self.concentration)

    def draw(self, key: Array, shape: Shape) -> Array:
        mean, concentration = self._parameters
        rate_key, count_key = jax.random.split(key)
        rate = jnp.exp(samplers.log_gamma_draw(rate_key, concentration, shape)) / concentration
        return as_counts(samplers.draw_poisson(count_key, rate * mean))

    def log_density(self, value: AnyArray) -> Array:
        is_large = special.is_large(value)
        formula = (
            special.log_negative_binomial if is_large else special.log_negative_binomial_of_few
        )
        return formula(as_float(value), *self._parameters)

    def _tails(self, value: Array) -> Tails:
        mean, concentration = self._parameters
        total = mean + concentration
        return beta_tails(concentration, value + 1, concentration / total, mean / total)

    @property
    def mean(self) -> Array:
        mean, concentration = self._parameters
        return self._per_entry(special.nan_unless((mean >= 0) & (concentration > 0), mean))

    @property
    def variance(self) -> Array:
        return self.mean + self.mean**2 / as_float(self.concentration)


class BetaBinomial(Univariate):
    """A binomial count whose probability of success is drawn from a beta distribution.

    Args:
        concentration1: The first shape parameter, α, which must be positive. It counts toward
            successes.
        concentration0: The second shape parameter, β, which must be positive. It counts toward
            failures.
        total_count: The number of trials, a whole number of 0 or more.

    >>> from ppl import distributions as dist
    >>> float(dist.BetaBinomial(1, 3, total_count=8).mean)
    2.0
    """

    arg_constraints = Beta.arg_constraints | {"total_count": constraints.nonnegative_integer}
    concentration1: AnyArray
    concentration0: AnyArray
    total_count: AnyArray

    def __init__(
        self, concentration1: ArrayInput, concentration0: ArrayInput, total_count: ArrayInput = 1
    ) -> None:
        super().__init__(
            concentration1=concentration1, concentration0=concentration0, total_count=total_count
        )

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.total_count)

    @property
    def _prior(self) -> Beta:
        """The distribution of the probability of success."""
        return Beta(self.concentration1, self.concentration0)

    def draw(self, key: Array, shape: Shape) -> Array:
        probs_key, count_key = jax.random.split(key)
        probs = jnp.unstack(self._prior._as_dirichlet.draw(probs_key, shape), axis=-1)
        return as_counts(samplers.draw_binomial(count_key, as_float(self.total_count), *probs))

    def log_density(self, value: AnyArray) -> Array:
        value, total = as_float(value), checked_total(self.total_count)
        if not special.is_large(self.total_count):
            a, b = floats(self.concentration1, self.concentration0)
            rising = special.log_gamma_ratio(a, value) + special.log_gamma_ratio(b, total - value)
            log_sequence = rising - special.log_gamma_ratio(a + b, total)
            return log_sequence + _log_choices(total, value)
        counts = jnp.stack(jnp.broadcast_arrays(value, total - value), -1)
        return special.log_dirichlet_multinomial(counts, self._prior._as_dirichlet.concentration)

    def _all_states(self, rank: int) -> tuple[Array, Array]:
        """Return every count and its log probability, along an axis before `rank` others."""
        if is_traced(self.total_count) or self.total_count.max() > MAX_TOTAL_COUNT:
            raise ModelError(
                "BetaBinomial's cdf and entropy sum over every count, so they need a total_count "
                f"that is not traced and is at most {MAX_TOTAL_COUNT:,}."
            )
        counts = jnp.arange(int(self.total_count.max()) + 1).reshape(-1, *[1] * rank)
        return counts, self.log_prob(counts)

    def _tails(self, value: Array) -> Tails:
        counts, log_mass = self._all_states(max(value.ndim, len(self.batch_shape)))
        lowest = jnp.finfo(log_mass.dtype).min  # finite, so that an empty sum has a gradient
        below, above = (
            jax.nn.logsumexp(jnp.where(side, jnp.maximum(log_mass, lowest), lowest), 0)
            for side in (counts <= value, counts > value)
        )
        return from_smaller_tail(jnp.where(below < above, below, above), below < above)

    @property
    def mean(self) -> Array:
        return self._per_entry(checked_total(self.total_count) * self._prior.mean)

    @property
    def variance(self) -> Array:
        total, a, b = floats(self.total_count, self.concentration1, self.concentration0)
        return self._per_entry(total * (total + a + b) * self._prior.variance)

    def entropy(self) -> Array:
        _, log_mass = self._all_states(len(self.batch_shape))
        return -special.times(jnp.exp(log_mass), log_mass).sum(0)
