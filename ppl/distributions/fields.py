"""Normal vectors with a sparse precision: Gaussian Markov random fields (Rue & Held, 2005)."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from ppl.distributions import constraints, special
from ppl.distributions.arrays import (
    ArrayInput,
    as_array,
    as_float,
    describe,
    is_concrete,
    to_common_backend,
)
from ppl.distributions.base import Distribution
from ppl.distributions.batched import Parameters
from ppl.distributions.normal import NORMAL_ENTROPY
from ppl.distributions.sparse_sums import SparseSum, Triangle
from ppl.errors import ModelError
from ppl.runtime.types import AnyArray, Shape

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_ASYMMETRY = 1e-6  # that rounding may cause, as a fraction of the largest entry
_IF_INTRINSIC = (
    "If it is that of an intrinsic field, add a small multiple of the identity, or use dist.ICAR."
)


class GaussianField(Distribution):
    """A normal vector whose precision matrix is sparse.

    Args:
        precision: A symmetric, positive definite SciPy sparse matrix. It may also be a list of
            `(weight, matrix)` pairs, which stands for the sum of each weight times its matrix. The
            weights may be latent, but the matrices are fixed. Each matrix must be symmetric, but
            only the sum need be positive definite.
        loc: The mean vector, or one number for all its entries.

    Raises:
        ModelError: If a matrix is not square, finite and symmetric, or is traced. Also if the sizes
            differ, or the precision is known not to be positive definite.

    >>> from scipy import sparse
    >>> from ppl import distributions as dist
    >>> precision = sparse.csr_array([[2.0, -1.0], [-1.0, 1.0]])
    >>> dist.GaussianField([(0.5, precision)]).variance.round(3).tolist()
    [2.0, 4.0]
    """

    arg_constraints = {"weights": constraints.real_vector, "loc": constraints.real_vector}
    support = constraints.real_vector
    reparameterised = True
    weights: AnyArray
    loc: AnyArray

    def __init__(self, precision: object, loc: ArrayInput = 0.0) -> None:
        pairs = _as_pairs(precision)
        self.matrices = _read_matrices([matrix for _, matrix in pairs])
        weights = [self._read("weight", weight) for weight, _ in pairs]
        self._common_shape(**{f"weight {k}": weight.shape for k, weight in enumerate(weights)})
        xp, *weights = to_common_backend(*weights)
        size = self.matrices.size
        super().__init__(
            event_shape=size,
            weights=xp.stack(xp.broadcast_arrays(*weights), -1),
            loc=read_loc(self, loc, size),
        )
        _check_positive_definite(self.matrices, self.weights)

    def parameters(self) -> Parameters:
        if len(self.matrices.matrices) == 1:
            yield "weight", self.weights[..., 0], constraints.positive
        else:
            yield "weights", self.weights, constraints.real_vector
        yield "loc", self.loc, constraints.real_vector

    def draw(self, key: Array, shape: Shape) -> Array:
        noise = jax.random.normal(key, shape + self.event_shape)
        return as_float(self.loc) + self.matrices.colour(self.weights, noise)

    def log_density(self, value: AnyArray) -> Array:
        distance = self.matrices.quadratic_form(self.weights, as_float(value) - as_float(self.loc))
        half_log_det = 0.5 * self.matrices.log_det(self.weights)
        return -0.5 * distance + (half_log_det - self.event_shape[0] * special.LOG_SQRT_2PI)

    @property
    def mean(self) -> Array:
        return self._per_entry(self.loc)

    @property
    def variance(self) -> Array:
        return self._per_entry(self.matrices.inverse_diagonal(self.weights))

    def entropy(self) -> Array:
        half_log_det = 0.5 * self.matrices.log_det(self.weights)
        return self._per_event(self.event_shape[0] * NORMAL_ENTROPY - half_log_det)


def read_loc(owner: Distribution, loc: ArrayInput, size: int) -> AnyArray:
    """Return the mean of vectors of `size` entries. A scalar becomes a vector of length 1."""
    vector = owner._read("mean", loc)
    if vector.shape[-1:] not in ((), (1,), (size,)):
        raise ModelError(
            f"{type(owner).__name__}'s loc has shape {vector.shape}, but its values have {size} "
            "entries. Give one number, or one for each entry."
        )
    return vector if vector.ndim else vector[None]


def _as_pairs(precision: object) -> list[tuple[Any, Any]]:
    """Return a precision as `(weight, matrix)` pairs. A nested list of numbers is one matrix."""

    def is_row(value: object) -> bool:
        return isinstance(value, list | tuple) and all(map(np.isscalar, value))

    def is_pair(value: object) -> bool:
        return isinstance(value, list | tuple) and len(value) == 2 and np.ndim(value[1]) == 2

    if not isinstance(precision, list | tuple):
        return [(1.0, precision)]
    if precision and all(map(is_pair, precision)):
        return [(weight, matrix) for weight, matrix in precision]
    if precision and all(map(is_row, precision)):
        return [(1.0, precision)]
    raise ModelError(
        "GaussianField's precision must be a matrix, or a list of (weight, matrix) pairs such as "
        f"[(tau, Q)], but is {precision!r:.80}."
    )


def _read_matrices(given: list[object]) -> SparseSum:
    names = ["precision"] if len(given) == 1 else [f"matrix {k}" for k in range(len(given))]
    matrices = [_read_matrix(f"GaussianField's {n}", x) for n, x in zip(names, given, strict=True)]
    sizes = [len(matrix.diagonal) for matrix in matrices]
    if len(set(sizes)) > 1:
        raise ModelError(f"GaussianField's matrices must have one size, but have {sizes} rows.")
    return SparseSum.of(*matrices)


def _read_matrix(name: str, given: object) -> Triangle:
    from scipy import sparse

    matrix = _as_sparse(name, given)
    if not np.isfinite(matrix.data).all():
        raise ModelError(f"{name} holds {matrix.data[~np.isfinite(matrix.data)][0]}. Correct it.")
    asymmetry = abs(matrix - matrix.T)
    if asymmetry.max() > _ASYMMETRY * abs(matrix).max():
        row, column = divmod(int(asymmetry.argmax()), matrix.shape[1])
        raise ModelError(
            f"{name} must be symmetric, but holds {matrix[row, column]:.8g} at {(row, column)} and "
            f"{matrix[column, row]:.8g} at {(column, row)}. Give both of its triangles."
        )
    upper = sparse.triu((matrix + matrix.T) / 2, 1, "csr").sorted_indices().tocoo()
    return Triangle(matrix.diagonal(), upper.row, upper.col, upper.data)


def _as_sparse(name: str, given: Any) -> "csr_array":
    """Convert a square matrix, which may be SciPy's, dense, or the `BCOO` that data arrive as."""
    from scipy import sparse

    if not is_concrete(given):
        raise ModelError(
            f"{name} is traced by JAX, but must be fixed. Build it outside the model, and give "
            "whatever multiplies it as a weight: write [(tau, Q)] for tau * Q."
        )
    is_bcoo = type(given).__name__ == "BCOO"
    if not (is_bcoo or sparse.issparse(given)):
        try:
            given = np.asarray(as_array(given))
        except ModelError as error:
            raise ModelError(f"{name}: {error}") from None
    if len(given.shape) != 2 or given.shape[0] != given.shape[1] or not given.shape[0]:
        raise ModelError(f"{name} must be a square matrix, but has shape {given.shape}.")
    if not is_bcoo:
        return sparse.csr_array(given, dtype=float, copy=True)
    values, indices = np.asarray(given.data, float), np.asarray(given.indices)
    is_entry = (indices < given.shape[0]).all(1)  # the others are padding
    return sparse.csr_array((values[is_entry], tuple(indices[is_entry].T)), given.shape)


def _check_positive_definite(matrices: SparseSum, weights: AnyArray) -> None:
    """Refuse a precision that can be shown to be invalid without the values of any latents."""
    if len(matrices.matrices) == 1:
        if not matrices.is_positive_definite(np.ones(1)):
            diagonal = matrices.matrices[0].diagonal
            row = diagonal.argmin()
            reason = f"holds {diagonal[row]:.8g} in row {row} of its diagonal"
            raise ModelError(
                "GaussianField's precision must be positive definite, but it "
                f"{reason if diagonal[row] <= 0 else 'has an eigenvalue of 0 or less'}. "
                + _IF_INTRINSIC
            )
    elif weights.ndim == 1 and is_concrete(weights):
        if not matrices.is_positive_definite(weights):
            raise ModelError(
                "GaussianField's precision must be positive definite, but with the weights "
                f"{describe(weights)} it has an eigenvalue of 0 or less. {_IF_INTRINSIC}"
            )
    elif all(map(_has_zero_total, matrices.matrices)):
        raise ModelError(
            "GaussianField's precision must be positive definite, but the entries of each of its "
            f"matrices sum to 0, so that no weights make it so. {_IF_INTRINSIC}"
        )


def _has_zero_total(matrix: Triangle) -> bool:
    """Whether the quadratic form is 0 at a constant vector."""
    total = matrix.diagonal.sum() + 2 * matrix.values.sum()
    return bool(abs(total) <= 1e-14 * np.abs(matrix.diagonal).sum())
