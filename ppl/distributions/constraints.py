"""Sets of values: the supports of distributions and the ranges of their parameters.

A constraint can be given to `ppl.param` and to `dist.Flat`, and describes the support of a
distribution of your own. These sets take no arguments:

Attributes:
    real: Finite numbers.
    positive: Finite numbers above 0.
    nonnegative: Finite numbers of 0 or more.
    unit_interval: Numbers from 0 to 1, both included.
    circular: Angles from -π to π, where the two ends are the same point.
    boolean: The integers 0 and 1.
    integer: All integers. As in the other discrete sets, their dtype may be a floating one.
    nonnegative_integer: The integers from 0 up.
    positive_integer: The integers from 1 up.
    real_vector: Vectors of finite numbers.
    simplex: Vectors of non-negative numbers that sum to 1, within 2e-5.
    ordered_vector: Strictly increasing vectors.
    positive_ordered_vector: Strictly increasing vectors of positive numbers.
    real_matrix: Matrices of finite numbers.
    lower_cholesky: Lower triangular matrices with a positive diagonal.
    corr_cholesky: The lower Cholesky factors of correlation matrices.
    positive_definite: Symmetric, positive definite matrices.

>>> from ppl.distributions import constraints
>>> constraints.positive.check([2.0, -1.0])
array([ True, False])
>>> print(constraints.integer_interval(0, 5))
an integer from 0 to 5
"""

import math

import numpy as np

from ppl.distributions.arrays import (
    ArrayInput,
    all_last,
    append_axes,
    as_array,
    describe,
    is_concrete,
    last_axes,
    to_common_backend,
)
from ppl.distributions.constraint import Bound, Constraint, broadcast_like
from ppl.distributions.matrix_constraints import CorrCholesky, LowerCholesky, PositiveDefinite
from ppl.distributions.special import SUM_TOLERANCE
from ppl.runtime.types import AnyArray

__all__ = [
    "Constraint",
    "boolean",
    "circular",
    "corr_cholesky",
    "greater_than",
    "greater_than_eq",
    "independent",
    "integer",
    "integer_greater_than",
    "integer_interval",
    "interval",
    "less_than",
    "less_than_eq",
    "lower_cholesky",
    "multinomial",
    "nonnegative",
    "nonnegative_integer",
    "open_interval",
    "ordered_vector",
    "positive",
    "positive_definite",
    "positive_integer",
    "positive_ordered_vector",
    "real",
    "real_matrix",
    "real_vector",
    "simplex",
    "unit_interval",
    "zero_sum",
]


def _as_number_if_scalar(value: ArrayInput) -> Bound:
    """Return a concrete scalar as a Python number, and anything else as an array.

    A whole number becomes an `int`, which is static in a pytree and so stays known under `jit`.
    """
    value = as_array(value)
    if not is_concrete(value):
        return value
    value = np.asarray(value)
    if value.ndim:
        return value
    number = float(value)
    return int(value) if number.is_integer() and abs(number) < 2**53 else number


def _as_bound(value: ArrayInput | None, infinity: float) -> Bound | None:
    """Return a bound as it is stored: None if it is absent or equals `infinity` throughout."""
    if value is None:
        return None
    bound = _as_number_if_scalar(value)
    is_absent = is_concrete(bound) and np.size(bound) and np.all(bound == infinity)
    return None if is_absent else bound


class Interval(Constraint):
    """Finite numbers between two bounds. A bound of None means that the side is unbounded."""

    def __init__(
        self,
        low: ArrayInput | None = None,
        high: ArrayInput | None = None,
        *,
        open_low: bool = False,
        open_high: bool = False,
    ) -> None:
        self.low, self.high = _as_bound(low, -math.inf), _as_bound(high, math.inf)
        self.open_low = open_low and self.low is not None
        self.open_high = open_high and self.high is not None

    @property
    def bounds(self) -> tuple[Bound, Bound]:
        return (
            -math.inf if self.low is None else self.low,
            math.inf if self.high is None else self.high,
        )

    def check(self, value: ArrayInput) -> AnyArray:
        xp, value, low, high = to_common_backend(value, *self.bounds)
        if xp is np and np.float32 in (value.dtype, low.dtype, high.dtype):
            # If any of them is float32, compare them all in float32. Otherwise a value at a bound
            # could be rounded to just outside it.
            with np.errstate(over="ignore"):
                value, low, high = (x.astype(np.float32) for x in (value, low, high))
        inside = xp.isfinite(value)
        if self.low is not None:
            inside = inside & (value > low if self.open_low else value >= low)
        if self.high is not None:
            inside = inside & (value < high if self.open_high else value <= high)
        return inside

    def feasible_like(self, value: ArrayInput) -> AnyArray:
        xp, low, high = to_common_backend(*self.bounds)
        has_low, has_high = xp.isfinite(low), xp.isfinite(high)
        low, high = xp.where(has_low, low, 0.0), xp.where(has_high, high, 0.0)
        # The distance from the bound grows with its size, so that rounding cannot remove it.
        above, below = low + 1 + 1e-3 * abs(low), high - 1 - 1e-3 * abs(high)
        one_sided = xp.where(has_low, above, xp.where(has_high, below, 0.0))
        return broadcast_like(xp, xp.where(has_low & has_high, (low + high) / 2, one_sided), value)

    def __str__(self) -> str:
        low, high = (describe(bound) for bound in self.bounds)
        above = f"greater than {low}" if self.open_low else f"at least {low}"
        below = f"less than {high}" if self.open_high else f"at most {high}"
        if self.high is None:
            names = {"greater than 0": "positive", "at least 0": "non-negative"}
            return "a finite number" if self.low is None else names.get(above, above)
        if self.low is None:
            return below
        closed = not (self.open_low or self.open_high)
        return f"between {low} and {high}" if closed else f"{above} and {below}"


class Circular(Interval):
    """Angles, for which -π and π are the same point."""

    def __init__(self) -> None:
        super().__init__(-math.pi, math.pi)

    def __str__(self) -> str:
        return "an angle from -π to π"


class WithAtoms(Interval):
    """The support of a distribution that has both a density and point masses, or atoms."""


class IntegerInterval(Interval):
    """Whole numbers from `low` to `high`, both included, whatever their dtype."""

    is_discrete = True

    def check(self, value: ArrayInput) -> AnyArray:
        xp, value = to_common_backend(value)
        is_whole = xp.floor(value) == value if xp.issubdtype(value.dtype, np.inexact) else True
        return super().check(value) & is_whole

    def feasible_like(self, value: ArrayInput) -> AnyArray:
        xp, low, high = to_common_backend(*self.bounds)
        return broadcast_like(xp, xp.minimum(xp.maximum(low, 0), high).astype(int), value)

    def __str__(self) -> str:
        low, high = (describe(bound) for bound in self.bounds)
        if self.high is None:
            names = {"-inf": "an integer", "0": "a non-negative integer", "1": "a positive integer"}
            return names.get(low, f"an integer of at least {low}")
        if self.low is None:
            return f"an integer of at most {high}"
        return "0 or 1" if (low, high) == ("0", "1") else f"an integer from {low} to {high}"


class ExtendedReal(Interval):
    """Numbers above a lower bound, with infinity allowed, as for logits and truncation limits."""

    def check(self, value: ArrayInput) -> AnyArray:
        _, value, low = to_common_backend(value, self.bounds[0])
        return value > low if self.open_low else value >= low

    def __str__(self) -> str:
        return "a number" if self.low is None else super().__str__()


class LogNonnegative(Interval):
    """Logarithms of non-negative numbers."""

    def check(self, value: ArrayInput) -> AnyArray:
        return to_common_backend(value)[1] < math.inf

    def __str__(self) -> str:
        return "finite or -inf"


class Independent(Constraint):
    """Arrays with `axes` more event axes than `base`, along which every element is in `base`."""

    def __init__(self, base: Constraint, axes: int) -> None:
        self.base, self.axes = base, axes
        self.event_dim, self.is_discrete = base.event_dim + axes, base.is_discrete

    @property
    def bounds(self) -> tuple[Bound, Bound]:
        return self.base.bounds

    def check(self, value: ArrayInput) -> AnyArray:
        inside = self.base.check(value)
        return all_last(inside, min(self.axes, inside.ndim))

    def feasible_like(self, value: ArrayInput) -> AnyArray:
        return self.base.feasible_like(value)

    def __str__(self) -> str:
        return f"{self.base} throughout"


class Simplex(Constraint):
    """Vectors of probabilities."""

    event_dim = 1
    bounds = (0, 1)

    def check(self, value: ArrayInput) -> AnyArray:
        _, value = to_common_backend(value)
        return (value >= 0).all(-1) & (abs(value.sum(-1) - 1) <= SUM_TOLERANCE)

    def feasible_like(self, value: ArrayInput) -> AnyArray:
        return broadcast_like(np, 1 / np.shape(value)[-1], value)

    def __str__(self) -> str:
        return "non-negative and sum to 1"


class Logits(Constraint):
    """Vectors of log weights: some may be -inf, but not all."""

    event_dim = 1

    def check(self, value: ArrayInput) -> AnyArray:
        xp, value = to_common_backend(value)
        return xp.isfinite(value.max(-1))

    def feasible_like(self, value: ArrayInput) -> AnyArray:
        return np.zeros(np.shape(value))

    def __str__(self) -> str:
        return "finite or -inf, and not all -inf"


class Multinomial(Constraint):
    """Vectors of non-negative integers with a given sum.

    Args:
        total: The sum. It may be an array, with an entry for each vector.

    >>> from ppl.distributions import constraints
    >>> constraints.multinomial(3).check([[1, 2], [1, 1]]).tolist()
    [True, False]
    """

    event_dim = 1
    is_discrete = True

    def __init__(self, total: ArrayInput) -> None:
        self.total = _as_number_if_scalar(total)

    @property
    def bounds(self) -> tuple[Bound, Bound]:
        return 0, append_axes(as_array(self.total), 1) if np.ndim(self.total) else self.total

    def check(self, value: ArrayInput) -> AnyArray:
        _, value, total = to_common_backend(value, self.total)
        return nonnegative_integer.check(value).all(-1) & (value.sum(-1) == total)

    def feasible_like(self, value: ArrayInput) -> AnyArray:
        xp, total = to_common_backend(self.total)
        first = np.arange(np.shape(value)[-1]) == 0
        return broadcast_like(xp, total.astype(int)[..., None] * first, value)

    def __str__(self) -> str:
        return f"counts that sum to {describe(self.total)}"


class OrderedVector(Constraint):
    """Strictly increasing vectors."""

    event_dim = 1

    def check(self, value: ArrayInput) -> AnyArray:
        xp, value = to_common_backend(value)
        inside = xp.isfinite(value) & (value > self.bounds[0])
        return inside.all(-1) & (value[..., 1:] > value[..., :-1]).all(-1)

    def feasible_like(self, value: ArrayInput) -> AnyArray:
        return broadcast_like(np, np.arange(1.0, np.shape(value)[-1] + 1), value)

    def __str__(self) -> str:
        return "strictly increasing"


class PositiveOrderedVector(OrderedVector):
    """Strictly increasing vectors of positive numbers."""

    bounds = (0, math.inf)

    def __str__(self) -> str:
        return "positive and strictly increasing"


class ZeroSum(Constraint):
    """Arrays that sum to zero along each of their last axes.

    Args:
        event_dim: The number of those axes.

    >>> from ppl.distributions import constraints
    >>> constraints.zero_sum(1).check([[1, -1], [1, 1]]).tolist()
    [True, False]
    """

    def __init__(self, event_dim: int = 1) -> None:
        self.event_dim = event_dim

    def check(self, value: ArrayInput) -> AnyArray:
        xp, value = to_common_backend(value)
        axes = last_axes(self.event_dim)
        tolerance = SUM_TOLERANCE * abs(value).max(axes, keepdims=True)
        inside = xp.isfinite(value)
        for axis in axes:
            inside = inside & (abs(value.mean(axis, keepdims=True)) <= tolerance)
        return inside.all(axes)

    def feasible_like(self, value: ArrayInput) -> AnyArray:
        return np.zeros(np.shape(value))

    def __str__(self) -> str:
        return "numbers that sum to 0"


def interval(lower_bound: ArrayInput, upper_bound: ArrayInput) -> Constraint:
    """Return the set of numbers between two bounds, both included.

    Args:
        lower_bound: The lower bound. It may be an array, and may depend on latents.
        upper_bound: The upper bound, likewise.

    Returns:
        A `Constraint` on single numbers.

    >>> from ppl.distributions import constraints
    >>> constraints.interval(0, 2).check([0, 3]).tolist()
    [True, False]
    """
    return Interval(lower_bound, upper_bound)


def open_interval(lower_bound: ArrayInput, upper_bound: ArrayInput) -> Constraint:
    """Return the set of numbers strictly between two bounds.

    Args:
        lower_bound: The lower bound. It may be an array, and may depend on latents.
        upper_bound: The upper bound, likewise.

    Returns:
        A `Constraint` on single numbers.

    >>> from ppl.distributions import constraints
    >>> constraints.open_interval(0, 2).check([0, 1]).tolist()
    [False, True]
    """
    return Interval(lower_bound, upper_bound, open_low=True, open_high=True)


def greater_than(lower_bound: ArrayInput) -> Constraint:
    """Return the set of finite numbers strictly above a bound.

    Args:
        lower_bound: The lower bound. It may be an array, and may depend on latents.

    Returns:
        A `Constraint` on single numbers.

    >>> from ppl.distributions import constraints
    >>> constraints.greater_than(1).check([1, 2]).tolist()
    [False, True]
    """
    return Interval(lower_bound, open_low=True)


def greater_than_eq(lower_bound: ArrayInput) -> Constraint:
    """Return the set of finite numbers at or above a bound.

    Args:
        lower_bound: The lower bound. It may be an array, and may depend on latents.

    Returns:
        A `Constraint` on single numbers.

    >>> from ppl.distributions import constraints
    >>> constraints.greater_than_eq(1).check([0, 1]).tolist()
    [False, True]
    """
    return Interval(lower_bound)


def less_than(upper_bound: ArrayInput) -> Constraint:
    """Return the set of finite numbers strictly below a bound.

    Args:
        upper_bound: The upper bound. It may be an array, and may depend on latents.

    Returns:
        A `Constraint` on single numbers.

    >>> from ppl.distributions import constraints
    >>> constraints.less_than(1).check([0, 1]).tolist()
    [True, False]
    """
    return Interval(high=upper_bound, open_high=True)


def less_than_eq(upper_bound: ArrayInput) -> Constraint:
    """Return the set of finite numbers at or below a bound.

    Args:
        upper_bound: The upper bound. It may be an array, and may depend on latents.

    Returns:
        A `Constraint` on single numbers.

    >>> from ppl.distributions import constraints
    >>> constraints.less_than_eq(1).check([1, 2]).tolist()
    [True, False]
    """
    return Interval(high=upper_bound)


def integer_interval(lower_bound: ArrayInput, upper_bound: ArrayInput) -> Constraint:
    """Return the set of integers between two bounds, both included.

    Args:
        lower_bound: The lower bound. It may be an array, and may depend on latents.
        upper_bound: The upper bound, likewise.

    Returns:
        A `Constraint` on single numbers.

    >>> from ppl.distributions import constraints
    >>> constraints.integer_interval(1, 6).check([6, 2.5]).tolist()
    [True, False]
    """
    return IntegerInterval(lower_bound, upper_bound)


def integer_greater_than(lower_bound: ArrayInput) -> Constraint:
    """Return the set of integers from a bound upwards. Despite the name, the bound is included.

    Args:
        lower_bound: The lower bound. It may be an array, and may depend on latents.

    Returns:
        A `Constraint` on single numbers.

    >>> from ppl.distributions import constraints
    >>> constraints.integer_greater_than(2).check([1, 2]).tolist()
    [False, True]
    """
    return IntegerInterval(lower_bound)


def independent(base_constraint: Constraint, reinterpreted_batch_ndims: int) -> Constraint:
    """Return the set of arrays whose elements all satisfy a constraint.

    Args:
        base_constraint: The constraint on each element.
        reinterpreted_batch_ndims: The number of axes to add to the event of that constraint.

    Returns:
        A `Constraint` whose `check` gives one result for each such array.

    >>> from ppl.distributions import constraints
    >>> constraints.independent(constraints.positive, 1).check([[1, 2], [1, -2]]).tolist()
    [True, False]
    """
    axes = reinterpreted_batch_ndims
    if isinstance(base_constraint, Independent):
        return Independent(base_constraint.base, base_constraint.axes + axes)
    return Independent(base_constraint, axes) if axes else base_constraint


def elementwise(constraint: Constraint) -> Constraint:
    """Return the constraint that `independent` was applied to, or else the constraint itself."""
    return constraint.base if isinstance(constraint, Independent) else constraint


multinomial = Multinomial
zero_sum = ZeroSum

real = Interval()
extended_real = ExtendedReal()
log_nonnegative = LogNonnegative()
positive = greater_than(0)
nonnegative = greater_than_eq(0)
unit_interval = interval(0, 1)
circular = Circular()
boolean = integer_interval(0, 1)
integer = IntegerInterval()
nonnegative_integer = integer_greater_than(0)
positive_integer = integer_greater_than(1)
real_vector = independent(real, 1)
real_matrix = independent(real, 2)
positive_vector = independent(positive, 1)
simplex = Simplex()
logits = Logits()
ordered_vector = OrderedVector()
positive_ordered_vector = PositiveOrderedVector()
lower_cholesky = LowerCholesky()
corr_cholesky = CorrCholesky()
positive_definite = PositiveDefinite()
