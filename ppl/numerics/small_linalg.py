"""Linear algebra on many small matrices at once.

A matrix is a nested list, and each of its entries is an array over the groups.
"""

from typing import Any

import jax.numpy as jnp


def dot(left: Any, right: Any) -> Any:
    """Return a dot product over the shorter length, since triangular rows omit their zeros."""
    return sum(a * b for a, b in zip(left, right, strict=False))


def cholesky(matrix: list[list[Any]]) -> list[list[Any]]:
    """Return the Cholesky factor of a matrix. Both are stored as rows of the lower triangle."""
    factor: list[list[Any]] = []
    for row in matrix:
        left = solve_lower(factor, row[:-1])
        factor.append([*left, jnp.sqrt(row[-1] - dot(left, left))])
    return factor


def solve_lower(factor: list[list[Any]], vector: list[Any]) -> list[Any]:
    solved: list[Any] = []
    for row, entry in zip(factor, vector, strict=True):
        solved.append((entry - dot(row, solved)) / row[-1])
    return solved


def solve_upper(factor: list[list[Any]], vector: list[Any]) -> list[Any]:
    solved = list(vector)
    for i in reversed(range(len(factor))):
        later = sum(factor[j][i] * solved[j] for j in range(i + 1, len(factor)))
        solved[i] = (vector[i] - later) / factor[i][i]
    return solved


def log_diagonal(factor: list[list[Any]]) -> Any:
    return sum(jnp.sum(jnp.log(row[-1])) for row in factor)
