"""A model pairs rows by position, where pandas pairs them by their index."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ppl.errors import DataError
from ppl.tracing.data.arrays import as_data_array
from ppl.tracing.data.groups import Groups, row_index
from ppl.tracing.data.labels import exact_positions

_MOST_COMPARED = 20  # A long list of separate series would take quadratic time.


def _indexes(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The pandas indexes in an argument, however it nests its columns."""
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from _indexes(str(key), part)
    elif isinstance(value, list | tuple):
        for number, part in enumerate(() if value and np.isscalar(value[0]) else value):
            yield from _indexes(f"{name}[{number}]", part)
    elif (index := row_index(value)) is not None:
        yield name, index


def refuse_misaligned_rows(arguments: Mapping[str, Any]) -> None:
    """Refuse columns of one length that have the same label of their index in different rows.

    Columns with no label in common, such as two samples from one frame, are not meant to pair.
    """
    distinct: dict[int, list[tuple[str, Any]]] = {}
    for name, index in _indexes("", arguments):
        earlier = distinct.setdefault(len(index), [])
        if not any(index.equals(other) for _, other in earlier):
            for other in earlier[:_MOST_COMPARED]:
                _compare(*other, name, index)
            earlier.append((name, index))


def _compare(name: str, index: Any, other_name: str, other_index: Any) -> None:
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
    given: Mapping[str, Any], converted: Mapping[str, Any], fitted: Mapping[str, Any]
) -> dict[str, Any]:
    """Put each array whose index names the levels of some groups into the order of those levels.

    A `groupby` sorts its result, whereas unseen levels follow the fitted ones.
    """
    groups = [x for x in converted.values() if isinstance(x, Groups)]
    ordered = dict(converted)
    for name, value in converted.items():
        index = row_index(given[name])
        if isinstance(value, dict):
            ordered[name] = in_order_of_levels(given[name], value, fitted.get(name) or {})
            continue
        order = _order(index, groups, _was_by_group(name, fitted))
        if isinstance(value, np.ndarray) and order is not None:
            ordered[name] = as_data_array(np.asarray(value)[order])
    return ordered


def _was_by_group(name: str, fitted: Mapping[str, Any]) -> bool:
    """Whether the fit shows that an argument has an entry for each group, and not for each row."""
    length = np.shape(fitted[name])[:1] if isinstance(fitted.get(name), np.ndarray) else None
    groups = [x for x in fitted.values() if isinstance(x, Groups)]
    return any((len(x.levels),) == length != x.shape for x in groups)


def _order(index: Any, groups: list[Groups], is_by_group: bool) -> np.ndarray | None:
    """Where each level is in an index that lists them all, if it is not one of rows."""
    # Integers with no name may be the row numbers of a table of groups.
    if index is None or (index.dtype.kind in "iu" and index.name is None):
        return None
    if not is_by_group and any(_names_rows(index, x) for x in groups):
        return None
    candidates = (x.levels for x in groups if len(x.levels) == len(index))
    orders = (exact_positions(index.tolist(), levels) for levels in candidates)
    return next((order for order in orders if (order >= 0).all()), None)


def _names_rows(index: Any, groups: Groups) -> bool:
    """Whether an index is that of the groups' rows, as in a table with one row for each group."""
    if groups.shape != index.shape:
        return False
    codes = exact_positions(groups.levels, index.tolist())
    return index.equals(row_index(groups)) or np.array_equal(codes, groups._codes)
