"""Converting parameters and values to arrays, and small helpers for their shapes.

Values that are not JAX arrays stay NumPy arrays at their full precision until a computation uses
them. The same distribution can thus serve a float32 program and a float64 fit.
"""

import operator
import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

from ppl.errors import DataWarning, ModelError
from ppl.runtime.internals import is_traced
from ppl.runtime.types import AnyArray, Shape

# What a user may give as a parameter or a value: a number, a NumPy or JAX array, a nested list or
# a column of a data frame. JAX's `ArrayLike` is narrower, since it excludes the last two.
ArrayInput: TypeAlias = npt.ArrayLike
# What a user may give as a shape. A single size stands for one axis.
ShapeInput: TypeAlias = int | Sequence[int]
_Array = TypeVar("_Array", bound=AnyArray)


def as_array(value: object) -> AnyArray:
    """Return a JAX array unchanged, and anything else as a NumPy array of numbers.

    A list that contains traced values becomes a JAX array.

    Raises:
        ModelError: If the value is not numeric.
    """
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list | tuple) and not is_concrete(value):
        return jnp.asarray(value)
    if value is None:
        raise ModelError("Expected numbers, but got None.")
    try:
        array = np.asarray(value)
        if array.dtype.kind in "US":
            raise TypeError("text is not a number")
        if array.dtype.kind in "biuf":
            return array
        # Python objects may be numbers. Complex numbers and dates are not, and fail "same_kind".
        return array.astype(float, casting="unsafe" if array.dtype.kind in "OV" else "same_kind")
    except (TypeError, ValueError) as error:
        raise ModelError(f"Expected numbers, but got {value!r:.80}.") from error


def is_concrete(*values: object) -> bool:
    """Return whether all the arrays in `values` have known numbers, so that none is traced."""
    return not any(map(is_traced, jax.tree.leaves(values)))


def to_common_backend(*values: ArrayInput) -> tuple[Any, ...]:
    """Choose one array library for the values, and convert them all to it.

    The library is NumPy if all the values are concrete, and `jax.numpy` otherwise. Each eager JAX
    operation would cost a compilation, which NumPy avoids.

    Returns:
        The library's module, followed by each value as an array of that library.
    """
    if is_concrete(*values):
        return np, *(np.asarray(as_array(value)) for value in values)
    return jnp, *(_to_jax(as_array(value)) for value in values)


def _to_jax(value: AnyArray) -> Array:
    """Convert an array to JAX. Integers too large for int32 become floats, and do not wrap."""
    if isinstance(value, jax.Array):
        return value
    fits_int32 = value.dtype.kind in "biu" and np.abs(value).max(initial=0) < 2**31
    return jnp.asarray(value.view(), None if fits_int32 else float)


def float_dtype() -> np.dtype:
    """Return float64 if JAX's 64-bit mode is enabled, and float32 otherwise."""
    return np.dtype(jax.dtypes.canonicalize_dtype(float))


def as_float(value: ArrayInput) -> Array:
    """Convert to a JAX array of `float_dtype()`, with a `DataWarning` if that loses data."""
    value, dtype = as_array(value), float_dtype()
    if isinstance(value, jax.Array):
        return value if value.dtype == dtype else value.astype(dtype)
    with np.errstate(over="ignore"):
        rounded = value.astype(dtype, copy=False)
    if dtype == np.float32 and value.dtype != dtype and _loses_data(value, rounded):
        warnings.warn(
            f"Values as large as {np.nanmax(np.abs(value)):.10g} lose data in float32. "
            "Centre and rescale them, or work in float64 with `jax.enable_x64(True)`.",
            DataWarning,
            stacklevel=2,
        )
    # JAX caches the conversion of a NumPy array by its identity, in the precision of its first use.
    # A view is a new object, and so is converted afresh.
    return jnp.asarray(rounded.view())


def _loses_data(exact: np.ndarray, rounded: np.ndarray) -> bool:
    """Return whether rounding to float32 has changed the values enough to matter.

    That is so if an integer has changed, a number has overflowed, or the rounding error exceeds a
    thousandth of the range of the values.
    """
    if exact.dtype.kind != "f":
        return bool(np.any(rounded.astype(np.float64) != exact))
    finite = np.isfinite(exact)
    exact, rounded = exact[finite], rounded[finite]
    if not np.isfinite(rounded).all():
        return True
    if exact.size < 2:
        return False
    value_range = np.ptp(exact)
    varies = value_range > 1e-13 * np.abs(exact).max()  # by more than float64's own rounding
    return bool(varies and np.abs(rounded - exact).max() > 1e-3 * value_range)


def floats(*values: ArrayInput) -> tuple[Array, ...]:
    """Apply `as_float` to each value."""
    return tuple(as_float(value) for value in values)


def as_index(value: ArrayInput) -> Array:
    """Convert states, which may arrive as floats or booleans, to a JAX array of integers."""
    value = as_array(value)
    if isinstance(value, jax.Array):
        return value if jnp.issubdtype(value.dtype, jnp.signedinteger) else value.astype(int)
    return jnp.asarray(value.astype(jax.dtypes.canonicalize_dtype(int), copy=False).view())


def as_shape(shape: ShapeInput) -> Shape:
    """Return a shape as a tuple of Python integers. A single size stands for one axis."""
    try:
        sizes: Any = shape if isinstance(shape, tuple | list) or np.ndim(shape) else (shape,)
        result = tuple(operator.index(size) for size in sizes)
    except TypeError as error:
        raise ModelError(f"A shape is made of fixed whole numbers, but got {shape!r}.") from error
    if any(size < 0 for size in result):
        raise ModelError(f"A shape cannot hold a negative size, but got {result}.")
    return result


def broadcast(value: _Array, *shapes: Shape) -> _Array | Array:
    """Broadcast `value` against the shapes. If it already fits, no operation is traced."""
    shape = np.broadcast_shapes(np.shape(value), *shapes)
    return value if np.shape(value) == shape else jnp.broadcast_to(value, shape)


def last_axes(count: int) -> Shape:
    """Return the negative indices of the last `count` axes."""
    return tuple(range(-count, 0))


def sum_last(value: Array, count: int) -> Array:
    """Sum over the last `count` axes."""
    return jnp.sum(value, last_axes(count)) if count else value


def all_last(mask: AnyArray, count: int) -> AnyArray:
    """Return whether a mask is true throughout its last `count` axes."""
    return cast(AnyArray, mask.all(last_axes(count)))  # a NumPy scalar serves as an array


@overload
def append_axes(value: Array, count: int) -> Array: ...
@overload
def append_axes(value: np.ndarray | np.generic, count: int) -> np.ndarray: ...
def append_axes(value: Any, count: int) -> AnyArray:
    """Add `count` trailing axes of size 1."""
    return value[(..., *[None] * count)] if count else value


def describe(value: object) -> str:
    """Format a value for a message. A large or traced array is shown by its shape alone."""
    if not isinstance(value, jax.Array | np.ndarray | np.generic | float | int):
        return repr(value)
    if not is_concrete(value) or np.size(value) > 6:
        return f"<array of shape {np.shape(value)}>"
    numbers = np.asarray(value, float)
    text = np.array2string(numbers, separator=", ", formatter={"all": "{:.8g}".format})
    return text.replace("\n", "")
