"""Partial non-centring, which removes a hierarchy's funnel however much data each group has.

Take an effect a with prior Normal(m, t), whose likelihood is roughly exp(h a - I a² / 2). Given m
and t it is roughly normal with precision 1/t² + I, and we sample it standardised by that normal.
With I = 0 this is the non-centred form, and for large I it is the centred one (Papaspiliopoulos,
Roberts & Sköld, 2007).

The pair (I, h) is the approximate `likelihood`. It affects only efficiency: any value gives the
correct posterior.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl import distributions as dist
from ppl.distributions.arrays import as_float
from ppl.distributions.subclasses import family_of
from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.numerics import small_linalg
from ppl.runtime.types import AnyArray, Model
from ppl.structure.graphs.graph import Numbers

_SCALAR_FAMILIES = (
    *(dist.Normal, dist.LogNormal, dist.StudentT),
    *(dist.Cauchy, dist.Laplace, dist.Logistic),
)
LONGEST_VECTOR = 4  # of a multivariate normal, whose entries are unrolled
_NOISE = 1e-4  # Curvatures below this are treated as finite-difference noise.


class Standardised(NamedTuple):
    """Quantities derived from an effect's sampling coordinates `x`.

    `width` and `z_jacobian` hold a Jacobian matrix for each event, which is 1 × 1 for a scalar.
    """

    value: Numbers  # in the model's own unconstrained coordinates
    z: Numbers  # the effect standardised by its prior's location and scale
    width: Numbers  # d value / dx
    z_jacobian: Numbers  # dz / dx
    log_width: Numbers  # the log determinant of `width`

    def _inverse(self) -> np.ndarray:
        """Return the inverse of `width`, with 0 where that is not finite."""
        width = np.nan_to_num(self.width, posinf=0, neginf=0)
        return np.linalg.pinv(width) if width.shape[-1] > 1 else np.where(width > 0, 1 / width, 0)

    def shift(self, value: np.ndarray) -> np.ndarray:
        """Return the change in `x` that moves the effect to `value`."""
        change = (value - self.value).reshape(*self.width.shape[:-1], 1)
        return np.ravel(self._inverse() @ change)

    def evidence(self, gradient: np.ndarray, curvature: np.ndarray) -> np.ndarray:
        """Estimate the likelihood (I, h) by removing the prior's part from measured derivatives.

        `gradient` is the gradient of the log density in `x`, and `curvature` is minus each event's
        Hessian.
        """
        value, z, gradient = (
            x.reshape(*curvature.shape[:-1], 1) for x in (self.value, self.z, gradient)
        )
        own = (curvature + curvature.mT) / 2 - self.z_jacobian.mT @ self.z_jacobian
        eigenvalues, axes = np.linalg.eigh(np.nan_to_num(own, posinf=0, neginf=0))
        axes = axes * (eigenvalues > _NOISE)[..., None, :]
        inverse = self._inverse()
        roots = (axes * np.sqrt(np.abs(eigenvalues))[..., None, :]).mT @ inverse
        linear = inverse.mT @ axes @ axes.mT @ (gradient + self.z_jacobian.mT @ z)
        rows = np.concatenate([roots, (linear + roots.mT @ roots @ value).mT], axis=-2)
        return np.moveaxis(rows, -2, 0).reshape(-1, *self.value.shape)


def flat_likelihood(shape: tuple[int, ...], is_vector: bool) -> np.ndarray:
    """Return the likelihood with I = 0 and h = 0, which gives the non-centred form.

    A likelihood is stored as the rows of a square root R of I = RᵀR, followed by h.
    """
    return np.zeros((shape[-1] + 1 if is_vector else 2, *shape))


def likelihood_name(site: str) -> str:
    return f"the approximate likelihood of {site}"


def prior_name(site: str) -> str:
    return f"the prior of {site}"


def map_name(site: str) -> str:
    return f"the coordinates of {site}"


def elementwise(distribution: Any) -> Any:
    """The distribution inside any `.independent(n)`."""
    is_wrapped = family_of(distribution) is dist.Independent
    return elementwise(distribution.base) if is_wrapped else distribution


def scale_of(site: Site) -> AnyArray | None:
    """The scale of a latent's prior, or None if the site cannot be recentred."""
    prior = elementwise(site.distribution)
    if site.mask is not None or site.scale is not None:
        return None
    if family_of(prior) is dist.MultivariateNormal and prior.event_shape[0] <= LONGEST_VECTOR:
        return prior.scale_tril
    return prior.scale if family_of(prior) in _SCALAR_FAMILIES else None


class Recentre(Handler):
    """Reparameterises the named sites. Those in `with_likelihood` read (I, h) from a param."""

    def __init__(
        self, model: Model, names: Collection[str], with_likelihood: Collection[str]
    ) -> None:
        super().__init__(model)
        self.names, self.with_likelihood = names, with_likelihood

    def handle(self, request: Site, forward: Forward) -> Site:
        name = request.name
        if request.kind != "sample" or name not in self.names:
            return forward(request)
        prior, shape = elementwise(request.distribution), request.distribution.shape()
        site = forward(request.replace(distribution=dist.Flat(shape=shape)))
        likelihood = None
        if name in self.with_likelihood:
            flat = flat_likelihood(shape, bool(prior.event_shape))
            likelihood = forward(Site(likelihood_name(name), "param", init=flat)).value
        standardise = _standardise_vector if prior.event_shape else _standardise
        entries, log_z_jacobian = standardise(site.value, prior, likelihood)
        terms = jnp.sum(_standard(prior).log_density(entries.z)) + log_z_jacobian
        forward(Site(prior_name(name), "factor", value=terms, line=request.line))
        forward(Site(map_name(name), "deterministic", value=entries))
        is_log = family_of(prior) is dist.LogNormal
        return site.replace(value=jnp.exp(entries.value) if is_log else entries.value)


def _standard(prior: Any) -> dist.Distribution:
    if family_of(prior) is dist.StudentT:
        return dist.StudentT(prior.df, 0, 1)
    is_normal = family_of(prior) in (dist.LogNormal, dist.MultivariateNormal)
    return dist.Normal(0, 1) if is_normal else family_of(prior)(0, 1)


def _standardise(
    x: jax.Array, prior: Any, likelihood: jax.Array | None
) -> tuple[Standardised, jax.Array]:
    """Map coordinates `x` to a scalar effect. Also return the log determinant of dz / dx."""
    loc, scale = as_float(prior.loc), as_float(prior.scale)
    z, z_jacobian = x, jnp.ones(x.shape, x.dtype)
    if likelihood is not None:
        information, linear = likelihood[0] ** 2, likelihood[1]
        z_jacobian = jax.lax.rsqrt(1 + information * scale**2)
        z = z_jacobian * (x + scale * z_jacobian * (linear - information * loc))
    # The prior has no density at a scale that is not positive, so give NaN there.
    z, width = jnp.where(scale > 0, z, np.nan), scale * z_jacobian
    matrices = width[..., None, None], z_jacobian[..., None, None]
    return Standardised(loc + scale * z, z, *matrices, jnp.log(width)), jnp.log(z_jacobian).sum()


def _standardise_vector(
    x: jax.Array, prior: dist.MultivariateNormal, likelihood: jax.Array | None
) -> tuple[Standardised, jax.Array]:
    """Like `_standardise`, for vectors. With prior factor L, z has precision 1 + Lᵀ I L."""
    size, zero = x.shape[-1], jnp.zeros(x.shape[:-1], x.dtype)
    entries, lower = range(size), prior._factor
    loc = jnp.unstack(jnp.broadcast_to(as_float(prior.loc), x.shape), axis=-1)
    rows = [[lower[..., i, j] for j in entries] for i in entries]
    columns = list(zip(*rows, strict=True))
    units = [[zero + one for one in unit] for unit in np.eye(size)]
    factor, shifted = [unit[: i + 1] for i, unit in enumerate(units)], jnp.unstack(x, axis=-1)
    if likelihood is not None:
        *roots, linear = (jnp.unstack(row, axis=-1) for row in likelihood)
        projected = [[small_linalg.dot(root, column) for root in roots] for column in columns]
        factor = small_linalg.cholesky(
            [
                [small_linalg.dot(projected[i], projected[j]) + (i == j) for j in range(i + 1)]
                for i in entries
            ]
        )
        at_loc = [small_linalg.dot(root, loc) for root in roots]
        gradient = [
            small_linalg.dot(columns[i], linear) - small_linalg.dot(projected[i], at_loc)
            for i in entries
        ]
        shifted = tuple(map(jnp.add, shifted, small_linalg.solve_lower(factor, gradient)))
    z = small_linalg.solve_upper(factor, list(shifted))
    value = [mean + small_linalg.dot(row, z) for mean, row in zip(loc, rows, strict=True)]
    z_jacobian = jnp.stack(
        [jnp.stack(small_linalg.solve_upper(factor, unit), -1) for unit in units], -1
    )
    log_width = sum(jnp.log(rows[i][i] / factor[i][i]) for i in entries)
    matrices = lower @ z_jacobian, z_jacobian
    found = Standardised(jnp.stack(value, -1), jnp.stack(z, -1), *matrices, log_width)
    return found, -small_linalg.log_diagonal(factor)
