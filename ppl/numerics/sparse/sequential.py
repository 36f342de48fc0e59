"""The factorisation P = L Lᵀ as a few scalar loops, for a sampler that needs it at every step.

On a CPU these loops run several times faster than the batched rounds of `cholesky`, and compile in
a fraction of the time. But they cannot be differentiated, and they do not suit an accelerator.
Vectors are in the order of elimination.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.numerics.sparse.columns import LARGEST_FUSED_TAIL, Columns
from ppl.runtime.internals import as_fused_loop
from ppl.runtime.jaxpr.stand_ins import row_of, upper_root, with_row
from ppl.runtime.types import AnyArray, PyTree


class Factor(NamedTuple):
    """The factor L. If P was not positive definite, it holds NaN.

    Attributes:
        ratios: Each entry of the sparse columns, divided by its column's diagonal.
        scales: The reciprocals of the whole diagonal.
        tail: The transpose of the dense tail.
    """

    ratios: Array
    scales: Array
    tail: Array

    def log_det(self) -> Array:
        """The log determinant of L, which is half that of P."""
        return -jnp.sum(jnp.log(self.scales))


def natively(is_fused: bool, function: Callable[..., Array], *arguments: PyTree) -> Array:
    """Call a function as a fused loop, unless the caller is in one already."""
    return (function if is_fused else as_fused_loop(function))(*arguments)


def add_products(
    x: Array, pairs: Array, numbers: Array, source: Array, *, transpose: bool = False
) -> Array:
    """Add a sparse matrix, or its transpose, times `source`. `pairs` holds its rows and columns."""

    def add(x: Array, term: tuple[Array, Array]) -> tuple[Array, None]:
        pair, number = term
        row, column = (pair[1], pair[0]) if transpose else (pair[0], pair[1])
        return with_row(x, row, row_of(x, row) + number * row_of(source, column)), None

    return lax.scan(add, x, (pairs, numbers))[0] if len(pairs) else x


def factorize_columns(columns: Columns, stored: Array) -> Factor:
    """Factorise a matrix whose entries are at the places that `ColumnPlan.locate` gives."""
    count, size = columns.sparse_size, columns.tail_size
    if len(columns.entries):
        stored = natively(columns.is_fused, _eliminate, columns, stored)
    pivots, entries, tail = jnp.split(stored, [count, count + len(columns.entries)])
    tail = tail.reshape(size, size)
    if size > LARGEST_FUSED_TAIL:
        tail = lax.linalg.cholesky(tail.T, symmetrize_input=False).T
    elif size:
        tail = natively(columns.is_fused, upper_root, tail)
    diagonal = take(tail.ravel(), np.arange(size, dtype=np.uint32) * (size + 1))
    scales = jnp.concatenate([lax.rsqrt(pivots), 1 / diagonal])
    return Factor(entries / take(pivots, columns.entries[:, 1]), scales, tail)


def take(x: Array, places: AnyArray) -> Array:
    """`x[places]`, for places that are known to be in range."""
    return x.at[places].get(mode="promise_in_bounds") if len(places) else x[:0]


def _eliminate(columns: Columns, stored: Array) -> Array:
    """Eliminate the sparse columns, which leaves their Schur complement in the tail."""
    count, size = np.uint32(columns.sparse_size), np.uint32(columns.tail_size)

    def update(x: Array, places: Array) -> tuple[Array, None]:
        target, first, second, pivot = (row_of(x, places[k]) for k in range(4))
        return with_row(x, places[0], target - first * second / pivot), None

    def update_row(x: Array, border: Array) -> tuple[Array, None]:
        row, column = jnp.unstack(row_of(columns.entries, border[0]))
        ratio = row_of(x, count + border[0]) / row_of(x, column)
        start = np.uint32(len(columns.entries)) + (row - count) * size

        def update_entry(entry: Array, x: Array) -> Array:
            place = start + row_of(columns.entries, entry)[0]
            return with_row(x, place, row_of(x, place) - ratio * row_of(x, count + entry))

        return lax.fori_loop(border[0], border[1], update_entry, x), None

    if len(columns.updates):
        stored = lax.scan(update, stored, columns.updates)[0]
    return lax.scan(update_row, stored, columns.border)[0] if len(columns.border) else stored


def solve_lower(columns: Columns, factor: Factor, vector: Array) -> Array:
    """Return L⁻¹ `vector`."""
    return natively(columns.is_fused, _solve_lower, columns, factor, vector)


def solve_upper(columns: Columns, factor: Factor, vector: Array) -> Array:
    """Return L⁻ᵀ `vector`. A standard normal vector gives a draw whose precision is P."""
    return natively(columns.is_fused, _solve_upper, columns, factor, vector)


def _subtract(x: Array, target: Array, source: Array, ratio: Array) -> Array:
    return with_row(x, target, row_of(x, target) - ratio * row_of(x, source))


def _solve_lower(columns: Columns, factor: Factor, x: Array) -> Array:
    count, positions = columns.sparse_size, np.arange(columns.tail_size, dtype=np.int32)

    def by_entry(x: Array, term: tuple[Array, Array]) -> tuple[Array, None]:
        return _subtract(x, term[0][0], term[0][1], term[1]), None

    def by_tail_row(j: Array, rest: Array) -> Array:
        solved = row_of(rest, j) * row_of(factor.scales, count + j)
        return rest - solved * jnp.where(positions > j, row_of(factor.tail, j), 0)

    if len(columns.entries):
        x = lax.scan(by_entry, x, (columns.entries, factor.ratios))[0]
    if columns.tail_size:
        x = jnp.append(x[:count], lax.fori_loop(0, columns.tail_size, by_tail_row, x[count:]))
    return x * factor.scales


def _solve_upper(columns: Columns, factor: Factor, vector: Array) -> Array:
    count, size = columns.sparse_size, columns.tail_size

    def by_tail_row(step: Array, solved: Array) -> Array:
        j = size - 1 - step
        rest = row_of(vector, count + j) - jnp.sum(row_of(factor.tail, j) * solved)
        return with_row(solved, j, rest * row_of(factor.scales, count + j))

    def by_entry(x: Array, entry: Array) -> tuple[Array, None]:
        return _subtract(x, entry[1], entry[0], row_of(factor.ratios, entry[2])), None

    tail = jnp.zeros(size, vector.dtype)
    if size:
        tail = lax.fori_loop(0, size, by_tail_row, tail)
    x = jnp.append(vector[:count] * factor.scales[:count], tail)
    return lax.scan(by_entry, x, columns.by_row)[0] if len(columns.entries) else x
