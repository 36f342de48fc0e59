"""The graph of neighbouring areas, and the vectors that sum to zero in each of its parts."""

import operator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.distributions import constraints
from ppl.distributions.arrays import (
    ArrayInput,
    as_array,
    as_float,
    describe,
    is_concrete,
    to_common_backend,
)
from ppl.distributions.bijectors import Bijector
from ppl.distributions.constraints import Constraint
from ppl.distributions.sparse_sums import (
    SparseSum,
    Triangle,
    constant,
    inverse_diagonal,
    shared,
    solve,
)
from ppl.distributions.special import SUM_TOLERANCE
from ppl.errors import ModelError
from ppl.runtime.types import AnyArray, Shape

_Array = TypeVar("_Array", np.ndarray, Array)


@dataclass(frozen=True, repr=False)
class Graph:
    """Areas and the edges between neighbours, with the constants that areal priors need.

    A part is a connected set of areas, and an island is a part of one area. The edges are held as
    bytes, so that equal graphs compare and hash alike.
    """

    size: int
    content: bytes

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Graph, (self.size, self.content)  # without the cached results

    def __repr__(self) -> str:
        return f"<{self.size} areas with {self.ends.shape[1]} edges>"

    @cached_property
    def ends(self) -> np.ndarray:
        """The lower and the higher area of each edge, as two rows."""
        return np.frombuffer(self.content, np.int32).reshape(2, -1)

    @cached_property
    def degrees(self) -> np.ndarray:
        return np.bincount(self.ends.ravel(), minlength=self.size)

    @cached_property
    def parts(self) -> np.ndarray:
        """The number of each area's part."""
        from scipy.sparse import coo_array, csgraph

        edges = coo_array((np.ones(self.ends.shape[1]), tuple(self.ends)), (self.size, self.size))
        return csgraph.connected_components(edges, directed=False)[1]

    @cached_property
    def part_sizes(self) -> np.ndarray:
        """For each area, the number of areas in its part."""
        return np.bincount(self.parts)[self.parts]

    @cached_property
    def is_last(self) -> np.ndarray:
        """Whether each area is the last of its part."""
        from_end = np.unique(self.parts[::-1], return_index=True)[1]
        return np.isin(np.arange(self.size), self.size - 1 - from_end)

    @property
    def is_free(self) -> np.ndarray:
        """Marks areas that determine the others, if every part but the islands sums to zero."""
        return ~self.is_last | (self.degrees == 0)

    @property
    def rank(self) -> int:
        return int(self.is_free.sum())

    def part_sums(self, x: _Array) -> _Array:
        """For each area along the last axis, sum over its part, in the array library of `x`."""
        shape = (*x.shape[:-1], int(self.parts.max()) + 1)
        if isinstance(x, Array):
            return jnp.zeros(shape, x.dtype).at[..., self.parts].add(x)[..., self.parts]
        sums = np.zeros(shape)
        np.add.at(sums.T, self.parts, x.T)
        return sums[..., self.parts]

    def part_means(self, x: Array) -> Array:
        """Return the mean of each area's part, or 0 for an island."""
        return self.part_sums(x) * constant((self.degrees > 0) / self.part_sizes)

    def difference_form(self, x: Array, y: Array | None = None, *, scaled: bool = False) -> Array:
        """Return xᵀ R y, or xᵀ R x, where R is the matrix that `structure` returns.

        It is a sum over the differences across edges, which does not cancel if a field is smooth.
        """
        (first, second), islands = self.ends, np.flatnonzero(self.degrees == 0)
        terms = x[..., first] - x[..., second]
        terms = terms**2 if y is None else terms * (y[..., first] - y[..., second])
        total = (constant(self.scaling[first]) * terms if scaled else terms).sum(-1)
        if not len(islands):
            return total
        alone = x[..., islands] ** 2 if y is None else x[..., islands] * y[..., islands]
        return total + alone.sum(-1)

    def structure(self, *, scaled: bool = False) -> Triangle:
        """The graph's Laplacian matrix, with 1 for an island, and times `scaling` if `scaled`."""
        factors, (first, second) = self.scaling if scaled else np.ones(self.size), self.ends
        return Triangle(factors * np.maximum(self.degrees, 1), first, second, -factors[first])

    @cached_property
    def anchored(self) -> SparseSum:
        """The unscaled structure, made positive definite by a unit prior on one area of each part.

        That prior moves only the level of a part, so a draw less its parts' means is intrinsic.
        """
        structure = self.structure()
        return SparseSum.of(structure._replace(diagonal=structure.diagonal + ~self.is_free))

    @cached_property
    def _unscaled_variances(self) -> np.ndarray:
        """The diagonal of the pseudo-inverse of the unscaled structure."""
        factor = self.anchored.host_factor(np.ones(1))
        with_mean = np.asarray(solve(factor, (self.degrees > 0) / self.part_sizes))  # covariances
        of_mean = self.part_sums(with_mean) / self.part_sizes
        return np.asarray(inverse_diagonal(factor) - 2 * with_mean + of_mean)

    @cached_property
    def scaling(self) -> np.ndarray:
        """For each area, the geometric mean of its part's variances (Sørbye & Rue, 2014)."""
        return np.exp(self.part_sums(np.log(self._unscaled_variances)) / self.part_sizes)

    @property
    def variances(self) -> np.ndarray:
        """The diagonal of the pseudo-inverse of the scaled structure."""
        return self._unscaled_variances / self.scaling

    @cached_property
    def log_det(self) -> float:
        """The sum of the logs of the nonzero eigenvalues of the scaled structure."""
        # By Kirchhoff's theorem, a part's product is its size times the anchored determinant.
        unscaled = 2 * self.anchored.host_factor(np.ones(1)).log_det()
        unscaled += np.log(self.part_sizes[self.is_last]).sum()
        return float(unscaled + np.log(self.scaling[self.is_free]).sum())

    @cached_property
    def covariance_spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        """The eigenvalues and eigenvectors of the pseudo-inverse of the scaled structure."""
        precisions, vectors = np.linalg.eigh(self.structure(scaled=True).dense())
        precisions[: self.size - self.rank] = np.inf
        return 1 / precisions, vectors


def read_graph(owner: str, edges: ArrayInput, size: int) -> Graph:
    """Check the arguments of the distribution named `owner`, and return their graph."""
    size = _read_size(owner, size)
    pairs = _read_pairs(owner, edges, size)
    _check_areas(owner, pairs, size)
    pairs = np.sort(pairs.astype(np.int64), 1)
    ends = np.divmod(np.unique(pairs[:, 0] * size + pairs[:, 1]), size)
    return shared(Graph(size, np.array(ends, np.int32).tobytes()))


def _read_size(owner: str, size: Any) -> int:
    try:
        if operator.index(size) > 0:
            return operator.index(size)
    except TypeError:
        pass
    raise ModelError(
        f"{owner}'s size is the number of areas, so it must be a fixed, positive integer, but is "
        f"{size!r:.80}."
    )


def _read_pairs(owner: str, edges: Any, size: int) -> np.ndarray:
    """Convert the edges to an array of shape (E, 2)."""
    if not is_concrete(edges):
        raise ModelError(
            f"{owner}'s edges are traced by JAX, but must be fixed. Build them with NumPy, as in "
            "np.column_stack([first, second]), and not with jax.numpy."
        )
    expected = f"{owner}'s edges must have a row of two area numbers for each pair of neighbours"
    if size != 2 and getattr(edges, "shape", None) == (size, size):
        raise ModelError(
            f"{expected}, but have shape {edges.shape}. For an adjacency matrix W, pass "
            "np.transpose(W.nonzero())."
        )
    try:
        pairs = np.asarray(as_array(edges))
    except ModelError:
        raise ModelError(f"{expected}, counted from 0, but are {edges!r:.80}.") from None
    if not pairs.size:
        return np.zeros((0, 2), int)
    if pairs.ndim != 2 or pairs.shape[1] != 2:
        is_transposed = pairs.ndim == 2 and len(pairs) == 2
        fix = "Pass np.transpose(edges)." if is_transposed else "Give the shape (E, 2)."
        raise ModelError(f"{expected}, but have shape {pairs.shape}. {fix}")
    return pairs


def _check_areas(owner: str, pairs: np.ndarray, size: int) -> None:
    """Refuse edges whose ends are not two different areas."""

    def refuse(wrong: np.ndarray, problem: str) -> None:
        if wrong.any():
            row = np.argwhere(wrong)[0, 0]
            raise ModelError(f"{owner}'s edges hold {describe(pairs[row])} in row {row}, {problem}")

    refuse(pairs != np.floor(pairs), "but areas are whole numbers. Correct or drop that row.")
    counts_from_one = pairs.size and pairs.min() >= 1 and pairs.max() == size
    fix = (
        "They seem to count from 1: pass edges - 1." if counts_from_one else "Correct one of them."
    )
    refuse(
        (pairs < 0) | (pairs >= size),
        f"but with size={size} the areas run from 0 to {size - 1}. {fix}",
    )
    refuse(pairs[:, 0] == pairs[:, 1], "but an area is not its own neighbour. Drop such rows.")


def zero_sum_by_part(graph: Graph) -> Constraint:
    """Return the set of vectors that sum to zero in each part of a graph, except its islands."""
    if graph.rank == graph.size:
        return constraints.real_vector
    return ZeroSumByPart(graph) if graph.parts.any() else constraints.zero_sum(1)


class ZeroSumByPart(Constraint):
    """Vectors that sum to zero in each part of a graph. The entries of islands are free."""

    event_dim = 1

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @property
    def bijector(self) -> Bijector:
        return OntoZeroSumByPart(self.graph)

    @property
    def free_entries(self) -> np.ndarray:
        """The entries over which a density is defined, because they determine the others."""
        return self.graph.is_free

    def check(self, value: ArrayInput) -> AnyArray:
        xp, value = to_common_backend(value)
        tolerance = SUM_TOLERANCE * abs(value).max(-1, keepdims=True) * self.graph.part_sizes
        is_centred = abs(self.graph.part_sums(value)) <= tolerance
        return (xp.isfinite(value) & (is_centred | (self.graph.degrees == 0))).all(-1)

    def feasible_like(self, value: ArrayInput) -> AnyArray:
        return np.zeros(np.shape(value))

    def __str__(self) -> str:
        return "numbers that sum to 0 in each connected part of the map"


class OntoZeroSumByPart(Bijector):
    """Applies the reflection of `bijectors.ZeroSum` to each part of a graph, except its islands.

    It preserves distances. Each entry of the result is its own free coordinate, if it has one, plus
    a multiple of the sum of its part's coordinates.
    """

    domain = constraints.real_vector

    def __init__(self, graph: Graph) -> None:
        self.graph, self.codomain = graph, ZeroSumByPart(graph)

    def forward(self, x: ArrayInput) -> Array:
        graph, x = self.graph, as_float(x)
        padded = jnp.concatenate([x, jnp.zeros((*x.shape[:-1], 1), x.dtype)], -1)
        placed = padded[..., np.where(graph.is_free, np.cumsum(graph.is_free) - 1, graph.rank)]
        root = np.sqrt(graph.part_sizes)
        multiples = (graph.degrees > 0) / np.where(graph.is_last, root, root * (root + 1))
        return placed - constant(multiples) * graph.part_sums(placed)

    def inverse(self, y: ArrayInput) -> Array:
        graph, y = self.graph, as_float(y)
        last = graph.part_sums(y * constant(~graph.is_free))
        return (y - last / constant(np.sqrt(graph.part_sizes) + 1))[..., graph.is_free]

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        return jnp.zeros(np.shape(x)[:-1])

    def forward_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], self.graph.size)

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], self.graph.rank)
