"""Samplers that work on whole arrays at once, and stay exact at huge counts."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from ppl.distributions import special
from ppl.runtime.types import Shape

_SMALL_MEAN = 10  # below it a count is found by summing its probabilities from 0


def log_gamma_draw(key: Array, concentration: Array, shape: Shape) -> Array:
    """Draw the logarithm of a gamma variable, which cannot underflow. Gradients flow through it."""
    return _log_gamma_draw(key, jnp.broadcast_to(special.if_positive(concentration), shape))


@jax.jit
def _log_gamma_draw(key: Array, concentration: Array) -> Array:
    # Below 1, draw for concentration + 1 and multiply by U ** (1 / concentration).
    small = concentration < 1
    raised, shape = concentration + small, concentration.shape
    d = lax.stop_gradient(raised) - 1 / 3

    def propose(state: tuple[Array, ...]) -> tuple[Array, ...]:
        """Marsaglia and Tsang's (2000) rejection step, with the boost's uniform drawn alongside."""
        key, log_cube, boost, done = state
        key, fresh = jax.random.split(key)
        u, v, w = special.open_uniform(fresh, (3, *shape))
        z = math.sqrt(2) * lax.erf_inv(2 * v - 1)
        t = z / jnp.sqrt(9 * d)
        # The test's terms cancel up to the fourth power of t, so for small t take the series.
        series = t**4 * special.polynomial(t, [-3 / 4, 3 / 5, -3 / 6, 3 / 7, -3 / 8, 3 / 9])
        exact = 3 * jnp.log1p(t) - t * (3 - t * (1.5 - t))
        rejected = (t <= -1) | (jnp.log(u) > d * jnp.where(jnp.abs(t) < 0.03, series, exact))
        log_cube = jnp.where(done, log_cube, 3 * jnp.log1p(t))
        return key, log_cube, jnp.where(done, boost, w), done | ~rejected

    start: tuple[Array, ...] = key, jnp.zeros_like(d), jnp.ones_like(d), jnp.zeros(shape, bool)
    _, log_cube, boost, _ = lax.while_loop(lambda state: ~state[-1].all(), propose, start)
    log_draw = _follow_concentration(raised, jnp.log(d) + log_cube)
    return log_draw + jnp.where(small, jnp.log(boost) / concentration, 0)


@jax.custom_jvp
def _follow_concentration(concentration: Array, log_draw: Array) -> Array:
    """The draw, with the gradient that keeps its quantile fixed (Figurnov et al. 2018)."""
    return log_draw


@_follow_concentration.defjvp
def _follow_concentration_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    a, log_draw = primals
    draw, large = jnp.exp(log_draw), a > 1000
    exact = lax.random_gamma_grad(jnp.where(large, 1, a), jnp.where(large, 1, draw)) / draw
    # At huge concentrations that series is slow, and the draw's cube root is all but normal.
    root, centre = jnp.exp((log_draw - jnp.log(a)) / 3), 1 - 1 / (9 * a)
    normal = (1 + (1 / (3 * a) - 1.5 * (root - centre)) / root) / a
    return log_draw, tangents[0] * jnp.where(large, normal, exact)


def _invert(key: Array, log_first: Array, ratio: Callable[[Array], Array]) -> Array:
    """Walk up from 0, given log P(0) and P(k + 1) / P(k), until the mass passes a uniform draw."""

    def going(state: tuple[Array, ...]) -> Array:
        _, mass, left = state
        return (left > mass) & (mass > 1e-3 * jnp.finfo(mass.dtype).eps * (state[0] > _SMALL_MEAN))

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, mass, left = state
        following = count + 1, mass * ratio(count), left - mass
        on = going(state) & (following[1] > 0)
        return jnp.where(on, count + 1, count), jnp.where(on, following[1], 0), on * following[2]

    start: tuple[Array, ...] = (
        jnp.zeros_like(log_first),
        jnp.exp(log_first),
        jax.random.uniform(key, log_first.shape),
    )
    return lax.while_loop(lambda state: going(state).any(), step, start)[0]


def _reject(
    key: Array, a: Array, b: Array, centre: Array, log_ratio: Callable[[Array], Array]
) -> Array:
    """Hörmann's (1993) transformed rejection; `log_ratio` is the log mass over the hat's height."""

    def propose(state: tuple[Array, ...]) -> tuple[Array, ...]:
        key, count, done = state
        key, fresh = jax.random.split(key)
        u, v = special.open_uniform(fresh, (2, *a.shape))
        margin = jnp.minimum(u, 1 - u)
        proposal = jnp.floor((2 * a / margin + b) * (u - 0.5) + centre)
        accepted = jnp.log(v / (a / margin**2 + b)) <= log_ratio(proposal)
        return key, jnp.where(done, count, proposal), done | accepted

    start: tuple[Array, ...] = key, jnp.full_like(a, jnp.nan), ~jnp.isfinite(a + centre)
    return lax.while_loop(lambda state: ~state[2].all(), propose, start)[1]


@jax.jit
def draw_poisson(key: Array, rate: Array) -> Array:
    """Draw a Poisson count, as a float, for each rate; NaN for an invalid one."""
    rate = lax.stop_gradient(special.nan_unless(rate >= 0, rate))
    small = rate < _SMALL_MEAN
    low, high = jnp.where(small, rate, 0), jnp.where(small, _SMALL_MEAN, rate)
    b = 0.931 + 2.53 * jnp.sqrt(high)
    log_height = jnp.log(1.1239 + 1.1328 / (b - 3.4))

    def log_ratio(count: Array) -> Array:
        return jnp.where(count >= 0, special.log_poisson(count, high) - log_height, -jnp.inf)

    rejected = _reject(key, -0.059 + 0.02483 * b, b, high + 0.43, log_ratio)
    return jnp.where(small, _invert(key, -low, lambda count: low / (count + 1)), rejected)


@jax.jit
def draw_binomial(key: Array, total: Array, success: Array, failure: Array) -> Array:
    """Draw a binomial count, as a float, given the chances of both outcomes."""
    total, success, failure = lax.stop_gradient(jnp.broadcast_arrays(total, success, failure))
    total = special.nan_unless((total >= 0) & (total % 1 == 0), total)
    rare = jnp.minimum(success, failure)  # count the rarer outcome
    small = total * rare < _SMALL_MEAN
    low = jnp.where(small, rare, 0)
    inverted = _invert(
        key, total * jnp.log1p(-low), lambda count: (total - count) / (count + 1) * low / (1 - low)
    )
    n, p = jnp.where(small, 2 * _SMALL_MEAN, total), jnp.where(small, 0.5, rare)
    spread = jnp.sqrt(n * p * (1 - p))
    b, mode = 1.15 + 2.53 * spread, jnp.floor((n + 1) * p)
    log_height = special.log_binomial(mode, n - mode, p, 1 - p) + jnp.log((2.83 + 5.1 / b) * spread)

    def log_ratio(count: Array) -> Array:
        log_mass = special.log_binomial(count, n - count, p, 1 - p)
        return jnp.where((count >= 0) & (count <= n), log_mass - log_height, -jnp.inf)

    rejected = _reject(key, -0.0873 + 0.0248 * b + 0.01 * p, b, n * p + 0.5, log_ratio)
    count = jnp.where(small, inverted, rejected)
    return jnp.where(success <= failure, count, total - count)


@jax.jit
def draw_multinomial(key: Array, total: Array, probs: Array) -> Array:
    """Share `total` among the states of `probs`, one binomial draw at a time."""
    probs = jnp.moveaxis(probs, -1, 0)
    later = jnp.concatenate([lax.cumsum(probs[1:], reverse=True), jnp.zeros_like(probs[:1])])

    def take(left: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        key, own, rest = inputs
        mass = jnp.where(own + rest == 0, 1, own + rest)
        count = draw_binomial(key, left, own / mass, rest / mass)
        return left - count, count

    start = jnp.broadcast_to(total, probs.shape[1:])
    _, counts = lax.scan(take, start, (jax.random.split(key, len(probs)), probs, later))
    return jnp.moveaxis(counts, 0, -1)
