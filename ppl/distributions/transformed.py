"""The distribution of a function of a random variable."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from ppl.distributions import bijectors, constraints
from ppl.distributions.arrays import ArrayInput, as_float, broadcast, sum_last, to_common_backend
from ppl.distributions.base import Distribution, require_distribution
from ppl.distributions.batched import Parameters
from ppl.distributions.bijectors import Bijector
from ppl.distributions.bijectors.image import Image, log_det_of_free_entries
from ppl.distributions.constraints import Constraint
from ppl.distributions.subclasses import family_of
from ppl.distributions.supports import is_unbounded
from ppl.distributions.univariate import Tails, Univariate, log_tails, quantile
from ppl.errors import ModelError
from ppl.runtime.types import AnyArray, Shape


class Transformed(Univariate):
    """The distribution of `bijector(x)`, where x is drawn from `base`.

    Its moments and its entropy are known only under `Affine`.

    Args:
        base: A continuous distribution.
        bijector: An invertible map from `dist.bijectors`, or a list of them to apply in order.

    Raises:
        ModelError: If the base is discrete, or its shape does not suit the bijector.

    >>> from ppl import distributions as dist
    >>> print(dist.Transformed(dist.HalfNormal(1), dist.bijectors.Affine(0, -1)).support)
    at most 0
    """

    def __init__(self, base: Distribution, bijector: Bijector | Sequence[Bijector]) -> None:
        require_distribution(self, "base", base)
        if isinstance(bijector, list | tuple):
            bijector = bijectors.Compose(bijector)
        if not isinstance(bijector, Bijector):
            raise ModelError(f"Transformed needs one of `dist.bijectors`, but got {bijector!r}.")
        if base.support.is_discrete:
            raise ModelError(f"Transformed needs a continuous base, but got {base}.")
        needed = bijector.domain.event_dim
        if len(base.shape()) < needed:
            raise ModelError(f"{bijector} maps vectors or matrices, but {base} has too few axes.")
        base = base.independent(max(needed - base.event_dim, 0))
        try:
            shape = bijector.forward_shape(base.shape())
        except ValueError:
            raise ModelError(f"The shapes of {bijector} and {base} do not broadcast.") from None
        split = len(shape) - (base.event_dim - needed + bijector.codomain.event_dim)
        if bijector.inverse_shape(shape)[split:] != base.event_shape:
            raise ModelError(f"{bijector} would change the event shape of {base}.")
        self.base, self.bijector = base, bijector
        super().__init__(shape[:split], shape[split:])

    def parameters(self) -> Parameters:
        yield from super().parameters()
        for part in self._steps:
            if isinstance(part, bijectors.Affine):
                yield "bijector.loc", part.loc, constraints.real
                xp, scale = to_common_backend(part.scale)
                yield "|bijector.scale|", xp.abs(scale), constraints.positive

    @property
    def _wrapped(self) -> Distribution:
        return self.base

    @property
    def _steps(self) -> tuple[Bijector, ...]:
        """The bijectors that are applied in turn."""
        return getattr(self.bijector, "parts", (self.bijector,))

    @property
    def reparameterised(self) -> bool:  # type: ignore[override]
        return self.base.reparameterised

    @property
    def support(self) -> Constraint:
        return self.bijector.image(self.base.support)

    @property
    def allows_partial(self) -> bool:
        return self.base.allows_partial and self.bijector.domain.event_dim == 0

    def draw(self, key: Array, shape: Shape) -> Array:
        return self.bijector(self.base.expand(shape).sample(key))

    def _log_det_jacobian(self, x: Array) -> Array:
        """Return the log Jacobian determinant of the bijector, summed over each event of `x`."""
        if self.event_dim and isinstance(constraints.elementwise(self.support), Image):
            return log_det_of_free_entries(self.bijector, self.base.support, x)
        extra_axes = self.base.event_dim - self.bijector.domain.event_dim
        return sum_last(
            broadcast(self.bijector.log_det_jacobian(x), self.base.event_shape[:extra_axes]),
            extra_axes,
        )

    def _inverse(self, value: ArrayInput) -> Array:
        x = self.bijector.inverse(value)
        low, high = self.base.support.bounds
        # Rounding may map a value at the edge of the support to just outside the base's support.
        if not is_unbounded(low):
            x = jnp.where(x < as_float(low), as_float(low), x)
        if not is_unbounded(high):
            x = jnp.where(x > as_float(high), as_float(high), x)
        return x

    def log_density(self, value: AnyArray) -> Array:
        x = self._inverse(value)
        return self.base.log_density(x) - self._log_det_jacobian(x)

    def _inverse_of_present(self, value: ArrayInput, present: AnyArray) -> Array:
        xp, value, placeholder, present = to_common_backend(
            value, self.support.feasible_like(value), present
        )
        return self._inverse(xp.where(present, value, placeholder))

    def partial_log_density(self, value: AnyArray, present: AnyArray) -> Array:
        if not self.allows_partial:
            return super().partial_log_density(value, present)
        x = self._inverse_of_present(value, present)
        log_det = sum_last(jnp.where(present, self.bijector.log_det_jacobian(x), 0), self.event_dim)
        return self._per_event(self.base.partial_log_density(x, present) - log_det)

    def complete(self, key: Array, value: AnyArray, present: AnyArray) -> Array:
        if not self.allows_partial:
            return super().complete(key, value, present)
        x = broadcast(self._inverse_of_present(value, present), self.shape())
        filled = self.base.complete(key, x, jnp.broadcast_to(present, x.shape))
        return jnp.where(present, as_float(value), self.bijector(filled))

    def _oriented(self, below: Array, above: Array) -> Tails:
        """Exchange the two tails wherever the bijector is decreasing."""
        if self.event_shape:
            raise self._undefined("cdf for vectors")
        increasing = self.bijector.increasing
        return jnp.where(increasing, below, above), jnp.where(increasing, above, below)

    def _tails(self, value: Array) -> Tails:
        return self._oriented(*log_tails(self.base, self.bijector.inverse(value)))

    def _quantile(self, log_below: Array, log_above: Array) -> Array:
        return self.bijector(quantile(self.base, *self._oriented(log_below, log_above)))

    def _affine_scale(self, wanted: str) -> Array:
        """Return the overall scale of an affine bijector. Any other bijector raises an error.

        `wanted` names the quantity that was asked for, for the message.
        """
        scale = as_float(1.0)
        for part in self._steps:
            if not isinstance(part, bijectors.Affine) or family_of(part) is not bijectors.Affine:
                raise self._undefined(f"{wanted} in closed form under {part}")
            scale = scale * as_float(part.scale)
        return scale

    @property
    def mean(self) -> Array:
        self._affine_scale("mean")
        return self._per_entry(self.bijector(self.base.mean))

    @property
    def variance(self) -> Array:
        return self._per_entry(self._affine_scale("variance") ** 2 * self.base.variance)

    def entropy(self) -> Array:
        self._affine_scale("entropy")  # an affine map has the same Jacobian everywhere
        return self.base.entropy() + self._per_event(
            self._log_det_jacobian(jnp.zeros(self.shape()))
        )
