"""Respecting the index of pandas data.

pandas pairs values by their index, but a model receives plain arrays and pairs them by position.
This module refuses columns for which the two pairings differ, and sorts a Series that has one value
per group into the order of the groups' levels.
"""

from collections.abc import Hashable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ppl.errors import DataError
from ppl.runtime.types import PyTree
from ppl.tracing.data.arrays import as_data_array
from ppl.tracing.data.groups import Groups, row_index
from ppl.tracing.data.labels import exact_positions

if TYPE_CHECKING:
    import pandas as pd

Keys = tuple[Hashable, ...]  # an argument's name, followed by keys into any nested dicts

_MAX_COMPARED = 20  # Comparing all pairs in a long list of Series would take quadratic time.


class AmbiguousOrder(NamedTuple):
    """Arguments that could hold one value per row or one per level, in different orders.

    This arises when there is exactly one row per group and a pandas index holds the group labels.
    The arguments are left in the order of the rows, and `checks.group_order` checks that choice.
    """

    groups: Keys
    arguments: tuple[Keys, ...]
    codes: tuple[int, ...]  # the position among the levels of each label in the index


def _indexes(name: str, value: object) -> Iterator[tuple[str, "pd.Index"]]:
    """Yield the name and pandas index of each column in an argument, however deeply nested."""
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from _indexes(str(key), part)
    elif isinstance(value, list | tuple):
        for number, part in enumerate(() if value and np.isscalar(value[0]) else value):
            yield from _indexes(f"{name}[{number}]", part)
    elif (index := row_index(value)) is not None:
        yield name, index


def refuse_misaligned_rows(arguments: Mapping[str, object]) -> None:
    """Raise if two columns of equal length have the same index label in different rows.

    Columns with no label in common, such as two separate samples from one frame, are accepted,
    because they are not meant to be paired.
    """
    distinct: dict[int, list[tuple[str, pd.Index]]] = {}
    for name, index in _indexes("", arguments):
        earlier = distinct.setdefault(len(index), [])
        if not any(index.equals(other) for _, other in earlier):
            for other in earlier[:_MAX_COMPARED]:
                _compare(*other, name, index)
            earlier.append((name, index))


def _compare(name: str, index: "pd.Index", other_name: str, other_index: "pd.Index") -> None:
    own, others = index.tolist(), other_index.tolist()
    shared = set(own) & set(others)
    for row, pair in enumerate(zip(own, others, strict=True)):
        if pair[0] != pair[1] and not shared.isdisjoint(pair):
            raise DataError(
                f"{name!r} and {other_name!r} have their rows in different orders: row {row} has "
                f"the index {pair[0]!r} in one and {pair[1]!r} in the other. Take both from one "
                "frame, or pass `.to_numpy()` to pair them by position."
            )


def in_order_of_levels(
    given: Mapping[str, PyTree],
    converted: Mapping[str, PyTree],
    fitted: Mapping[str, PyTree],
    prefix: Keys = (),
) -> tuple[dict[str, PyTree], list[AmbiguousOrder]]:
    """Sort each argument whose index lists the levels of some `Groups` into their order.

    Even the sorted result of a `groupby` may need this, because in a prediction the unseen levels
    come after the fitted ones.

    Args:
        given: The arguments as the user passed them, with their pandas indexes.
        converted: The same arguments as arrays and `Groups`.
        fitted: The arguments of the fit, if these are new data for a prediction.
        prefix: Where these arguments are, if they are the entries of a nested dict.

    Returns:
        The arguments after sorting, and a description of those whose order is ambiguous.
    """
    groups = {name: x for name, x in converted.items() if isinstance(x, Groups)}
    ordered, ambiguous = dict(converted), []
    unsorted: dict[tuple[str, tuple[int, ...]], list[Keys]] = {}
    for name, value in converted.items():
        if isinstance(value, dict):
            earlier = fitted.get(name) or {}
            ordered[name], inner = in_order_of_levels(given[name], value, earlier, (*prefix, name))
            ambiguous += inner
            continue
        index = row_index(given[name])
        if index is None or not isinstance(value, np.ndarray | Groups):
            continue
        codes = _codes_of_index(index, groups)
        complete = [key for key in codes if len(groups[key].levels) == len(index)]
        by_row = [key for key in codes if _indexes_rows(index, codes[key], groups[key])]
        if complete and (set(complete).isdisjoint(by_row) or _was_by_group(name, fitted)):
            ordered[name] = take_rows(value, np.argsort(codes[complete[0]]))
            continue
        for key in by_row:
            if key != name and (codes[key] != np.arange(len(index))).any():
                unsorted.setdefault((key, tuple(codes[key].tolist())), []).append((*prefix, name))
    ambiguous += [AmbiguousOrder((*prefix, key), tuple(x), at) for (key, at), x in unsorted.items()]
    return ordered, ambiguous


def take_rows(column: np.ndarray | Groups, rows: np.ndarray) -> np.ndarray | Groups:
    """Select rows of an array or of a column of labels, which keeps all its levels."""
    if isinstance(column, Groups):
        return Groups.from_codes(column._codes[rows], column._levels, name=column.name)
    return as_data_array(np.asarray(column)[rows])


def _codes_of_index(index: "pd.Index", groups: Mapping[str, Groups]) -> dict[str, np.ndarray]:
    """Code an index by the levels of each `Groups` for which its labels are distinct levels."""
    # Integers with no name may just be the row numbers of a table of groups.
    if index.dtype.kind in "iu" and index.name is None:
        return {}
    large_enough = {name: x.levels for name, x in groups.items() if len(x.levels) >= len(index)}
    codes = {name: exact_positions(levels, index.tolist()) for name, levels in large_enough.items()}
    return {name: x for name, x in codes.items() if len(np.unique(x[x >= 0])) == len(index)}


def _indexes_rows(index: "pd.Index", codes: np.ndarray, groups: Groups) -> bool:
    """Whether an index describes the rows of `groups`, as in a table with one row per group."""
    if groups.shape != index.shape:
        return False
    return index.equals(row_index(groups)) or np.array_equal(codes, groups._codes)


def _was_by_group(name: str, fitted: Mapping[str, PyTree]) -> bool:
    """Whether an argument's length in the fit shows that it has one entry per group."""
    value = fitted.get(name)
    length = value.shape[:1] if isinstance(value, np.ndarray | Groups) else None
    groups = [x for x in fitted.values() if isinstance(x, Groups)]
    return any((len(x.levels),) == length != x.shape for x in groups)
