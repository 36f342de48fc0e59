"""Weighted sums of fixed sparse symmetric matrices, which serve as the precisions of fields.

The matrices are data, so whatever depends on them alone is computed once, in NumPy, and cached by
their content. SciPy's sparse modules are slow to load, so they are imported on first use.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.distributions.arrays import as_float, float_dtype, is_concrete
from ppl.numerics.backend import add_at, namespace
from ppl.runtime.types import AnyArray

if TYPE_CHECKING:
    from ppl.numerics.sparse import Cholesky, Plan

_LARGEST_SPECTRUM = 3500  # rows, beyond which a dense matrix's eigenvalues take too long to find
_LARGEST_CONDITION_NUMBER = 1e14  # beyond which a matrix cannot be told from a singular one
_Content = TypeVar("_Content", bound=Hashable)
# The `roots` and `couplings` of a `Cholesky`, which can pass through `jax.jit` without its plan.
_Blocks = tuple[list[AnyArray], list[AnyArray]]


@functools.lru_cache(maxsize=32)
def _first_seen(value: Hashable) -> Any:
    return value


def shared(value: _Content) -> _Content:
    """Return the equal object that was last in use, if any, with the results that it has cached."""
    return _first_seen(value)


def constant(values: AnyArray | float) -> Array:
    """Convert numbers that were computed here, and so need no warning about rounding, to JAX."""
    return values if isinstance(values, Array) else jnp.asarray(np.array(values, float_dtype()))


class Triangle(NamedTuple):
    """A symmetric matrix, as its diagonal and the nonzero entries above that."""

    diagonal: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    @classmethod
    def of_diagonal(cls, diagonal: np.ndarray) -> "Triangle":
        return cls(diagonal, np.zeros(0, int), np.zeros(0, int), np.zeros(0))

    def dense(self) -> np.ndarray:
        matrix = np.diag(self.diagonal)
        matrix[self.rows, self.columns] = matrix[self.columns, self.rows] = self.values
        return matrix

    def quadratic_form(self, x: Array) -> Array:
        """Return xᵀ M x for each vector along the last axis."""
        total = (constant(self.diagonal) * x**2).sum(-1)
        if not len(self.values):
            return total
        products = x[..., self.rows] * x[..., self.columns]
        return total + (constant(2 * self.values) * products).sum(-1)


_DTYPES = (np.float64, np.int32, np.int32, np.float64)  # of the fields of a `Triangle`


@dataclass(frozen=True, repr=False)
class SparseSum:
    """The matrices Σₖ wₖ Mₖ, for fixed Mₖ and any weights that make the sum positive definite.

    The Mₖ are held as bytes, so that equal sums compare and hash alike. In every method the weights
    run along the last axis of `weights`, and its other axes broadcast with those of the vectors.
    Weights that do not give a positive definite matrix give NaN.
    """

    content: tuple[tuple[bytes, ...], ...]

    @staticmethod
    def of(*matrices: Triangle) -> "SparseSum":
        content = tuple(
            tuple(np.asarray(x, dtype).tobytes() for x, dtype in zip(matrix, _DTYPES, strict=True))
            for matrix in matrices
        )
        return shared(SparseSum(content))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return SparseSum, (self.content,)  # without the cached results

    def __repr__(self) -> str:
        return f"<{len(self.content)} sparse of shape {(self.size, self.size)}>"

    @cached_property
    def matrices(self) -> list[Triangle]:
        return [Triangle(*map(np.frombuffer, fields, _DTYPES)) for fields in self.content]

    @property
    def size(self) -> int:
        return len(self.matrices[0].diagonal)

    def quadratic_form(self, weights: AnyArray, x: Array) -> Array:
        """Return xᵀ P x."""
        weights = constant(weights)
        terms = [weights[..., k] * m.quadratic_form(x) for k, m in enumerate(self.matrices)]
        return functools.reduce(jnp.add, terms)

    def log_det(self, weights: AnyArray) -> Array:
        """Return log det P. It is traced as a factorisation only if nothing cheaper is exact."""
        if len(self.matrices) == 1:
            fixed = constant(2 * self.host_factor(np.ones(1)).log_det())
            return self.size * jnp.log(as_float(weights)[..., 0]) + fixed
        if _is_fixed(weights):
            return constant(2 * self.host_factor(weights).log_det())
        if self._spectra is None:
            return _for_each_weights(lambda w: _log_det(self, self._blocks(w)), "(k)->()", weights)
        offset, spectra = self._spectra
        eigenvalues = (constant(weights)[..., None] * constant(spectra)).sum(-2)
        return jnp.log(eigenvalues).sum(-1) + offset

    def colour(self, weights: AnyArray, noise: Array) -> Array:
        """Turn standard normal vectors into draws whose precision is P."""

        def apply(weights: AnyArray, noise: Array) -> Array:
            return _colour(self, self._blocks(weights), noise)

        if len(self.matrices) == 1:
            return apply(np.ones(1), noise) / jnp.sqrt(constant(weights))
        return _for_each_weights(apply, "(k),(n)->(n)", weights, noise)

    def solve_with_log_det(self, weights: AnyArray, x: Array) -> tuple[Array, Array]:
        """Return P⁻¹ x and log det P, from one factorisation."""

        def apply(weights: AnyArray, x: Array) -> tuple[Array, Array]:
            blocks = self._blocks(weights)
            return _solve(self, blocks, x), _log_det(self, blocks)

        return _for_each_weights(apply, "(k),(n)->(n),()", weights, x)

    def inverse_diagonal(self, weights: AnyArray) -> Array:
        """Return the diagonal of P⁻¹."""
        if len(self.matrices) == 1:
            return constant(inverse_diagonal(self.host_factor(np.ones(1)))) / constant(weights)
        if _is_fixed(weights):
            return constant(inverse_diagonal(self.host_factor(weights)))
        return _for_each_weights(
            lambda w: _inverse_diagonal(self, self._blocks(w)), "(k)->(n)", weights
        )

    def host_factor(self, weights: AnyArray) -> "Cholesky":
        """Factorise the sum in NumPy, for one vector of weights that are not traced."""
        return _host_factor(self, tuple(np.asarray(weights, float).tolist()))

    def is_positive_definite(self, weights: AnyArray) -> bool:
        """Whether the sum is positive definite by more than rounding, for such weights."""
        return _is_positive_definite(self, tuple(np.asarray(weights, float).tolist()))

    @cached_property
    def _plan(self) -> "Plan":
        from ppl.numerics.sparse import plan_elimination

        _, rows, columns, _ = map(np.concatenate, zip(*self.matrices, strict=True))
        plan = plan_elimination(rows, columns, self.size)
        assert plan is not None  # There is no limit on the work.
        return plan

    @cached_property
    def _places(self) -> np.ndarray:
        """Where the plan stores the entries of each matrix in turn, with the diagonal first."""
        own = np.arange(self.size)
        ends = [(np.append(own, m.rows), np.append(own, m.columns)) for m in self.matrices]
        return _as_int32(np.concatenate([self._plan.locate(*pair) for pair in ends]))

    @cached_property
    def _spectra(self) -> tuple[float, np.ndarray] | None:
        """A constant c and an array S for which log det P = c + Σᵢ log Σₖ wₖ Sₖᵢ, or None.

        They are found for two matrices of modest size, if one is a positive diagonal (Ord, 1975).
        """
        is_base = [not len(m.values) and bool(m.diagonal.min() > 0) for m in self.matrices]
        if len(is_base) != 2 or not any(is_base) or self.size > _LARGEST_SPECTRUM:
            return None
        base = is_base.index(True)
        root, spectra = np.sqrt(self.matrices[base].diagonal), np.ones((2, self.size))
        spectra[1 - base] = np.linalg.eigvalsh(
            self.matrices[1 - base].dense() / root / root[:, None]
        )
        return 2 * float(np.log(root).sum()), spectra

    def _factor(self, weights: AnyArray) -> "Cholesky":
        """Factorise the sum for one vector of weights, in their own array library."""
        from ppl.numerics.sparse import factorize

        xp = namespace(weights)
        convert = np.asarray if xp is np else constant
        terms = [convert(np.append(m.diagonal, m.values)) for m in self.matrices]
        values = xp.concatenate([weights[k] * term for k, term in enumerate(terms)])
        return factorize(self._plan, add_at(convert(self._plan.padding), self._places, values))

    def _blocks(self, weights: AnyArray) -> _Blocks:
        """The factor for one vector of weights, as JAX arrays."""
        if not _is_fixed(weights):
            return _traced_blocks(self, weights)
        factor = self.host_factor(weights)
        return jax.tree.map(constant, (factor.roots, factor.couplings))

    def _assembled(self, blocks: _Blocks) -> "Cholesky":
        from ppl.numerics.sparse import Cholesky

        return Cholesky(self._plan, *blocks)


def _as_int32(indices: np.ndarray) -> np.ndarray:
    return indices.astype(np.int32)


def _is_fixed(weights: AnyArray) -> bool:
    return weights.ndim == 1 and is_concrete(weights)


def _for_each_weights(
    function: Callable[..., Any], signature: str, weights: AnyArray, *vectors: Array
) -> Any:
    """Map a function of one vector of weights over a batch of them, if there is a batch."""
    if weights.ndim == 1:
        return function(weights, *vectors)
    return jnp.vectorize(function, signature=signature)(constant(weights), *vectors)


@functools.lru_cache(maxsize=8)
def _host_factor(matrices: SparseSum, weights: Sequence[float]) -> "Cholesky":
    with np.errstate(all="ignore"):
        return matrices._factor(np.array(weights))


@functools.lru_cache(maxsize=32)
def _is_positive_definite(matrices: SparseSum, weights: Sequence[float]) -> bool:
    # Rounding may leave a singular matrix with positive pivots. So its least eigenvalue, after
    # scaling to a unit diagonal, is estimated by two steps of inverse iteration.
    factor, vector = _host_factor(matrices, weights), np.random.default_rng(0).random(matrices.size)
    with np.errstate(all="ignore"):
        if not np.isfinite(factor.log_det()):
            return False
    root = np.sqrt(np.array(weights) @ [m.diagonal for m in matrices.matrices])
    for _ in range(2):
        vector = root * solve(factor, root * vector / np.linalg.norm(vector))
    return bool(np.linalg.norm(vector) < _LARGEST_CONDITION_NUMBER)


def solve(factor: "Cholesky", x: AnyArray) -> AnyArray:
    """Return P⁻¹ x for each vector along the last axis."""
    columns = x.reshape(-1, x.shape[-1]).T
    return factor.solve_upper(factor.solve_lower(columns)).T.reshape(x.shape)


def inverse_diagonal(factor: "Cholesky") -> AnyArray:
    """Return the diagonal of P⁻¹, at about the cost of the factorisation.

    The entries of P⁻¹ within the factor's pattern determine each other, from the last round of the
    elimination back to the first (Takahashi, Fagan & Chin, 1973).
    """
    xp, plan = namespace(factor.roots), factor.plan
    entries = xp.zeros(1, factor.roots[0].dtype)  # those of the later rounds, and the spare one
    rounds = zip(plan.stages, factor.roots, factor.couplings, strict=True)
    for stage, root, coupling in reversed(list(rounds)):
        degree = stage.neighbours.shape[1]
        pairs, (first, second) = np.zeros((degree, degree), int), np.triu_indices(degree)
        pairs[first, second] = pairs[second, first] = np.arange(len(first))
        inverse_root = xp.linalg.inv(root)
        regression = inverse_root.mT @ coupling
        across = -regression @ entries[stage.targets[:, pairs]]
        within = inverse_root.mT @ inverse_root - across @ regression.mT
        entries = xp.concatenate([xp.concatenate([within, across], -1).ravel(), entries])
    own = np.arange(plan.size)
    return entries[plan.locate(own, own)]


# A factorisation is many small operations. Under `jit` they are traced once for each sum, and are
# compiled together if they are called outside a fit.
_jit_for_each_sum = functools.partial(jax.jit, static_argnums=0)


@_jit_for_each_sum
def _traced_blocks(matrices: SparseSum, weights: Array) -> _Blocks:
    factor = matrices._factor(as_float(weights))
    return factor.roots, factor.couplings


@_jit_for_each_sum
def _log_det(matrices: SparseSum, blocks: _Blocks) -> AnyArray:
    return 2 * matrices._assembled(blocks).log_det()


@_jit_for_each_sum
def _colour(matrices: SparseSum, blocks: _Blocks, noise: Array) -> AnyArray:
    columns = noise.reshape(-1, matrices.size).T
    return matrices._assembled(blocks).solve_upper(columns).T.reshape(noise.shape)


@_jit_for_each_sum
def _solve(matrices: SparseSum, blocks: _Blocks, x: Array) -> AnyArray:
    return solve(matrices._assembled(blocks), x)


@_jit_for_each_sum
def _inverse_diagonal(matrices: SparseSum, blocks: _Blocks) -> AnyArray:
    return inverse_diagonal(matrices._assembled(blocks))
