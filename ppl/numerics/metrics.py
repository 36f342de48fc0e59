"""The metric, as a change of coordinates x = origin + L z that decorrelates and standardises.

The coordinates z are called whitened. L Lᵀ is the inverse mass matrix.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.numerics.backend import namespace, put
from ppl.runtime.types import AnyArray

_MATRIX_LIMIT = 40  # up to this dimension, L is applied as one matrix
_BLOCK = 8  # In higher dimensions, the directions in use are applied in blocks of this size.
_DIRECTION_ENTRIES = 2**17
_WORK_PER_ENTRY = 1.5  # for its four multiplications, in the units of `runtime.jaxpr.work`


def most_directions(dimension: int) -> int:
    """The highest rank that a metric may have: full up to 362 dimensions, never under 16."""
    return min(dimension, max(2 * _BLOCK, _DIRECTION_ENTRIES // dimension))


def work_of_directions(dimension: int, ranks: AnyArray) -> AnyArray:
    """The work that so many directions add to a gradient in whitened coordinates."""
    entries = dimension * _BLOCK * -(-ranks // _BLOCK)
    return entries * (_WORK_PER_ENTRY if dimension > _MATRIX_LIMIT else 0.0)


class Metric(Protocol):
    """An invertible matrix L, such that L Lᵀ approximates the posterior covariance.

    Each method takes one vector, or several as rows.
    """

    @property
    def log_det(self) -> float:
        """The log determinant of L."""

    def whiten(self, offsets: np.ndarray) -> np.ndarray:
        """Return z = L⁻¹ (x - origin), given x - origin."""

    def unwhiten(self, z: np.ndarray) -> np.ndarray:
        """Return x - origin = L z."""

    def whiten_gradients(self, gradients: np.ndarray) -> np.ndarray:
        """Convert gradients with respect to x into gradients with respect to z: Lᵀ g."""

    def unwhiten_gradients(self, whitened: np.ndarray) -> np.ndarray:
        """The inverse of `whiten_gradients`."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRankMetric:
    """L = diag(scales) (I + Vᵀ diag(stretches - 1) V), for orthonormal rows V of `directions`.

    After each coordinate is divided by its scale, the standard deviations are `stretches` along
    the directions, and 1 in all directions orthogonal to them. With no direction the metric is
    diagonal, and with as many as there are coordinates it is dense. A direction whose stretch is 1
    has no effect, and may be a row of zeros.

    It is a pytree, and its methods work on JAX's arrays too.
    """

    scales: np.ndarray
    directions: np.ndarray
    stretches: np.ndarray

    @classmethod
    def diagonal(cls, scales: np.ndarray) -> "LowRankMetric":
        return cls(scales, np.zeros((0, len(scales))), np.zeros(0))

    @classmethod
    def from_root(cls, root: np.ndarray) -> "LowRankMetric":
        """The metric whose covariance is `root @ root.T`."""
        xp = namespace(root)
        scales = xp.sqrt((root**2).sum(1))
        axes, stretches, _ = xp.linalg.svd(root / scales[:, None])
        return cls(scales, axes.T, xp.maximum(stretches, 1e-10))

    @classmethod
    def from_curvatures(
        cls, scales: np.ndarray, directions: np.ndarray, curvatures: np.ndarray
    ) -> "LowRankMetric":
        """The metric whose scaled precision has the eigenvalues `curvatures` along `directions`."""
        return cls(scales, directions, curvatures**-0.5)

    @property
    def log_det(self) -> float:
        xp = namespace(self.scales)
        return xp.log(self.scales).sum() + xp.log(self.stretches).sum()

    @property
    def curvatures(self) -> np.ndarray:
        """The eigenvalues of the scaled precision along the directions."""
        return self.stretches**-2.0

    @property
    def precision_diagonal(self) -> np.ndarray:
        """The diagonal of (L Lᵀ)⁻¹."""
        return (1 + (self.curvatures - 1) @ self.directions**2) / self.scales**2

    @property
    def sd(self) -> np.ndarray:
        """The square roots of the diagonal of L Lᵀ."""
        return self.scales * (1 + (self.stretches**2 - 1) @ self.directions**2) ** 0.5

    def _stretch(self, rows: np.ndarray, factors: np.ndarray) -> np.ndarray:
        if not len(factors):
            return rows
        return rows + (rows @ self.directions.T * (factors - 1)) @ self.directions

    def whiten(self, offsets: np.ndarray) -> np.ndarray:
        return self._stretch(offsets / self.scales, 1 / self.stretches)

    def unwhiten(self, z: np.ndarray) -> np.ndarray:
        return self._stretch(z, self.stretches) * self.scales

    def whiten_gradients(self, gradients: np.ndarray) -> np.ndarray:
        return self._stretch(gradients * self.scales, self.stretches)

    def unwhiten_gradients(self, whitened: np.ndarray) -> np.ndarray:
        return self._stretch(whitened, 1 / self.stretches) / self.scales

    def precision_times(self, offsets: np.ndarray) -> np.ndarray:
        """Multiply by (L Lᵀ)⁻¹."""
        return self._stretch(offsets / self.scales, self.curvatures) / self.scales

    def covariance_times(self, gradients: np.ndarray) -> np.ndarray:
        """Multiply by L Lᵀ, which turns a gradient into a Newton step."""
        return self._stretch(gradients * self.scales, self.stretches**2) * self.scales

    def padded(self, rank: int) -> "LowRankMetric":
        """The same metric with `rank` directions, of which the added ones have no effect."""
        xp, added = namespace(self), (0, rank - len(self.stretches))
        stretches = xp.pad(self.stretches, added, constant_values=1)
        return LowRankMetric(self.scales, xp.pad(self.directions, (added, (0, 0))), stretches)

    def packed(self) -> np.ndarray:
        """Pack the metric into one array for `Whitening`. Its shape depends on dimension alone."""
        xp, dimension, rank = namespace(self.scales), len(self.scales), len(self.stretches)
        if dimension <= _MATRIX_LIMIT:
            return self._stretch(xp.eye(dimension), self.stretches) * self.scales
        blocks = -(-most_directions(dimension) // _BLOCK)
        packed = put(xp.zeros((blocks * _BLOCK + 2, dimension)), slice(rank), self.directions)
        packed = put(packed, (-2, slice(rank)), self.stretches - 1)
        return xp.asarray(put(packed, -1, self.scales))


def stack_metrics(metrics: Sequence[LowRankMetric]) -> LowRankMetric:
    """Stack NumPy metrics along a leading axis. If all are one object, it is not repeated."""
    # Both ways give rows in C order, so that a resumed run rounds as an unbroken one does.
    if all(metric is metrics[0] for metric in metrics):
        shared = jax.tree.map(np.ascontiguousarray, metrics[0])
        return jax.tree.map(lambda x: np.broadcast_to(x, (len(metrics), *x.shape)), shared)
    rank = max(len(metric.stretches) for metric in metrics)
    padded = [x if len(x.stretches) == rank else x.padded(rank) for x in metrics]
    return jax.tree.map(lambda *parts: np.array(parts), *padded)


def unstack_metrics(stacked: LowRankMetric) -> list[LowRankMetric]:
    """The inverse of `stack_metrics`. The padding is removed."""

    def row(number: int) -> LowRankMetric:
        stretches = stacked.stretches[number]
        rank = np.flatnonzero(stretches != 1).max(initial=-1) + 1
        directions = stacked.directions[number, :rank]
        return LowRankMetric(stacked.scales[number], directions, stretches[:rank])

    count, is_shared = len(stacked.scales), not stacked.scales.strides[0]
    return [row(0)] * count if is_shared else [row(number) for number in range(count)]


class Whitening:
    """A packed `LowRankMetric` inside compiled code."""

    def __init__(self, origin: Array, packed: Array) -> None:
        self.origin, self.packed = origin, packed
        self.is_matrix = len(origin) <= _MATRIX_LIMIT
        if not self.is_matrix:
            self.scales = packed[-1]
            self.excess = jnp.pad(packed[-2], (0, _BLOCK))
            rank = jnp.max(jnp.where(packed[-2] != 0, jnp.arange(len(origin), dtype=np.int32), -1))
            self.rank = rank + 1

    def position(self, z: Array) -> Array:
        if self.is_matrix:
            return self.origin + z @ self.packed
        return self.origin + self.scales * self._stretch(z)

    def gradient(self, gradient: Array) -> Array:
        """Convert a gradient with respect to x into one with respect to z."""
        return self.packed @ gradient if self.is_matrix else self._stretch(self.scales * gradient)

    def _stretch(self, vector: Array) -> Array:
        def rows(table: Array, first: Array, count: int) -> Array:
            return lax.dynamic_slice_in_dim(table, first, count, allow_negative_indices=False)

        def add_block(state: tuple[Array, Array]) -> tuple[Array, Array]:
            # XLA would copy the block for a matrix product. These sums read it in place.
            first, result = state
            weights = jnp.sum(rows(self.packed, first, _BLOCK) * vector, axis=1)
            for number, weight in enumerate(
                jnp.unstack(weights * rows(self.excess, first, _BLOCK))
            ):
                result += weight * rows(self.packed, first + number, 1)[0]
            return first + _BLOCK, result

        start: tuple[Array, Array] = np.int32(0), vector  # type: ignore[assignment]
        return lax.while_loop(lambda state: state[0] < self.rank, add_block, start)[1]
