"""`DataArray`, the NumPy subclass in which a model receives its numerical data."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ppl.errors import DataError
from ppl.runtime.internals import calling_line, is_traced
from ppl.runtime.user_code.source import at
from ppl.tracing.data.frames import loses_digits

_TESTS: set[np.ufunc] = {np.equal, np.not_equal, np.less, np.less_equal, np.greater}
_TESTS |= {np.greater_equal, np.logical_and, np.logical_or, np.logical_not}
_REVERSED: ContextVar[list[np.ndarray] | None] = ContextVar("reversed tests", default=None)


@contextlib.contextmanager
def reversing_tests_of_nan() -> Iterator[list[np.ndarray]]:
    """Flip the result wherever NumPy compares a NaN in the data, or casts it to a boolean.

    This serves `missing.misread`. It yields a list, which collects the affected results.
    """
    token = _REVERSED.set(tested := list[np.ndarray]())
    try:
        yield tested
    finally:
        _REVERSED.reset(token)


def _reversed_at_nan(truth: np.ndarray, *operands: ArrayLike) -> np.ndarray:
    if (tested := _REVERSED.get()) is None:
        return truth
    floats = [x for x in map(np.asarray, operands) if x.dtype.kind == "f"]
    missing = np.asarray(sum(map(np.isnan, floats)) > 0)
    if missing.any():
        tested.append(truth)
    return np.asanyarray(truth ^ missing)


class DataArray(np.ndarray):
    """A NumPy array that a traced latent can index, so that `np.log(x)` and `table[z]` both work.

    It also refuses an index that comes from the data and is negative, because a code of -1 usually
    marks a missing label.
    """

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        if any(map(is_traced, parts)):
            return jnp.asarray(np.asarray(self))[index]
        for part in parts:
            if isinstance(part, DataArray) and part.dtype.kind == "i" and (part < 0).any():
                row = np.argwhere(np.atleast_1d(part) < 0)[0, 0]
                raise DataError(
                    f"An index holds {part.min()} (row {row}), which NumPy would count from the "
                    f"end. Codes must run from 0: drop or recode such rows.{at(calling_line())}"
                )
        return super().__getitem__(index)

    def __array_wrap__(
        self, array: np.ndarray, context: Any = None, return_scalar: bool = False
    ) -> Any:
        if context and context[0] in _TESTS:
            operands = context[1][: context[0].nin]
            if len(operands) == 1 or operands[0] is not operands[1]:  # x != x is a test for NaN
                array = _reversed_at_nan(array, *operands)
        # Reductions give plain numbers, as they do on plain arrays.
        return array[()] if array.ndim == 0 else array.view(DataArray)

    def astype(self, dtype: Any, *options: Any, **keywords: Any) -> Any:
        cast = super().astype(dtype, *options, **keywords)
        return _reversed_at_nan(cast, self) if cast.dtype == bool else cast

    def __array_function__(
        self,
        function: Callable[..., object],
        types: Iterable[type],
        arguments: Any,
        keywords: Mapping[str, object],
    ) -> Any:
        if function is np.where and isinstance(arguments[0], DataArray):
            arguments = arguments[0].astype(bool), *arguments[1:]
        return super().__array_function__(function, types, arguments, keywords)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    @property
    def at(self) -> Any:
        return jnp.asarray(np.asarray(self)).at


def as_data_array(values: np.ndarray) -> DataArray:
    """Return a read-only 64-bit copy, so that arithmetic on the data does not overflow or round.

    JAX needs the copy too, because it remembers the precision at which it first saw an array.
    """
    wide = {"f": np.float64, "i": np.int64, "u": np.int64}.get(values.dtype.kind, values.dtype)
    if values.dtype == np.uint64 and values.size and values.max() > np.iinfo(np.int64).max:
        wide = np.uint64 if loses_digits(values) else np.float64  # Hashed IDs must stay distinct.
    array = np.array(values, wide, order="C").view(DataArray)
    array.flags.writeable = False
    return array
