"""A latent's prior on the part of its support that the observations allow."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.distributions import constraints, special
from ppl.distributions.arrays import ArrayInput, as_float, floats, namespace
from ppl.distributions.base import Distribution, Independent, Parameters, Wrapper
from ppl.distributions.bijectors import Bijector
from ppl.distributions.bijectors.image import Image
from ppl.distributions.bijectors.scalar import Bounded
from ppl.distributions.constraint import Bound
from ppl.distributions.constraints import Constraint
from ppl.distributions.subclasses import has_family
from ppl.distributions.supports import is_endless
from ppl.distributions.tails import log_normal_cdf, normal_quantile
from ppl.distributions.truncated import Truncated
from ppl.errors import ModelError
from ppl.runtime.types import AnyArray, Shape

_LINEAR_REACH = 100  # in spacings: beyond it, an endless side grows exponentially


class Limits(NamedTuple):
    """What the observations allow of each entry of a latent. A free side is infinite.

    `spacing` is a cautious guess at the posterior's width, from the gaps between the tightest few
    bounds. It is positive if they are lower bounds, negative if upper, and 0 if unknown.
    """

    low: np.ndarray
    high: np.ndarray
    spacing: np.ndarray


class _FromEdge(Bijector):
    """Coordinates in which a density that falls exponentially from an edge is standard normal.

    That is the limiting posterior of a bound. On the usual logarithmic
    scale it is so skewed that a normal approximation would double its sd.
    """

    def __init__(self, low: Bound, high: Bound, spacing: Bound) -> None:
        self.codomain, self.spacing = constraints.Interval(low, high), spacing

    def _layout(self) -> tuple[Array, ...]:
        """Where the spacing is known, the edge, the direction, the scale and the width."""
        low, high, spacing = floats(*self.codomain.bounds, self.spacing)
        known, is_closed = spacing != 0, jnp.isfinite(low) & jnp.isfinite(high)
        edge = jnp.where(known, jnp.where(spacing > 0, low, high), 0)
        width = jnp.where(is_closed, high, 1) - jnp.where(is_closed, low, 0)
        scale = jnp.where(known, jnp.abs(spacing), 1)
        scale = jnp.where(is_closed, jnp.minimum(scale, width), scale)
        # At a reach r, the distance from the edge is r × expm1(scale × t / r).
        reach = jnp.where(is_closed, -width, _LINEAR_REACH * scale)
        return known, edge, jnp.where(spacing < 0, -1, 1), scale, reach

    def forward(self, x: ArrayInput) -> Array:
        known, edge, direction, scale, reach = self._layout()
        x = as_float(x)
        t = -log_normal_cdf(-jnp.where(known, x, 0))
        value = edge + direction * reach * jnp.expm1(scale * t / reach)
        return jnp.where(known, value, Bounded(self.codomain)(jnp.where(known, 0, x)))

    def inverse(self, y: ArrayInput) -> Array:
        known, edge, direction, scale, reach = self._layout()
        distance = jnp.where(known, direction * (as_float(y) - edge), jnp.abs(reach) / 2)
        t = jnp.log1p(distance / reach) * reach / scale
        x = normal_quantile(special.log1mexp(-t), -t)
        return jnp.where(known, x, Bounded(self.codomain).inverse(y))

    def log_det_jacobian(self, x: ArrayInput) -> Array:
        known, _, _, scale, reach = self._layout()
        x = as_float(x)
        own = jnp.where(known, x, 0)
        t = -log_normal_cdf(-own)
        log_slope = t - own**2 / 2 - special.LOG_SQRT_2PI  # of t
        plain = Bounded(self.codomain).log_det_jacobian(jnp.where(known, 0, x))
        return jnp.where(known, jnp.log(scale) + scale * t / reach + log_slope, plain)


class _Narrowed(constraints.Interval):
    def __init__(self, low: Bound, high: Bound, spacing: Bound) -> None:
        super().__init__(low, high)
        self.spacing = spacing

    @property
    def bijector(self) -> Bijector:
        return _FromEdge(*self.bounds, self.spacing)


class Restricted(Wrapper):
    """`base` within some limits. It is not renormalised, so the evidence stays the model's."""

    def __init__(self, base: Distribution, limits: Limits) -> None:
        self.base, self.limits = base, limits
        super().__init__(base.batch_shape, base.event_shape)

    @property
    def support(self) -> Constraint:
        whole = self.base.support
        xp, low, high, least, most = namespace(*whole.bounds, self.limits.low, self.limits.high)
        ends = xp.maximum(low, least), xp.minimum(high, most)
        if isinstance(whole, constraints.OrderedVector):  # whose entries share their limits
            box = constraints.Interval(*(end[..., :1] for end in ends))
            return Image(constraints.ordered_vector, Bounded(box), box)
        if whole.is_discrete:
            entries: Constraint = constraints.IntegerInterval(*ends)
        else:
            entries = _Narrowed(*ends, self.limits.spacing)
        return constraints.independent(entries, whole.event_dim)

    def parameters(self) -> Parameters:
        return self.base.parameters()

    def draw(self, key: Array, shape: Shape) -> Array:
        return self.base.expand(shape).sample(key)

    def log_density(self, value: AnyArray) -> Array:
        return self.base.log_density(value)


def truncated(prior: Distribution, limits: Limits) -> Distribution:
    """The prior renormalised within the limits, or the prior itself if it has no CDF."""
    if has_family(prior, Independent):
        inner = prior.base
        return truncated(inner, limits).independent(prior.event_dim - inner.event_dim)
    low, high = (None if is_endless(end) else end for end in limits[:2])
    try:
        within = Truncated(prior, low, high)
        within._log_mass()
    except ModelError:
        return prior
    return within
