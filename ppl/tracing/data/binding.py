"""Binding data to a model's parameters."""

import difflib
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import jax
import numpy as np

from ppl.effects.decorators import role
from ppl.errors import DataError, DataWarning, ModelError, suggest
from ppl.runtime.internals import is_traced
from ppl.runtime.types import Model
from ppl.runtime.user_code.source import warn
from ppl.tracing.data import labels
from ppl.tracing.data.alignment import AmbiguousOrder, in_order_of_levels, refuse_misaligned_rows
from ppl.tracing.data.arrays import as_data_array
from ppl.tracing.data.frames import column_names, frame_columns, is_frame, loses_digits, read_column
from ppl.tracing.data.groups import Groups, continuing
from ppl.tracing.data.stream import Stream

_Parameter = inspect.Parameter
_Columns = dict[str, tuple[str, ...]]
_STREAM_MISUSED = (
    "A ppl.Stream stands for all the data of svi.fit, vbem.fit or vmp.fit, in one process, and "
    "each of its batches holds all the model's arguments. Anything else needs arrays."
)


@dataclass(frozen=True)
class Data:
    """A model's arguments, by the names of its parameters, as the model receives them."""

    arguments: Mapping[str, Any]
    unused_columns: tuple[Any, ...] = ()
    # The names of the columns of each frame that became a matrix, by its place in the arguments.
    columns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    ambiguous: tuple[AmbiguousOrder, ...] = ()  # for `prepare` to check, and then to drop

    def call(self, function: Callable[..., Any], like: Model | None = None) -> Any:
        """Call `function`, passing the arguments as they would be passed to `like`."""
        bound = inspect.BoundArguments(inspect.signature(like or function), dict(self.arguments))
        return function(*bound.args, **bound.kwargs)

    def converted(self) -> "Data":
        """With each plain or memory-mapped array in the form in which the model receives it."""

        def read(path: Any, leaf: Any) -> Any:
            return convert(str(path[-1]).strip("[]'"), leaf) if hasattr(leaf, "shape") else leaf

        return Data(jax.tree.map_with_path(read, dict(self.arguments)), columns=self.columns)

    def arrays(self) -> Iterator[tuple[str, np.ndarray]]:
        """Every NumPy array among the arguments, with its name."""
        for path, leaf in jax.tree.flatten_with_path(dict(self.arguments))[0]:
            if isinstance(leaf, np.ndarray | float):
                yield str(path[0].key) + jax.tree_util.keystr(path[1:]), np.asarray(leaf)


def bind(model: Model, data: Any, fitted: Data | None = None, *, keep_mapped: bool = False) -> Data:
    """Fill the model's parameters from `data`, with labels and columns as in the `fitted` data.

    With `keep_mapped`, memory-mapped arguments are left unread.
    """
    if isinstance(data, Data):
        return data
    if not callable(model):
        raise ModelError(f"The model must be a function, but is {model!r:.80}.")
    if role(model) == "guide":
        raise ModelError("A guide was given in the model's place. The model comes first.")
    if isinstance(data, Stream):
        raise DataError(_STREAM_MISUSED)
    signature = inspect.signature(model)
    positional, named, unused = _sort_out(signature, data)
    try:
        given = signature.bind(*positional, **named).arguments
    except TypeError as error:
        missing = str(error).rpartition(": ")[2].strip("'")
        hint = f" {suggest(missing, unused)}" if unused and "missing" in str(error) else ""
        raise DataError(
            f"The data do not suit the model's parameters {signature}: {error}.{hint}"
        ) from None
    refuse_misaligned_rows(given)
    earlier, columns = (fitted.arguments, dict(fitted.columns)) if fitted else ({}, {})
    converted = {}
    for name, value in given.items():
        if keep_mapped and is_mapped(value):
            converted[name] = value
        elif signature.parameters[name].kind is _Parameter.VAR_POSITIONAL:
            converted[name] = _parts(name, value, earlier.get(name), columns)
        else:
            converted[name] = convert(name, value, earlier.get(name), columns)
    arguments, ambiguous = in_order_of_levels(given, converted, earlier)
    return Data(arguments, unused, columns, tuple(ambiguous))


def is_mapped(value: Any) -> bool:
    """Whether this is a memory-mapped array, or a dict or tuple that holds one."""
    parts = (
        value.values() if isinstance(value, dict) else value if type(value) is tuple else [value]
    )
    return any(isinstance(part, np.memmap) and part.ndim for part in parts)


def _sort_out(
    signature: inspect.Signature, data: Any
) -> tuple[tuple[Any, ...], dict[str, Any], tuple[Any, ...]]:
    """Split data into positional arguments, named ones, and a frame's unused columns."""
    if data is None or isinstance(data, tuple):
        return data or (), {}, ()
    if not (isinstance(data, Mapping) or is_frame(data)):
        return (data,), {}, ()
    parameters = signature.parameters
    takes_any = any(parameter.kind is _Parameter.VAR_KEYWORD for parameter in parameters.values())
    takes_all = list(parameters) == ["data"] and not takes_any
    wanted = None if takes_any or takes_all else parameters
    columns = frame_columns(data, wanted) if is_frame(data) else dict(data)
    if takes_all:
        return (columns["data"] if list(columns) == ["data"] else columns,), {}, ()
    names = column_names(data) if is_frame(data) else list(data)
    unused = tuple(name for name in names if name not in parameters)
    if unused and not (takes_any or is_frame(data)):
        raise DataError(
            f"The data hold {unused[0]!r}, but the model has no such parameter. "
            + suggest(unused[0], parameters)
        )
    for name, parameter in parameters.items():
        if parameter.default is not parameter.empty and name not in columns:
            _check_passed_over(parameter, unused)
    return (), columns, () if takes_any else unused


def _check_passed_over(parameter: inspect.Parameter, unused: Collection[Any]) -> None:
    """A parameter is left at its default. Speak up if an unused column may be meant for it."""

    def bare(text: Any) -> str:
        return re.sub(r"[\W_]", "", str(text)).casefold()

    name, columns = parameter.name, {bare(column): column for column in unused}
    for close in difflib.get_close_matches(bare(name), columns, n=1, cutoff=0.85):
        message = (
            f"The column {columns[close]!r} is ignored, and the model's parameter {name!r} "
            f"is not given. Rename the column to {name!r} if it is meant, or else drop it."
        )
        if close == bare(name):
            raise DataError(message)
        if parameter.default is not None:  # An outcome is often left out on purpose.
            warn(message, DataWarning)


def convert(name: str, value: Any, fitted: Any = None, columns: _Columns | None = None) -> Any:
    """One argument, as the model receives it, given its `fitted` value if it has one.

    A frame takes the order of columns that `columns` has for it, or else adds its own there.
    """
    columns = {} if columns is None else columns
    if value is None or is_traced(value):
        return value
    if isinstance(value, Stream):
        raise DataError(_STREAM_MISUSED)
    if isinstance(fitted, Groups):
        is_one_label = np.isscalar(value) or labels.is_date(value)
        return continuing(fitted, [value] if is_one_label else value)
    if isinstance(value, Groups):
        return _like_fitted(name, Groups(value, name=name), fitted)
    if isinstance(value, np.generic):
        return value.item() if value.dtype.kind in "biufU" else value
    if isinstance(value, Mapping):
        earlier = fitted if isinstance(fitted, Mapping) else {}
        return {key: _entry(name, key, x, earlier.get(key), columns) for key, x in value.items()}
    if is_frame(value):
        return _matrix(name, value, columns)
    if isinstance(value, list | tuple) and any(map(is_frame, value[:1])):
        parts = _parts(name, value, fitted, columns)
        return _column(name, parts) if _is_rectangular(parts) else parts
    if isinstance(value, list | tuple) and (_has_parts(fitted) or not _is_rectangular(value)):
        return _parts(name, value, fitted, columns)
    if isinstance(value, jax.Array) and not isinstance(value.dtype, np.dtype):
        return value  # a random key
    if "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(value):
        from jax.experimental.sparse import BCOO

        return BCOO.from_scipy_sparse(value)
    if isinstance(value, list | tuple | range) or hasattr(value, "__array__"):
        return _like_fitted(name, _column(name, value), fitted)
    return value


def _entry(name: str, key: Any, value: Any, fitted: Any, columns: _Columns) -> Any:
    """An entry of a mapping. A column goes by its key alone; a frame's name must be unique."""
    may_hold_frame = is_frame(value) or isinstance(value, Mapping)
    return convert(f"{name}[{key!r}]" if may_hold_frame else str(key), value, fitted, columns)


def _parts(name: str, value: Any, fitted: Any, columns: _Columns) -> Any:
    earlier = dict(enumerate(fitted)) if _has_parts(fitted) else {}
    parts = [convert(f"{name}[{i}]", x, earlier.get(i), columns) for i, x in enumerate(value)]
    return value._make(parts) if hasattr(value, "_make") else type(value)(parts)


def _has_parts(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _like_fitted(name: str, new: Any, fitted: Any) -> Any:
    """Numbers and dates in the fitted form, so that `day.astype(float)` keeps its unit."""
    if not isinstance(fitted, np.ndarray):
        return new
    holds_times = fitted.dtype.kind in "mM"
    if isinstance(new, Groups):
        is_alike = labels.is_date if fitted.dtype.kind == "M" else _is_number
        if not all(map(is_alike, new.levels)):
            return new
        levels = np.array([*new.levels, None], "M8[us]" if holds_times else object)
        new = _column(name, levels[np.asarray(new._codes)])
    if not holds_times or new.dtype.kind != fitted.dtype.kind:
        return new
    cast = new.astype(fitted.dtype)
    # A time of day has no form in whole days, and cutting it off would change the data.
    return as_data_array(cast) if np.array_equal(cast, new, equal_nan=True) else new


def _is_rectangular(value: Any) -> bool:
    """Whether a list or tuple stands for one array, rather than for several things."""
    if hasattr(value, "_make") or (len(value) and isinstance(value[0], Mapping | Groups)):
        return False
    try:
        return not any(map(callable, value[:1])) and np.shape(value) is not None
    except (ValueError, TypeError):
        return False


def _column(name: str, column: Any) -> Any:
    entries, levels = read_column(column)
    if entries.dtype == object and levels is None:
        if entries.ndim == 1 and any(isinstance(x, list | np.ndarray) for x in entries):
            return convert(name, _with_blank_rows(entries))
        entries = _as_numbers_if_possible(entries)
    if levels is not None or (entries.dtype.kind in "OUST" and entries.ndim):
        return Groups(column, name=name)
    return as_data_array(entries)


def _with_blank_rows(entries: np.ndarray) -> list[Any]:
    """The rows of a column that has a sequence in each. A null row is missing throughout."""
    shapes = (np.shape(x) for x in entries if isinstance(x, list | np.ndarray))
    blank = np.full(next(shapes), None).tolist()
    return [blank if row is None else row for row in entries]


def _is_number(entry: Any) -> bool:
    return isinstance(entry, int | float | Decimal | np.number | np.bool_)


def _as_numbers_if_possible(entries: np.ndarray) -> np.ndarray:
    values = [np.nan if entry is None else entry for entry in entries.ravel().tolist()]
    if not all(map(_is_number, values)):
        return entries
    numbers = np.array(values).reshape(entries.shape)
    if numbers.dtype.kind in "fO" and loses_digits(entries):
        is_ids = all(isinstance(x, int) or x != x for x in values)
        return entries if is_ids else numbers.astype(float)
    return numbers.astype(float) if numbers.dtype == object else numbers


def _matrix(name: str, frame: Any, known: _Columns) -> Any:
    """A data frame given as one argument: a matrix with a column for each of its own."""
    given = frame_columns(frame)
    columns = {labels.value_of(str(key)): _column(str(key), x) for key, x in given.items()}
    for key, column in columns.items():
        if not isinstance(column, np.ndarray) or column.dtype.kind in "mM":
            what = "dates or durations" if isinstance(column, np.ndarray) else "labels"
            raise DataError(
                f"{name!r} is a data frame, read as a matrix, but its column {key!r} holds {what}. "
                "Pass that column as an argument of its own, or encode it as numbers."
            )
    order = known.setdefault(name, tuple(map(str, columns)))
    if set(order) != set(columns):
        raise _other_columns(name, order, columns)
    return as_data_array(np.column_stack([columns[key] for key in order]))


def _other_columns(name: str, fitted: Collection[str], now: Collection[Any]) -> DataError:
    absent, extra = [x for x in fitted if x not in now], [x for x in now if x not in fitted]
    faults = [f"lacks {absent!r:.200}"] * bool(absent) + [f"has {extra!r:.200}"] * bool(extra)
    return DataError(
        f"{name!r} was fitted with the columns {list(fitted)!r:.200}, but now "
        f"{' and '.join(faults)}. Give it the fitted columns, in any order, or pass "
        "`.to_numpy()` to match them by position."
    )
