"""Distributions on an interval, on the circle and on the simplex."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.distributions import constraints, samplers, special
from ppl.distributions.arrays import ArrayInput, as_float, broadcast, floats
from ppl.distributions.base import Distribution
from ppl.distributions.batched import Parameters
from ppl.distributions.tails import beta_tails
from ppl.distributions.univariate import Tails, Univariate, from_smaller_tail
from ppl.runtime.types import AnyArray, Shape


class Uniform(Univariate):
    """The uniform distribution on an interval.

    Args:
        low: The lower bound, which must be finite.
        high: The upper bound, which must be finite and above `low`.

    >>> from ppl import distributions as dist
    >>> print(dist.Uniform(-1, 3).support)
    between -1 and 3
    """

    arg_constraints = {"low": constraints.real, "high": constraints.real}
    reparameterised = True
    low: AnyArray
    high: AnyArray

    def __init__(self, low: ArrayInput = 0.0, high: ArrayInput = 1.0) -> None:
        super().__init__(low=low, high=high)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.interval(self.low, self.high)

    def parameters(self) -> Parameters:
        yield "low", self.low, constraints.real
        yield "high", self.high, constraints.greater_than(self.low)

    @property
    def _width(self) -> Array:
        return special.if_positive(as_float(self.high) - as_float(self.low))

    def log_density(self, value: AnyArray) -> Array:
        return broadcast(-jnp.log(self._width), np.shape(value))

    def _tails(self, value: Array) -> Tails:
        below, above = value - as_float(self.low), as_float(self.high) - value
        smaller = jnp.where(below < above, below, above)
        return from_smaller_tail(jnp.log(smaller / self._width), below < above)

    def _quantile(self, log_below: Array, log_above: Array) -> Array:
        from_low = as_float(self.low) + self._width * jnp.exp(log_below)
        from_high = as_float(self.high) - self._width * jnp.exp(log_above)
        return jnp.where(log_below < log_above, from_low, from_high)

    @property
    def mean(self) -> Array:
        return self._per_entry(as_float(self.low) + self._width / 2)

    @property
    def variance(self) -> Array:
        return self._per_entry(self._width**2 / 12)

    def entropy(self) -> Array:
        return self._per_event(jnp.log(self._width))


class Beta(Univariate):
    """The beta distribution, with mean `concentration1 / (concentration1 + concentration0)`.

    Args:
        concentration1: The first shape parameter, α, which must be positive. It counts toward
            successes.
        concentration0: The second shape parameter, β, which must be positive. It counts toward
            failures.

    >>> from ppl import distributions as dist
    >>> float(dist.Beta(1, 3).mean)
    0.25
    """

    arg_constraints = {
        "concentration1": constraints.positive,
        "concentration0": constraints.positive,
    }
    support = constraints.unit_interval
    reparameterised = True
    concentration1: AnyArray
    concentration0: AnyArray

    def __init__(self, concentration1: ArrayInput, concentration0: ArrayInput) -> None:
        super().__init__(concentration1=concentration1, concentration0=concentration0)

    @property
    def _checked_parameters(self) -> tuple[Array, Array]:
        """The two concentrations, with NaN in place of any that is not positive."""
        a, b = floats(self.concentration1, self.concentration0)
        return special.if_positive(a), special.if_positive(b)

    @property
    def _as_dirichlet(self) -> "Dirichlet":
        return Dirichlet(jnp.stack(jnp.broadcast_arrays(*self._checked_parameters), -1))

    def draw(self, key: Array, shape: Shape) -> Array:
        return special.clip_unit(self._as_dirichlet.draw(key, shape)[..., 0])

    def log_density(self, value: AnyArray) -> Array:
        value, a, b = floats(value, self.concentration1, self.concentration0)
        if special.is_large(self.concentration1, self.concentration0, if_traced=False):
            return _log_large_beta(value, a, b)
        normaliser = special.log_gamma(a + b) - special.log_gamma(a) - special.log_gamma(b)
        return special.xlogy(a - 1, value) + special.xlog1py(b - 1, -value) + normaliser

    def _tails(self, value: Array) -> Tails:
        return beta_tails(*self._checked_parameters, value, 1 - value)

    @property
    def mean(self) -> Array:
        a, b = self._checked_parameters
        return self._per_entry(a / (a + b))

    @property
    def variance(self) -> Array:
        a, b = self._checked_parameters
        return self.mean * (b / (a + b)) / (a + b + 1)

    def entropy(self) -> Array:
        return self._per_event(self._as_dirichlet.entropy())


@jax.jit
def _log_large_beta(x: Array, a: Array, b: Array) -> Array:
    """Return the beta log density through a binomial probability, which suits huge a and b."""
    edge = (x == 0) | (x == 1)
    inner = jnp.where(edge, 0.5, x)
    binomial = special.log_binomial(
        special.if_positive(a), special.if_positive(b), inner, 1 - inner
    )
    inside = binomial + jnp.log(a / (a + b) * b) - jnp.log(inner) - jnp.log1p(-inner)
    own, other = jnp.where(x == 0, a, b), jnp.where(x == 0, b, a)
    at_edge = special.xlogy(own - 1, jnp.zeros_like(x)) + jnp.log(own * other) + 0 * inside
    return jnp.where(edge, at_edge, inside)


class Dirichlet(Distribution):
    """The Dirichlet distribution, over vectors of probabilities that sum to 1.

    Args:
        concentration: A positive number for each state, along the last axis. The mean is
            proportional to them, and a larger sum gathers the draws more closely around it.

    >>> from ppl import distributions as dist
    >>> dist.Dirichlet([1, 1, 2]).mean.tolist()
    [0.25, 0.25, 0.5]
    """

    arg_constraints = {"concentration": constraints.positive_vector}
    support = constraints.simplex
    reparameterised = True
    concentration: AnyArray

    def __init__(self, concentration: ArrayInput) -> None:
        super().__init__(concentration=concentration)
        self.event_shape = self.concentration.shape[-1:]

    def draw(self, key: Array, shape: Shape) -> Array:
        logs = samplers.log_gamma_draw(key, as_float(self.concentration), shape + self.event_shape)
        return special.clip_positive(jax.nn.softmax(logs))

    def log_density(self, value: AnyArray) -> Array:
        value, concentration = floats(value, self.concentration)
        total = concentration.sum(-1)
        if special.is_large(self.concentration, if_traced=False):
            # This is the density of independent gamma variables, given that their sum is 1.
            parts = special.log_gamma_density(value, concentration, total[..., None]).sum(-1)
            return parts - special.log_poisson_at_mean(total) - jnp.log(total)
        normaliser = special.log_gamma(total) - special.log_gamma(concentration).sum(-1)
        return special.xlogy(concentration - 1, value).sum(-1) + normaliser

    @property
    def mean(self) -> Array:
        concentration = special.if_positive(as_float(self.concentration))
        return self._per_entry(concentration / concentration.sum(-1, keepdims=True))

    @property
    def variance(self) -> Array:
        total = as_float(self.concentration).sum(-1, keepdims=True)
        return self.mean * (1 - self.mean) / (total + 1)

    def entropy(self) -> Array:
        concentration = as_float(self.concentration)
        total = concentration.sum(-1)
        gammas = special.gamma_entropy(concentration).sum(-1) - special.gamma_entropy(total)
        return self._per_event(gammas - (self.event_shape[0] - 1) * lax.digamma(total))


class VonMises(Univariate):
    """The von Mises distribution, over angles from -π to π.

    Its `mean` and `variance` are the circular ones, and its CDF starts at -π.

    Args:
        loc: The mean direction, in radians.
        concentration: How closely the angles gather around `loc`. It must be 0 or more, and 0 gives
            the uniform distribution.

    >>> from ppl import distributions as dist
    >>> round(float(dist.VonMises(0, 2).variance), 4)
    0.3022
    """

    arg_constraints = {"loc": constraints.real, "concentration": constraints.nonnegative}
    support = constraints.circular
    loc: AnyArray
    concentration: AnyArray

    def __init__(self, loc: ArrayInput, concentration: ArrayInput) -> None:
        super().__init__(loc=loc, concentration=concentration)

    @property
    def _concentration(self) -> Array:
        concentration = as_float(self.concentration)
        return special.nan_unless(concentration >= 0, concentration)

    def draw(self, key: Array, shape: Shape) -> Array:
        concentration = lax.stop_gradient(jnp.broadcast_to(self._concentration, shape))
        return _wrap(as_float(self.loc) + _draw_angles(key, concentration))

    def log_density(self, value: AnyArray) -> Array:
        return _log_von_mises(as_float(value) - as_float(self.loc), self._concentration)

    def _tails(self, value: Array) -> Tails:
        loc, concentration = _wrap(as_float(self.loc)), self._concentration
        below = _log_arc(-math.pi - loc, value - loc, concentration)
        above = _log_arc(value - loc, math.pi - loc, concentration)
        return from_smaller_tail(jnp.where(below < above, below, above), below < above)

    @property
    def mean(self) -> Array:
        return self._per_entry(_wrap(as_float(self.loc)))

    @property
    def variance(self) -> Array:
        concentration = self._concentration
        return self._per_entry(1 - lax.bessel_i1e(concentration) / lax.bessel_i0e(concentration))

    def entropy(self) -> Array:
        concentration = self._concentration
        return jnp.log(2 * math.pi * lax.bessel_i0e(concentration)) + concentration * self.variance


def _wrap(angle: Array) -> Array:
    """Return the equivalent angle between -π and π."""
    turns = jnp.round(angle / (2 * math.pi))
    return jnp.clip(angle - 2 * math.pi * turns, -math.pi, math.pi)


def _log_von_mises(offset: Array, concentration: Array) -> Array:
    # The scaled Bessel function has a kink at 0. A tiny shift selects its right derivative.
    shifted = concentration + jnp.finfo(concentration.dtype).eps * 2 * (concentration == 0)
    normaliser = jnp.log(2 * math.pi * lax.bessel_i0e(shifted))
    return -2 * concentration * jnp.sin(offset / 2) ** 2 - normaliser


@jax.jit
def _log_arc(start: Array, end: Array, concentration: Array) -> Array:
    """Return the log probability of the angles from `start` to `end`, measured from the mode.

    The arc is cut at the extremes of the density, and each piece is integrated by tanh-sinh
    quadrature.
    """
    t = np.arange(-3.2, 3.21, 1 / 20)
    logit = np.pi * np.sinh(t)
    log_weights = np.log(np.pi * np.cosh(t) / 20) - np.logaddexp(0, logit) - np.logaddexp(0, -logit)
    extremes = as_float(np.array([-np.inf, -np.pi, 0, np.pi, np.inf]))
    start, end = start[..., None], end[..., None]
    cuts = jnp.where(extremes <= start, start, jnp.where(extremes >= end, end, extremes))
    lengths = jnp.diff(cuts)[..., None]
    nodes = cuts[..., :-1, None] + lengths * as_float(1 / (1 + np.exp(-logit)))
    density = _log_von_mises(nodes, concentration[..., None, None])
    return jax.nn.logsumexp(density + as_float(log_weights) + special.safe_log(lengths), (-2, -1))


@jax.jit
def _draw_angles(key: Array, concentration: Array) -> Array:
    """Draw centred von Mises angles by Best and Fisher's (1979) rejection sampler.

    It is written in half angles, which avoids cancellation at large concentrations.
    """
    # The wrapped Cauchy envelope has tan(θ / 2) = width × a standard Cauchy variable.
    kappa = concentration
    offset = 1 / (jnp.hypot(0.5, kappa) + kappa) / 4 + 0.5  # κ (r - 1) in the paper's terms
    width = jnp.sqrt(offset / (offset + 2 * kappa))

    def propose(state: tuple[Array, ...]) -> tuple[Array, ...]:
        key, angle, done = state
        key, subkey = jax.random.split(key)
        u, v = special.open_uniform(subkey, (2, *kappa.shape))
        half = jnp.arctan(width * jnp.tan(math.pi * (u - 0.5)))
        c = offset + 2 * kappa * jnp.sin(half) ** 2
        rejected = jnp.log(c / v) + 1 - c < 0  # false for NaN, so that the loop ends
        return key, jnp.where(done, angle, 2 * half), done | ~rejected

    start: tuple[Array, ...] = key, jnp.zeros_like(kappa), jnp.zeros(kappa.shape, bool)
    return lax.while_loop(lambda state: ~state[2].all(), propose, start)[1]
