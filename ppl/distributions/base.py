"""The base class of distributions, and `Independent`, which its methods build."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.distributions import constraints, special
from ppl.distributions.arrays import (
    ArrayInput,
    ShapeInput,
    all_last,
    append_axes,
    as_array,
    as_float,
    as_shape,
    broadcast,
    describe,
    is_concrete,
    last_axes,
    namespace,
    sum_last,
)
from ppl.distributions.constraints import Constraint
from ppl.distributions.pytree import Pytree, Static, derived
from ppl.distributions.subclasses import guard_closed_forms
from ppl.errors import ModelError
from ppl.runtime.settings import usual_promotion
from ppl.runtime.types import AnyArray, PyTree, Shape

Parameters = Iterator[tuple[str, AnyArray | float, Constraint]]


class Distribution(Pytree):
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

    arg_constraints: ClassVar[dict[str, Constraint]] = {}
    reparameterised: bool = False  # whether gradients flow through `sample`
    batch_shape: Shape = ()
    event_shape: Shape = ()
    _ranks: tuple[tuple[str, int], ...] = ()  # of the attributes that hold the first batch axis
    _has_own_density: ClassVar[bool] = False  # whether a subclass overrides its parent's density

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        guard_closed_forms(cls, Distribution)

    def __init__(
        self, batch_shape: ShapeInput = (), event_shape: ShapeInput = (), **parameters: ArrayInput
    ) -> None:
        """Store the parameters as attributes, and broadcast their batch shapes together."""
        self.event_shape = as_shape(event_shape)
        shapes = {"the rest": as_shape(batch_shape)}
        for name, value in parameters.items():
            value = self._read(name, value)
            vars(self)[name] = value
            event_dim = self.arg_constraints.get(name, constraints.real).event_dim
            shapes[name] = value.shape[: value.ndim - event_dim]
        self.batch_shape = self._common_shape(**shapes)
        self._ranks = tuple(
            (name, _rank(value))
            for name, value in sorted(vars(self).items())
            if (name in parameters and len(shapes[name]) == len(self.batch_shape) > 0)
            or (
                isinstance(value, Distribution)
                and len(value.batch_shape) >= len(self.batch_shape) > 0
            )
        )

    @classmethod
    def _unflatten(cls, static: Static, children: Iterable[PyTree]) -> Self:
        """Inside a vmap over the first batch axis, leave that axis out of `batch_shape`."""
        rebuilt = super()._unflatten(static, children)
        ranks = [(name, _rank(vars(rebuilt)[name], rank), rank) for name, rank in rebuilt._ranks]
        lost = max((before - now for _, now, before in ranks), default=0)
        if lost > 0:
            rebuilt.batch_shape = rebuilt.batch_shape[lost:]
            rebuilt._ranks = tuple((name, now) for name, now, before in ranks if now < before)
        return rebuilt

    def _read(self, name: str, value: object) -> AnyArray:
        """Take in a parameter as an array with enough axes."""
        try:
            value = as_array(value)
        except ModelError as error:
            mend = " Draw it first with `ppl.sample`." if isinstance(value, Distribution) else ""
            raise ModelError(f"{type(self).__name__}'s {name}: {error}{mend}") from None
        event_dim = self.arg_constraints.get(name, constraints.real).event_dim
        if value.ndim < event_dim:
            kind = "vector" if event_dim == 1 else "matrix"
            raise ModelError(
                f"{type(self).__name__}'s {name} must be a {kind} or a batch of them, "
                f"but has shape {value.shape}."
            )
        return value

    def _common_shape(self, **shapes: Shape) -> Shape:
        try:
            return np.broadcast_shapes(*shapes.values())
        except ValueError:
            listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items() if shape)
            raise ModelError(
                f"{type(self).__name__}'s parameters have shapes that do not broadcast: {listed}."
            ) from None

    def _one_of(self, **choices: ArrayInput | None) -> dict[str, Any]:
        """Return the one given among parameters that are alternatives."""
        given = {name: value for name, value in choices.items() if value is not None}
        if len(given) != 1:
            raise ModelError(
                f"{type(self).__name__} takes exactly one of {' and '.join(choices)}, "
                f"but got {' and '.join(given) or 'none'}."
            )
        return given

    def _is_child(self, name: str, value: object) -> bool:
        return name in self.arg_constraints or super()._is_child(name, value)

    @derived
    def support(self) -> Constraint:
        """The set of values that can be drawn."""
        raise self._undefined("support")

    @property
    def _domain(self) -> Constraint:
        """Where `log_density` holds: the support, and any edge at which it has a limit."""
        return self.support

    @property
    def _reach(self) -> Constraint:
        """The values that can be drawn, which for a point mass is less than its `support`."""
        return self.support

    @property
    def _wrapped(self) -> "Distribution | None":
        """The distribution that this one reshapes, transforms or limits, if there is one."""
        return None

    def _is_atom(self, value: ArrayInput) -> AnyArray | bool:
        """Whether `log_prob` at a value is a mass rather than a density."""
        return self._reach.is_discrete

    @property
    def event_dim(self) -> int:
        """The number of event axes."""
        return len(self.event_shape)

    def shape(self, sample_shape: ShapeInput = ()) -> Shape:
        """The shape of what `sample` returns."""
        return as_shape(sample_shape) + self.batch_shape + self.event_shape

    def parameters(self) -> Parameters:
        """Yield each parameter as it was given: its name, its value and what it must be."""
        for name, constraint in self.arg_constraints.items():
            if vars(self).get(name) is not None:
                yield name, vars(self)[name], constraint
        for name, value in vars(self).items():
            if isinstance(value, Distribution):
                yield from prefixed(name, value.parameters())

    def draw(self, key: Array, shape: Shape) -> Array:
        """Draw an event for each entry of `shape`, which ends with the batch shape."""
        if type(self).sample is Distribution.sample:
            raise self._undefined("sampler (`draw`)")
        return self.sample(key, shape[: len(shape) - len(self.batch_shape)])

    def log_density(self, value: AnyArray) -> Array:
        """The formula of `log_prob`, for values known to be in the support."""
        if type(self).log_prob is Distribution.log_prob:
            raise self._undefined("density (`log_density`)")
        return self.log_prob(value)

    def _formula(self, value: AnyArray) -> Array:
        """What `log_prob` applies inside the support."""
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
        domain, split = self._domain, value.ndim - self.event_dim
        inside = domain.check(value)
        if is_concrete(inside) and np.all(inside):
            return broadcast(self._formula(value), self.batch_shape, value.shape[:split])
        # The formula sees only harmless values, so that masked entries leave gradients finite.
        xp, value, filler, _ = namespace(value, domain.feasible_like(value), inside)
        safe = xp.where(append_axes(inside, domain.event_dim), value, filler)
        inside = all_last(inside, self.event_dim - domain.event_dim)
        outside = jnp.where(xp.isnan(value).any(last_axes(self.event_dim)), jnp.nan, -jnp.inf)
        return broadcast(jnp.where(inside, self._formula(safe), outside), self.batch_shape)

    def _as_events(self, value: ArrayInput) -> AnyArray:
        value = as_array(value)
        split = value.ndim - self.event_dim
        try:
            np.broadcast_shapes(value.shape[:split], self.batch_shape)
            if split >= 0 and value.shape[split:] == self.event_shape:
                return value
        except ValueError:
            pass
        raise ModelError(
            f"A value of shape {value.shape} does not fit {type(self).__name__} with batch shape "
            f"{self.batch_shape} and event shape {self.event_shape}."
        )

    @derived
    def allows_partial(self) -> bool:
        """Whether an event may be partly missing, rather than only as a whole."""
        return not self.event_shape

    def partial_log_density(self, value: AnyArray, present: AnyArray) -> Array:
        """The log density of the entries marked `present`; the others hold any finite filler."""
        xp, present = namespace(present)
        whole, some = (f(present, last_axes(self.event_dim)) for f in (xp.all, xp.any))
        xp, value, filler, _ = namespace(value, self.support.feasible_like(value), whole)
        density = self.log_density(xp.where(append_axes(whole, self.event_dim), value, filler))
        absent = special.nan_unless(~some, 0.0) if self.event_shape else 0.0
        return broadcast(jnp.where(whole, density, absent), self.batch_shape)

    def complete(self, key: Array, value: AnyArray, present: AnyArray) -> Array:
        """Fill the absent entries of `value` with a draw given the present ones."""
        fresh = self._draw_like(key, value)
        return jnp.where(present, jnp.asarray(value).astype(fresh.dtype), fresh)

    def _draw_like(self, key: Array, value: AnyArray) -> Array:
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
        if type(self).sample is not Distribution.sample:
            return Expanded(self, shape)  # its own `sample` may not heed `batch_shape`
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
        """The entropy of each event, in nats."""
        raise self._undefined("entropy")

    def cdf(self, value: ArrayInput) -> Array:
        """P(X <= value)."""
        if type(self).log_cdf is Distribution.log_cdf:
            raise self._undefined("cdf")
        return jnp.exp(self.log_cdf(value))

    def log_cdf(self, value: ArrayInput) -> Array:
        """log P(X <= value)."""
        return special.safe_log(as_float(self.cdf(value)))

    def log_sf(self, value: ArrayInput) -> Array:
        """log P(X > value)."""
        return special.log1mexp(self.log_cdf(value))

    def icdf(self, q: ArrayInput) -> Array:
        """The quantile function: the least value whose `cdf` reaches `q`."""
        raise self._undefined("icdf")

    def _per_entry(self, value: ArrayInput) -> Array:
        return broadcast(as_float(value), self.shape())

    def _per_event(self, value: ArrayInput) -> Array:
        return broadcast(as_float(value), self.batch_shape)

    def _undefined(self, what: str) -> ModelError:
        why = " It overrides its parent's density, so it must define this too."
        return ModelError(f"{type(self).__name__} has no {what}.{why * self._has_own_density}")

    def __repr__(self) -> str:
        shown = [
            f"{name}={describe(value)}"
            for name, value in vars(self).items()
            if name[0] != "_" and value is not None and not name.endswith("_shape")
        ]
        shapes = {"batch_shape": self.batch_shape, "event_shape": self.event_shape}
        shown += [f"{name}={shape}" for name, shape in shapes.items() if shape]
        return f"{type(self).__name__}({', '.join(shown)})"


def _rank(value: object, default: int = 0) -> int:
    if isinstance(value, Distribution):
        return len(value.batch_shape)
    return getattr(value, "ndim", default)


def prefixed(prefix: str, parameters: Parameters) -> Parameters:
    """Name the parameters of a nested distribution after the attribute that holds it."""
    for name, value, constraint in parameters:
        yield f"{prefix}.{name}", value, constraint


def require_distribution(owner: object, name: str, value: object) -> None:
    """Refuse an argument that should be a distribution and is not."""
    if not isinstance(value, Distribution):
        raise ModelError(
            f"{type(owner).__name__}'s {name} must be a distribution, but is {describe(value):.80}."
        )


class Wrapper(Distribution):
    """A distribution made from a `base`, whose support and sampler it keeps unless it says so."""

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
    def _taken(self) -> Shape:
        return self.event_shape[: self.reinterpreted_batch_ndims]

    def _total(self, terms: Array) -> Array:
        return sum_last(broadcast(terms, self._taken), self.reinterpreted_batch_ndims)

    def _expanded(self, shape: Shape) -> Self:
        return self._replace(batch_shape=shape, base=self.base.expand(shape + self._taken))

    def draw(self, key: Array, shape: Shape) -> Array:
        return self.base.expand(shape + self._taken).sample(key)

    def log_density(self, value: AnyArray) -> Array:
        return self._total(self.base.log_density(value))

    def partial_log_density(self, value: AnyArray, present: AnyArray) -> Array:
        return self._total(self.base.partial_log_density(value, present))

    def complete(self, key: Array, value: AnyArray, present: AnyArray) -> Array:
        return self.base.complete(key, value, present)

    def entropy(self) -> Array:
        return self._total(self.base.entropy())


class Expanded(Wrapper):
    """The larger batch of a distribution that overrides `sample`, made by repeating its draws."""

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
