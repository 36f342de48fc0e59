"""Monotone maps of single numbers."""

from collections.abc import Callable
from typing import TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.distributions import constraints, special
from ppl.distributions.arrays import (
    ArrayInput,
    as_array,
    as_float,
    broadcast,
    floats,
    is_concrete,
    namespace,
)
from ppl.distributions.bijectors.base import Bijector
from ppl.distributions.bijectors.image import Image
from ppl.distributions.constraint import Bound
from ppl.distributions.constraints import Constraint
from ppl.distributions.pytree import derived
from ppl.errors import ModelError
from ppl.runtime.types import AnyArray, Shape

_Other = TypeVar("_Other", Array, float)


def _is_plain_interval(constraint: Constraint) -> TypeGuard[constraints.Interval]:
    """Return whether a constraint is an interval of real numbers with no point masses."""
    return type(constraint) in (constraints.Interval, constraints.Circular)


class Monotone(Bijector):
    """A rising or falling map of single numbers, which carries intervals to intervals."""

    @derived
    def increasing(self) -> AnyArray | bool:
        return True

    def _map_bound(self, bound: Bound) -> Bound:
        """As `forward`, but right at infinity, and in NumPy for concrete numbers."""
        with jax.ensure_compile_time_eval():
            return self.forward(bound)

    def forward_shape(self, shape: Shape) -> Shape:
        return np.broadcast_shapes(shape, *(np.shape(leaf) for leaf in jax.tree.leaves(self)))

    def image(self, support: Constraint) -> Constraint:
        entries = constraints.elementwise(support)
        if not _is_plain_interval(entries) and (entries.is_discrete or not entries.event_dim):
            raise ModelError(f"{self!r} cannot transform values that are {support}.")
        _, low, least = namespace(entries.bounds[0], self.domain.bounds[0])
        if is_concrete(low, least) and np.any(low < least):
            raise ModelError(f"{self!r} maps values that are {self.domain}, not {entries}.")
        image = (
            self._interval_image(entries)
            if _is_plain_interval(entries)
            else self._joint_image(entries)
        )
        return constraints.independent(image, support.event_dim - entries.event_dim)

    def _interval_image(self, entries: constraints.Interval) -> Constraint:
        with np.errstate(all="ignore"):
            ends = [self._map_bound(bound) for bound in entries.bounds]
        opens = [entries.open_low or entries.low is None, entries.open_high or entries.high is None]
        if is_concrete(self.increasing) and np.ptp(np.asarray(self.increasing, int)) == 0:
            if not np.all(self.increasing):
                ends, opens = ends[::-1], opens[::-1]
            return constraints.Interval(*ends, open_low=opens[0], open_high=opens[1])
        if entries == constraints.real and self.codomain == constraints.real:
            return entries
        xp, first, second = namespace(*ends)
        low, high = xp.minimum(first, second), xp.maximum(first, second)
        return constraints.Interval(low, high, open_low=all(opens), open_high=all(opens))

    def _joint_image(self, events: Constraint) -> Constraint:
        """The image of a set of vectors or matrices whose entries are tied to each other."""
        box = self._interval_image(constraints.Interval(*events.bounds))
        is_alike = all(np.shape(x)[-1:] in ((), (1,)) for x in jax.tree.leaves(self))
        is_rising = is_concrete(self.increasing) and bool(np.all(self.increasing))
        if isinstance(events, constraints.OrderedVector) and is_alike and is_rising:
            for ordered in (constraints.ordered_vector, constraints.positive_ordered_vector):
                ends = zip(box.bounds, ordered.bounds, strict=True)
                if all(is_concrete(ours) and np.all(ours == theirs) for ours, theirs in ends):
                    return ordered
        return Image(events, self, box)


class Affine(Monotone):
    """y = loc + scale × x.

    Args:
        loc: The shift.
        scale: The factor. It may be negative, but not 0.

    >>> from ppl.distributions import bijectors, constraints
    >>> print(bijectors.Affine(0.0, -1.0).image(constraints.nonnegative))
    at most 0
    """

    def __init__(self, loc: ArrayInput = 0.0, scale: ArrayInput = 1.0) -> None:
        self.loc, self.scale = as_array(loc), as_array(scale)

    @property
    def increasing(self) -> AnyArray:
        return namespace(self.scale)[1] > 0

    def forward(self, x: ArrayInput) -> Array:
        x, loc, scale = floats(x, self.loc, self.scale)
        return loc + scale * x

    def inverse(self, y: ArrayInput) -> Array:
        y, loc, scale = floats(y, self.loc, self.scale)
        return (y - loc) / scale

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        return broadcast(jnp.log(jnp.abs(as_float(self.scale))), np.shape(x), np.shape(self.loc))

    def _map_bound(self, bound: Bound) -> Bound:
        if is_concrete(bound, self.scale) and np.all(np.isinf(bound)):
            return bound * np.sign(np.asarray(self.scale))
        xp, bound, loc, scale = namespace(bound, self.loc, self.scale)
        endless = xp.isinf(bound)  # kept out of the product, where it would make gradients NaN
        mapped = loc + scale * xp.where(endless, 0, bound)
        return xp.where(endless, xp.where(scale > 0, bound, -bound), mapped)


class Exp(Monotone):
    """y = exp(x).

    >>> from ppl.distributions import bijectors
    >>> float(bijectors.Exp()(0.0))
    1.0
    """

    codomain = constraints.positive

    def forward(self, x: ArrayInput) -> Array:
        return jnp.exp(as_float(x))

    def inverse(self, y: ArrayInput) -> Array:
        return jnp.log(as_float(y))

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        return as_float(x)

    def _map_bound(self, bound: Bound) -> Bound:
        xp, bound = namespace(bound)
        return xp.exp(bound)


class Log(Monotone):
    """y = log(x).

    >>> from ppl.distributions import bijectors
    >>> float(bijectors.Log()(1.0))
    0.0
    """

    domain = constraints.positive

    def forward(self, x: ArrayInput) -> Array:
        return special.safe_log(as_float(x))

    def inverse(self, y: ArrayInput) -> Array:
        return jnp.exp(as_float(y))

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        return -jnp.log(as_float(x))


class Softplus(Monotone):
    """y = log(1 + exp(x)).

    >>> from ppl.distributions import bijectors
    >>> round(float(bijectors.Softplus()(0.0)), 3)
    0.693
    """

    codomain = constraints.positive

    def forward(self, x: ArrayInput) -> Array:
        return special.softplus(as_float(x))

    def inverse(self, y: ArrayInput) -> Array:
        y = as_float(y)
        return y + special.log1mexp(-y)

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        return -special.softplus(-as_float(x))


class Sigmoid(Monotone):
    """y = 1 / (1 + exp(-x)), kept strictly between 0 and 1.

    >>> from ppl.distributions import bijectors
    >>> float(bijectors.Sigmoid()(0.0))
    0.5
    """

    codomain = constraints.open_interval(0, 1)

    def forward(self, x: ArrayInput) -> Array:
        return special.clip_unit(jax.nn.sigmoid(as_float(x)))

    def inverse(self, y: ArrayInput) -> Array:
        y = as_float(y)
        return jnp.log(y) - jnp.log1p(-y)

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        x = as_float(x)
        return x - 2 * special.softplus(x)

    def _map_bound(self, bound: Bound) -> Bound:
        xp, bound = namespace(bound)
        return 1 / (1 + np.exp(-bound)) if xp is np else jax.nn.sigmoid(bound)


class Power(Monotone):
    """y = x ** exponent, for positive x.

    Args:
        exponent: The power. It may be negative, but not 0.

    >>> from ppl.distributions import bijectors
    >>> round(float(bijectors.Power(2.0)(3.0)), 3)
    9.0
    """

    domain = codomain = constraints.positive

    def __init__(self, exponent: ArrayInput) -> None:
        self.exponent = as_array(exponent)

    @property
    def increasing(self) -> AnyArray:
        return namespace(self.exponent)[1] > 0

    def forward(self, x: ArrayInput) -> Array:
        return as_float(x) ** as_float(self.exponent)

    def inverse(self, y: ArrayInput) -> Array:
        return as_float(y) ** (1 / as_float(self.exponent))

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        x, exponent = floats(x, self.exponent)
        return jnp.log(jnp.abs(exponent)) + special.xlogy(exponent - 1, x)

    def _map_bound(self, bound: Bound) -> Bound:
        xp, bound, exponent = namespace(bound, self.exponent)
        extreme = (bound == 0) | xp.isinf(bound)
        limit = xp.where((bound == 0) == (exponent > 0), 0.0, np.inf)
        return xp.where(extreme, limit, xp.where(extreme, 1.0, bound) ** exponent)


class Bounded(Bijector):
    """Maps the real line onto an interval, any entry of whose bounds may be infinite."""

    def __init__(self, codomain: Constraint) -> None:
        self.codomain = codomain

    def _by_case(
        self,
        both: Callable[[Array, Array], Array],
        above: Callable[[Array], Array],
        below: Callable[[Array], Array],
        neither: Callable[[], Array],
    ) -> Array:
        """Apply, to the bounds, the function for each entry's kind of interval."""
        ends = self.codomain.bounds
        has_low, has_high = (xp.isfinite(end) for xp, end in map(namespace, ends))
        low, high = (
            as_float(end) if _always(has) else jnp.where(has, as_float(end), 0)
            for end, has in zip(ends, (has_low, has_high), strict=True)
        )
        return _choose(
            has_low,
            lambda: _choose(has_high, lambda: both(low, high), lambda: above(low)),
            lambda: _choose(has_high, lambda: below(high), neither),
        )

    def _width(self, low: Array, high: Array) -> Array | float:
        xp, *ends = namespace(*self.codomain.bounds)
        return _choose(xp.isfinite(ends[0]) & xp.isfinite(ends[1]), lambda: high - low, lambda: 1.0)

    def _growth(self, x: Array) -> Array:
        """exp(x) where one side is open, which must not overflow in the entries that ignore it."""
        xp, *ends = namespace(*self.codomain.bounds)
        one_sided = xp.isfinite(ends[0]) != xp.isfinite(ends[1])
        return jnp.exp(_choose(one_sided, lambda: x, lambda: 0.0))

    def forward(self, x: ArrayInput) -> Array:
        x = as_float(x)
        return self._by_case(
            lambda low, high: jnp.minimum(low + (high - low) * Sigmoid().forward(x), high),
            lambda low: low + self._growth(x),
            lambda high: high - self._growth(x),
            lambda: x,
        )

    def inverse(self, y: ArrayInput) -> Array:
        y = as_float(y)
        return self._by_case(
            lambda low, high: special.safe_log(y - low) - special.safe_log(high - y),
            lambda low: special.safe_log(y - low),
            lambda high: special.safe_log(high - y),
            lambda: y,
        )

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        x = as_float(x)
        result = self._by_case(
            lambda low, high: jnp.log(self._width(low, high)) + Sigmoid().log_det_jacobian(x),
            lambda low: x,
            lambda high: x,
            lambda: jnp.zeros_like(x),
        )
        return broadcast(result, *map(np.shape, self.codomain.bounds))


def _always(condition: AnyArray) -> bool:
    return is_concrete(condition) and bool(np.all(condition))


def _choose(
    condition: AnyArray, if_true: Callable[[], Array], if_false: Callable[[], _Other]
) -> Array | _Other:
    """`where` over two functions, which skips the one that a concrete condition never picks."""
    if _always(condition):
        return if_true()
    return if_false() if _always(~condition) else jnp.where(condition, if_true(), if_false())
