"""Taking in values: kept as NumPy at full precision, and cast only when they are used."""

import operator
import warnings
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, TypeVar, cast, overload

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
    """Return a JAX array as it is, and anything else as a NumPy array of numbers."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list | tuple) and _holds_tracer(value):
        return jnp.asarray(value)
    if value is None:
        raise ModelError("Expected numbers, but got None.")
    try:
        array = np.asarray(value)
        if array.dtype.kind in "US":
            raise TypeError("text is not a number")
        return array if array.dtype.kind in "biuf" else array.astype(float, casting=_rule(array))
    except (TypeError, ValueError) as error:
        raise ModelError(f"Expected numbers, but got {value!r:.80}.") from error


def _rule(array: np.ndarray) -> Literal["unsafe", "same_kind"]:
    return "unsafe" if array.dtype.kind in "OV" else "same_kind"


def _holds_tracer(values: object) -> bool:
    return any(map(is_traced, jax.tree.leaves(values)))


def is_concrete(*values: object) -> bool:
    """Say whether the numbers in `values` are known now, rather than being traced."""
    return not _holds_tracer(values)


def namespace(*values: ArrayInput) -> tuple[Any, ...]:
    """Return NumPy if all `values` are concrete and else jax.numpy, then the values as its arrays.

    NumPy spares the compilation that each eager JAX operation costs.
    """
    if is_concrete(*values):
        return np, *(np.asarray(as_array(value)) for value in values)
    return jnp, *(_to_jax(as_array(value)) for value in values)


def _to_jax(value: AnyArray) -> Array:
    if isinstance(value, jax.Array):
        return value
    is_small = value.dtype.kind in "biu" and np.abs(value).max(initial=0) < 2**31
    return jnp.asarray(value.view(), None if is_small else float)


def float_dtype() -> np.dtype:
    """The floating type of the caller's JAX precision."""
    return np.dtype(jax.dtypes.canonicalize_dtype(float))


def as_float(value: ArrayInput) -> Array:
    """Cast to the caller's JAX precision, with a warning if that loses more than last digits."""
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
    # JAX remembers each NumPy array's first precision by its identity; a view is a new identity.
    return jnp.asarray(rounded.view())


def _loses_data(exact: np.ndarray, rounded: np.ndarray) -> bool:
    if exact.dtype.kind != "f":
        return bool(np.any(rounded.astype(np.float64) != exact))
    finite = np.isfinite(exact)
    exact, rounded = exact[finite], rounded[finite]
    if not np.isfinite(rounded).all():
        return True
    if exact.size < 2:
        return False
    spread = np.ptp(exact)
    varies = spread > 1e-13 * np.abs(exact).max()  # by more than float64's own rounding
    return bool(varies and np.abs(rounded - exact).max() > 1e-3 * spread)


def floats(*values: ArrayInput) -> tuple[Array, ...]:
    """Apply `as_float` to each value."""
    return tuple(as_float(value) for value in values)


def as_index(value: ArrayInput) -> Array:
    """Cast states, which may arrive as floats or booleans, to integers."""
    value = as_array(value)
    if isinstance(value, jax.Array):
        return value if jnp.issubdtype(value.dtype, jnp.signedinteger) else value.astype(int)
    return jnp.asarray(value.astype(jax.dtypes.canonicalize_dtype(int), copy=False).view())


def as_shape(shape: ShapeInput) -> Shape:
    """Return a tuple of Python ints; a lone size stands for one axis."""
    try:
        sizes: Any = shape if isinstance(shape, tuple | list) or np.ndim(shape) else (shape,)
        result = tuple(operator.index(size) for size in sizes)
    except TypeError as error:
        raise ModelError(f"A shape is made of fixed whole numbers, but got {shape!r}.") from error
    if any(size < 0 for size in result):
        raise ModelError(f"A shape cannot hold a negative size, but got {result}.")
    return result


def broadcast(value: _Array, *shapes: Shape) -> _Array | Array:
    """Broadcast `value` against the shapes, adding no operation where it already fits."""
    shape = np.broadcast_shapes(np.shape(value), *shapes)
    return value if np.shape(value) == shape else jnp.broadcast_to(value, shape)


def last_axes(count: int) -> Shape:
    """The indices of the last `count` axes."""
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
    """Show a few numbers as themselves, and many or traced ones by their shape."""
    if not isinstance(value, jax.Array | np.ndarray | np.generic | float | int):
        return repr(value)
    if not is_concrete(value) or np.size(value) > 6:
        return f"<array of shape {np.shape(value)}>"
    numbers = np.asarray(value, float)
    text = np.array2string(numbers, separator=", ", formatter={"all": "{:.8g}".format})
    return text.replace("\n", "")
