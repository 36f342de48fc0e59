"""Normal and t distributions of vectors."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.distributions import bijectors, constraints, linalg, special, student
from ppl.distributions.arrays import (
    ArrayInput,
    ShapeInput,
    append_axes,
    as_array,
    as_float,
    broadcast,
    floats,
    is_concrete,
    sum_last,
)
from ppl.distributions.base import Distribution
from ppl.distributions.normal import NORMAL_ENTROPY
from ppl.distributions.pytree import derived
from ppl.errors import ModelError
from ppl.runtime.types import AnyArray, Shape


def square_size(owner: Distribution, name: str) -> int:
    """Return the number of rows of a matrix parameter, after checking that it is square."""
    shape = vars(owner)[name].shape
    if shape[-1] != shape[-2]:
        raise ModelError(f"{type(owner).__name__}'s {name} must be square, but has shape {shape}.")
    return shape[-1]


class _Elliptical(Distribution):
    """A distribution of vectors with a centre, `loc`, and a covariance or scale matrix."""

    support = constraints.real_vector
    reparameterised = True
    allows_partial = True
    loc: AnyArray

    def _set_up(self, loc: ArrayInput, **parameters: Any) -> None:
        """Store the parameters. A scalar `loc` becomes a vector of length 1, which broadcasts."""
        loc = self._read("centre", loc)
        super().__init__(loc=loc if loc.ndim else loc[None], **parameters)

    def _set_size(self, size: int, source: str) -> None:
        """Set the event shape from the parameter named `source`, and check `loc` against it."""
        if self.loc.shape[-1] not in (1, size):
            raise ModelError(
                f"{type(self).__name__}'s loc has shape {self.loc.shape}, but its {source} of "
                f"shape {vars(self)[source].shape} is for vectors of {size}."
            )
        self.event_shape = (size,)

    def _offset(self, value: ArrayInput) -> Array:
        return as_float(value) - as_float(self.loc)

    @property
    def mean(self) -> Array:
        return self._per_entry(self.loc)


def _marginal_form(factor: Array, offset: Array, present: AnyArray) -> tuple[Array, Array, Array]:
    """Return the terms of the marginal normal density of the present entries.

    Args:
        factor: The lower Cholesky factor of the covariance of all the entries.
        offset: The value minus the mean.
        present: A mask that is False at the missing entries.

    Returns:
        With Σ the covariance of the present entries: their squared Mahalanobis distance, half of
        log det Σ, and Σ⁻¹ times their offset.
    """
    covariance, pattern_index = linalg.outer_square(factor), None
    if factor.ndim == 2 and is_concrete(present) and np.ndim(present) > 1:
        # Rows with the same entries missing share a factorisation.
        rows = np.asarray(present).reshape(-1, factor.shape[-1])
        patterns, pattern_index = np.unique(rows, axis=0, return_inverse=True)
        factors = lax.linalg.cholesky(linalg.restrict(covariance, patterns))
        factor = (
            factors[0] if len(patterns) == 1 else factors[pattern_index.reshape(present.shape[:-1])]
        )
    else:
        factor = lax.linalg.cholesky(linalg.restrict(covariance, present))
    whitened = linalg.solve_lower(factor, jnp.where(present, offset, 0))
    weights = linalg.solve_lower(factor, whitened, transpose=True)
    return (whitened**2).sum(-1), linalg.log_diagonal_sum(factor), weights


def _conditional_mean(factor: Array, offset: Array, present: AnyArray) -> Array:
    """Return the mean of a centred normal vector, given its present entries."""
    return linalg.matvec(linalg.outer_square(factor), _marginal_form(factor, offset, present)[2])


def _count_present(present: AnyArray) -> Array:
    return as_float(as_array(present).sum(-1))


class MultivariateNormal(_Elliptical):
    """The multivariate normal distribution.

    Args:
        loc: The mean vector, or one number for all its entries.
        covariance_matrix: The covariance, which must be symmetric and positive definite.
        precision_matrix: The inverse of the covariance.
        scale_tril: The lower Cholesky factor of the covariance, with a positive diagonal. Give
            exactly one of these three.

    >>> from ppl import distributions as dist
    >>> dist.MultivariateNormal(0, [[4, 1], [1, 1]]).variance.round(3).tolist()
    [4.0, 1.0]
    """

    arg_constraints = {
        "loc": constraints.real_vector,
        "covariance_matrix": constraints.positive_definite,
        "precision_matrix": constraints.positive_definite,
        "scale_tril": constraints.lower_cholesky,
    }

    def __init__(
        self,
        loc: ArrayInput = 0.0,
        covariance_matrix: ArrayInput | None = None,
        precision_matrix: ArrayInput | None = None,
        scale_tril: ArrayInput | None = None,
    ) -> None:
        given = self._one_of(
            covariance_matrix=covariance_matrix,
            precision_matrix=precision_matrix,
            scale_tril=scale_tril,
        )
        self._set_up(loc, **given)
        (name,) = given
        self._set_size(square_size(self, name), name)

    @derived
    def scale_tril(self) -> AnyArray:
        if "precision_matrix" in vars(self):
            return linalg.factor_of_inverse(as_float(self.precision_matrix))
        return linalg.cholesky(as_float(self.covariance_matrix))

    @derived
    def covariance_matrix(self) -> AnyArray:
        return linalg.outer_square(self._factor)

    @derived
    def precision_matrix(self) -> AnyArray:
        return linalg.outer_square(linalg.inverse_lower(self._factor).mT)

    @property
    def _factor(self) -> Array:
        """The lower Cholesky factor of the covariance, or NaN if the parameter is invalid."""
        factor = as_float(self.scale_tril)
        return linalg.checked_factor(factor) if "scale_tril" in vars(self) else factor

    def draw(self, key: Array, shape: Shape) -> Array:
        noise = jax.random.normal(key, shape + self.event_shape)
        return as_float(self.loc) + linalg.matvec(self._factor, noise)

    def log_density(self, value: AnyArray) -> Array:
        offset = self._offset(value)
        if "precision_matrix" in vars(self):
            precision = as_float(self.precision_matrix)
            distance = (offset * linalg.matvec(precision, offset)).sum(-1)
            half_log_det = -linalg.log_diagonal_sum(linalg.cholesky(precision))
        else:
            factor = self._factor
            distance = (linalg.solve_lower(factor, offset) ** 2).sum(-1)
            half_log_det = linalg.log_diagonal_sum(factor)
        return -0.5 * distance - (half_log_det + self.event_shape[0] * special.LOG_SQRT_2PI)

    def partial_log_density(self, value: AnyArray, present: AnyArray) -> Array:
        distance, half_log_det, _ = _marginal_form(self._factor, self._offset(value), present)
        return self._per_event(
            -0.5 * distance - half_log_det - _count_present(present) * special.LOG_SQRT_2PI
        )

    def complete(self, key: Array, value: AnyArray, present: AnyArray) -> Array:
        # Matheron's rule: take an unconditional draw, and correct it by regressing on its residuals
        # at the present entries.
        value, unconditional = as_float(value), self._draw_like(key, value)
        return jnp.where(
            present,
            value,
            unconditional + _conditional_mean(self._factor, value - unconditional, present),
        )

    @property
    def variance(self) -> Array:
        return self._per_entry((self._factor**2).sum(-1))

    def entropy(self) -> Array:
        half_log_det = linalg.log_diagonal_sum(self._factor)
        return self._per_event(half_log_det + self.event_shape[0] * NORMAL_ENTROPY)


class LowRankMultivariateNormal(_Elliptical):
    """A normal vector with covariance `cov_factor @ cov_factor.T + diag(cov_diag)`.

    Its cost is linear in the length of the vector.

    Args:
        loc: The mean vector, or one number for all its entries.
        cov_factor: The factor loadings, a matrix of shape (length, rank).
        cov_diag: Each entry's own variance, a vector of positive numbers.

    Raises:
        ModelError: If the three parameters are for vectors of different lengths.

    >>> from ppl import distributions as dist
    >>> dist.LowRankMultivariateNormal(0, [[1], [2]], [1, 1]).variance.tolist()
    [2.0, 5.0]
    """

    arg_constraints = {
        "loc": constraints.real_vector,
        "cov_factor": constraints.real_matrix,
        "cov_diag": constraints.positive_vector,
    }
    cov_factor: AnyArray
    cov_diag: AnyArray

    def __init__(self, loc: ArrayInput, cov_factor: ArrayInput, cov_diag: ArrayInput) -> None:
        self._set_up(loc, cov_factor=cov_factor, cov_diag=cov_diag)
        self._set_size(self.cov_factor.shape[-2], "cov_factor")
        if self.cov_diag.shape[-1:] != self.event_shape:
            raise ModelError(
                f"LowRankMultivariateNormal's cov_diag has shape {self.cov_diag.shape}, but its "
                f"cov_factor of shape {self.cov_factor.shape} needs one entry for each row."
            )

    @property
    def covariance_matrix(self) -> Array:
        """The full covariance matrix."""
        factor, diagonal = floats(self.cov_factor, self.cov_diag)
        return linalg.outer_square(factor) + diagonal[..., None] * jnp.eye(self.event_shape[0])

    @property
    def scale_tril(self) -> Array:
        """The lower Cholesky factor of the full covariance matrix."""
        return linalg.cholesky(self.covariance_matrix)

    @property
    def precision_matrix(self) -> Array:
        """The inverse of the full covariance matrix."""
        return linalg.outer_square(linalg.inverse_lower(self.scale_tril).mT)

    def _woodbury(
        self, offset: Array, present: AnyArray | bool = True
    ) -> tuple[Array, Array, Array]:
        """Return the terms of the density of the present entries, by Woodbury's identity.

        Returns:
            The squared Mahalanobis distance, half of log det Σ, and the conditional mean of the
            latent factors.
        """
        factor, diagonal = floats(self.cov_factor, self.cov_diag)
        weight = jnp.where(present, 1 / diagonal, 0)
        inner = linalg.matmul(factor.mT * weight[..., None, :], factor)
        root = lax.linalg.cholesky(inner + jnp.eye(factor.shape[-1]))
        whitened = linalg.solve_lower(root, linalg.matvec(factor.mT, weight * offset))
        scores = linalg.solve_lower(root, whitened, transpose=True)
        # The distance is a sum of squares. The textbook formula is a difference, which would cancel
        # if the diagonal were small.
        residual = offset - linalg.matvec(factor, scores)
        distance = (weight * residual**2).sum(-1) + (scores**2).sum(-1)
        log_diagonal = jnp.where(present, jnp.log(diagonal), 0).sum(-1)
        return distance, linalg.log_diagonal_sum(root) + 0.5 * log_diagonal, scores

    def draw(self, key: Array, shape: Shape) -> Array:
        loc, factor, diagonal = floats(self.loc, self.cov_factor, self.cov_diag)
        size, rank = factor.shape[-2:]
        own, shared = jnp.split(jax.random.normal(key, (*shape, size + rank)), [size], -1)
        return loc + linalg.matvec(factor, shared) + jnp.sqrt(diagonal) * own

    def log_density(self, value: AnyArray) -> Array:
        distance, half_log_det, _ = self._woodbury(self._offset(value))
        return -0.5 * distance - (half_log_det + self.event_shape[0] * special.LOG_SQRT_2PI)

    def partial_log_density(self, value: AnyArray, present: AnyArray) -> Array:
        distance, half_log_det, _ = self._woodbury(self._offset(value), present)
        return self._per_event(
            -0.5 * distance - half_log_det - _count_present(present) * special.LOG_SQRT_2PI
        )

    def complete(self, key: Array, value: AnyArray, present: AnyArray) -> Array:
        value, unconditional = as_float(value), self._draw_like(key, value)
        _, _, scores = self._woodbury(value - unconditional, present)
        return jnp.where(
            present, value, unconditional + linalg.matvec(as_float(self.cov_factor), scores)
        )

    @property
    def variance(self) -> Array:
        factor, diagonal = floats(self.cov_factor, self.cov_diag)
        return self._per_entry((factor**2).sum(-1) + special.if_positive(diagonal))

    def entropy(self) -> Array:
        _, half_log_det, _ = self._woodbury(jnp.zeros(self.event_shape))
        return self._per_event(half_log_det + self.event_shape[0] * NORMAL_ENTROPY)


class MultivariateStudentT(_Elliptical):
    """The multivariate Student's t distribution, with scale matrix `scale_tril @ scale_tril.T`.

    Args:
        df: The degrees of freedom, which must be positive. Fewer give heavier tails.
        loc: The centre, as a vector or as one number for all its entries.
        scale_tril: The lower Cholesky factor of the scale matrix, with a positive diagonal. It must
            be given.

    >>> from ppl import distributions as dist
    >>> dist.MultivariateStudentT(4, 0, [[1, 0], [1, 1]]).variance.tolist()
    [2.0, 4.0]
    """

    arg_constraints = {
        "df": constraints.positive,
        "loc": constraints.real_vector,
        "scale_tril": constraints.lower_cholesky,
    }
    df: AnyArray
    scale_tril: AnyArray

    def __init__(
        self, df: ArrayInput, loc: ArrayInput = 0.0, scale_tril: ArrayInput | None = None
    ) -> None:
        self._set_up(loc, df=df, scale_tril=scale_tril)
        self._set_size(square_size(self, "scale_tril"), "scale_tril")

    @property
    def _factor(self) -> Array:
        return linalg.checked_factor(as_float(self.scale_tril))

    def _noise(self, key: Array, shape: Shape) -> Array:
        return linalg.matvec(self._factor, jax.random.normal(key, shape + self.event_shape))

    def draw(self, key: Array, shape: Shape) -> Array:
        noise_key, multiplier_key = jax.random.split(key)
        multiplier = student.draw_student_multiplier(multiplier_key, as_float(self.df), shape)
        return as_float(self.loc) + multiplier[..., None] * self._noise(noise_key, shape)

    def _log_density(self, distance: Array, half_log_det: Array, size: Array | int) -> Array:
        """Return the log density of `size` entries, from their squared Mahalanobis distance."""
        df = as_float(self.df)
        normaliser = student.log_student_normaliser(df, size) - half_log_det
        return -0.5 * (df + size) * jnp.log1p(distance / df) + normaliser

    def log_density(self, value: AnyArray) -> Array:
        factor = self._factor
        distance = (linalg.solve_lower(factor, self._offset(value)) ** 2).sum(-1)
        return self._log_density(distance, linalg.log_diagonal_sum(factor), self.event_shape[0])

    def partial_log_density(self, value: AnyArray, present: AnyArray) -> Array:
        distance, half_log_det, _ = _marginal_form(self._factor, self._offset(value), present)
        return self._per_event(self._log_density(distance, half_log_det, _count_present(present)))

    def complete(self, key: Array, value: AnyArray, present: AnyArray) -> Array:
        noise_key, multiplier_key = jax.random.split(key)
        offset, df = broadcast(self._offset(value), self.shape()), as_float(self.df)
        distance, _, _ = _marginal_form(self._factor, offset, present)
        # Given the present entries, the multiplier has more degrees of freedom and a new scale.
        conditional_df = df + _count_present(present)
        multiplier = student.draw_student_multiplier(multiplier_key, conditional_df, distance.shape)
        multiplier *= jnp.sqrt((df + distance) / conditional_df)
        unconditional = multiplier[..., None] * self._noise(noise_key, distance.shape)
        filled = (
            as_float(self.loc)
            + unconditional
            + _conditional_mean(self._factor, offset - unconditional, present)
        )
        return jnp.where(present, as_float(value), filled)

    @property
    def mean(self) -> Array:
        df, loc = floats(self.df, self.loc)
        return self._per_entry(special.nan_unless(df[..., None] > 1, loc))

    @property
    def variance(self) -> Array:
        inflation = student.student_variance(as_float(self.df))[..., None]
        return self._per_entry(inflation * (self._factor**2).sum(-1))

    def entropy(self) -> Array:
        standard = student.student_entropy(as_float(self.df), self.event_shape[0])
        return self._per_event(standard + linalg.log_diagonal_sum(self._factor))


class ZeroSumNormal(Distribution):
    """Independent Normal(0, scale) entries, given that they sum to zero along each event axis.

    Args:
        scale: The standard deviation before that constraint, which must be positive. The entries'
            own standard deviation is smaller.
        event_shape: The shape of one draw. It needs at least one axis.

    Raises:
        ModelError: If `event_shape` has no axes, or an empty one.

    >>> from ppl import distributions as dist
    >>> dist.ZeroSumNormal(1.0, (4,)).variance.tolist()
    [0.75, 0.75, 0.75, 0.75]
    """

    arg_constraints = {"scale": constraints.positive}
    reparameterised = True
    scale: AnyArray

    def __init__(self, scale: ArrayInput, event_shape: ShapeInput) -> None:
        super().__init__(event_shape=event_shape, scale=scale)
        if not self.event_shape or 0 in self.event_shape:
            raise ModelError(f"ZeroSumNormal needs an axis to sum along, but got {event_shape}.")

    @property
    def support(self) -> constraints.Constraint:
        return constraints.zero_sum(self.event_dim)

    @property
    def _free_dimension(self) -> int:
        """The dimension of the subspace of arrays that sum to zero."""
        return math.prod(size - 1 for size in self.event_shape)

    @property
    def _entry_scale(self) -> Array:
        return append_axes(special.if_positive(as_float(self.scale)), self.event_dim)

    def draw(self, key: Array, shape: Shape) -> Array:
        embed = bijectors.ZeroSum(self.event_dim)
        noise = jax.random.normal(key, embed.inverse_shape(shape + self.event_shape))
        return self._entry_scale * embed(noise)

    def log_density(self, value: AnyArray) -> Array:
        value, scale = floats(value, self.scale)
        normaliser = self._free_dimension * (jnp.log(scale) + special.LOG_SQRT_2PI)
        return -0.5 * sum_last(value**2, self.event_dim) / scale**2 - normaliser

    @property
    def mean(self) -> Array:
        return self._per_entry(0.0)

    @property
    def variance(self) -> Array:
        return self._per_entry(
            self._entry_scale**2 * self._free_dimension / math.prod(self.event_shape)
        )

    def entropy(self) -> Array:
        return self._per_event(
            self._free_dimension * (jnp.log(as_float(self.scale)) + NORMAL_ENTROPY)
        )
