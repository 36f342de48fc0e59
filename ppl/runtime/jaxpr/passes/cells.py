"""Doing work once for each cell: a set of rows that agree in some indices or other data."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.runtime.jaxpr.blocks import POINTWISE, Operation
from ppl.runtime.jaxpr.passes.editor import MANY_ROWS, Editor
from ppl.runtime.jaxpr.passes.indexing import add_rows, row_index, take

_FEWEST_PER_CELL = 6  # rows, on average
_FEWEST_CELLS = 32
_SUMS = ("add", "add_any")
_GAMMA_FUNCTIONS = ("lgamma", "digamma")


class _Cells(NamedTuple):
    """The cell of each row, and the first row of each cell."""

    of_row: np.ndarray
    firsts: np.ndarray

    @property
    def examples(self) -> np.ndarray:
        """`firsts`, padded to a power of two so that other data seldom change the shapes."""
        return np.resize(self.firsts, max(_FEWEST_CELLS, 1 << (len(self.firsts) - 1).bit_length()))


def _divided(cells: _Cells | None, column: np.ndarray) -> _Cells | None:
    """Divide cells, or else all the rows, by a column of integers. None if they are too many."""
    most = len(column) // _FEWEST_PER_CELL
    codes = column if cells is None else cells.of_row * (column.max() + 1) + column
    codes = codes.astype(np.min_scalar_type(codes.max()))  # Short integers sort quickly.
    if len(np.unique(codes[: 2 * most])) > most:
        return None
    _, firsts, of_row = np.unique(codes, return_index=True, return_inverse=True)
    order = np.argsort(firsts)  # Equal cells get equal numbers, whichever columns define them.
    return _Cells(np.argsort(order)[of_row], firsts[order]) if len(firsts) <= most else None


def join_factors(editor: Editor) -> None:
    """Turn `a[i] + b[j]` into one gather from a table of cells, and likewise its gradient.

    Nested factors, and crossed factors with few levels, have far fewer cells than rows.
    """
    related: dict[Hashable, list[tuple[Operation, np.ndarray]]] = defaultdict(list)
    for step in editor.block.steps:
        if isinstance(step, Operation) and step.name in ("gather", "scatter-add"):
            is_gather = step.name == "gather"
            rows = step.outputs[0] if is_gather else step.inputs[2]
            if editor.size(rows) >= MANY_ROWS and (index := row_index(editor, step)) is not None:
                shared = _total_of(editor, rows) if is_gather else rows
                related[step.name, shared].append((step, index))
    groups = {
        step.outputs: group
        for factors in related.values()
        if len(factors) > 2
        for group in _grouped(factors)
        for step, _ in group.factors
    }
    cell_sums: dict[int, int] = {}

    def rule(operation: Operation) -> int | None:
        if (group := groups.get(operation.outputs)) is None:
            return None
        if operation.name == "gather":
            return _joint_gather(editor, group, operation)
        table, _, rows = operation.inputs
        examples = group.cells.examples
        if id(group) not in cell_sums:
            shape = (len(examples), *editor.shape(rows)[1:])
            zeros = editor.constant(np.zeros(shape, editor.dtype(rows)))
            cell_sums[id(group)] = add_rows(editor, zeros, group.cells.of_row, rows)
        index = next(index for step, index in group.factors if step is operation)
        return add_rows(editor, table, index[examples], cell_sums[id(group)])

    if groups:
        editor.apply(rule)


class _Group(NamedTuple):
    """Gathers or scatters with their indices, in the program's order, and their common cells."""

    factors: list[tuple[Operation, np.ndarray]]
    cells: _Cells


def _total_of(editor: Editor, term: int) -> int:
    """Follow a term through the additions that alone read it, and return the last sum."""
    while (reader := editor.only_reader(term)) and reader.name in _SUMS:
        if editor.shape(reader.outputs[0]) != editor.shape(term):
            break
        term = reader.outputs[0]
    return term


def _grouped(factors: list[tuple[Operation, np.ndarray]]) -> list[_Group]:
    """Group factors greedily, those with the most levels first, where they add the fewest cells."""
    groups: list[tuple[list[int], _Cells]] = []
    for number in sorted(range(len(factors)), key=lambda number: -factors[number][1].max()):
        index = factors[number][1]
        options = [
            (len(joint.firsts) - len(cells.firsts), position, joint)
            for position, (_, cells) in enumerate(groups)
            if (joint := _divided(cells, index))
        ]
        if options:
            _, position, joint = min(options)
            groups[position] = [*groups[position][0], number], joint
        elif alone := _divided(None, index):
            groups.append(([number], alone))
    return [
        _Group([factors[number] for number in sorted(numbers)], cells)
        for numbers, cells in groups
        if len(numbers) > 1
    ]


def _joint_gather(editor: Editor, group: _Group, gather: Operation) -> int:
    """The last gather of a group supplies the sum of all its terms, and the others supply 0."""
    shape, examples = editor.shape(gather.outputs[0]), group.cells.examples
    if gather is not group.factors[-1][0]:
        return editor.emit(_zeros, gather.inputs[:1], shape, shape=shape)
    terms = [take(editor, step.inputs[0], index[examples]) for step, index in group.factors]
    return take(editor, editor.emit(_sum, terms, editor.shape(terms[0])), group.cells.of_row)


def _zeros(like: Array, *, shape: tuple[int, ...]) -> Array:
    return jnp.zeros(shape, like.dtype)


def _sum(first: Array, *others: Array) -> Array:
    return sum(others, first)


def tabulate_gamma_functions(editor: Editor) -> None:
    """Compute terms such as log Γ(count + scalar) once for each distinct count."""
    if any(
        step.name in _GAMMA_FUNCTIONS and editor.size(step.outputs[0]) >= MANY_ROWS
        for step in editor.block.operations()
    ):
        editor.apply(_Tables(editor).rule)


class _Tables:
    """Tables of the arrays that are elementwise functions of data and of scalars."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._data: dict[int, frozenset[int]] = {}  # the constants behind each such array
        self._costly: set[int] = set()
        self._cells: dict[frozenset[int], _Cells | None] = {}
        self._tables: dict[tuple[int, bytes], int] = {}
        self._sums: set[int] = set()
        for step in editor.block.steps:
            if isinstance(step, Operation):
                self._note(step)
                if step.name == "reduce_sum" and not editor.shape(step.outputs[0]):
                    self._sums.add(step.outputs[0])

    def rule(self, operation: Operation) -> int | None:
        editor, result = self._editor, operation.outputs[0]
        if result in self._sums and (cells := self._cells_of(operation.inputs[0])):
            counts = np.bincount(cells.of_row, minlength=len(cells.examples))
            weights = editor.constant(counts.astype(editor.dtype(result)))
            table = self._table(operation.inputs[0], cells)
            return editor.emit(_weighted_sum, [table, weights], ())
        if (cells := self._cells_of(result)) and self._is_read_by_row(result):
            return take(editor, self._table(result, cells), cells.of_row)
        return None

    def _is_read_by_row(self, slot: int) -> bool:
        """Whether any reader of an array needs more than its table."""
        return not all(
            isinstance(reader, Operation)
            and (reader.outputs[0] in self._sums or self._cells_of(reader.outputs[0]))
            for reader in self._editor.readers[slot]
        )

    def _note(self, operation: Operation) -> None:
        """Record the data behind an operation's result, if it reads only those and scalars."""
        editor, result = self._editor, operation.outputs[0]
        if editor.size(result) < MANY_ROWS or operation.name not in {
            *POINTWISE,
            "broadcast_in_dim",
        }:
            return
        arrays = [slot for slot in operation.inputs if editor.size(slot) > 1]
        if any(editor.shape(slot) != editor.shape(result) for slot in arrays):
            return
        for slot in arrays:
            is_real = editor.dtype(slot).kind != "c"
            if slot not in self._data and is_real and editor.known(slot) is not None:
                self._data[slot] = frozenset([slot])
        if all(slot in self._data for slot in arrays) and not (
            arrays and operation.name == "broadcast_in_dim"
        ):
            self._data[result] = frozenset().union(*(self._data[slot] for slot in arrays))
            is_costly = operation.name in (*_GAMMA_FUNCTIONS, "log", "log1p", "div")
            if is_costly or not self._costly.isdisjoint(arrays):
                self._costly.add(result)

    def _cells_of(self, slot: int) -> _Cells | None:
        if slot not in self._costly or not (data := self._data[slot]):
            return None
        if data not in self._cells:
            self._cells[data] = _cells_of_values(self._constant(source) for source in sorted(data))
        return self._cells[data]

    def _constant(self, slot: int) -> np.ndarray:
        return np.ravel(np.asarray(self._editor.known(slot)))

    def _table(self, slot: int, cells: _Cells) -> int:
        """Add the steps that compute a slot at one row of each cell."""
        editor, examples = self._editor, cells.examples
        key = slot, examples.tobytes()
        if key not in self._tables:
            if editor.size(slot) == 1:
                table = editor.emit(jnp.resize, [slot], examples.shape, new_shape=examples.shape)
            elif slot in self._data[slot]:
                table = editor.constant(self._constant(slot)[examples])
            else:
                step = editor.producers[slot]
                inputs = [self._table(source, cells) for source in step.inputs]
                is_copy = step.name == "broadcast_in_dim"
                table = inputs[0] if is_copy else editor.repeat(step, inputs, examples.shape)
            self._tables[key] = table
        return self._tables[key]


def _cells_of_values(columns: Iterable[np.ndarray]) -> _Cells | None:
    cells = None
    for column in columns:
        bits = column.view(f"u{column.itemsize}")  # so that 0 and -0 differ, and NaN equals NaN
        if cells and np.array_equal(bits, bits[cells.firsts][cells.of_row]):
            continue
        if (cells := _divided(cells, np.unique(bits, return_inverse=True)[1])) is None:
            return None
    return cells


def _weighted_sum(table: Array, counts: Array) -> Array:
    return jnp.where(counts > 0, table * counts, 0).sum(dtype=table.dtype)
