"""The fitted rows and the new rows in one table, so that a model can be run on any mix of them."""

from collections.abc import Iterator
from dataclasses import replace

import jax
import numpy as np
from jax.tree_util import KeyPath

from ppl.runtime.types import PyTree
from ppl.tracing.data.arrays import as_data_array
from ppl.tracing.data.binding import Data
from ppl.tracing.data.groups import Groups


class PooledRows:
    """Concatenates each fitted argument with its new counterpart along the axis of the rows.

    That is an axis with `sizes[0]` entries in the fit and `sizes[1]` in the new data. An argument
    with no such axis keeps its new value.

    Attributes:
        fitted: The positions of the fitted rows in the pooled table.
        new: The positions of the new rows.
    """

    def __init__(self, fitted: Data, new: Data, sizes: tuple[int, int]) -> None:
        self.fitted, self.new = np.arange(sizes[0]), sizes[0] + np.arange(sizes[1])
        self._data = new
        self._columns: dict[KeyPath, tuple[int, np.ndarray]] = {}
        self._counts = set()  # the paths of arguments that count the rows, as N=len(x) does
        for path, old, now in _pairs(fitted, new):
            if type(old) is type(now) is int and (old, now) == sizes:
                self._counts.add(path)
            elif sizes in (axes := _axes(old, now)):
                self._columns[path] = axes[sizes], _joined(old, now, axes[sizes])

    @property
    def are_the_same(self) -> bool:
        """Whether the new rows equal the fitted ones."""
        return all(
            np.array_equal(x.take(self.fitted, axis), x.take(self.new, axis), equal_nan=True)
            for axis, x in self._columns.values()
        )

    @property
    def hold_the_same_numbers(self) -> bool:
        """Whether each new column holds the same values as the fitted one, in any order."""
        sides = (
            [np.sort(x.take(rows, axis), axis) for rows in (self.fitted, self.new)]
            for axis, x in self._columns.values()
        )
        return all(np.array_equal(old, new, equal_nan=True) for old, new in sides)

    def take(self, rows: np.ndarray, *, keep_labels: bool = False) -> Data:
        """Return the model's data for these rows of the pooled table.

        With `keep_labels`, the columns of labels and of dates keep their new values.
        """

        def taken(path: KeyPath, leaf: PyTree) -> PyTree:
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
    """List the (fitted, new) lengths of each axis that may hold the rows, longest first."""
    sizes = {pair for _, old, now in _pairs(fitted, new) for pair in _axes(old, now)}
    return sorted(sizes, reverse=True)


def _pairs(fitted: Data, new: Data) -> Iterator[tuple[KeyPath, PyTree, PyTree]]:
    """Yield the path, the fitted value and the new value of each argument that both data have."""
    before = dict(jax.tree.flatten_with_path(dict(fitted.arguments))[0])
    for path, leaf in jax.tree.flatten_with_path(dict(new.arguments))[0]:
        if path in before:
            yield path, before[path], leaf


def _axes(old: PyTree, now: PyTree) -> dict[tuple[int, int], int]:
    """Find the axes of an argument that may hold rows, keyed by their (fitted, new) lengths.

    These are the first axis and any other whose length has changed.
    """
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


def _entries(column: PyTree) -> PyTree:
    return column._codes if isinstance(column, Groups) else column


def _joined(old: PyTree, now: PyTree, axis: int) -> np.ndarray:
    """Concatenate two columns along `axis`. On other axes, the first is cut or repeated to fit."""
    old, now = np.asarray(_entries(old)), np.asarray(_entries(now))
    for other, size in enumerate(now.shape):
        if other != axis and old.shape[other] != size:
            old = old.take(np.arange(size), other, mode="wrap")
    return np.concatenate([old, now], axis)
