"""Distributions of covariance and correlation matrices."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.distributions import constraints, linalg, samplers, special
from ppl.distributions.arrays import ArrayInput, as_float, as_shape, float_dtype
from ppl.distributions.base import Distribution
from ppl.distributions.batched import Parameters
from ppl.distributions.multivariate import square_size
from ppl.distributions.pytree import derived
from ppl.errors import ModelError
from ppl.runtime.types import AnyArray, Shape


def _bartlett(key: Array, dfs: Array, shape: Shape, floor: float) -> Array:
    """Draw the triangular factors of Bartlett's decomposition.

    The entries below the diagonal are standard normal, and those on it are chi variables with `dfs`
    degrees of freedom. To keep the matrix invertible, a diagonal entry is at least `floor` times
    the sum of the other absolute values in its row.
    """
    size = dfs.shape[-1]
    chi_key, normal_key = jax.random.split(key)
    log_squares = samplers.log_gamma_draw(chi_key, dfs / 2, (*shape, size)) + special.LOG_2
    below = jnp.tril(jax.random.normal(normal_key, (*shape, size, size)), -1)
    chi = jnp.maximum(jnp.exp(0.5 * log_squares), floor * (floor + jnp.abs(below).sum(-1)))
    return below + chi[..., None] * jnp.eye(size)


class LKJCholesky(Distribution):
    """The LKJ distribution over the lower Cholesky factors of correlation matrices.

    The matrix R has a density proportional to det(R) ** (concentration - 1) (Lewandowski, Kurowicka
    and Joe, 2009).

    Args:
        dimension: The number of rows of the matrix, at least 1.
        concentration: A positive number. With 1 all correlation matrices are equally likely, and
            larger values favour weaker correlations.

    Raises:
        ModelError: If `dimension` is not a positive integer.

    >>> from ppl import distributions as dist
    >>> dist.LKJCholesky(3, concentration=2).event_shape
    (3, 3)
    """

    arg_constraints = {"concentration": constraints.positive}
    support = constraints.corr_cholesky
    reparameterised = True
    concentration: AnyArray

    def __init__(self, dimension: int, concentration: ArrayInput = 1.0) -> None:
        super().__init__(event_shape=as_shape(dimension) * 2, concentration=concentration)
        if self.event_dim != 2 or dimension < 1:
            raise ModelError(f"LKJCholesky's dimension must be 1 or more, but is {dimension}.")

    @property
    def dimension(self) -> int:
        """The number of rows of the matrix."""
        return self.event_shape[0]

    @property
    def _beta_parameters(self) -> tuple[Array, Array]:
        """The two parameters of the beta distribution of each row's squared diagonal entry.

        Each row is a unit vector, so the other entries share the rest of its squared length
        equally.
        """
        rows = np.arange(self.dimension)
        concentration = special.if_positive(as_float(self.concentration))[..., None]
        return concentration + as_float((self.dimension - 1 - rows) / 2), as_float(rows / 2)

    def draw(self, key: Array, shape: Shape) -> Array:
        rows = _bartlett(
            key, 2 * self._beta_parameters[0], shape, float(np.finfo(float_dtype()).tiny) ** 0.25
        )
        return rows / jnp.linalg.norm(rows, axis=-1, keepdims=True)

    def _log_normaliser(self) -> Array:
        alpha, beta = self._beta_parameters
        return (special.log_gamma_ratio(alpha, beta) - beta * special.LOG_PI).sum(-1)

    def log_density(self, value: AnyArray) -> Array:
        powers = 2 * self._beta_parameters[0] - 2
        log_diagonal = jnp.log(linalg.diagonal(as_float(value)))
        return (powers * log_diagonal)[..., 1:].sum(-1) + self._log_normaliser()

    @property
    def mean(self) -> Array:
        alpha, beta = self._beta_parameters
        logs = special.log_gamma_ratio(alpha, 0.5) - special.log_gamma_ratio(alpha + beta, 0.5)
        return self._per_entry(jnp.exp(logs)[..., None] * jnp.eye(self.dimension))

    @property
    def variance(self) -> Array:
        alpha, beta = (x[..., None] for x in self._beta_parameters)
        squares = alpha * jnp.eye(self.dimension) + 0.5 * jnp.tri(self.dimension, k=-1)
        return squares / (alpha + beta) - self.mean**2

    def entropy(self) -> Array:
        alpha, beta = self._beta_parameters
        expected = ((alpha - 1) * (lax.digamma(alpha) - lax.digamma(alpha + beta))).sum(-1)
        return self._per_event(-expected - self._log_normaliser())


class _WishartFamily(Distribution):
    """What the Wishart and inverse Wishart distributions share."""

    arg_constraints = {
        "concentration": constraints.positive,
        "scale_matrix": constraints.positive_definite,
        "rate_matrix": constraints.positive_definite,
        "scale_tril": constraints.lower_cholesky,
    }
    support = constraints.positive_definite
    reparameterised = True
    concentration: AnyArray

    def __init__(
        self,
        concentration: ArrayInput,
        scale_matrix: ArrayInput | None = None,
        rate_matrix: ArrayInput | None = None,
        scale_tril: ArrayInput | None = None,
    ) -> None:
        given = self._one_of(
            scale_matrix=scale_matrix, rate_matrix=rate_matrix, scale_tril=scale_tril
        )
        super().__init__(concentration=concentration, **given)
        self.event_shape = (square_size(self, *given),) * 2

    def parameters(self) -> Parameters:
        for name, value, constraint in super().parameters():
            is_df = name == "concentration"
            yield name, value, constraints.greater_than(self._size - 1) if is_df else constraint

    @derived
    def scale_tril(self) -> AnyArray:
        if "rate_matrix" in vars(self):
            return linalg.factor_of_inverse(as_float(self.rate_matrix))
        return linalg.cholesky(as_float(self.scale_matrix))

    @derived
    def scale_matrix(self) -> AnyArray:
        return linalg.outer_square(self._factor)

    @derived
    def rate_matrix(self) -> AnyArray:
        return linalg.outer_square(linalg.inverse_lower(self._factor).mT)

    @property
    def _factor(self) -> Array:
        """The lower Cholesky factor of the scale matrix, or NaN if the parameter is invalid."""
        factor = as_float(self.scale_tril)
        return linalg.checked_factor(factor) if "scale_tril" in vars(self) else factor

    @property
    def _size(self) -> int:
        return self.event_shape[0]

    @property
    def _df(self) -> Array:
        df = as_float(self.concentration)
        return special.nan_unless(df > self._size - 1, df)

    def _draw_standard_factor(self, key: Array, shape: Shape) -> Array:
        """Draw the Cholesky factor of a Wishart matrix with the identity scale."""
        # With a smaller diagonal, the product of the factor and its transpose would round to a
        # singular matrix.
        floor = 4 * float(np.finfo(float_dtype()).eps) ** 0.5
        return _bartlett(key, self._df[..., None] - jnp.arange(self._size), shape, floor)

    def _log_normaliser(self) -> Array:
        """Return the log normalising constant of a Wishart distribution with the identity scale."""
        half = self._df / 2
        return -half * self._size * special.LOG_2 - special.log_multivariate_gamma(half, self._size)

    def _standard_log_det(self) -> Array:
        """Return E log det W, where W is Wishart with the identity scale."""
        halves = (self._df[..., None] - jnp.arange(self._size)) / 2
        return (lax.digamma(halves) + special.LOG_2).sum(-1)

    def _log_standard_density(self, root: Array) -> Array:
        """Return the log density at root rootᵀ of a Wishart with the identity scale.

        It sums the densities of the entries in Bartlett's decomposition, which avoids cancellation
        at huge degrees of freedom.
        """
        squares = linalg.diagonal(root) ** 2
        halves = (self._df[..., None] - jnp.arange(self._size)) / 2
        chi = special.log_gamma_density(squares, halves, as_float(0.5))
        jacobian = jnp.log(squares) * as_float(np.arange(self._size)[::-1] / 2)
        below = -0.5 * (jnp.tril(root, -1) ** 2).sum((-2, -1))
        return (chi - jacobian).sum(-1) + below - math.comb(self._size, 2) * special.LOG_SQRT_2PI


def _log_det(matrix: Array) -> Array:
    return 2 * linalg.log_diagonal_sum(lax.linalg.cholesky(matrix))


def _diagonal_products(matrix: Array) -> Array:
    diagonal = linalg.diagonal(matrix)
    return diagonal[..., None] * diagonal[..., None, :]


class Wishart(_WishartFamily):
    """The Wishart distribution over positive definite matrices.

    It is that of the scatter matrix of `concentration` normal vectors whose mean is zero and whose
    covariance is `scale_matrix`.

    Args:
        concentration: The degrees of freedom, which must exceed the number of rows minus 1.
        scale_matrix: The scale matrix, which must be symmetric and positive definite.
        rate_matrix: The inverse of the scale matrix.
        scale_tril: The lower Cholesky factor of the scale matrix. Give exactly one of these three.

    >>> from ppl import distributions as dist
    >>> dist.Wishart(3, [[1, 0], [0, 2]]).mean.tolist()
    [[3.0, 0.0], [0.0, 6.0]]
    """

    def draw(self, key: Array, shape: Shape) -> Array:
        standard = self._draw_standard_factor(key, shape)
        return linalg.outer_square(linalg.matmul(self._factor, standard))

    def log_density(self, value: AnyArray) -> Array:
        value, df, factor = as_float(value), self._df, self._factor
        log_det_scale = 2 * linalg.log_diagonal_sum(factor)
        if special.is_large(self.concentration, if_traced=False):
            root = linalg.solve_lower_matrix(factor, lax.linalg.cholesky(value))
            return self._log_standard_density(root) - (self._size + 1) / 2 * log_det_scale
        trace = (as_float(self.rate_matrix) * value).sum((-2, -1))
        normaliser = self._log_normaliser() - df / 2 * log_det_scale
        return (df - self._size - 1) / 2 * _log_det(value) - trace / 2 + normaliser

    @property
    def mean(self) -> Array:
        return self._per_entry(self._df[..., None, None] * as_float(self.scale_matrix))

    @property
    def variance(self) -> Array:
        scale = as_float(self.scale_matrix)
        return self._per_entry(self._df[..., None, None] * (scale**2 + _diagonal_products(scale)))

    def entropy(self) -> Array:
        df, size = self._df, self._size
        standard = (df * size - (df - size - 1) * self._standard_log_det()) / 2
        log_jacobian = (size + 1) * linalg.log_diagonal_sum(self._factor)
        return self._per_event(standard - self._log_normaliser() + log_jacobian)


class InverseWishart(_WishartFamily):
    """The inverse Wishart distribution, which is the conjugate prior of a covariance matrix.

    It is that of the inverse of a Wishart matrix whose scale is the inverse of `scale_matrix`.

    Args:
        concentration: The degrees of freedom, which must exceed the number of rows minus 1.
        scale_matrix: The scale matrix, which must be symmetric and positive definite.
        rate_matrix: The inverse of the scale matrix.
        scale_tril: The lower Cholesky factor of the scale matrix. Give exactly one of these three.

    >>> from ppl import distributions as dist
    >>> dist.InverseWishart(5, [[2, 0], [0, 4]]).mean.tolist()
    [[1.0, 0.0], [0.0, 2.0]]
    """

    def draw(self, key: Array, shape: Shape) -> Array:
        standard = self._draw_standard_factor(key, shape)
        return linalg.outer_square(linalg.solve_lower_matrix(standard, self._factor.mT).mT)

    def log_density(self, value: AnyArray) -> Array:
        df, factor, size = self._df, self._factor, self._size
        root = lax.linalg.cholesky(as_float(value))
        log_det, log_det_scale = (2 * linalg.log_diagonal_sum(f) for f in (root, factor))
        whitened = linalg.solve_lower_matrix(root, factor)
        if special.is_large(self.concentration, if_traced=False):
            return self._log_standard_density(whitened) + (size + 1) * (log_det_scale / 2 - log_det)
        normaliser = self._log_normaliser() + df / 2 * log_det_scale
        return -(df + size + 1) / 2 * log_det - (whitened**2).sum((-2, -1)) / 2 + normaliser

    @property
    def mean(self) -> Array:
        excess = self._df[..., None, None] - self._size - 1
        return self._per_entry(as_float(self.scale_matrix) / special.if_positive(excess))

    @property
    def variance(self) -> Array:
        scale, excess = as_float(self.scale_matrix), self._df[..., None, None] - self._size
        numerator = (excess + 1) * scale**2 + (excess - 1) * _diagonal_products(scale)
        return self._per_entry(
            numerator / (excess * (excess - 1) ** 2 * special.if_positive(excess - 3))
        )

    def entropy(self) -> Array:
        df, size = self._df, self._size
        standard = (df * size - (df + size + 1) * self._standard_log_det()) / 2
        log_jacobian = (size + 1) * linalg.log_diagonal_sum(self._factor)
        return self._per_event(standard - self._log_normaliser() + log_jacobian)
