"""Maps from unconstrained vectors onto constrained vectors, matrices and angles."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.distributions import constraints, linalg, special
from ppl.distributions.arrays import ArrayInput, as_float, last_axes
from ppl.distributions.bijectors.base import Bijector
from ppl.errors import ModelError
from ppl.runtime.types import Shape


def _pad(x: Array, before: int, after: int) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(before, after)])


class Ordered(Bijector):
    """Maps a vector to an increasing one.

    It keeps the first entry, and takes each later one as the logarithm of a gap.

    >>> import numpy as np
    >>> from ppl.distributions import bijectors
    >>> bijectors.Ordered()(np.zeros(3)).tolist()
    [0.0, 1.0, 2.0]
    """

    domain = constraints.real_vector
    codomain = constraints.ordered_vector

    def forward(self, x: ArrayInput) -> Array:
        x = as_float(x)
        return jnp.cumsum(jnp.concatenate([x[..., :1], jnp.exp(x[..., 1:])], -1), -1)

    def inverse(self, y: ArrayInput) -> Array:
        y = as_float(y)
        return jnp.concatenate([y[..., :1], jnp.log(jnp.diff(y))], -1)

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        return as_float(x)[..., 1:].sum(-1)


class PositiveOrdered(Bijector):
    """Maps a vector to a positive, increasing one.

    It takes each entry as the logarithm of a gap, starting from zero.

    >>> import numpy as np
    >>> from ppl.distributions import bijectors
    >>> bijectors.PositiveOrdered()(np.zeros(3)).tolist()
    [1.0, 2.0, 3.0]
    """

    domain = constraints.real_vector
    codomain = constraints.positive_ordered_vector

    def forward(self, x: ArrayInput) -> Array:
        return jnp.cumsum(jnp.exp(as_float(x)), -1)

    def inverse(self, y: ArrayInput) -> Array:
        return jnp.log(jnp.diff(_pad(as_float(y), 1, 0)))

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        return as_float(x).sum(-1)


class StickBreaking(Bijector):
    """Maps K - 1 real numbers to K probabilities that sum to 1.

    If the probabilities have a Dirichlet distribution, the numbers are independent.

    >>> from ppl.distributions import bijectors
    >>> bijectors.StickBreaking().forward_shape((2,))
    (3,)
    """

    domain = constraints.real_vector
    codomain = constraints.simplex

    @staticmethod
    def _pieces_left(breaks: int) -> np.ndarray:
        """Return the number of pieces that come after each break."""
        return np.arange(breaks, 0.0, -1)

    def _log_fractions(self, x: ArrayInput) -> tuple[Array, Array]:
        """Return the log fractions of the remaining stick that each break takes and leaves.

        The logits are offset so that x = 0 gives equal probabilities.
        """
        x = as_float(x)
        logit = x - as_float(np.log(self._pieces_left(x.shape[-1])))
        log_left = -special.softplus(logit)
        return logit + log_left, log_left

    def forward(self, x: ArrayInput) -> Array:
        log_taken, log_left = self._log_fractions(x)
        y = jnp.exp(_pad(log_taken, 0, 1) + _pad(jnp.cumsum(log_left, -1), 1, 0))
        return jnp.maximum(y, jnp.finfo(y.dtype).tiny)

    def inverse(self, y: ArrayInput) -> Array:
        y = as_float(y)
        rest = jnp.cumsum(y[..., :0:-1], -1)[..., ::-1]
        return jnp.log(y[..., :-1]) - jnp.log(rest / as_float(self._pieces_left(rest.shape[-1])))

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        log_taken, log_left = self._log_fractions(x)
        return (log_taken + as_float(self._pieces_left(log_left.shape[-1])) * log_left).sum(-1)

    def forward_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] + 1)

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] - 1)


class ZeroSum(Bijector):
    """Maps an array to one that is longer by 1, and sums to zero, along each of its last axes.

    It is a Householder reflection, so it preserves distances, and its log Jacobian is 0.

    Args:
        axes: The number of last axes along which the result sums to zero.

    >>> from ppl.distributions import bijectors
    >>> bijectors.ZeroSum().forward_shape((2,))
    (3,)
    """

    def __init__(self, axes: int = 1) -> None:
        self.axes = axes
        self.domain = constraints.independent(constraints.real, axes)
        self.codomain = constraints.zero_sum(axes)

    def forward(self, x: ArrayInput) -> Array:
        x = as_float(x)
        for axis in last_axes(self.axes):
            root = math.sqrt(x.shape[axis] + 1)
            last = -x.sum(axis, keepdims=True) / root
            x = jnp.concatenate([x + last / (root + 1), last], axis)
        return x

    def inverse(self, y: ArrayInput) -> Array:
        y = as_float(y)
        for axis in last_axes(self.axes):
            rest, last = jnp.split(y, [y.shape[axis] - 1], axis)
            y = rest - last / (math.sqrt(y.shape[axis]) + 1)
        return y

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        return jnp.zeros(np.shape(x)[: -self.axes])

    def forward_shape(self, shape: Shape) -> Shape:
        return (*shape[: -self.axes], *(size + 1 for size in shape[-self.axes :]))

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape[: -self.axes], *(size - 1 for size in shape[-self.axes :]))


class _Triangular(Bijector):
    """A bijector that arranges a vector, row by row, as the lower triangle of a matrix."""

    domain = constraints.real_vector
    _offset = 0  # -1 leaves the diagonal out

    def forward_shape(self, shape: Shape) -> Shape:
        rows = math.isqrt(2 * shape[-1])
        if rows * (rows + 1) != 2 * shape[-1]:
            raise ModelError(f"{shape[-1]} numbers do not fill the triangle of a matrix.")
        return (*shape[:-1], rows - self._offset, rows - self._offset)

    def inverse_shape(self, shape: Shape) -> Shape:
        if len(shape) < 2 or shape[-1] != shape[-2]:
            raise ModelError(f"Values that are {self.codomain} are square, not of shape {shape}.")
        rows = shape[-1] + self._offset
        return (*shape[:-2], rows * (rows + 1) // 2)

    def _to_matrix(self, x: ArrayInput) -> Array:
        x = as_float(x)
        size = self.forward_shape(x.shape)[-1]
        source = np.zeros((size, size), int)
        source[np.tril_indices(size, self._offset)] = np.arange(1, x.shape[-1] + 1)
        return _pad(x, 1, 0)[..., source]

    def _to_vector(self, matrix: Array) -> Array:
        return matrix[(..., *np.tril_indices(matrix.shape[-1], self._offset))]

    def _positions(self, x: ArrayInput) -> tuple[int, np.ndarray, np.ndarray]:
        """Return the size of the matrix, and the row and column of each entry of the vector."""
        size = self.forward_shape(np.shape(x))[-1]
        rows, columns = np.tril_indices(size, self._offset)
        return size, rows, columns


class LowerCholesky(_Triangular):
    """Maps a vector to a lower triangular matrix with a positive diagonal.

    It fills the triangle, and exponentiates the diagonal.

    >>> from ppl.distributions import bijectors
    >>> bijectors.LowerCholesky().forward_shape((6,))
    (3, 3)
    """

    codomain: constraints.Constraint = constraints.lower_cholesky

    def forward(self, x: ArrayInput) -> Array:
        matrix = self._to_matrix(x)
        diagonal = np.eye(matrix.shape[-1], dtype=bool)
        return jnp.where(diagonal, jnp.exp(jnp.where(diagonal, matrix, 0)), matrix)

    def inverse(self, y: ArrayInput) -> Array:
        y = as_float(y)
        diagonal = np.eye(y.shape[-1], dtype=bool)
        return self._to_vector(jnp.where(diagonal, jnp.log(jnp.where(diagonal, y, 1)), y))

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        _, rows, columns = self._positions(x)
        return (as_float(x) * as_float(rows == columns)).sum(-1)


class PositiveDefinite(LowerCholesky):
    """Maps a vector to the positive definite matrix L Lᵀ, where L comes from `LowerCholesky`.

    The Jacobian is that of the matrix's lower triangle.

    >>> from ppl.distributions import bijectors
    >>> bijectors.PositiveDefinite().forward_shape((6,))
    (3, 3)
    """

    codomain = constraints.positive_definite

    def forward(self, x: ArrayInput) -> Array:
        return linalg.outer_square(super().forward(x))

    def inverse(self, y: ArrayInput) -> Array:
        return super().inverse(jnp.linalg.cholesky(as_float(y)))

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        size, rows, columns = self._positions(x)
        powers = as_float((rows == columns) * (size + 1 - rows))
        return (as_float(x) * powers).sum(-1) + size * special.LOG_2


def _log_cosh(x: Array) -> Array:
    return special.softplus(2 * x) - x - special.LOG_2


class CorrCholesky(_Triangular):
    """Maps a vector to the lower Cholesky factor of a correlation matrix.

    It takes tanh(x) as the partial correlations (Lewandowski, Kurowicka and Joe, 2009).

    >>> from ppl.distributions import bijectors
    >>> bijectors.CorrCholesky().forward_shape((3,))
    (3, 3)
    """

    codomain = constraints.corr_cholesky
    _offset = -1

    def forward(self, x: ArrayInput) -> Array:
        matrix = self._to_matrix(x)
        # Each entry takes the fraction tanh(x) of the remaining length of its row, and leaves the
        # fraction 1 / cosh(x).
        log_left = _pad(-jnp.cumsum(_log_cosh(matrix[..., :-1]), -1), 1, 0)
        return (jnp.tanh(matrix) + jnp.eye(matrix.shape[-1])) * jnp.exp(log_left)

    def inverse(self, y: ArrayInput) -> Array:
        y = as_float(y)
        after = _pad(jnp.cumsum(y[..., :0:-1] ** 2, -1)[..., ::-1], 0, 1)
        return jnp.arcsinh(self._to_vector(y) / jnp.sqrt(self._to_vector(after)))

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        _, rows, columns = self._positions(x)
        return -(_log_cosh(as_float(x)) * as_float(rows - columns + 1)).sum(-1)


class Circular(Bijector):
    """Maps a point of the plane to its angle, so that a sampler can cross ±π freely.

    The radius is an auxiliary variable. `log_det_jacobian` includes a log-normal density for it,
    which integrates to 1 and so does not change the distribution of the angle. The angle is
    measured around (-1, 0), so that the origin maps to the angle 0.
    """

    domain = constraints.real_vector
    codomain = constraints.circular
    _LOG_RADIUS_SD = 0.2

    def forward(self, x: ArrayInput) -> Array:
        x = as_float(x)
        return jnp.arctan2(x[..., 1], x[..., 0] + 1)

    def inverse(self, y: ArrayInput) -> Array:
        y = as_float(y)
        return jnp.stack([jnp.cos(y) - 1, jnp.sin(y)], -1)

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        x, sd = as_float(x), self._LOG_RADIUS_SD
        log_radius = 0.5 * jnp.log((x[..., 0] + 1) ** 2 + x[..., 1] ** 2)
        return -0.5 * (log_radius / sd) ** 2 - 2 * log_radius - math.log(sd) - special.LOG_SQRT_2PI

    def forward_shape(self, shape: Shape) -> Shape:
        return tuple(shape[:-1])

    def inverse_shape(self, shape: Shape) -> Shape:
        return (*shape, 2)
