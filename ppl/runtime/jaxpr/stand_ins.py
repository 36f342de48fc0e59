"""Replacements for operations that a fused loop cannot contain, or would run slowly.

Each replacement (a "stand-in") is written with plain loops and sums. See `fusion`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.runtime.internals import Aval, Params
from ppl.runtime.jaxpr.blocks import Operation
from ppl.runtime.jaxpr.numpy_rules import has_unknown_parameter
from ppl.runtime.types import Shape

_LARGEST_FACTOR = 24  # rows; beyond this LAPACK is the faster
_LARGEST_PRODUCT = 2**14  # multiplications; beyond this a library is the faster
_SCATTER_PARAMETERS = {
    "indices_are_sorted",
    "unique_indices",
    "out_sharding",
    "update_jaxpr",
    "update_consts",
}


@dataclass(frozen=True)
class StandIn:
    """An object with the interface of a JAX primitive, which calls the function `bind`."""

    bind: Callable[..., Array]
    name = "stand_in"
    multiple_results = False

    def get_bind_params(self, params: Params) -> Params:
        return params


def with_stand_in(operation: Operation, types: Sequence[Aval]) -> Operation:
    """The operation, or its stand-in if it has one."""
    if operation.name not in _STAND_INS or has_unknown_parameter(operation.name, operation.params):
        return operation
    if types[operation.outputs[0]].dtype not in (np.float32, np.float64):
        return operation
    applies, function = _STAND_INS[operation.name]
    shapes = [types[slot].shape for slot in operation.inputs]
    if not applies(*shapes, **operation.params):
        return operation
    return replace(operation, primitive=StandIn(function))


def row_of(array: Array, index: Array) -> Array:
    """`array[index]`, for an index that is known to be in range."""
    return lax.dynamic_index_in_dim(array, index, 0, False, allow_negative_indices=False)


def with_row(array: Array, index: Array, row: Array) -> Array:
    """`array.at[index].set(row)`, for an index that is known to be in range."""
    return lax.dynamic_update_index_in_dim(array, row, index, 0, allow_negative_indices=False)


def _is_by_row(
    table: Shape,
    index: Shape,
    rows: Shape,
    *,
    mode: lax.GatherScatterMode,
    dimension_numbers: lax.ScatterDimensionNumbers,
    **params: object,
) -> bool:
    numbers = dimension_numbers
    return (
        mode.name in ("CLIP", "PROMISE_IN_BOUNDS")
        and params.keys() <= _SCATTER_PARAMETERS
        and numbers.scatter_dims_to_operand_dims == numbers.inserted_window_dims == (0,)
        and numbers.update_window_dims == tuple(range(1, len(table)))
        and len(index) == 2
        and index == (*rows[:1], 1)
        and rows[1:] == table[1:]
    )


def _add_to_rows(table: Array, index: Array, rows: Array, **_: object) -> Array:
    """`table.at[index].add(rows)`, the gradient of `effect[group]`."""

    def add(table: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        position, row = pair
        return with_row(table, position, row_of(table, position) + row), None

    return lax.scan(add, table, (index[:, 0], rows))[0]


def _is_slow_product(
    left: Shape, right: Shape, *, dimension_numbers: lax.DotDimensionNumbers, **_: object
) -> bool:
    """Whether a product would run 6 to 8 times slower than the equivalent explicit sum.

    That holds for two small matrices, and for the rows of a matrix with a vector.
    """
    (on_left, on_right), batch = dimension_numbers[0], dimension_numbers[1][0]
    if batch or len(on_left) != 1:
        return False
    if len(left) == len(right) == 2:
        return math.prod(left) * right[1 - on_right[0]] <= _LARGEST_PRODUCT
    return sorted([len(left), len(right)]) == [1, 2] and on_left[0] + on_right[0] == 1


def _product_as_sum(
    left: Array,
    right: Array,
    *,
    dimension_numbers: lax.DotDimensionNumbers,
    preferred_element_type: np.dtype | None,
    **_: object,
) -> Array:
    ((on_left,), (on_right,)), dtype = dimension_numbers[0], preferred_element_type
    if dtype is not None:
        left, right = left.astype(dtype), right.astype(dtype)
    if left.ndim != right.ndim:
        return jnp.sum(left * right, -1, dtype)
    left, right = jnp.moveaxis(left, on_left, 1), jnp.moveaxis(right, on_right, 0)
    return jnp.sum(left[:, :, None] * right, 1, dtype)


def _is_small(matrix: Shape, *_: object, **__: object) -> bool:
    return len(matrix) == 2 and matrix[0] <= _LARGEST_FACTOR


def _cholesky(matrix: Array, **_: object) -> Array:
    """Compute a Cholesky factor column by column, reading only the lower triangle.

    The result contains NaN if the matrix is not positive definite.
    """
    positions = np.arange(len(matrix), dtype=np.int32)

    def add_column(j: Array, upper: Array) -> Array:
        rest = row_of(matrix.T, j) - row_of(upper.T, j) @ upper
        return with_row(upper, j, jnp.where(positions >= j, rest * lax.rsqrt(row_of(rest, j)), 0))

    return lax.fori_loop(0, len(matrix), add_column, jnp.zeros_like(matrix)).T


def _diagonal(matrix: Array) -> Array:
    return jnp.sum(jnp.where(np.eye(len(matrix), dtype=bool), matrix, 0), 0)


def _triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
    **_: object,
) -> Array:
    """Solve a triangular system by substitution, one row of the solution at a time."""
    size = len(a)
    diagonal = jnp.ones(size, a.dtype) if unit_diagonal else _diagonal(a)
    a, is_lower = (jnp.tril(a, -1), True) if lower else (jnp.triu(a, 1), False)
    if transpose_a == left_side:
        a, is_lower = a.T, not is_lower
    b = b if left_side else b.T

    def add_row(step: Array, solution: Array) -> Array:
        i = step if is_lower else size - 1 - step
        rest = row_of(b, i) - row_of(a, i) @ solution
        return with_row(solution, i, rest / row_of(diagonal, i))

    solution = lax.fori_loop(0, size, add_row, jnp.zeros_like(b))
    return solution if left_side else solution.T


_STAND_INS: dict[str, tuple[Callable[..., bool], Callable[..., Array]]] = {
    "scatter-add": (_is_by_row, _add_to_rows),
    "dot_general": (_is_slow_product, _product_as_sum),
    "cholesky": (_is_small, _cholesky),
    "triangular_solve": (_is_small, _triangular_solve),
}
