"""Lanczos sampling from a normal whose sparse precision is too costly to factorise.

The method is that of Chow & Saad (2014).
"""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MOST_STEPS = 500
_RESIDUAL = 1e-3


def normal_draws(precision: "csr_array", noise: np.ndarray) -> np.ndarray | None:
    """Multiply each column of `noise` by the inverse square root of `precision`.

    Returns None if the matrix is not positive definite, or too ill-conditioned.
    """
    from scipy.linalg import eigh_tridiagonal

    diagonal, off_diagonal = [], []
    pivot, residual, previous = (np.full(noise.shape[1], x) for x in (1.0, 1.0, 0.0))
    for _, alpha, beta in itertools.islice(_lanczos(precision, noise), _MOST_STEPS):
        diagonal.append(alpha)
        off_diagonal.append(beta)
        # Track the pivots and relative residual that conjugate gradients would have, to decide when
        # to stop.
        pivot = alpha - previous**2 / pivot
        if not (pivot > 0).all():
            return None
        residual, previous = residual * beta / pivot, beta
        if (residual < _RESIDUAL).all():
            break
    else:
        return None
    weights = []
    for alphas, betas in zip(np.transpose(diagonal), np.transpose(off_diagonal), strict=True):
        values, vectors = eigh_tridiagonal(alphas, betas[:-1])
        weights.append(vectors @ (vectors[0] / np.sqrt(values)))
    # A second pass recomputes the basis, which would be too large to store.
    steps = zip(np.transpose(weights), _lanczos(precision, noise), strict=False)
    return np.linalg.norm(noise, axis=0) * sum(weight * basis for weight, (basis, _, _) in steps)


def _lanczos(
    matrix: "csr_array", start: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each column: the next basis vector, and the next entries of the tridiagonal matrix."""
    basis, previous_term = start / np.linalg.norm(start, axis=0), np.zeros_like(start)
    while True:
        following = matrix @ basis - previous_term
        alpha = np.einsum("ij,ij->j", basis, following)
        following -= alpha * basis
        beta = np.maximum(np.linalg.norm(following, axis=0), np.finfo(float).tiny)
        yield basis, alpha, beta
        basis, previous_term = following / beta, beta * basis
