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
    to_common_backend,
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
    """An increasing or decreasing map of single numbers, which maps intervals to intervals."""

    @derived
    def increasing(self) -> AnyArray | bool:
        return True

    def _map_bound(self, bound: Bound) -> Bound:
        """Apply the map to a bound, which may be infinite. A concrete bound stays concrete."""
        with jax.ensure_compile_time_eval():
            return self.forward(bound)

    def forward_shape(self, shape: Shape) -> Shape:
        return np.broadcast_shapes(shape, *(np.shape(leaf) for leaf in jax.tree.leaves(self)))

    def image(self, support: Constraint) -> Constraint:
        entries = constraints.elementwise(support)
        if not _is_plain_interval(entries) and (entries.is_discrete or not entries.event_dim):
            raise ModelError(f"{self!r} cannot transform values that are {support}.")
        _, low, domain_low = to_common_backend(entries.bounds[0], self.domain.bounds[0])
        if is_concrete(low, domain_low) and np.any(low < domain_low):
            raise ModelError(f"{self!r} maps values that are {self.domain}, not {entries}.")
        image = (
            self._interval_image(entries)
            if _is_plain_interval(entries)
            else self._joint_image(entries)
        )
        return constraints.independent(image, support.event_dim - entries.event_dim)

    def _interval_image(self, entries: constraints.Interval) -> Constraint:
        """Return the image of an interval."""
        with np.errstate(all="ignore"):
            ends = [self._map_bound(bound) for bound in entries.bounds]
        opens = [entries.open_low or entries.low is None, entries.open_high or entries.high is None]
        if is_concrete(self.increasing) and np.ptp(np.asarray(self.increasing, int)) == 0:
            if not np.all(self.increasing):
                ends, opens = ends[::-1], opens[::-1]
            return constraints.Interval(*ends, open_low=opens[0], open_high=opens[1])
        if entries == constraints.real and self.codomain == constraints.real:
            return entries
        xp, first, second = to_common_backend(*ends)
        low, high = xp.minimum(first, second), xp.maximum(first, second)
        return constraints.Interval(low, high, open_low=all(opens), open_high=all(opens))

    def _joint_image(self, events: Constraint) -> Constraint:
        """Return the image of a set of vectors or matrices whose entries constrain each other."""
        box = self._interval_image(constraints.Interval(*events.bounds))
        is_same_for_all_entries = all(np.shape(x)[-1:] in ((), (1,)) for x in jax.tree.leaves(self))
        is_increasing = is_concrete(self.increasing) and bool(np.all(self.increasing))
        if (
            isinstance(events, constraints.OrderedVector)
            and is_same_for_all_entries
            and is_increasing
        ):
            for ordered in (constraints.ordered_vector, constraints.positive_ordered_vector):
                ends = zip(box.bounds, ordered.bounds, strict=True)
                if all(
                    is_concrete(actual) and np.all(actual == required) for actual, required in ends
                ):
                    return ordered
        return Image(events, self, box)


class Affine(Monotone):
    """A shift and a change of scale, y = loc + scale × x.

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
        return to_common_backend(self.scale)[1] > 0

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
        xp, bound, loc, scale = to_common_backend(bound, self.loc, self.scale)
        # An infinite bound is kept out of the product, where it would make the gradient NaN.
        is_infinite = xp.isinf(bound)
        mapped = loc + scale * xp.where(is_infinite, 0, bound)
        return xp.where(is_infinite, xp.where(scale > 0, bound, -bound), mapped)


class Exp(Monotone):
    """The exponential, y = exp(x), which maps the real line onto the positive numbers.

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
        xp, bound = to_common_backend(bound)
        return xp.exp(bound)


class Log(Monotone):
    """The logarithm, y = log(x), which maps the positive numbers onto the real line.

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
    """The softplus function, y = log(1 + exp(x)), which is positive and close to x for large x.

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
    """The logistic function, y = 1 / (1 + exp(-x)), kept strictly between 0 and 1.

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
        xp, bound = to_common_backend(bound)
        return 1 / (1 + np.exp(-bound)) if xp is np else jax.nn.sigmoid(bound)


class Power(Monotone):
    """A power of a positive number, y = x ** exponent.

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
        return to_common_backend(self.exponent)[1] > 0

    def forward(self, x: ArrayInput) -> Array:
        return as_float(x) ** as_float(self.exponent)

    def inverse(self, y: ArrayInput) -> Array:
        return as_float(y) ** (1 / as_float(self.exponent))

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        x, exponent = floats(x, self.exponent)
        return jnp.log(jnp.abs(exponent)) + special.xlogy(exponent - 1, x)

    def _map_bound(self, bound: Bound) -> Bound:
        xp, bound, exponent = to_common_backend(bound, self.exponent)
        extreme = (bound == 0) | xp.isinf(bound)
        limit = xp.where((bound == 0) == (exponent > 0), 0.0, np.inf)
        return xp.where(extreme, limit, xp.where(extreme, 1.0, bound) ** exponent)


class Bounded(Bijector):
    """Maps the real line onto an interval, whose bounds may be infinite in some entries.

    An entry with two finite bounds uses the logistic function, and one with a single finite bound
    uses the exponential.
    """

    def __init__(self, codomain: Constraint) -> None:
        self.codomain = codomain

    def _by_case(
        self,
        both: Callable[[Array, Array], Array],
        only_low: Callable[[Array], Array],
        only_high: Callable[[Array], Array],
        neither: Callable[[], Array],
    ) -> Array:
        """Compute each entry with the function that suits its bounds.

        The functions are for entries with both bounds, only a lower one, only an upper one, and
        neither. Each takes the bounds that are finite.
        """
        ends = self.codomain.bounds
        has_low, has_high = (xp.isfinite(end) for xp, end in map(to_common_backend, ends))
        low, high = (
            as_float(end) if _is_known_true(has) else jnp.where(has, as_float(end), 0)
            for end, has in zip(ends, (has_low, has_high), strict=True)
        )
        return _lazy_where(
            has_low,
            lambda: _lazy_where(has_high, lambda: both(low, high), lambda: only_low(low)),
            lambda: _lazy_where(has_high, lambda: only_high(high), neither),
        )

    def _width(self, low: Array, high: Array) -> Array | float:
        """Return the width of the interval where it is finite, and 1 elsewhere."""
        xp, *ends = to_common_backend(*self.codomain.bounds)
        return _lazy_where(
            xp.isfinite(ends[0]) & xp.isfinite(ends[1]), lambda: high - low, lambda: 1.0
        )

    def _one_sided_exp(self, x: Array) -> Array:
        """Return exp(x) where only one bound is finite, and 1, which cannot overflow, elsewhere."""
        xp, *ends = to_common_backend(*self.codomain.bounds)
        one_sided = xp.isfinite(ends[0]) != xp.isfinite(ends[1])
        return jnp.exp(_lazy_where(one_sided, lambda: x, lambda: 0.0))

    def forward(self, x: ArrayInput) -> Array:
        x = as_float(x)
        return self._by_case(
            lambda low, high: jnp.minimum(low + (high - low) * Sigmoid().forward(x), high),
            lambda low: low + self._one_sided_exp(x),
            lambda high: high - self._one_sided_exp(x),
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


def _is_known_true(condition: AnyArray) -> bool:
    return is_concrete(condition) and bool(np.all(condition))


def _lazy_where(
    condition: AnyArray, if_true: Callable[[], Array], if_false: Callable[[], _Other]
) -> Array | _Other:
    """Like `jnp.where`, but skip a branch that a concrete condition never selects."""
    if _is_known_true(condition):
        return if_true()
    return if_false() if _is_known_true(~condition) else jnp.where(condition, if_true(), if_false())
