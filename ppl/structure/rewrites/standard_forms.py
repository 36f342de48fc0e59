"""Priors of scalar effects, in a coordinate z that is nearly standard normal for any parameters.

Many effects pin down the parameters of their prior far more tightly than the data do, so a sampler
can change those only slowly. That holds for a shape, such as the degrees of freedom, just as for a
scale. In z the prior hardly depends on either.

Each map only approximates the prior's quantile function, but the density of z is exact.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl import distributions as dist
from ppl.distributions.arrays import as_float
from ppl.distributions.bijectors import biject_to
from ppl.distributions.special import LOG_2, if_positive
from ppl.distributions.subclasses import family_of
from ppl.runtime.types import AnyArray
from ppl.structure.graphs.graph import Numbers

# The quantiles of a t with fewer degrees of freedom grow so fast that a likelihood would be a wall
# in z. So its map assumes about this many.
_LEAST_DF = 2.5


class Stretched(NamedTuple):
    """A point of the map that turns z into t, an effect with a location of 0 and a scale of 1."""

    z: Numbers
    t: Numbers
    slope: Numbers  # dt / dz


IDENTITY = Stretched(0.0, 0.0, 1.0)


class NormalForm:
    """An effect whose unconstrained value is `loc + scale * t`. With a normal prior, t is z."""

    is_linear = True

    def __init__(self, prior: Any) -> None:
        self.loc, self.scale = as_float(prior.loc), as_float(prior.scale)

    def at(self, z: Array) -> Stretched:
        return Stretched(z, z, 1.0)

    def tangent(self, t: Array) -> Stretched:
        """A point whose tangent is the map's own near `t`."""
        return IDENTITY

    def log_density(self, t: Array) -> Array:
        return dist.Normal(0, 1).log_density(t)

    def constrained(self, value: Array) -> Array:
        return value


class _LogNormalForm(NormalForm):
    def constrained(self, value: Array) -> Array:
        return jnp.exp(value)


class _LogisticForm(NormalForm):
    _SD = math.pi / math.sqrt(3)

    def __init__(self, prior: dist.Logistic) -> None:
        super().__init__(prior)
        self.scale = self._SD * self.scale

    def log_density(self, t: Array) -> Array:
        return dist.Logistic(0, 1 / self._SD).log_density(t)


class _LaplaceForm(NormalForm):
    """|t| = y + y² / 2, with y proportional to |z|. Its Jacobian cancels the density's kink."""

    is_linear, _SLOPE = False, math.sqrt(2 / math.pi)

    def at(self, z: Array) -> Stretched:
        y = self._SLOPE * jnp.abs(z)
        return Stretched(z, self._SLOPE * z * (1 + y / 2), self._SLOPE * (1 + y))

    def log_density(self, t: Array) -> Array:
        return -jnp.abs(t) - LOG_2

    def tangent(self, t: Array) -> Stretched:
        root = jnp.sqrt(1 + 2 * jnp.abs(t))
        # A slope with a kink would pass it on to the density, so this one is rounded off near 0.
        slope = self._SLOPE * jnp.sqrt(1 + 2 * jnp.sqrt(t * t + 0.25))
        return Stretched(2 * t / (self._SLOPE * (1 + root)), t, slope)


class _StudentForm(NormalForm):
    """log(1 + t² / df) is proportional to z² (Wallace, 1959)."""

    is_linear = False

    def __init__(self, prior: dist.StudentT | dist.Cauchy) -> None:
        super().__init__(prior)
        self.df = as_float(prior.df if isinstance(prior, dist.StudentT) else 1.0)
        self._map_df = jnp.sqrt(jnp.hypot(self.df**2, _LEAST_DF**2))

    def at(self, z: Array) -> Stretched:
        return _student_at(z, self._map_df)

    def tangent(self, t: Array) -> Stretched:
        return _student_tangent(t, self._map_df)

    def log_density(self, t: Array) -> Array:
        return dist.StudentT(self.df, 0, 1).log_density(t)


def _central_slope(df: Array) -> Array:
    return 1 + 2 / (8 * df + 1)


@jax.jit
def _student_at(z: Array, df: Array) -> Stretched:
    central = _central_slope(df)
    # The rounding error that is added here changes nothing, except that it avoids 0 / 0.
    exponent = z * z * (central**2 / df) + jnp.finfo(z.dtype).eps
    excess = jnp.expm1(exponent)
    ratio = jnp.sqrt(excess / exponent)
    return Stretched(z, central * z * ratio, central * (1 + excess) / ratio)


@jax.jit
def _student_tangent(t: Array, df: Array) -> Stretched:
    central, excess = _central_slope(df), t * t * (1 / df) + jnp.finfo(t.dtype).eps
    ratio = jnp.sqrt(jnp.log1p(excess) / excess)
    return Stretched(t * ratio * (1 / central), t, central * (1 + excess) * ratio)


class _MomentForm(NormalForm):
    """The logarithm or the logit of an effect, standardised by its mean and its sd."""

    def __init__(self, prior: Any) -> None:
        self.prior, self.bijector = prior, biject_to(prior.support)
        if family_of(prior) is dist.Beta:
            above, first = _log_gamma_moments(prior.concentration1)
            below, second = _log_gamma_moments(prior.concentration0)
            self.loc, self.scale = above - below, jnp.sqrt(first + second)
            return
        mean, variance = _log_gamma_moments(prior.concentration)
        sign = -1 if family_of(prior) is dist.InverseGamma else 1
        self.loc, self.scale = sign * (mean - jnp.log(as_float(prior.rate))), jnp.sqrt(variance)

    def log_density(self, t: Array) -> Array:
        value = self.loc + self.scale * t
        log_jacobian = self.bijector.log_det_jacobian(value) + jnp.log(self.scale)
        return self.prior.log_density(self.bijector(value)) + log_jacobian

    def constrained(self, value: Array) -> Array:
        return self.bijector(value)


def _log_gamma_moments(concentration: AnyArray) -> tuple[Array, Array]:
    """Nearly the mean and the variance of the logarithm of a gamma variable with a rate of 1."""
    positive = if_positive(as_float(concentration))
    return jnp.log(positive + 0.5) - 1 / positive, 1 / (positive + 0.5) + 1 / positive**2


# Each family's form, and the parameters that set the spread of its unconstrained values.
_FAMILIES: dict[type, tuple[type[NormalForm], list[str]]] = {
    dist.Normal: (NormalForm, ["scale"]),
    dist.LogNormal: (_LogNormalForm, ["scale"]),
    dist.Logistic: (_LogisticForm, ["scale"]),
    dist.Laplace: (_LaplaceForm, ["scale"]),
    dist.Cauchy: (_StudentForm, ["scale"]),
    dist.StudentT: (_StudentForm, ["scale", "df"]),
    dist.Gamma: (_MomentForm, ["concentration"]),
    dist.InverseGamma: (_MomentForm, ["concentration"]),
    dist.Beta: (_MomentForm, ["concentration1", "concentration0"]),
}


def spread_parameters(prior: dist.Distribution) -> list[AnyArray]:
    """The scale and the shapes of a scalar prior. The list is empty if its family has no form."""
    _, names = _FAMILIES.get(family_of(prior), (None, []))
    return [getattr(prior, name) for name in names]


def is_stretched(family: type) -> bool:
    return family in _FAMILIES and not _FAMILIES[family][0].is_linear


def standard_form(prior: dist.Distribution) -> NormalForm:
    return _FAMILIES[family_of(prior)][0](prior)
