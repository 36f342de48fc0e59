"""The base class of distributions, and the wrappers that its methods return."""

from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.distributions import constraints, special
from ppl.distributions.arrays import (
    ArrayInput,
    ShapeInput,
    all_last,
    append_axes,
    as_float,
    as_shape,
    broadcast,
    describe,
    is_concrete,
    last_axes,
    sum_last,
    to_common_backend,
)
from ppl.distributions.batched import Batched
from ppl.distributions.conformance import check_class
from ppl.distributions.constraints import Constraint
from ppl.distributions.pytree import derived
from ppl.distributions.subclasses import guard_closed_forms
from ppl.errors import ModelError
from ppl.runtime.settings import usual_promotion
from ppl.runtime.types import AnyArray, Shape


class Distribution(Batched):
    """The base class of distributions: a batch of independent members, over events of one shape.

    A subclass defines `support`, `draw` and `log_density`, and names its parameters in
    `arg_constraints`. It is a pytree, and inherits `sample`, `log_prob` and the rest.

    Parameters may be numbers or arrays, and broadcast against each other. A constructor checks
    their shapes but not their values. An invalid value gives a log density of NaN or -inf, and the
    checks before a fit name it.

    Args:
        batch_shape: Batch axes beyond those that the parameters give.
        event_shape: The shape of one draw from one member.
        **parameters: The parameters, each of which becomes an attribute.

    Raises:
        ModelError: If a parameter is not numeric or has too few axes, or the shapes do not
            broadcast.

    >>> import jax, jax.numpy as jnp
    >>> from ppl import distributions as dist
    >>> class Rayleigh(dist.Distribution):
    ...     arg_constraints = {"scale": dist.constraints.positive}
    ...     support = dist.constraints.positive
    ...     def __init__(self, scale):
    ...         super().__init__(scale=scale)
    ...     def draw(self, key, shape):
    ...         return self.scale * jnp.sqrt(2 * jax.random.exponential(key, shape))
    ...     def log_density(self, value):
    ...         z = value / self.scale
    ...         return jnp.log(z / self.scale) - z**2 / 2
    >>> Rayleigh(1.0).log_prob([1.0, -1.0]).tolist()
    [-0.5, -inf]
    """

    reparameterised: bool = False  # whether gradients flow through `sample`
    _has_own_density: ClassVar[bool] = False  # whether a subclass overrides its parent's density

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        guard_closed_forms(cls, Distribution)
        check_class(cls)

    @derived
    def support(self) -> Constraint:
        """The set of values that can be drawn."""
        raise self._undefined("support")

    @property
    def _domain(self) -> Constraint:
        """The set on which `log_density` is valid.

        This is the support, together with any boundary at which the density has a limit, such as 0
        for a gamma distribution.
        """
        return self.support

    @property
    def _effective_support(self) -> Constraint:
        """The smallest constraint that is known to contain every draw.

        It differs from `support` only for a point mass, whose `support` is the whole real line.
        """
        return self.support

    @property
    def _wrapped(self) -> "Distribution | None":
        """The distribution that this one reshapes, transforms or limits, if there is one."""
        return None

    def _is_atom(self, value: ArrayInput) -> AnyArray | bool:
        """Return whether `log_prob(value)` is the probability of a point, and not a density."""
        return self._effective_support.is_discrete

    def draw(self, key: Array, shape: Shape) -> Array:
        """Draw from the distribution. A subclass defines this, and users call `sample`.

        Args:
            key: A JAX random key.
            shape: The shape of the array of independent events. It ends with the batch shape.

        Returns:
            An array of shape `shape + event_shape`.

        Raises:
            ModelError: If the subclass defines neither this nor `sample`.
        """
        if type(self).sample is Distribution.sample:
            raise self._undefined("sampler (`draw`)")
        return self.sample(key, shape[: len(shape) - len(self.batch_shape)])

    def log_density(self, value: AnyArray) -> Array:
        """Evaluate the log density. A subclass defines this, and users call `log_prob`.

        Args:
            value: A NumPy or JAX array of events, all of which lie in the support.

        Returns:
            One number for each event: summed over the axes of the event, but not over the batch.

        Raises:
            ModelError: If the subclass defines neither this nor `log_prob`, or if its result has
                another shape.
        """
        if type(self).log_prob is Distribution.log_prob:
            raise self._undefined("density (`log_density`)")
        return self.log_prob(value)

    def _formula(self, value: AnyArray) -> Array:
        """Evaluate the density that `log_prob` uses inside the support.

        If a subclass overrides only `log_prob`, its `log_density` is redirected to that override.
        This method then keeps the parent's formula, so that `super().log_prob` does not recurse.
        """
        return self.log_density(value)

    @usual_promotion()
    def sample(self, key: Array, shape: ShapeInput = ()) -> Array:
        """Draw from the distribution.

        Args:
            key: A JAX random key.
            shape: The shape of the array of independent draws.

        Returns:
            An array of shape `shape + batch_shape + event_shape`.

        Raises:
            ModelError: If the distribution has no sampler, as when it is improper.
        """
        leading = as_shape(shape) + self.batch_shape
        value = self.draw(key, leading)
        if np.shape(value) != leading + self.event_shape:
            raise ModelError(
                f"{type(self).__name__} drew the shape {np.shape(value)}, but its batch and event "
                f"shapes call for {leading + self.event_shape}."
            )
        return value

    @usual_promotion()
    def log_prob(self, value: ArrayInput) -> Array:
        """Return the log density, or for a discrete distribution the log probability.

        Args:
            value: An array that ends with the event shape. Its other axes broadcast with the batch.

        Returns:
            One number for each event. It is -inf outside the support, and NaN if the value is NaN.

        Raises:
            ModelError: If the shape of the value does not match.
        """
        value = self._as_events(value)
        domain, batch_ndim = self._domain, value.ndim - self.event_dim
        inside = domain.check(value)
        if is_concrete(inside) and np.all(inside):
            return broadcast(self._formula(value), self.batch_shape, value.shape[:batch_ndim])
        # Values outside the support are replaced before the formula sees them. Masking its result
        # alone would leave NaN in the gradients.
        xp, value, placeholder, _ = to_common_backend(value, domain.feasible_like(value), inside)
        valid_value = xp.where(append_axes(inside, domain.event_dim), value, placeholder)
        inside = all_last(inside, self.event_dim - domain.event_dim)
        if_outside = jnp.where(xp.isnan(value).any(last_axes(self.event_dim)), jnp.nan, -jnp.inf)
        return broadcast(
            jnp.where(inside, self._formula(valid_value), if_outside), self.batch_shape
        )

    @derived
    def allows_partial(self) -> bool:
        """Whether `partial_log_density` can score an event with only some entries missing."""
        return not self.event_shape

    def partial_log_density(self, value: AnyArray, present: AnyArray) -> Array:
        """Evaluate the marginal log density of the entries that are present.

        Args:
            value: An array of events. A missing entry may hold any finite number.
            present: A boolean array of the same shape, which is False at the missing entries.

        Returns:
            One number for each event. It is 0 for an event that is wholly missing, and NaN for a
            partly missing event whose marginal density is not known.
        """
        xp, present = to_common_backend(present)
        all_present, any_present = (f(present, last_axes(self.event_dim)) for f in (xp.all, xp.any))
        xp, value, placeholder, _ = to_common_backend(
            value, self.support.feasible_like(value), all_present
        )
        density = self.log_density(
            xp.where(append_axes(all_present, self.event_dim), value, placeholder)
        )
        if_incomplete = special.nan_unless(~any_present, 0.0) if self.event_shape else 0.0
        return broadcast(jnp.where(all_present, density, if_incomplete), self.batch_shape)

    def complete(self, key: Array, value: AnyArray, present: AnyArray) -> Array:
        """Fill in missing entries, by drawing from their distribution given the present ones.

        Args:
            key: A JAX random key.
            value: An array of events. A missing entry may hold any finite number.
            present: A boolean array of the same shape, which is False at the missing entries.

        Returns:
            The events, with the present entries unchanged.
        """
        draws = self._draw_like(key, value)
        return jnp.where(present, jnp.asarray(value).astype(draws.dtype), draws)

    def _draw_like(self, key: Array, value: AnyArray) -> Array:
        """Draw an independent event for each event in `value`."""
        leading = np.shape(value)[: np.ndim(value) - self.event_dim]
        return self.expand(np.broadcast_shapes(leading, self.batch_shape)).sample(key)

    def expand(self, shape: ShapeInput) -> "Distribution":
        """Repeat the distribution over a larger batch of independent members.

        Args:
            shape: The new batch shape, to which the present one must broadcast.

        Returns:
            A distribution with that batch shape.

        Raises:
            ModelError: If the batch shape does not broadcast to `shape`.
        """
        shape = as_shape(shape)
        if shape == self.batch_shape:
            return self
        aligned = zip(self.batch_shape[::-1], shape[::-1], strict=False)
        if len(shape) < len(self.batch_shape) or any(old not in (1, new) for old, new in aligned):
            raise ModelError(
                f"Cannot expand {type(self).__name__} from batch shape {self.batch_shape} "
                f"to {shape}."
            )
        expanded = self._expanded(shape)
        if len(shape) > len(self.batch_shape):
            expanded._ranks = ()
        return expanded

    def _expanded(self, shape: Shape) -> "Distribution":
        """Implement `expand`, for a shape that has been checked."""
        if type(self).sample is not Distribution.sample:
            return Expanded(self, shape)  # its own `sample` may ignore `batch_shape`
        return self._replace(batch_shape=shape)

    def independent(self, n: int = 1) -> "Distribution":
        """Treat the last batch axes as part of the event, so that `log_prob` sums over them.

        Args:
            n: The number of axes.

        Returns:
            A distribution with the same draws.

        Raises:
            ModelError: If the batch has fewer than `n` axes.
        """
        return Independent(self, n) if n else self

    @derived
    def mean(self) -> Array:
        """The mean of each entry."""
        raise self._undefined("mean")

    @derived
    def variance(self) -> Array:
        """The variance of each entry."""
        raise self._undefined("variance")

    def entropy(self) -> Array:
        """Compute the entropy.

        Returns:
            The entropy of each member of the batch, in nats.

        Raises:
            ModelError: If no formula is known, as for a mixture.
        """
        raise self._undefined("entropy")

    def cdf(self, value: ArrayInput) -> Array:
        """Evaluate the cumulative distribution function.

        Args:
            value: Any real numbers, which broadcast with the batch.

        Returns:
            P(X <= value).

        Raises:
            ModelError: If the distribution has no CDF, as when its events are vectors.
        """
        if type(self).log_cdf is Distribution.log_cdf:
            raise self._undefined("cdf")
        return jnp.exp(self.log_cdf(value))

    def log_cdf(self, value: ArrayInput) -> Array:
        """Evaluate the logarithm of the CDF, which stays accurate far into the lower tail.

        Args:
            value: Any real numbers, which broadcast with the batch.

        Returns:
            log P(X <= value).

        Raises:
            ModelError: If the distribution has no CDF, as when its events are vectors.
        """
        return special.safe_log(as_float(self.cdf(value)))

    def log_sf(self, value: ArrayInput) -> Array:
        """Evaluate the logarithm of the survival function, which is the upper tail.

        Args:
            value: Any real numbers, which broadcast with the batch.

        Returns:
            log P(X > value).

        Raises:
            ModelError: If the distribution has no CDF, as when its events are vectors.
        """
        return special.log1mexp(self.log_cdf(value))

    def icdf(self, q: ArrayInput) -> Array:
        """Evaluate the quantile function, which is the inverse of the CDF.

        Args:
            q: Probabilities from 0 to 1, which broadcast with the batch.

        Returns:
            The least value whose `cdf` is at least `q`, or NaN if `q` is not a probability.

        Raises:
            ModelError: If the distribution has no quantile function.
        """
        raise self._undefined("icdf")

    def _undefined(self, what: str) -> ModelError:
        why = " It overrides its parent's density, so it must define this too."
        return ModelError(f"{type(self).__name__} has no {what}.{why * self._has_own_density}")


def require_distribution(owner: object, name: str, value: object) -> None:
    """Raise a `ModelError` if `value`, the argument `name` of `owner`, is not a distribution."""
    if not isinstance(value, Distribution):
        raise ModelError(
            f"{type(owner).__name__}'s {name} must be a distribution, but is {describe(value):.80}."
        )


class Wrapper(Distribution):
    """A distribution made from another, `base`, whose support and moments it has by default."""

    base: Distribution

    @property
    def _wrapped(self) -> Distribution:
        return self.base

    @property
    def support(self) -> Constraint:
        return self.base.support

    @property
    def reparameterised(self) -> bool:  # type: ignore[override]
        return self.base.reparameterised

    @property
    def mean(self) -> Array:
        return self._per_entry(self.base.mean)

    @property
    def variance(self) -> Array:
        return self._per_entry(self.base.variance)


class Independent(Wrapper):
    """A distribution whose last batch axes count as one event. `base_dist.independent(n)` makes it.

    The log density of an event is the sum over those axes.

    Args:
        base_dist: The distribution of the entries.
        reinterpreted_batch_ndims: The number of axes, which the batch must have.

    Raises:
        ModelError: If the batch has too few axes.

    >>> from ppl import distributions as dist
    >>> vectors = dist.Normal(0, 1).expand((5, 3)).independent(1)
    >>> vectors.batch_shape, vectors.event_shape
    ((5,), (3,))
    """

    def __init__(self, base_dist: Distribution, reinterpreted_batch_ndims: int) -> None:
        require_distribution(self, "base", base_dist)
        split = len(base_dist.batch_shape) - reinterpreted_batch_ndims
        if not 0 <= split <= len(base_dist.batch_shape):
            raise ModelError(
                f"Cannot make {reinterpreted_batch_ndims} axes of {type(base_dist).__name__} "
                f"independent: its batch shape is {base_dist.batch_shape}. Use `.expand` first."
            )
        self.base, self.reinterpreted_batch_ndims = base_dist, reinterpreted_batch_ndims
        super().__init__(base_dist.batch_shape[:split], base_dist.shape()[split:])

    @property
    def support(self) -> Constraint:
        return constraints.independent(self.base.support, self.reinterpreted_batch_ndims)

    @property
    def _domain(self) -> Constraint:
        return constraints.independent(self.base._domain, self.reinterpreted_batch_ndims)

    @property
    def allows_partial(self) -> bool:
        return self.base.allows_partial

    @property
    def _reinterpreted_shape(self) -> Shape:
        """The shape of the axes that have moved from the batch into the event."""
        return self.event_shape[: self.reinterpreted_batch_ndims]

    def _sum_reinterpreted(self, terms: Array) -> Array:
        """Sum the terms of the base distribution over the reinterpreted axes."""
        return sum_last(broadcast(terms, self._reinterpreted_shape), self.reinterpreted_batch_ndims)

    def _expanded(self, shape: Shape) -> Self:
        return self._replace(
            batch_shape=shape, base=self.base.expand(shape + self._reinterpreted_shape)
        )

    def draw(self, key: Array, shape: Shape) -> Array:
        return self.base.expand(shape + self._reinterpreted_shape).sample(key)

    def log_density(self, value: AnyArray) -> Array:
        return self._sum_reinterpreted(self.base.log_density(value))

    def partial_log_density(self, value: AnyArray, present: AnyArray) -> Array:
        return self._sum_reinterpreted(self.base.partial_log_density(value, present))

    def complete(self, key: Array, value: AnyArray, present: AnyArray) -> Array:
        return self.base.complete(key, value, present)

    def entropy(self) -> Array:
        return self._sum_reinterpreted(self.base.entropy())


class Expanded(Wrapper):
    """A larger batch of a distribution that overrides `sample`.

    Such a method may ignore `batch_shape`, so the new members are obtained as extra draws.
    """

    def __init__(self, base: Distribution, shape: Shape) -> None:
        self.base = base
        super().__init__(shape, base.event_shape)

    def draw(self, key: Array, shape: Shape) -> Array:
        padded = (1,) * (len(shape) - len(self.base.batch_shape)) + self.base.batch_shape
        repeats = tuple(new if old == 1 else 1 for old, new in zip(padded, shape, strict=True))
        draws = self.base.sample(key, repeats).reshape(repeats + padded + self.event_shape)
        # Put each axis of repeats beside the batch axis that it stands for, and merge the two.
        rank = len(shape)
        paired = jnp.moveaxis(draws, range(rank), range(0, 2 * rank, 2))
        return paired.reshape(shape + self.event_shape)

    def log_density(self, value: AnyArray) -> Array:
        return self.base.log_density(value)

    def entropy(self) -> Array:
        return self._per_event(self.base.entropy())

    def log_cdf(self, value: ArrayInput) -> Array:
        return self._per_event(self.base.log_cdf(value))

    def log_sf(self, value: ArrayInput) -> Array:
        return self._per_event(self.base.log_sf(value))

    def icdf(self, q: ArrayInput) -> Array:
        return self._per_event(self.base.icdf(q))
