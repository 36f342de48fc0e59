"""Inverses and determinants of `jnp.linalg`, rewritten in operations that can be analysed.

JAX computes them with pivoting, which hides the fact that the matrices of a batch are independent.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.distributions import linalg, special
from ppl.runtime import internals
from ppl.runtime.internals import Equation, aval_of
from ppl.structure.ir import primitives


def restatement(
    equation: Equation, *, is_definite: bool
) -> Callable[..., Array | tuple[Array, Array]] | None:
    """Return an equivalent function for a call of `inv`, `solve`, `slogdet` or `det`, or None.

    With `is_definite`, the function gives NaN for a matrix that is not symmetric and positive
    definite. Determinants are rewritten only in that case.
    """
    name = equation.params.get("name")
    if name not in ("inv", "solve", "slogdet", "det"):
        return None
    if not internals.is_from_jax_linalg(primitives.body(equation)):
        return None
    if any(aval_of(variable).dtype.kind != "f" for variable in equation.invars):
        return None
    inverse = _definite_inverse if is_definite else _inverse
    if name in ("inv", "solve"):
        return inverse if name == "inv" else functools.partial(_solve, inverse)
    if not is_definite:
        return None
    return _sign_and_log if name == "slogdet" else _determinant


def _inverse(matrix: Array) -> Array:
    q, r = lax.linalg.qr(matrix)
    return lax.linalg.triangular_solve(r, q.mT, left_side=True)


def _solve(inverse: Callable[[Array], Array], matrix: Array, sides: Array) -> Array:
    return linalg.matmul(inverse(matrix), sides)


def _cholesky(matrix: Array) -> Array:
    tolerance = np.finfo(matrix.dtype).eps ** 0.75 * jnp.abs(matrix).sum((-2, -1), keepdims=True)
    is_symmetric = (jnp.abs(matrix - matrix.mT) <= tolerance).all((-2, -1), keepdims=True)
    return special.nan_unless(is_symmetric, lax.linalg.cholesky(matrix))


def _definite_inverse(matrix: Array) -> Array:
    return linalg.outer_square(linalg.inverse_lower(_cholesky(matrix)).mT)


def _sign_and_log(matrix: Array) -> tuple[Array, Array]:
    return jnp.ones(matrix.shape[:-2], matrix.dtype), 2 * linalg.log_diagonal_sum(_cholesky(matrix))


def _determinant(matrix: Array) -> Array:
    return jnp.exp(_sign_and_log(matrix)[1])
