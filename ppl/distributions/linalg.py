"""Batched linear algebra. A matrix that many vectors share is never copied for each of them."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.distributions import special
from ppl.runtime.precision import product_precision


def matvec(matrix: Array, vector: Array) -> Array:
    """Multiply matrices by vectors, broadcasting their batches."""
    return jnp.einsum("...ij,...j->...i", matrix, vector, precision=product_precision())


def matmul(left: Array, right: Array) -> Array:
    """Multiply matrices at full precision."""
    return jnp.matmul(left, right, precision=product_precision())


def outer_square(factor: Array) -> Array:
    """Return F Fᵀ for each matrix F."""
    return matmul(factor, factor.mT)


def diagonal(matrix: Array) -> Array:
    """Return the diagonal of each matrix, as a masked sum, whose gradient needs no scatter."""
    return jnp.where(np.eye(matrix.shape[-1], dtype=bool), matrix, 0).sum(-1)


def log_diagonal_sum(factor: Array) -> Array:
    """Return the log determinant of each triangular matrix."""
    return jnp.log(diagonal(factor)).sum(-1)


def cholesky(matrix: Array) -> Array:
    """Return the lower Cholesky factor, or NaN if a matrix is not symmetric positive definite."""
    scale = lax.stop_gradient(jnp.sqrt(diagonal(matrix)))
    # The tolerance is loose, because a numerical inverse is not exactly symmetric, and finite
    # differences change one entry at a time.
    symmetric = jnp.abs(matrix - matrix.mT) <= 1e-2 * scale[..., None] * scale[..., None, :]
    return special.nan_unless(symmetric.all((-2, -1), keepdims=True), lax.linalg.cholesky(matrix))


def checked_factor(factor: Array) -> Array:
    """Return a Cholesky factor that a user gave, or NaN if it is not lower triangular."""
    upper = np.triu(np.ones(factor.shape[-2:], bool), 1)
    above_diagonal = lax.stop_gradient(
        jnp.where(upper, jnp.abs(factor), 0).sum((-2, -1), keepdims=True)
    )
    return special.nan_unless(above_diagonal == 0, jnp.where(upper, 0, factor))


def solve_lower(factor: Array, vector: Array, *, transpose: bool = False) -> Array:
    """Solve L x = v, or Lᵀ x = v if `transpose`, for a lower triangular L.

    All the vectors that share a factor are gathered into one matrix, and solved in one call.
    """
    size = vector.shape[-1]
    batch = np.broadcast_shapes(factor.shape[:-2], vector.shape[:-1])
    padded = (1,) * (len(batch) + 2 - factor.ndim) + factor.shape[:-2]
    factor_axes = [axis for axis in range(len(batch)) if padded[axis] != 1]
    order = [
        *factor_axes,
        *(axis for axis in range(len(batch)) if axis not in factor_axes),
        len(batch),
    ]
    rows = jnp.broadcast_to(vector, (*batch, size)).transpose(order)
    leading, count = rows.shape[: len(factor_axes)], int(np.prod(rows.shape[len(factor_axes) : -1]))
    solved = lax.linalg.triangular_solve(
        factor.reshape(*leading, size, size),
        rows.reshape(*leading, count, size),
        lower=True,
        transpose_a=not transpose,
    )
    return solved.reshape(rows.shape).transpose(np.argsort(order))


def solve_lower_matrix(factor: Array, matrix: Array) -> Array:
    """Solve L X = M for a lower triangular L."""
    return solve_lower(factor[..., None, :, :], matrix.mT).mT


def inverse_lower(factor: Array) -> Array:
    """Return the inverse of a lower triangular matrix."""
    return solve_lower_matrix(factor, jnp.eye(factor.shape[-1], dtype=factor.dtype))


def factor_of_inverse(matrix: Array) -> Array:
    """Return the lower Cholesky factor of M⁻¹, without forming M⁻¹."""
    return inverse_lower(cholesky(matrix[..., ::-1, ::-1])[..., ::-1, ::-1].mT)


def restrict(matrix: Array, keep: Array | np.ndarray) -> Array:
    """Replace the rows and columns where `keep` is false with those of the identity matrix.

    The result has the determinant of the submatrix that is kept, and a shape that does not depend
    on `keep`.
    """
    both = keep[..., None] & keep[..., None, :]
    return jnp.where(both, matrix, jnp.eye(matrix.shape[-1], dtype=matrix.dtype))
