"""Inverses and determinants of `jnp.linalg`, rewritten in operations that can be analysed.

JAX computes them with pivoting, which hides the fact that the matrices of a batch are independent.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.distributions import linalg, special
from ppl.structure.ir import primitives


def restatement(equation: Any, *, is_definite: bool) -> Callable[..., Any] | None:
    """Return an equivalent function for a call of `inv`, `solve`, `slogdet` or `det`, or None.

    With `is_definite`, the function gives NaN for a matrix that is not symmetric and positive
    definite. Determinants are rewritten only in that case.
    """
    name = equation.params.get("name")
    if name not in ("inv", "solve", "slogdet", "det") or not _is_jax_own(equation):
        return None
    if any(variable.aval.dtype.kind != "f" for variable in equation.invars):
        return None
    inverse = _definite_inverse if is_definite else _inverse
    if name in ("inv", "solve"):
        return inverse if name == "inv" else functools.partial(_solve, inverse)
    return {"slogdet": _sign_and_log, "det": _determinant}[name] if is_definite else None


def _is_jax_own(equation: Any) -> bool:
    closed = primitives.body(equation)
    origin = getattr(closed, "jaxpr", closed).debug_info.func_src_info
    return "jax/_src/numpy/linalg.py" in origin.replace("\\", "/")


def _inverse(matrix: Array) -> Array:
    q, r = lax.linalg.qr(matrix)
    return lax.linalg.triangular_solve(r, q.mT, left_side=True)


def _solve(inverse: Callable[[Array], Array], matrix: Array, sides: Array) -> Array:
    return linalg.matmul(inverse(matrix), sides)


def _root(matrix: Array) -> Array:
    slack = np.finfo(matrix.dtype).eps ** 0.75 * jnp.abs(matrix).sum((-2, -1), keepdims=True)
    is_symmetric = (jnp.abs(matrix - matrix.mT) <= slack).all((-2, -1), keepdims=True)
    return special.nan_unless(is_symmetric, lax.linalg.cholesky(matrix))


def _definite_inverse(matrix: Array) -> Array:
    return linalg.outer_square(linalg.inverse_lower(_root(matrix)).mT)


def _sign_and_log(matrix: Array) -> tuple[Array, Array]:
    return jnp.ones(matrix.shape[:-2], matrix.dtype), 2 * linalg.log_diagonal_sum(_root(matrix))


def _determinant(matrix: Array) -> Array:
    return jnp.exp(_sign_and_log(matrix)[1])
