"""Partial non-centring, which removes a hierarchy's funnel however much data each group has.

Take an effect a with prior Normal(m, t), whose likelihood is roughly exp(h a - I a² / 2). Given m
and t it is roughly normal with precision 1/t² + I, and we sample it standardised by that normal.
With I = 0 this is the non-centred form, and for large I it is the centred one (Papaspiliopoulos,
Roberts & Sköld, 2007).

The same holds for a group's vector of effects, with matrices in place of t and I (Tan, 2021). A
prior that is not normal is first made nearly so (see `standard_forms`).

The pair (I, h) is the approximate `likelihood`. It affects only efficiency: any value gives the
correct posterior.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl import distributions as dist
from ppl.distributions.arrays import as_float
from ppl.distributions.special import if_positive
from ppl.distributions.subclasses import family_of
from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.runtime.types import AnyArray, Model, Shape
from ppl.structure.graphs.graph import Numbers
from ppl.structure.rewrites.standard_forms import (
    IDENTITY,
    NormalForm,
    Stretched,
    spread_parameters,
    standard_form,
)

LONGEST_VECTOR = 6  # of a group's effects, whose Cholesky factor is unrolled
_NOISE = 1e-4  # Curvatures below this are treated as finite-difference noise.


@dataclass(frozen=True)
class Grouping:
    """How a site's entries fall into groups. Without an `axis`, each is a group of its own."""

    shape: Shape
    axis: int | None = None  # the axis that runs over the effects of one group

    @property
    def size(self) -> int:
        """The number of effects in a group."""
        return 1 if self.axis is None else self.shape[self.axis]

    @property
    def count(self) -> int:
        """The number of groups."""
        return math.prod(self.shape) // self.size

    @property
    def positions(self) -> np.ndarray:
        """Each effect's position in the flattened site, with a row for each group."""
        return self.table(np.arange(self.size * self.count).reshape(self.shape)).T

    def table(self, array: Numbers) -> Numbers:
        """Lay out an array like the site's as (effects, groups), so that work vectorises."""
        if self.axis is not None:
            array = array.transpose(self._order(self.axis))
        return array.reshape(self.size, self.count)

    def site(self, table: Numbers) -> Numbers:
        """Invert `table`."""
        if self.axis is None:
            return table.reshape(self.shape)
        order = self._order(self.axis)
        return table.reshape([self.shape[axis] for axis in order]).transpose(np.argsort(order))

    def _order(self, first: int) -> list[int]:
        return [first, *(axis for axis in range(len(self.shape)) if axis != first)]

    def flat_likelihood(self) -> np.ndarray:
        """Return the likelihood with I = 0 and h = 0, which gives the non-centred form.

        A likelihood is stored as the rows of a square root R of I = RᵀR, followed by h.
        """
        row = self.shape if self.axis is None else (self.size, self.count)
        return np.zeros((self.size + 1, *row))


class Likelihood(NamedTuple):
    """The approximate likelihood of a site's values. Groups run along the last axis."""

    roots: Numbers  # R, with I = RᵀR, of shape (effects, effects, groups)
    linear: Numbers  # h, of shape (1, effects, groups)

    @classmethod
    def of(cls, rows: AnyArray, grouping: Grouping) -> "Likelihood":
        """Split a likelihood that is stored like `Grouping.flat_likelihood`."""
        table = rows.reshape(-1, grouping.size, grouping.count)
        return cls(table[:-1], table[-1:])

    def around(self, centre: AnyArray) -> "Likelihood":
        """The likelihood of the values less `centre`, which has the shape (effects, groups)."""
        at_centre = (self.roots * centre).sum(1, keepdims=True)
        return self._replace(linear=self.linear - (self.roots * at_centre).sum(0))

    def times(self, factor: AnyArray) -> "Likelihood":
        """The likelihood of what `factor` multiplies to give the values.

        It has the shape (effects, effects, groups), or (effects, groups) if it is diagonal.
        """
        return Likelihood(*(x * factor if factor.ndim == 2 else _product(x, factor) for x in self))


class Standardised(NamedTuple):
    """Quantities derived from a site's sampling coordinates `x`.

    The first axis of each array runs over the groups. The Jacobian matrices of scalars are 1 × 1.
    """

    value: Numbers  # in the model's own unconstrained coordinates
    z: Numbers  # the effects standardised by their prior
    width: Numbers  # d value / dx
    z_jacobian: Numbers  # dz / dx
    log_width: Numbers  # the log determinant of `width`
    reach: Numbers  # the change in z over which `width` roughly holds
    # The value and the width if the effects were linear in z, as their normal approximation has it.
    tangent_value: Numbers
    tangent_width: Numbers

    def widened(self, log_factor: AnyArray) -> "Standardised":
        """The same scalar effects, with derivatives in coordinates that a factor multiplies."""
        factor = jnp.exp(log_factor)
        return self._replace(
            width=self.width * factor,
            tangent_width=self.tangent_width * factor,
            z_jacobian=self.z_jacobian * factor,
            log_width=self.log_width + log_factor,
        )

    def shift(self, value: np.ndarray) -> np.ndarray:
        """Return a step of Newton's method for the `x` that gives `value`."""
        step = inverse(self.width) @ (value - self.value)[..., None]
        excess = np.abs(self.z_jacobian @ step).max(1) / self.reach
        return step[..., 0] / np.maximum(excess, 1)

    def evidence(self, gradient: np.ndarray, curvature: np.ndarray) -> np.ndarray:
        """Estimate the likelihood (I, h) by removing the prior's part from measured derivatives.

        `gradient` is the gradient of the log density in `x`, and `curvature` is minus each group's
        Hessian. The result has the shape (groups, rows, effects).
        """
        value, z, gradient = (x[..., None] for x in (self.tangent_value, self.z, gradient))
        own = (curvature + curvature.mT) / 2 - self.z_jacobian.mT @ self.z_jacobian
        eigenvalues, axes = np.linalg.eigh(np.nan_to_num(own, posinf=0, neginf=0))
        axes = axes * (eigenvalues > _NOISE)[..., None, :]
        per_value = inverse(self.tangent_width)
        roots = (axes * np.sqrt(np.abs(eigenvalues))[..., None, :]).mT @ per_value
        linear = per_value.mT @ axes @ axes.mT @ (gradient + self.z_jacobian.mT @ z)
        return np.concatenate([roots, (linear + roots.mT @ roots @ value).mT], axis=-2)


def inverse(matrices: np.ndarray) -> np.ndarray:
    """Return the inverse of each matrix, with 0 where that is not finite."""
    matrices = np.nan_to_num(matrices, posinf=0, neginf=0)
    if matrices.shape[-1] > 1:
        return np.linalg.pinv(matrices)
    return np.nan_to_num(1 / matrices, posinf=0, neginf=0)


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


def spreads_of(site: Site) -> list[AnyArray]:
    """The scale and the shapes of a latent's prior. There are none if it cannot be recentred."""
    prior = elementwise(site.distribution)
    if site.mask is not None or site.scale is not None:
        return []
    if family_of(prior) is dist.MultivariateNormal and prior.event_shape[0] <= LONGEST_VECTOR:
        return [prior.scale_tril]
    return spread_parameters(prior)


class Recentre(Handler):
    """Reparameterises some sites. Those in `with_likelihood` read (I, h) from a param."""

    def __init__(
        self, model: Model, groupings: Mapping[str, Grouping], with_likelihood: Collection[str]
    ) -> None:
        super().__init__(model)
        self.groupings, self.with_likelihood = groupings, with_likelihood

    def handle(self, request: Site, forward: Forward) -> Site:
        name = request.name
        if request.kind != "sample" or name not in self.groupings:
            return forward(request)
        prior, grouping = elementwise(request.distribution), self.groupings[name]
        site = forward(request.replace(distribution=dist.Flat(shape=grouping.shape)))
        likelihood = None
        if name in self.with_likelihood:
            flat = Likelihood.of(grouping.flat_likelihood(), grouping)
            likelihood = forward(Site(likelihood_name(name), "param", init=flat)).value
        standardise = _standardise_scalars if grouping.axis is None else _standardise_vectors
        value, entries, log_density = standardise(site.value, prior, grouping, likelihood)
        forward(Site(prior_name(name), "factor", value=log_density, line=request.line))
        forward(Site(map_name(name), "deterministic", value=entries))
        return site.replace(value=value)


def _standardise_scalars(
    x: jax.Array, prior: dist.Distribution, grouping: Grouping, likelihood: Likelihood | None
) -> tuple[jax.Array, Standardised, jax.Array]:
    """Return the site's value at `x`, what else derives from `x`, and the prior's log density."""
    form = standard_form(prior)
    z, z_jacobian, tangent = x, jnp.ones(x.shape, x.dtype), IDENTITY
    if likelihood is not None:
        root, linear = (part.reshape(x.shape) for part in likelihood)
        mean, z_jacobian, tangent = _scalar_posterior(form, root**2, linear)
        z = mean + z_jacobian * x
    # The prior has no density at a scale that is not positive, so give NaN there.
    z = jnp.where(form.scale > 0, z, np.nan)
    point = form.at(z)

    def value_and_width(t: Numbers, slope: Numbers) -> tuple[jax.Array, jax.Array]:
        width = form.scale * slope * z_jacobian
        return (form.loc + form.scale * t).reshape(-1, 1), width.reshape(-1, 1, 1)

    value, width = value_and_width(point.t, point.slope)
    entries = Standardised(
        *(value, z.reshape(-1, 1), width, z_jacobian.reshape(-1, 1, 1), jnp.log(width).ravel()),
        as_float(np.inf if form.is_linear else 1.0),
        *value_and_width(tangent.t + tangent.slope * (z - tangent.z), tangent.slope),
    )
    own = form.constrained(value.reshape(grouping.shape))
    return own, entries, jnp.sum(form.log_density(point.t) + jnp.log(point.slope * z_jacobian))


def _scalar_posterior(
    form: NormalForm, information: jax.Array, linear: jax.Array
) -> tuple[jax.Array, jax.Array, Stretched]:
    """The mean and the sd of z under the approximate likelihood, and the tangent that they assume.

    If the effect is not linear in z, it is linearised where a normal prior would put it.
    """
    gradient = form.scale * (linear - information * form.loc)
    information = information * form.scale**2
    z, t, slope = tangent = form.tangent(gradient / (1 + information))
    variance = 1 / (1 + information * slope**2)
    return z + variance * (slope * (gradient - information * t) - z), jnp.sqrt(variance), tangent


def _standardise_vectors(
    x: jax.Array, prior: Any, grouping: Grouping, likelihood: Likelihood | None
) -> tuple[jax.Array, Standardised, jax.Array]:
    """Like `_standardise_scalars`, for a normal or multivariate normal prior."""
    loc, size = grouping.table(jnp.broadcast_to(as_float(prior.loc), x.shape)), grouping.size
    if not prior.event_shape:
        scale = if_positive(as_float(prior.scale))
        factor = grouping.table(jnp.broadcast_to(scale, x.shape))
    elif (lower := prior._factor).ndim == 2:
        factor = lower[..., None]
    else:
        lower = jnp.broadcast_to(lower, (*x.shape, size)).reshape(-1, size, size)
        factor = jnp.moveaxis(lower, 0, -1)
    value, entries, log_density = _map_vectors(grouping.table(x), loc, factor, likelihood)
    return grouping.site(value), entries, log_density


@jax.jit
def _map_vectors(
    x: jax.Array, loc: jax.Array, factor: jax.Array, likelihood: Likelihood | None
) -> tuple[jax.Array, Standardised, jax.Array]:
    """With the prior's factor L, z has the precision 1 + Lᵀ I L. Groups run along the last axis.

    `factor` is as in `Likelihood.times`.
    """
    identity = np.eye(len(x))[..., None]
    z, z_jacobian = x, jnp.broadcast_to(identity, (len(x), *x.shape)).astype(x.dtype)
    if likelihood is not None:
        roots, linear = likelihood.around(loc).times(factor)
        z_jacobian = _covariance_factor(z_jacobian + _product(roots.swapaxes(0, 1), roots))
        z = (z_jacobian * (_product(linear, z_jacobian) + x)).sum(1)
    if factor.ndim == 2:
        value, width = loc + factor * z, factor[:, None] * z_jacobian
    else:
        value, width = loc + (factor * z).sum(1), _product(factor, z_jacobian)
    log_width, log_z_jacobian = (jnp.log((a * identity).sum(0)).sum(0) for a in (width, z_jacobian))
    width, z_jacobian = jnp.moveaxis(width, -1, 0), jnp.moveaxis(z_jacobian, -1, 0)
    reach = as_float(np.inf)
    entries = Standardised(value.T, z.T, width, z_jacobian, log_width, reach, value.T, width)
    return value, entries, dist.Normal(0, 1).log_density(z).sum() + log_z_jacobian.sum()


def _product(left: jax.Array, right: AnyArray) -> jax.Array:
    """The product of each group's matrices."""
    return (left[:, :, None] * right).sum(1)


@jax.custom_jvp
def _covariance_factor(precision: jax.Array) -> jax.Array:
    """The lower Cholesky factor of the inverse of each group's matrix, by Gauss-Jordan elimination.

    With this factor, effects with much data stay where they are when the prior's factor changes.
    """
    size = len(precision)
    identity = jnp.broadcast_to(np.eye(size)[..., None], precision.shape)
    table = jnp.concatenate([precision, identity.astype(precision.dtype)], 1)
    for i in reversed(range(1, size)):
        above = (np.arange(size) < i).astype(table.dtype)[:, None, None]
        table -= above * table[:, i, None] / table[i, i] * table[i]
    pivots = (table[:, :size] * identity).sum(1)
    return table[:, size:].swapaxes(0, 1) * jnp.sqrt(pivots) / pivots


@_covariance_factor.defjvp
def _covariance_factor_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # This has far fewer operations to compile than the derivative of the elimination.
    factor, size = _covariance_factor(*primals), len(primals[0])
    whitened = _product(factor.swapaxes(0, 1), _product(tangents[0], factor))
    lower_half = (np.tri(size) - np.eye(size) / 2)[..., None].astype(factor.dtype)
    return factor, -_product(factor, lower_half * whitened)
