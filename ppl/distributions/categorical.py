"""Distributions over a finite set of states."""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.distributions import constraints, special
from ppl.distributions.arrays import ArrayInput, as_float, as_index, broadcast, floats
from ppl.distributions.base import Distribution
from ppl.distributions.batched import Parameters
from ppl.distributions.pytree import derived
from ppl.distributions.univariate import Tails, Univariate, from_smaller_tail
from ppl.errors import ModelError
from ppl.runtime.types import AnyArray, Shape


class Trials(Univariate):
    """The base of distributions with a success probability, given as `probs` or as `logits`."""

    arg_constraints = {"probs": constraints.unit_interval, "logits": constraints.extended_real}

    @derived
    def probs(self) -> AnyArray:
        return jax.nn.sigmoid(as_float(self.logits))

    @derived
    def logits(self) -> AnyArray:
        log_success, log_failure = self._log_outcome_probs
        return log_success - log_failure

    @property
    def _has_logits(self) -> bool:
        return "logits" in vars(self)

    @property
    def _outcome_probs(self) -> tuple[Array, Array]:
        """The probabilities of success and of failure."""
        if self._has_logits:
            return as_float(self.probs), jax.nn.sigmoid(-as_float(self.logits))
        probs = as_float(self.probs)
        probs = special.nan_unless((probs >= 0) & (probs <= 1), probs)
        return probs, 1 - probs

    @property
    def _log_outcome_probs(self) -> tuple[Array, Array]:
        """The log probabilities of success and of failure."""
        if self._has_logits:
            logits = as_float(self.logits)
            return -special.softplus(-logits), -special.softplus(logits)
        probs, _ = self._outcome_probs
        return special.safe_log(probs), special.xlog1py(jnp.ones((), probs.dtype), -probs)

    def _log_sequence(self, successes: Array, failures: Array) -> Array:
        """Return the log probability of one particular sequence with these counts."""
        if self._has_logits:
            return special.log_trials(*floats(successes, failures, self.logits))
        probs, _ = self._outcome_probs
        return special.xlogy(successes, probs) + special.xlog1py(failures, -probs)


class Bernoulli(Trials):
    """The Bernoulli distribution of one trial, which is 1 for a success and 0 for a failure.

    Args:
        probs: The probability of success, from 0 to 1.
        logits: The log odds of success. Give exactly one of `probs` and `logits`.

    >>> from ppl import distributions as dist
    >>> dist.Bernoulli(1.0).log_prob([1, 0]).tolist()
    [0.0, -inf]
    """

    support = constraints.boolean

    def __init__(self, probs: ArrayInput | None = None, logits: ArrayInput | None = None) -> None:
        super().__init__(**self._one_of(probs=probs, logits=logits))

    def draw(self, key: Array, shape: Shape) -> Array:
        success, failure = self._outcome_probs
        u = special.open_uniform(key, shape)
        return as_counts(special.nan_unless(success >= 0, u >= failure))

    def log_density(self, value: AnyArray) -> Array:
        value = as_float(value)
        if self._has_logits:
            return -special.softplus((1 - 2 * value) * as_float(self.logits))
        return self._log_sequence(value, 1 - value)

    def _tails(self, value: Array) -> Tails:
        return self._log_outcome_probs[::-1]

    @property
    def mean(self) -> Array:
        return self._per_entry(self._outcome_probs[0])

    @property
    def variance(self) -> Array:
        return self.mean * self._outcome_probs[1]

    def entropy(self) -> Array:
        return self._per_event(-self._log_sequence(*self._outcome_probs))


def as_counts(draws: Array) -> Array:
    """Cast draws to integers. A draw that is too large, or is NaN, becomes -1."""
    limit = 2.0 ** (jnp.iinfo(jax.dtypes.canonicalize_dtype(int)).bits - 1)
    return jnp.where(draws < limit, draws, -1).astype(int)


class Weighted(Distribution):
    """The base of distributions with a probability for each state, as `probs` or as `logits`."""

    arg_constraints = {"probs": constraints.simplex, "logits": constraints.logits}

    @derived
    def probs(self) -> AnyArray:
        return jnp.exp(self.log_probs)

    @derived
    def logits(self) -> AnyArray:
        return self.log_probs

    @property
    def log_probs(self) -> Array:
        """The normalised log probability of each state, along the last axis."""
        if "logits" in vars(self):
            return jax.nn.log_softmax(as_float(self.logits))
        return special.safe_log(self._probs)

    @property
    def _probs(self) -> Array:
        """The normalised probabilities, or NaN if those that were given are invalid."""
        probs = as_float(self.probs)
        return special.normalise(probs) if "probs" in vars(self) else probs

    @property
    def _size(self) -> int:
        """The number of states."""
        return (self.probs if "probs" in vars(self) else self.logits).shape[-1]


def pick(table: Array, index: ArrayInput) -> Array:
    """Take the entry `index` of the last axis of `table`, broadcasting the other axes."""
    index = as_index(index)
    rank = max(index.ndim, table.ndim - 1)
    table = lax.expand_dims(table, range(rank + 1 - table.ndim))
    index = lax.expand_dims(index, [*range(rank - index.ndim), rank])
    return jnp.take_along_axis(table, index, -1, mode="clip")[..., 0]


class Categorical(Weighted, Univariate):
    """The categorical distribution over the states 0, ..., K - 1.

    Args:
        probs: The probability of each state, along the last axis. They must sum to 1.
        logits: Their logarithms, up to a constant. Give exactly one of `probs` and `logits`.
        states: A distinct name for each state. Summaries show them, and `ppl.condition` and
            `ppl.do` accept them as values.

    Raises:
        ModelError: If there are no states, or `states` does not hold one distinct name for each.

    >>> from ppl import distributions as dist
    >>> weather = dist.Categorical([0.0, 0.5, 0.5], states=("snow", "rain", "sun"))
    >>> round(float(weather.entropy()), 4)
    0.6931
    """

    states: tuple[Hashable, ...] | None = None

    def __init__(
        self,
        probs: ArrayInput | None = None,
        logits: ArrayInput | None = None,
        *,
        states: Sequence[Hashable] | None = None,
    ) -> None:
        super().__init__(**self._one_of(probs=probs, logits=logits))
        if not self._size:
            raise ModelError("Categorical needs at least one state.")
        if states is not None:
            self.states = tuple(states)
            if not len(set(self.states)) == len(self.states) == self._size:
                raise ModelError(
                    f"Categorical needs {self._size} different state names, not {self.states}."
                )

    def _is_child(self, name: str, value: object) -> bool:
        return name != "states" and super()._is_child(name, value)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self._size - 1)

    def draw(self, key: Array, shape: Shape) -> Array:
        cumulative = jnp.cumsum(self._probs, -1)
        u = special.open_uniform(key, shape) * cumulative[..., -1]
        if cumulative.ndim == 1 and self._size > 32:  # avoids an array of draws × states
            state = jnp.searchsorted(cumulative, u)
        else:
            state = (cumulative < u[..., None]).sum(-1)
        return jnp.where(jnp.isnan(u), -1, state).astype(int)

    def log_density(self, value: AnyArray) -> Array:
        return pick(self.log_probs, value)

    def _tails(self, value: Array) -> Tails:
        probs = self._probs
        below = pick(jnp.cumsum(probs, -1), value)
        above = pick(lax.cumsum(probs, probs.ndim - 1, reverse=True), value + 1)
        smaller = jnp.where(below < above, below, above)
        return from_smaller_tail(special.safe_log(smaller), below < above)

    @property
    def mean(self) -> Array:
        return self._per_entry((self._probs * jnp.arange(self._size)).sum(-1))

    @property
    def variance(self) -> Array:
        return (self._probs * (jnp.arange(self._size) - self.mean[..., None]) ** 2).sum(-1)

    def entropy(self) -> Array:
        return self._per_event(-special.times(self._probs, self.log_probs).sum(-1))


class OrderedLogistic(Categorical):
    """The ordered logistic (proportional odds) distribution over the states 0, ..., K - 1.

    The state is the number of cutpoints that lie below `predictor` plus standard logistic noise.

    Args:
        predictor: The linear predictor, any real number. A larger one favours the higher states.
        cutpoints: K - 1 increasing numbers, along the last axis.

    >>> from ppl import distributions as dist
    >>> [round(p, 2) for p in dist.OrderedLogistic(0.0, [-1.0, 1.0]).probs.tolist()]
    [0.27, 0.46, 0.27]
    """

    arg_constraints = {"predictor": constraints.real, "cutpoints": constraints.ordered_vector}
    predictor: AnyArray
    cutpoints: AnyArray

    def __init__(self, predictor: ArrayInput, cutpoints: ArrayInput) -> None:
        Univariate.__init__(self, predictor=predictor, cutpoints=cutpoints)

    @property
    def _size(self) -> int:
        return self.cutpoints.shape[-1] + 1

    def _intervals(self) -> tuple[Array, Array, Array]:
        """Return each state's lower and upper cutpoint, and log(1 - exp(lower - upper))."""
        cutpoints = as_float(self.cutpoints)
        gaps = jnp.diff(cutpoints)
        cutpoints = special.nan_unless((gaps >= 0).all(-1, keepdims=True), cutpoints)
        batch = [(0, 0)] * (cutpoints.ndim - 1)
        return (
            jnp.pad(cutpoints, [*batch, (1, 0)], constant_values=-np.inf),
            jnp.pad(cutpoints, [*batch, (0, 1)], constant_values=np.inf),
            jnp.pad(special.log1mexp(-gaps), [*batch, (1, 1)]),
        )

    @staticmethod
    def _log_between(predictor: Array, lower: Array, upper: Array, log_gap: Array) -> Array:
        # σ(b) - σ(a) = σ(b) σ(-a) (1 - exp(a - b)). The product avoids cancellation.
        return log_gap - special.softplus(predictor - upper) - special.softplus(lower - predictor)

    @property
    def log_probs(self) -> Array:
        return self._log_between(as_float(self.predictor)[..., None], *self._intervals())

    def log_density(self, value: AnyArray) -> Array:
        picked = (pick(table, value) for table in self._intervals())
        return self._log_between(as_float(self.predictor), *picked)

    def _tails(self, value: Array) -> Tails:
        margin = pick(self._intervals()[1], value) - as_float(self.predictor)
        return -special.softplus(-margin), -special.softplus(margin)


class DiscreteUniform(Univariate):
    """The uniform distribution over a range of integers.

    Args:
        low: The smallest value, an integer.
        high: The largest value, which is included. It must be an integer of at least `low`.

    >>> from ppl import distributions as dist
    >>> float(dist.DiscreteUniform(1, 6).mean)
    3.5
    """

    arg_constraints = {"low": constraints.integer, "high": constraints.integer}
    low: AnyArray
    high: AnyArray

    def __init__(self, low: ArrayInput = 0, high: ArrayInput = 1) -> None:
        super().__init__(low=low, high=high)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(self.low, self.high)

    def parameters(self) -> Parameters:
        yield "low", self.low, constraints.integer
        yield "high", self.high, constraints.integer_greater_than(self.low)

    @property
    def _count(self) -> Array:
        """The number of possible values, or NaN if the bounds are invalid."""
        low, high = floats(self.low, self.high)
        valid = (low % 1 == 0) & (high % 1 == 0) & (high >= low)
        return special.nan_unless(valid, high - low + 1)

    def draw(self, key: Array, shape: Shape) -> Array:
        return jax.random.randint(key, shape, as_index(self.low), as_index(self.high) + 1)

    def log_density(self, value: AnyArray) -> Array:
        return broadcast(-jnp.log(self._count), np.shape(value))

    def _tails(self, value: Array) -> Tails:
        below, above = value - as_float(self.low) + 1, as_float(self.high) - value
        return from_smaller_tail(jnp.log(jnp.minimum(below, above) / self._count), below < above)

    @property
    def mean(self) -> Array:
        return self._per_entry(as_float(self.low) + (self._count - 1) / 2)

    @property
    def variance(self) -> Array:
        return self._per_entry((self._count**2 - 1) / 12)

    def entropy(self) -> Array:
        return self._per_event(jnp.log(self._count))
