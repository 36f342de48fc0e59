"""Lowering rules for the operations that move, gather or add up elements.

A rule is a generator: `yield array, position` asks for an element of an operand.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from ppl.structure.ir import expressions as ex
from ppl.structure.ir import primitives
from ppl.structure.ir.expressions import Expression, Position
from ppl.structure.ir.program import Array, ArrayValues, Call
from ppl.structure.ir.recursion import Steps, each


def _broadcast(array: Array, call: Call, position: Position) -> Steps[Expression]:
    return (yield call.operands[0], tuple(position[d] for d in call.params["broadcast_dimensions"]))


def _transpose(array: Array, call: Call, position: Position) -> Steps[Expression]:
    inverse = np.argsort(call.params["permutation"])
    return (yield call.operands[0], tuple(position[axis] for axis in inverse))


def _reverse(array: Array, call: Call, position: Position) -> Steps[Expression]:
    place = list(position)
    for axis in call.params["dimensions"]:
        place[axis] = ex.apply(lax.sub, array.shape[axis] - 1, position[axis])
    return (yield call.operands[0], tuple(place))


def _slice(array: Array, call: Call, position: Position) -> Steps[Expression]:
    strides = call.params["strides"] or [1] * len(position)
    place = [
        ex.apply(lax.add, ex.apply(lax.mul, index, stride), start)
        for index, stride, start in zip(
            position, strides, call.params["start_indices"], strict=True
        )
    ]
    return (yield call.operands[0], tuple(place))


def _reshape(array: Array, call: Call, position: Position) -> Steps[Expression]:
    operand = call.operands[0]
    order = call.params["dimensions"] if call.name == "reshape" else None
    order = range(len(operand.shape)) if order is None else order
    place = [ex.literal(0)] * len(operand.shape)
    sources = [axis for axis in order if operand.shape[axis] != 1]
    targets = [axis for axis, size in enumerate(array.shape) if size != 1]
    for old, new in _matching_axes(operand.shape, sources, array.shape, targets):
        offset = ex.flat_position([position[a] for a in new], [array.shape[a] for a in new])
        for axis in reversed(old[1:]):
            place[axis] = ex.apply(lax.rem, offset, operand.shape[axis])
            offset = ex.apply(lax.div, offset, operand.shape[axis])
        place[old[0]] = offset
    return (yield operand, tuple(place))


def _matching_axes(
    old_shape: Sequence[int], old_axes: list[int], new_shape: Sequence[int], new_axes: list[int]
) -> Iterator[tuple[list[int], list[int]]]:
    """Pair up the shortest runs of old and new axes that hold the same number of elements."""
    while old_axes:
        old, new = [old_axes.pop(0)], [new_axes.pop(0)]
        while gap := math.prod(old_shape[a] for a in old) - math.prod(new_shape[a] for a in new):
            if gap > 0:
                new.append(new_axes.pop(0))
            else:
                old.append(old_axes.pop(0))
        yield old, new


def _iota(array: Array, call: Call, position: Position) -> Steps[Expression]:
    yield from ()
    return ex.cast(position[call.params["dimension"]], array.dtype)


def clamped(start: Expression, highest: int) -> tuple[Expression, Expression]:
    """Clamp a slice's start into range as XLA does. Also return whether it was in range."""
    highest = min(highest, np.iinfo(start.dtype).max)
    inside = ex.apply(lax.bitwise_and, ex.apply(lax.ge, start, 0), ex.apply(lax.le, start, highest))
    if not ex.is_literal(inside, True):
        start = ex.apply(lax.min, ex.apply(lax.max, start, 0), highest)
    return ex.cast(start, ex.INDEX), inside


def _window(
    operand: Array,
    starts: dict[int, Expression],
    offsets: Sequence[Expression],
    sizes: Sequence[int],
) -> Steps[Expression]:
    """An element of a window of `operand`, which begins at `starts` on some axes."""

    def at(starts: dict[int, Expression]) -> tuple[Array, Position]:
        return operand, tuple(
            ex.apply(lax.add, starts.get(axis, 0), offset) for axis, offset in enumerate(offsets)
        )

    value = yield at(starts)
    if all(index.is_static for variable in value.variables for index in variable.arguments):
        return value
    # The choice of variable must not depend on a site, so write z[s] as the sum over j of z[j]
    # where j == s.
    candidates = {
        axis: ex.Index(operand.shape[axis] - sizes[axis] + 1)
        for axis, start in starts.items()
        if not start.is_static
    }
    value = yield at(starts | candidates)
    for axis, candidate in candidates.items():
        value = ex.sum_over(
            [candidate], ex.only_if(ex.apply(lax.eq, candidate, starts[axis]), value)
        )
    return value


def _dynamic_slice(array: Array, call: Call, position: Position) -> Steps[Expression]:
    operand, starts = call.operands[0], {}
    for axis, start in enumerate(call.operands[1:]):
        starts[axis] = clamped((yield start, ()), operand.shape[axis] - array.shape[axis])[0]
    return (yield from _window(operand, starts, position, array.shape))


def _gather(array: Array, call: Call, position: Position) -> Steps[Expression]:
    operand, indices = call.operands
    numbers, sizes = call.params["dimension_numbers"], call.params["slice_sizes"]
    batch = [index for axis, index in enumerate(position) if axis not in numbers.offset_dims]
    offsets = (position[axis] for axis in numbers.offset_dims)
    dropped = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    place = [ex.literal(0) if axis in dropped else next(offsets) for axis in range(len(sizes))]
    for axis, partner in zip(
        numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True
    ):
        place[axis] = batch[partner]
    starts, all_inside = {}, ex.literal(True, bool)
    for component, axis in enumerate(numbers.start_index_map):
        start = yield indices, (*batch, ex.literal(component))
        starts[axis], inside = clamped(start, operand.shape[axis] - sizes[axis])
        all_inside = ex.apply(lax.bitwise_and, all_inside, inside)
    value = yield from _window(operand, starts, place, sizes)
    if call.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return value
    return ex.select(all_inside, [ex.literal(call.params["fill_value"], array.dtype), value])


def _reduce_sum(array: Array, call: Call, position: Position) -> Steps[Expression]:
    operand, axes = call.operands[0], call.params["axes"]
    summed = dict(zip(axes, ex.new_indices(operand.shape[axis] for axis in axes), strict=True))
    kept = iter(position)
    place = tuple(summed.get(axis) or next(kept) for axis in range(len(operand.shape)))
    return ex.sum_over(reversed(summed.values()), (yield operand, place))


def _dot_general(array: Array, call: Call, position: Position) -> Steps[Expression]:
    contracted, batched = call.params["dimension_numbers"]
    summed = ex.new_indices(call.operands[0].shape[axis] for axis in contracted[0])
    kept = iter(position[len(batched[0]) :])
    factors = []
    for operand, inner, batch in zip(call.operands, contracted, batched, strict=True):
        known = dict(zip([*inner, *batch], [*summed, *position], strict=False))
        place = tuple(known.get(axis) or next(kept) for axis in range(len(operand.shape)))
        factors.append(
            ex.cast((yield operand, place), np.int32 if array.dtype == bool else array.dtype)
        )
    return ex.cast(ex.sum_over(summed, ex.apply(lax.mul, *factors)), array.dtype)


def _triangular_solve(array: Array, call: Call, position: Position) -> Steps[Expression]:
    """Write the solve as a product with the inverse, so each right-hand side is seen as linear."""
    matrix, sides = call.operands
    *batch, row, column = position
    i, j, p, q, k = (ex.Index(matrix.shape[-1]) for _ in range(5))
    operands = [(yield matrix, (*batch, i, j)), ex.cast(ex.apply(lax.eq, p, q), array.dtype)]
    on_left = call.params["left_side"]
    core = ex.CoreCall(call, 0, ((i, j), (p, q)), is_batched=True)
    inverse = ex.node(
        ex.Core, core, [*operands, *((row, k) if on_left else (k, column))], array.dtype
    )
    inverse.origin = call
    side = yield sides, (*batch, *((k, column) if on_left else (row, k)))
    return ex.sum_over([k], ex.apply(lax.mul, inverse, side))


RULES: dict[str, Callable[[Array, Call, Position], Steps[Expression]]] = {
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot_general,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "iota": _iota,
    "reduce_sum": _reduce_sum,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "squeeze": _reshape,
    "transpose": _transpose,
    "triangular_solve": _triangular_solve,
}

# Operations that only rearrange elements but have no formula in `RULES`, so that the origin of each
# element is looked up in a table. Each is listed with the operands that hold its indices.
TABULATED = {
    "concatenate": slice(0),
    "dynamic_update_slice": slice(2, None),
    "pad": slice(0),
    "scatter": slice(1, 2),
    "split": slice(0),
    "stack": slice(0),
    "tile": slice(0),
    "unstack": slice(0),
}


class Table(NamedTuple):
    """A table over some `axes` of a result; it does not vary along the others."""

    values: np.ndarray
    axes: tuple[int, ...]


class Origin(NamedTuple):
    """Which elements of a result come from an operand, and from which position in it."""

    operand: Array
    is_source: Table
    position: list[Table]


def is_static_move(call: Call) -> bool:
    is_plain = call.params.get("update_jaxpr") is None  # `x.at[i].apply(f)` is a scatter too
    return is_plain and not any(operand.sites for operand in call.operands[TABULATED[call.name]])


def find_origins(array: Array, call: Call, constants: ArrayValues) -> list[Origin]:
    """Find where each element of a result comes from, by running the call on serial numbers."""
    index_operands = range(len(call.operands))[TABULATED[call.name]]
    operands: list[np.ndarray] = []
    sources, count = [], 0
    for i, operand in enumerate(call.operands):
        if i in index_operands:
            operands.append(constants(operand))
            continue
        operands.append(
            np.arange(count, count + operand.size, dtype=ex.INDEX).reshape(operand.shape)
        )
        sources.append((operand, count))
        count += operand.size
    numbers = primitives.move(call.equation, operands)[array.output]
    origins = []
    for operand, start in sources:
        is_source = (start <= numbers) & (numbers < start + operand.size)
        if is_source.any():
            offsets = np.where(is_source, numbers - start, 0)
            position = np.unravel_index(offsets, operand.shape) if operand.shape else ()
            tables = [_compact(np.where(is_source, axis, -1)) for axis in position]
            origins.append(Origin(operand, _compact(is_source.astype(ex.INDEX)), tables))
    return origins


def _compact(values: np.ndarray) -> Table:
    """Drop the axes along which a table is constant. An entry of -1 matches any value."""
    axes = list(range(values.ndim))
    for axis in reversed(range(values.ndim)):
        largest = values.max(axis, keepdims=True)
        if ((values == largest) | (values < 0)).all():
            values = largest.squeeze(axis)
            del axes[axis]
    return Table(np.where(values < 0, values.max(), values).astype(ex.INDEX), tuple(axes))


def moved(origins: Sequence[Origin], position: Position) -> Steps[Expression]:
    """Return an element of the result of an operation in `TABULATED`, given its `origins`."""

    def read(table: Table) -> Expression:
        return ex.lookup(table.values, [position[axis] for axis in table.axes])

    cases = yield from each((o.operand, tuple(map(read, o.position))) for o in origins)
    result = cases[0]
    for origin, case in zip(origins[1:], cases[1:], strict=True):
        result = ex.select(read(origin.is_source), [result, case])
    return result
