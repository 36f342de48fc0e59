"""The prior of missing values that have become latents."""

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
    """It is flat because the observed site that the values belong to gives them their density.

    `centre` and `spread` say roughly where they lie, in unconstrained coordinates.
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
        return _Rough(self)


class MissingStates(Missing):
    """As `Missing`, for finite states with an entry for every row, of which some are `idle`.

    Nothing reads those, so they are uniform and add nothing to the evidence.
    """

    def __init__(self, support: Constraint, idle: AnyArray) -> None:
        self.idle = idle
        super().__init__(support, np.shape(idle))

    def log_density(self, value: AnyArray) -> Array:
        low, high = self.support.bounds
        return jnp.where(self.idle, -np.log(high - low + 1), 0.0)


class _Rough(Distribution):
    """Uniform over finite states, and otherwise normal in unconstrained coordinates."""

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
        free = bijector.inverse(value)
        terms = sum_last(self.free.log_density(free), bijector.domain.event_dim)
        return terms - bijector.log_det_jacobian(free)
