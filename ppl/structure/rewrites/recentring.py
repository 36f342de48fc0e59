"""Partial non-centring, which removes a hierarchy's funnel however much data each group has.

Take an effect a with prior Normal(m, t), whose likelihood is roughly exp(h a - I a² / 2). Given m
and t it is roughly normal with precision 1/t² + I, and we sample it standardised by that normal.
With I = 0 this is the non-centred form, and for large I it is the centred one (Papaspiliopoulos,
Roberts & Sköld, 2007).

The code calls the pair (I, h) the `evidence`. It affects only efficiency: any value gives the
correct posterior.
"""

from collections.abc import Callable, Collection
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

_SCALAR_FAMILIES = (
    *(dist.Normal, dist.LogNormal, dist.StudentT),
    *(dist.Cauchy, dist.Laplace, dist.Logistic),
)
LONGEST_VECTOR = 4  # of a multivariate normal, whose entries are unrolled
_NOISE = 1e-4  # Curvatures below this are treated as finite-difference noise.


class Standardised(NamedTuple):
    """Quantities derived from an effect's sampling coordinates `x`.

    `width` and `narrowing` hold a Jacobian matrix for each event, which is 1 × 1 for a scalar.
    """

    value: Any  # in the model's own unconstrained coordinates
    z: Any  # the effect standardised by its prior's location and scale
    width: Any  # d value / dx
    narrowing: Any  # dz / dx
    log_width: Any  # the log determinant of `width`

    def _inverse(self) -> np.ndarray:
        """Return the inverse of `width`, with 0 where that is not finite."""
        width = np.nan_to_num(self.width, posinf=0, neginf=0)
        return np.linalg.pinv(width) if width.shape[-1] > 1 else np.where(width > 0, 1 / width, 0)

    def shift(self, value: np.ndarray) -> np.ndarray:
        """Return the change in `x` that moves the effect to `value`."""
        change = (value - self.value).reshape(*self.width.shape[:-1], 1)
        return np.ravel(self._inverse() @ change)

    def evidence(self, slope: np.ndarray, curvature: np.ndarray) -> np.ndarray:
        """Estimate the evidence (I, h) by removing the prior's part from measured derivatives.

        `slope` is the gradient of the log density in `x`, and `curvature` is minus each event's
        Hessian.
        """
        value, z, slope = (x.reshape(*curvature.shape[:-1], 1) for x in (self.value, self.z, slope))
        own = (curvature + curvature.mT) / 2 - self.narrowing.mT @ self.narrowing
        amounts, axes = np.linalg.eigh(np.nan_to_num(own, posinf=0, neginf=0))
        axes = axes * (amounts > _NOISE)[..., None, :]
        inverse = self._inverse()
        roots = (axes * np.sqrt(np.abs(amounts))[..., None, :]).mT @ inverse
        pull = inverse.mT @ axes @ axes.mT @ (slope + self.narrowing.mT @ z)
        rows = np.concatenate([roots, (pull + roots.mT @ roots @ value).mT], axis=-2)
        return np.moveaxis(rows, -2, 0).reshape(-1, *self.value.shape)


def no_evidence(shape: tuple[int, ...], is_vector: bool) -> np.ndarray:
    """Return the evidence I = 0 and h = 0, which gives the non-centred form.

    Evidence is stored as the rows of a square root R of I = RᵀR, followed by h.
    """
    return np.zeros((shape[-1] + 1 if is_vector else 2, *shape))


def evidence_name(site: str) -> str:
    return f"the evidence on {site}"


def prior_name(site: str) -> str:
    return f"the prior of {site}"


def map_name(site: str) -> str:
    return f"the coordinates of {site}"


def elementwise(distribution: Any) -> Any:
    """The distribution inside any `.independent(n)`."""
    is_wrapped = family_of(distribution) is dist.Independent
    return elementwise(distribution.base) if is_wrapped else distribution


def scale_of(site: Site) -> Any:
    """The scale of a latent's prior, or None if the site cannot be recentred."""
    prior = elementwise(site.distribution)
    if site.mask is not None or site.scale is not None:
        return None
    if family_of(prior) is dist.MultivariateNormal and prior.event_shape[0] <= LONGEST_VECTOR:
        return prior.scale_tril
    return prior.scale if family_of(prior) in _SCALAR_FAMILIES else None


class Recentre(Handler):
    """Reparameterises the named sites. Those in `with_evidence` read their evidence as a param."""

    def __init__(
        self, model: Callable[..., Any], names: Collection[str], with_evidence: Collection[str]
    ) -> None:
        super().__init__(model)
        self.names, self.with_evidence = names, with_evidence

    def handle(self, request: Site, forward: Forward) -> Site:
        name = request.name
        if request.kind != "sample" or name not in self.names:
            return forward(request)
        prior, shape = elementwise(request.distribution), request.distribution.shape()
        site = forward(request.replace(distribution=dist.Flat(shape=shape)))
        evidence = None
        if name in self.with_evidence:
            nothing = no_evidence(shape, bool(prior.event_shape))
            evidence = forward(Site(evidence_name(name), "param", init=nothing)).value
        standardise = _standardise_vector if prior.event_shape else _standardise
        entries, log_narrowing = standardise(site.value, prior, evidence)
        terms = jnp.sum(_standard(prior).log_density(entries.z)) + log_narrowing
        forward(Site(prior_name(name), "factor", value=terms, line=request.line))
        forward(Site(map_name(name), "deterministic", value=entries))
        is_log = family_of(prior) is dist.LogNormal
        return site.replace(value=jnp.exp(entries.value) if is_log else entries.value)


def _standard(prior: Any) -> dist.Distribution:
    if family_of(prior) is dist.StudentT:
        return dist.StudentT(prior.df, 0, 1)
    is_normal = family_of(prior) in (dist.LogNormal, dist.MultivariateNormal)
    return dist.Normal(0, 1) if is_normal else family_of(prior)(0, 1)


def _standardise(x: Any, prior: Any, evidence: Any) -> tuple[Standardised, Any]:
    """Map coordinates `x` to a scalar effect. Also return the log determinant of dz / dx."""
    loc, scale = as_float(prior.loc), as_float(prior.scale)
    z, narrowing = x, jnp.ones(x.shape, x.dtype)
    if evidence is not None:
        information, pull = evidence[0] ** 2, evidence[1]
        narrowing = jax.lax.rsqrt(1 + information * scale**2)
        z = narrowing * (x + scale * narrowing * (pull - information * loc))
    # The prior has no density at a scale that is not positive, so give NaN there.
    z, width = jnp.where(scale > 0, z, np.nan), scale * narrowing
    matrices = width[..., None, None], narrowing[..., None, None]
    return Standardised(loc + scale * z, z, *matrices, jnp.log(width)), jnp.log(narrowing).sum()


def _standardise_vector(x: Any, prior: Any, evidence: Any) -> tuple[Standardised, Any]:
    """Like `_standardise`, for vectors. With prior factor L, z has precision 1 + Lᵀ I L."""
    size, zero = x.shape[-1], jnp.zeros(x.shape[:-1], x.dtype)
    entries, lower = range(size), prior._factor
    loc = jnp.unstack(jnp.broadcast_to(as_float(prior.loc), x.shape), axis=-1)
    rows = [[lower[..., i, j] for j in entries] for i in entries]
    columns, units = (
        list(zip(*rows, strict=True)),
        [[zero + one for one in u] for u in np.eye(size)],
    )
    factor, shifted = [unit[: i + 1] for i, unit in enumerate(units)], jnp.unstack(x, axis=-1)
    if evidence is not None:
        *roots, pull = (jnp.unstack(row, axis=-1) for row in evidence)
        seen = [[small_linalg.dot(root, column) for root in roots] for column in columns]
        factor = small_linalg.cholesky(
            [[small_linalg.dot(seen[i], seen[j]) + (i == j) for j in range(i + 1)] for i in entries]
        )
        at_loc = [small_linalg.dot(root, loc) for root in roots]
        slope = [
            small_linalg.dot(columns[i], pull) - small_linalg.dot(seen[i], at_loc) for i in entries
        ]
        shifted = tuple(map(jnp.add, shifted, small_linalg.solve_lower(factor, slope)))
    z = small_linalg.solve_upper(factor, list(shifted))
    value = [mean + small_linalg.dot(row, z) for mean, row in zip(loc, rows, strict=True)]
    narrowing = jnp.stack(
        [jnp.stack(small_linalg.solve_upper(factor, unit), -1) for unit in units], -1
    )
    log_width = sum(jnp.log(rows[i][i] / factor[i][i]) for i in entries)
    matrices = lower @ narrowing, narrowing
    found = Standardised(jnp.stack(value, -1), jnp.stack(z, -1), *matrices, log_width)
    return found, -small_linalg.log_diagonal(factor)
