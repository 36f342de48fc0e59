"""The density of each entry of an event given the others, for leave-one-out validation."""

import math

import jax.numpy as jnp
from jax import Array, lax

from ppl.distributions import linalg, special
from ppl.distributions.arrays import as_float, floats
from ppl.distributions.autoregressive import Autoregressive
from ppl.distributions.base import Distribution, Independent
from ppl.distributions.markov import MarkovChain
from ppl.distributions.multivariate import (
    LowRankMultivariateNormal,
    MultivariateNormal,
    MultivariateStudentT,
)
from ppl.distributions.nesting import parts_of
from ppl.distributions.processes import GaussianProcess
from ppl.distributions.student import StudentT
from ppl.distributions.subclasses import has_family
from ppl.distributions.transformed import Transformed
from ppl.runtime.types import AnyArray

_Elliptical = (
    GaussianProcess | MultivariateNormal | LowRankMultivariateNormal | MultivariateStudentT
)
# The largest event that is handled without a formula, since each entry then costs a whole density.
_MAX_ENTRIES = 256


def row_log_densities(
    distribution: Distribution, value: AnyArray, present: AnyArray | None
) -> Array | None:
    """Return a log density for each row of data, where the rows are the entries of an event.

    That is so for a Gaussian process, and for any site that is a single event. Each row's density
    is conditional on the other rows, except in a Markov chain, where it is conditional on the
    previous one.

    Args:
        distribution: The distribution of an observed site.
        value: The observed value.
        present: A mask that is False at missing entries, or None if there are none.

    Returns:
        The log densities. None means that whole events serve as the rows, either because the site
        has many events or because the conditional densities are not available.
    """
    is_single = math.prod(distribution.batch_shape) == 1
    if not distribution.event_shape or not (is_single or _is_process(distribution)):
        return None
    if has_family(distribution, Independent):
        return _of_independent(distribution.base, value, present)
    return _given_the_others(distribution, value, present)


def _is_process(distribution: Distribution) -> bool:
    while isinstance(distribution, Independent | Transformed):
        distribution = distribution.base
    return isinstance(distribution, GaussianProcess)


def _of_independent(base: Distribution, value: AnyArray, present: AnyArray | None) -> Array:
    terms = row_log_densities(base, value, present)
    if terms is not None:
        return terms
    return base.log_density(value) if present is None else base.partial_log_density(value, present)


def _given_the_others(
    distribution: Distribution, value: AnyArray, present: AnyArray | None
) -> Array | None:
    """Return the conditional log density of each entry, or None if it is not available."""
    if has_family(distribution, Independent):
        distribution = distribution.base
    if (
        has_family(distribution, GaussianProcess)
        or has_family(distribution, MultivariateNormal)
        or has_family(distribution, LowRankMultivariateNormal)
    ):
        weights, precisions, _ = _precision_form(distribution, value, present)
        return (jnp.log(precisions) - weights**2 / precisions) / 2 - special.LOG_SQRT_2PI
    if has_family(distribution, MultivariateStudentT):
        return _of_student(distribution, value, present)
    if has_family(distribution, MarkovChain) or has_family(distribution, Autoregressive):
        return distribution.step_log_densities(value)  # each given those before it, as in a `scan`
    if not distribution.allows_partial or parts_of(distribution, MarkovChain):
        return None
    if not distribution.event_shape:
        return distribution.log_density(value)
    if has_family(distribution, Transformed):
        x = distribution._inverse(value)
        terms = _given_the_others(distribution.base, x, present)
        return None if terms is None else terms - distribution.bijector.log_det_jacobian(x)
    return _from_marginals(distribution, value, present)


def _precision_form(
    distribution: _Elliptical, value: AnyArray, present: AnyArray | None
) -> tuple[Array, Array, Array]:
    """Return the three quantities that give every conditional of a normal or t vector at once.

    The formulas are those of Bürkner, Gabry and Vehtari (2021).

    Returns:
        Σ⁻¹ (x - loc), the diagonal of Σ⁻¹, and the squared Mahalanobis distance of x.
    """
    offset = distribution._offset(value)
    offset = offset if present is None else jnp.where(present, offset, 0)
    if isinstance(distribution, LowRankMultivariateNormal):
        weights, precisions = _low_rank_form(distribution, offset, present)
    else:
        root = linalg.inverse_lower(_cholesky_factor(distribution, present))
        weights, precisions = linalg.matvec(root.mT, linalg.matvec(root, offset)), (root**2).sum(-2)
    return weights, precisions, (weights * offset).sum(-1, keepdims=True)


def _cholesky_factor(
    distribution: GaussianProcess | MultivariateNormal | MultivariateStudentT,
    present: AnyArray | None,
) -> Array:
    """Return the Cholesky factor of Σ, in which missing rows are those of the identity."""
    if isinstance(distribution, GaussianProcess):
        return distribution._factor(present)
    factor = distribution._factor
    if present is None:
        return factor
    return lax.linalg.cholesky(linalg.restrict(linalg.outer_square(factor), present))


def _low_rank_form(
    distribution: LowRankMultivariateNormal, offset: Array, present: AnyArray | None
) -> tuple[Array, Array]:
    """Return Σ⁻¹ offset and the diagonal of Σ⁻¹ by Woodbury's identity, without forming Σ."""
    factor, diagonal = floats(distribution.cov_factor, distribution.cov_diag)
    scaled = factor * jnp.where(True if present is None else present, 1 / diagonal, 0)[..., None]
    root = lax.linalg.cholesky(linalg.matmul(factor.mT, scaled) + jnp.eye(factor.shape[-1]))
    whitened = linalg.matmul(scaled, linalg.inverse_lower(root).mT)
    weights = offset / diagonal - linalg.matvec(whitened, linalg.matvec(whitened.mT, offset))
    return weights, 1 / diagonal - (whitened**2).sum(-1)


def _of_student(
    distribution: MultivariateStudentT, value: AnyArray, present: AnyArray | None
) -> Array:
    """Return the conditional log densities of a t vector, each of which is a univariate t."""
    weights, precisions, distance = _precision_form(distribution, value, present)
    count = distribution.event_shape[0] if present is None else present.sum(-1, keepdims=True)
    df = as_float(distribution.df)[..., None]
    distance_of_others = jnp.maximum(distance - weights**2 / precisions, 0)
    scale = jnp.sqrt((df + distance_of_others) / (df + count - 1) / precisions)
    return StudentT(df + count - 1, 0.0, scale).log_density(weights / precisions)


def _from_marginals(
    distribution: Distribution, value: AnyArray, present: AnyArray | None
) -> Array | None:
    """Return each conditional as the joint density divided by the marginal of the others."""
    shape = distribution.shape()
    if math.prod(shape) > _MAX_ENTRIES or math.prod(distribution.batch_shape) > 1:
        return None
    present = jnp.broadcast_to(True if present is None else present, shape)
    positions = jnp.arange(math.prod(shape))

    def without(position: Array | int) -> Array:
        others = present & (positions.reshape(shape) != position)
        return distribution.partial_log_density(value, others).sum()

    return (without(-1) - lax.map(without, positions)).reshape(shape)
