"""The priors of missing values that are treated as latents."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.distributions.arrays import ArrayInput, sum_last
from ppl.distributions.base import Distribution
from ppl.distributions.bijectors import biject_to
from ppl.distributions.constraints import Constraint
from ppl.distributions.degenerate import Flat
from ppl.distributions.normal import Normal
from ppl.runtime.types import AnyArray, Shape


class Missing(Flat):
    """The prior of missing values, which is flat because their observed site scores them.

    Args:
        support: The set in which the values lie.
        shape: The shape of the values.
        centre: Their approximate location in unconstrained coordinates, for starting a run.
        spread: Their approximate standard deviation in the same coordinates.
        states: The names of the states, if the values are categorical.
    """

    def __init__(
        self,
        support: Constraint,
        shape: Shape,
        centre: ArrayInput = 0.0,
        spread: ArrayInput = 2.0,
        *,
        states: tuple[str, ...] | None = None,
    ) -> None:
        self.states = states
        self.centre, self.spread = np.asarray(centre), np.asarray(spread)
        super().__init__(support, shape)

    @property
    def stand_in(self) -> Distribution:
        """A proper distribution on the same support, from which a run can start."""
        return _StartingDistribution(self)


class MissingStates(Missing):
    """The prior of missing categorical values, with an entry for every row.

    The entries marked `idle` are never read by the model. They get a normalised uniform prior, so
    that summing them out does not change the evidence.
    """

    def __init__(self, support: Constraint, idle: AnyArray) -> None:
        self.idle = idle
        super().__init__(support, np.shape(idle))

    def log_density(self, value: AnyArray) -> Array:
        low, high = self.support.bounds
        return jnp.where(self.idle, -np.log(high - low + 1), 0.0)


class _StartingDistribution(Distribution):
    """A proper distribution that is uniform if discrete, and else normal when unconstrained."""

    def __init__(self, missing: Missing) -> None:
        self.values, self.free = missing.support, Normal(missing.centre, missing.spread)
        super().__init__(missing.batch_shape, missing.event_shape)

    @property
    def support(self) -> Constraint:
        return self.values

    def draw(self, key: Array, shape: Shape) -> Array:
        shape += self.event_shape
        if self.support.is_discrete:
            low, high = self.support.bounds
            return jax.random.randint(key, shape, jnp.asarray(low, int), jnp.asarray(high, int) + 1)
        bijector = biject_to(self.support)
        return bijector(self.free.expand(bijector.inverse_shape(shape)).sample(key))

    def log_density(self, value: AnyArray) -> Array:
        if self.support.is_discrete:
            low, high = self.support.bounds
            return sum_last(jnp.full(np.shape(value), -jnp.log(high - low + 1)), self.event_dim)
        bijector = biject_to(self.support)
        unconstrained = bijector.inverse(value)
        terms = sum_last(self.free.log_density(unconstrained), bijector.domain.event_dim)
        return terms - bijector.log_det_jacobian(unconstrained)
