"""The fitted rows and new ones in one table, from which any selection makes a model's data."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ppl.tracing.data.arrays import as_data_array
from ppl.tracing.data.binding import Data
from ppl.tracing.data.groups import Groups


class PooledRows:
    """The arguments with an axis of `sizes[0]` entries in the fit, and of `sizes[1]` now.

    `fitted` and `new` are the positions of the two sets of rows. Other arguments stay as new.
    """

    def __init__(self, fitted: Data, new: Data, sizes: tuple[int, int]) -> None:
        self.fitted, self.new = np.arange(sizes[0]), sizes[0] + np.arange(sizes[1])
        self._data = new
        self._columns: dict[Any, tuple[int, np.ndarray]] = {}
        self._counts = set()  # of arguments such as N=len(x)
        for path, old, now in _pairs(fitted, new):
            if type(old) is type(now) is int and (old, now) == sizes:
                self._counts.add(path)
            elif sizes in (axes := _axes(old, now)):
                self._columns[path] = axes[sizes], _joined(old, now, axes[sizes])

    @property
    def are_the_same(self) -> bool:
        """Whether the new rows are the fitted ones."""
        return all(
            np.array_equal(x.take(self.fitted, axis), x.take(self.new, axis), equal_nan=True)
            for axis, x in self._columns.values()
        )

    @property
    def hold_the_same_numbers(self) -> bool:
        """Whether each column has its fitted entries, in whatever order."""
        sides = (
            [np.sort(x.take(rows, axis), axis) for rows in (self.fitted, self.new)]
            for axis, x in self._columns.values()
        )
        return all(np.array_equal(old, new, equal_nan=True) for old, new in sides)

    def take(self, rows: np.ndarray, *, keep_labels: bool = False) -> Data:
        """The data with these rows. With `keep_labels`, labels and dates stay the new ones."""

        def taken(path: Any, leaf: Any) -> Any:
            if path in self._counts:
                return len(rows)
            if path not in self._columns:
                return leaf
            axis, column = self._columns[path]
            if keep_labels and (isinstance(leaf, Groups) or column.dtype.kind == "M"):
                return leaf
            if isinstance(leaf, Groups):
                return Groups.from_codes(column.take(rows, axis), leaf.levels, name=leaf.name)
            return as_data_array(column.take(rows, axis))

        return replace(self._data, arguments=jax.tree.map_with_path(taken, self._data.arguments))


def row_counts(fitted: Data, new: Data) -> list[tuple[int, int]]:
    """The fitted and the new length of each axis that may hold rows, the longest first."""
    sizes = {pair for _, old, now in _pairs(fitted, new) for pair in _axes(old, now)}
    return sorted(sizes, reverse=True)


def _pairs(fitted: Data, new: Data) -> Iterator[tuple[Any, Any, Any]]:
    before = dict(jax.tree.flatten_with_path(dict(fitted.arguments))[0])
    for path, leaf in jax.tree.flatten_with_path(dict(new.arguments))[0]:
        if path in before:
            yield path, before[path], leaf


def _axes(old: Any, now: Any) -> dict[tuple[int, int], int]:
    """The first axis and any other whose length has changed, by their two lengths."""
    if isinstance(old, Groups) != isinstance(now, Groups):
        return {}
    old, now = _entries(old), _entries(now)
    if not all(isinstance(x, np.ndarray) and x.size for x in (old, now)):
        return {}
    is_alike = old.dtype.kind == now.dtype.kind or {old.dtype.kind, now.dtype.kind} <= set("biuf")
    if old.ndim != now.ndim or not is_alike:
        return {}
    sizes = reversed(list(enumerate(zip(old.shape, now.shape, strict=True))))
    return {pair: axis for axis, pair in sizes if axis == 0 or pair[0] != pair[1]}


def _entries(column: Any) -> Any:
    return column._codes if isinstance(column, Groups) else column


def _joined(old: Any, now: Any, axis: int) -> np.ndarray:
    """Two columns end to end. The first is cut or repeated to fit on the other axes."""
    old, now = np.asarray(_entries(old)), np.asarray(_entries(now))
    for other, size in enumerate(now.shape):
        if other != axis and old.shape[other] != size:
            old = old.take(np.arange(size), other, mode="wrap")
    return np.concatenate([old, now], axis)
