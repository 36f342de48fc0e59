"""The prior of a latent, restricted to the part of its support that the observations allow.

For example, if y is observed from `Uniform(0, theta)`, then theta must exceed the largest y.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.distributions import constraints, special
from ppl.distributions.arrays import ArrayInput, as_float, floats, to_common_backend
from ppl.distributions.base import Distribution, Independent, Wrapper
from ppl.distributions.batched import Parameters
from ppl.distributions.bijectors import Bijector
from ppl.distributions.bijectors.image import Image
from ppl.distributions.bijectors.scalar import Bounded
from ppl.distributions.constraint import Bound
from ppl.distributions.constraints import Constraint
from ppl.distributions.subclasses import has_family
from ppl.distributions.supports import is_unbounded
from ppl.distributions.tails import log_normal_cdf, normal_quantile
from ppl.distributions.truncated import Truncated
from ppl.errors import ModelError
from ppl.runtime.types import AnyArray, Shape

# On an unbounded side, `_FromEdge` grows exponentially beyond this many spacings from the edge.
_LINEAR_RANGE = 100


class Limits(NamedTuple):
    """The range that the observations allow for each entry of a latent.

    Attributes:
        low: The lower limit, or -inf if there is none.
        high: The upper limit, or inf if there is none.
        spacing: A cautious estimate of the posterior's width, from the gaps between the tightest
            few bounds. It is positive if they are lower bounds, negative if they are upper bounds,
            and 0 if it is unknown.
    """

    low: np.ndarray
    high: np.ndarray
    spacing: np.ndarray


class _FromEdge(Bijector):
    """Maps a standard normal to a density that decays exponentially away from a bound.

    With many observations, that is the posterior of a parameter that bounds them. On the usual log
    scale it is so skewed that a normal approximation would double its standard deviation.

    The map first turns x into a standard exponential variable, t = -log Φ(-x). The distance from
    the bound is then r × expm1(scale × t / r), which is about scale × t while that is small beside
    |r|. On a finite interval r is minus the width, so the distance never exceeds the width. Entries
    whose spacing is unknown use `Bounded` instead.
    """

    def __init__(self, low: Bound, high: Bound, spacing: Bound) -> None:
        self.codomain, self.spacing = constraints.Interval(low, high), spacing

    def _constants(self) -> tuple[Array, ...]:
        """Return a mask of the known spacings, the bound, the direction, the scale and r."""
        low, high, spacing = floats(*self.codomain.bounds, self.spacing)
        known, is_finite = spacing != 0, jnp.isfinite(low) & jnp.isfinite(high)
        edge = jnp.where(known, jnp.where(spacing > 0, low, high), 0)
        width = jnp.where(is_finite, high, 1) - jnp.where(is_finite, low, 0)
        scale = jnp.where(known, jnp.abs(spacing), 1)
        scale = jnp.where(is_finite, jnp.minimum(scale, width), scale)
        r = jnp.where(is_finite, -width, _LINEAR_RANGE * scale)
        return known, edge, jnp.where(spacing < 0, -1, 1), scale, r

    def forward(self, x: ArrayInput) -> Array:
        known, edge, direction, scale, r = self._constants()
        x = as_float(x)
        t = -log_normal_cdf(-jnp.where(known, x, 0))
        value = edge + direction * r * jnp.expm1(scale * t / r)
        return jnp.where(known, value, Bounded(self.codomain)(jnp.where(known, 0, x)))

    def inverse(self, y: ArrayInput) -> Array:
        known, edge, direction, scale, r = self._constants()
        distance = jnp.where(known, direction * (as_float(y) - edge), jnp.abs(r) / 2)
        t = jnp.log1p(distance / r) * r / scale
        x = normal_quantile(special.log1mexp(-t), -t)
        return jnp.where(known, x, Bounded(self.codomain).inverse(y))

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        known, _, _, scale, r = self._constants()
        x = as_float(x)
        known_x = jnp.where(known, x, 0)
        t = -log_normal_cdf(-known_x)
        log_dt_dx = t - known_x**2 / 2 - special.LOG_SQRT_2PI
        if_unknown = Bounded(self.codomain).log_det_jacobian(jnp.where(known, 0, x))
        return jnp.where(known, jnp.log(scale) + scale * t / r + log_dt_dx, if_unknown)


class _Narrowed(constraints.Interval):
    """An interval that engines reach through `_FromEdge`."""

    def __init__(self, low: Bound, high: Bound, spacing: Bound) -> None:
        super().__init__(low, high)
        self.spacing = spacing

    @property
    def bijector(self) -> Bijector:
        return _FromEdge(*self.bounds, self.spacing)


class Restricted(Wrapper):
    """The distribution `base` with a narrower support.

    Its density is not renormalised, so the evidence of the model is unchanged.
    """

    def __init__(self, base: Distribution, limits: Limits) -> None:
        self.base, self.limits = base, limits
        super().__init__(base.batch_shape, base.event_shape)

    @property
    def support(self) -> Constraint:
        base_support = self.base.support
        xp, low, high, lower_limit, upper_limit = to_common_backend(
            *base_support.bounds, self.limits.low, self.limits.high
        )
        ends = xp.maximum(low, lower_limit), xp.minimum(high, upper_limit)
        if isinstance(base_support, constraints.OrderedVector):  # its entries share their limits
            box = constraints.Interval(*(end[..., :1] for end in ends))
            return Image(constraints.ordered_vector, Bounded(box), box)
        if base_support.is_discrete:
            entries: Constraint = constraints.IntegerInterval(*ends)
        else:
            entries = _Narrowed(*ends, self.limits.spacing)
        return constraints.independent(entries, base_support.event_dim)

    def parameters(self) -> Parameters:
        return self.base.parameters()

    def draw(self, key: Array, shape: Shape) -> Array:
        return self.base.expand(shape).sample(key)

    def log_density(self, value: AnyArray) -> Array:
        return self.base.log_density(value)


def truncated(prior: Distribution, limits: Limits) -> Distribution:
    """Return the prior renormalised within the limits, or unchanged if it has no CDF."""
    if has_family(prior, Independent):
        inner = prior.base
        return truncated(inner, limits).independent(prior.event_dim - inner.event_dim)
    low, high = (None if is_unbounded(end) else end for end in limits[:2])
    try:
        within = Truncated(prior, low, high)
        within._log_mass()  # raises if there is no CDF
    except ModelError:
        return prior
    return within
