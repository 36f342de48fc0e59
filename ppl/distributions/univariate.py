"""What distributions of single numbers share: tail probabilities, quantiles and scaling."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.distributions import constraints, special
from ppl.distributions.arrays import ArrayInput, as_float, broadcast, float_dtype, floats
from ppl.distributions.base import Distribution
from ppl.runtime.types import AnyArray, Shape

# log P(X <= x) and log P(X > x). Both are kept, because a small tail probability cannot be
# recovered accurately from its complement.
Tails = tuple[Array, Array]


class Univariate(Distribution):
    """A distribution whose CDF, survival function and quantiles all derive from `_tails`.

    This class handles values outside the support, and by default samples by inverting the CDF. A
    subclass with a formula for its quantiles also overrides `_quantile`.
    """

    def _tails(self, value: Array) -> Tails:
        """Return log P(X <= value) and log P(X > value), for values inside the support."""
        raise self._undefined("cdf")

    def _quantile(self, log_below: Array, log_above: Array) -> Array:
        """Return the value that has these two log tail probabilities, which must be finite."""
        return search_quantile(self, log_below, log_above)

    def draw(self, key: Array, shape: Shape) -> Array:
        u = special.open_uniform(key, shape)
        return self._quantile(jnp.log(u), jnp.log1p(-u))

    def _tails_at_any_value(self, value: ArrayInput) -> Tails:
        """Extend `_tails` to values at or beyond the bounds of the support, and to NaN."""
        support = self.support
        value, low, high = floats(value, *support.bounds)
        if support.is_discrete:
            value, low = jnp.floor(value), low - 1
        under, over = value <= low, value >= high
        inside = jnp.where(under | over, as_float(support.feasible_like(value)), value)
        below, above = self._tails(inside)
        unknown = jnp.isnan(value)
        below = jnp.where(under, -jnp.inf, jnp.where(over, 0.0, below))
        above = jnp.where(under, 0.0, jnp.where(over, -jnp.inf, above))
        below, above = (self._per_event(special.nan_unless(~unknown, t)) for t in (below, above))
        return below, above

    def log_cdf(self, value: ArrayInput) -> Array:
        return self._tails_at_any_value(value)[0]

    def log_sf(self, value: ArrayInput) -> Array:
        return self._tails_at_any_value(value)[1]

    def icdf(self, q: ArrayInput) -> Array:
        q, low, high = floats(q, *self.support.bounds)
        inside = (q > 0) & (q < 1)
        safe = self._per_event(jnp.where(inside, q, 0.5))
        edge = jnp.where(q == 0, low, special.nan_unless(q == 1, high))
        return jnp.where(inside, self._quantile(jnp.log(safe), jnp.log1p(-safe)), edge)


def log_tails(distribution: Distribution, value: ArrayInput) -> Tails:
    """Return log P(X <= value) and log P(X > value), for any distribution that has a CDF."""
    if isinstance(distribution, Univariate) and not distribution._has_own_density:
        return distribution._tails_at_any_value(value)
    return distribution.log_cdf(value), distribution.log_sf(value)


def quantile(distribution: Distribution, log_below: Array, log_above: Array) -> Array:
    """Return the value with these log tail probabilities, for any distribution with a CDF."""
    if isinstance(distribution, Univariate) and not distribution._has_own_density:
        return distribution._quantile(log_below, log_above)
    return search_quantile(distribution, log_below, log_above)


def _increasing_tail(distribution: Distribution, value: Array, from_below: Array) -> Array:
    """Return the log CDF where `from_below`, and otherwise minus the log survival function.

    Both increase with the value, so one search serves for either tail.
    """
    below, above = log_tails(distribution, value)
    return jnp.where(from_below, below, -above)


def search_quantile(distribution: Distribution, log_below: Array, log_above: Array) -> Array:
    """Invert a CDF by bisection, with gradients from the implicit function theorem."""
    from_below = broadcast(log_below < log_above, distribution.batch_shape)
    target = jnp.where(from_below, log_below, -log_above)
    discrete = distribution.support.is_discrete
    # A discrete CDF may equal the target exactly. The tolerance keeps rounding error from moving
    # the quantile to the next integer.
    threshold = target - (64 * jnp.finfo(target.dtype).eps * jnp.abs(target) if discrete else 0)
    fixed = distribution if discrete else lax.stop_gradient(distribution)
    root = _least_float(lambda x: _increasing_tail(fixed, x, from_below) >= threshold, target.shape)
    if discrete:
        return jnp.round(root) + 0.0  # the sum turns -0.0 into 0.0
    # XLA treats subnormal numbers as 0, so for a point mass at 0 the search ends on one of them.
    root = jnp.where(jnp.abs(root) < jnp.finfo(root.dtype).tiny, 0.0, root)
    return _with_implicit_gradient(root, distribution, target, from_below)


@jax.custom_jvp
def _with_implicit_gradient(
    root: Array, distribution: Distribution, target: Array, from_below: Array
) -> Array:
    """Return `root`, with the derivatives that it has as a solution of the quantile equation."""
    return root


@_with_implicit_gradient.defjvp
def _with_implicit_gradient_jvp(
    primals: tuple[Array, Distribution, Array, Array],
    tangents: tuple[Array, Distribution, Array, Array],
) -> tuple[Array, Array]:
    root, distribution, target, from_below = primals
    _, tail_tangent = jax.jvp(
        lambda d: _increasing_tail(d, root, from_below), [distribution], [tangents[1]]
    )
    inverse_derivative = jnp.exp(-jnp.abs(target) - distribution.log_prob(root))
    inverse_derivative = jnp.where(jnp.isfinite(inverse_derivative), inverse_derivative, 0)
    return root, (tangents[2] - tail_tangent) * inverse_derivative


def _least_float(holds: Callable[[Array], Array], shape: Shape) -> Array:
    """Find the least float at which a monotone condition holds, or NaN if there is none.

    Positive floats have the same order as their bit patterns read as integers. Bisecting those
    integers finds the exact answer in one step for each bit, and needs no initial bracket.
    """
    dtype = float_dtype()
    integer = np.dtype(f"int{8 * dtype.itemsize}")
    top = np.array(np.finfo(dtype).max).view(integer)

    def to_float(rank: Array) -> Array:
        return jnp.sign(rank) * lax.bitcast_convert_type(jnp.abs(rank), dtype)

    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low >> 1) + (high >> 1) + (low & high & 1)  # the mean, without overflow
        reached = holds(to_float(middle))
        return jnp.where(reached, low, middle), jnp.where(reached, middle, high)

    bracket = jnp.full(shape, -top), jnp.full(shape, top)
    _, high = lax.fori_loop(0, 8 * dtype.itemsize, halve, bracket)
    return special.nan_unless(high < top, to_float(high))


def from_log_sf(log_sf: Array) -> Tails:
    """Return both log tails from the upper one, which must be accurate near 0 as well."""
    return special.log1mexp(log_sf), log_sf


def from_smaller_tail(log_tail: Array, is_lower: Array) -> Tails:
    """Return both log tails from the smaller one, which is the lower tail where `is_lower`."""
    rest = special.log1mexp(log_tail)
    return jnp.where(is_lower, log_tail, rest), jnp.where(is_lower, rest, log_tail)


class LocationScale(Univariate):
    """The distribution of loc + scale × Z, for a standard variable Z.

    A subclass describes Z through the members whose names start with `_standard`.
    """

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    support = constraints.real
    reparameterised = True
    loc: AnyArray
    scale: AnyArray

    def __init__(self, loc: ArrayInput = 0.0, scale: ArrayInput = 1.0) -> None:
        super().__init__(loc=loc, scale=scale)

    @property
    def _standard_mean(self) -> Array | float:
        return 0.0

    @property
    def _standard_variance(self) -> Array | float:
        raise NotImplementedError

    @property
    def _standard_entropy(self) -> Array | float:
        raise NotImplementedError

    def _standard_log_density(self, z: Array) -> Array:
        raise NotImplementedError

    def _standard_tails(self, z: Array) -> Tails:
        raise NotImplementedError

    def _standardise(self, value: ArrayInput) -> Array:
        value, loc, scale = floats(value, self.loc, self.scale)
        return (value - loc) * (1 / scale)

    def _shift_and_scale(self, z: Array | float) -> Array:
        """Map a value of the standard variable to loc + scale × z."""
        return as_float(self.loc) + self._checked_scale * z

    @property
    def _checked_scale(self) -> Array:
        scale = as_float(self.scale)
        return special.nan_unless(scale >= 0, scale)

    def log_density(self, value: AnyArray) -> Array:
        return self._standard_log_density(self._standardise(value)) - jnp.log(as_float(self.scale))

    def _tails(self, value: Array) -> Tails:
        return self._standard_tails((value - as_float(self.loc)) / self._checked_scale)

    @property
    def mean(self) -> Array:
        return self._per_entry(self._shift_and_scale(self._standard_mean))

    @property
    def variance(self) -> Array:
        return self._per_entry(self._checked_scale**2 * self._standard_variance)

    def entropy(self) -> Array:
        return self._per_event(jnp.log(as_float(self.scale)) + self._standard_entropy)
