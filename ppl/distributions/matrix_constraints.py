"""Sets of square matrices."""

import numpy as np

from ppl.distributions.arrays import ArrayInput, to_common_backend
from ppl.distributions.constraint import Constraint, broadcast_like
from ppl.distributions.special import SUM_TOLERANCE
from ppl.runtime.types import AnyArray


class _SquareMatrix(Constraint):
    event_dim = 2

    def feasible_like(self, value: ArrayInput) -> AnyArray:
        return broadcast_like(np, np.eye(np.shape(value)[-1]), value)


class LowerCholesky(_SquareMatrix):
    """Cholesky factors of covariance matrices."""

    def check(self, value: ArrayInput) -> AnyArray:
        xp, value = to_common_backend(value)
        triangular = (xp.isfinite(value) & (xp.tril(value) == value)).all((-2, -1))
        return triangular & (xp.diagonal(value, 0, -2, -1) > 0).all(-1)

    def __str__(self) -> str:
        return "lower triangular with a positive diagonal"


class CorrCholesky(LowerCholesky):
    """Cholesky factors of correlation matrices."""

    bounds = (-1, 1)

    def check(self, value: ArrayInput) -> AnyArray:
        _, value = to_common_backend(value)
        return super().check(value) & (abs((value**2).sum(-1) - 1) <= SUM_TOLERANCE).all(-1)

    def __str__(self) -> str:
        return "the Cholesky factor of a correlation matrix"


class PositiveDefinite(_SquareMatrix):
    """Symmetric, positive definite matrices, such as covariances."""

    def check(self, value: ArrayInput) -> AnyArray:
        xp, value = to_common_backend(value)
        diagonal = xp.diagonal(value, 0, -2, -1)
        usable = xp.isfinite(value).all((-2, -1)) & (diagonal > 0).all(-1)
        value = xp.where(usable[..., None, None], value, np.eye(value.shape[-1], dtype=np.float32))
        # Rescale to a unit diagonal, so that the tolerance does not depend on the variables' units.
        scale = xp.sqrt(xp.diagonal(value, 0, -2, -1))
        value = value / scale[..., None] / scale[..., None, :]
        symmetric = (abs(value - value.mT) <= 10 * SUM_TOLERANCE).all((-2, -1))
        if xp is np:
            return usable & symmetric & (np.linalg.eigvalsh(value) > 0).all(-1)
        return usable & symmetric & xp.isfinite(xp.linalg.cholesky(value)).all((-2, -1))

    def __str__(self) -> str:
        return "symmetric and positive definite"
