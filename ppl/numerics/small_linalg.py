"""Linear algebra on many small matrices at once.

A matrix is a nested list, and each of its entries is an array over the groups.
"""

from collections.abc import Iterable, Sequence
from typing import cast

import jax.numpy as jnp
from jax import Array

Vector = Sequence[Array]
Triangle = Sequence[Vector]  # the rows of a lower triangle, without their trailing zeros


def dot(left: Vector, right: Vector) -> Array:
    """Return a dot product over the shorter length, which is 0 if either vector is empty."""
    return _total(a * b for a, b in zip(left, right, strict=False))


def cholesky(matrix: Triangle) -> list[list[Array]]:
    """Return the lower Cholesky factor of a symmetric matrix."""
    factor: list[list[Array]] = []
    for row in matrix:
        left = solve_lower(factor, row[:-1])
        factor.append([*left, jnp.sqrt(row[-1] - dot(left, left))])
    return factor


def solve_lower(factor: Triangle, vector: Vector) -> list[Array]:
    """Solve `L x = vector`, where L is the lower triangular `factor`."""
    solved: list[Array] = []
    for row, entry in zip(factor, vector, strict=True):
        solved.append((entry - dot(row, solved)) / row[-1])
    return solved


def solve_upper(factor: Triangle, vector: Vector) -> list[Array]:
    """Solve `Lᵀ x = vector`, where L is the lower triangular `factor`."""
    solved = list(vector)
    for i in reversed(range(len(factor))):
        later = sum(factor[j][i] * solved[j] for j in range(i + 1, len(factor)))
        solved[i] = (vector[i] - later) / factor[i][i]
    return solved


def log_diagonal(factor: Triangle) -> Array:
    """Return the log determinant of a triangular factor, summed over the groups."""
    return _total(jnp.sum(jnp.log(row[-1])) for row in factor)


def _total(terms: Iterable[Array]) -> Array:
    return cast(Array, sum(terms))  # An empty sum is the integer 0, which acts as an array would.
