"""Logarithms of the normal, gamma and beta integrals, differentiable in every argument."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from ppl.distributions import special
from ppl.distributions.univariate import Tails, from_smaller_tail

# Maps n and the parameters to the nth partial numerator and denominator of a continued fraction.
_Terms = Callable[..., tuple[Array, Array]]
_MOST_TERMS = 200_000  # the fractions need about the cube root of their largest parameter


def _normal_far_tail(x: Array) -> tuple[Array, Array, Array]:
    """Where erfc would underflow, the distance there, and the series for distance × Mills ratio."""
    far = x < (-30 if x.dtype == jnp.float64 else -10)
    distance = jnp.where(far, -x, 30)
    return far, distance, special.polynomial(1 / distance**2, [1, -1, 3, -15, 105, -945, 10395])


@jax.custom_jvp
def log_normal_cdf(x: Array) -> Array:
    """log Φ(x)."""
    far, distance, series = _normal_far_tail(x)
    tail = 0.5 * lax.erfc(jnp.abs(x) * math.sqrt(0.5))
    lower = jnp.log(jnp.where(far, series / distance, tail))
    lower -= jnp.where(far, 0.5 * distance**2 + special.LOG_SQRT_2PI, 0)
    return jnp.where(x > 0, jnp.log1p(-tail), lower)


@log_normal_cdf.defjvp
def _log_normal_cdf_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    value = log_normal_cdf(*primals)
    return value, tangents[0] * normal_hazard(primals[0], value)


def normal_hazard(x: Array, log_cdf: Array) -> Array:
    """φ(x) / Φ(x), the slope of log Φ."""
    far, distance, series = _normal_far_tail(x)
    near = jnp.exp(jnp.where(far, 0, -0.5 * x**2 - special.LOG_SQRT_2PI - log_cdf))
    return jnp.where(far, distance / series, near)


@jax.jit
def normal_quantile(log_below: Array, log_above: Array) -> Array:
    """The standard normal quantile, by Newton's method on the logarithm of the smaller tail."""
    lower = log_below < log_above
    target = jnp.where(lower, log_below, log_above)
    central = math.sqrt(2) * lax.erf_inv(2 * jnp.exp(target) - 1)
    asymptotic = -jnp.sqrt(-2 * target - jnp.log(-4 * math.pi * target))
    x = jnp.where(target > -10, central, asymptotic)
    for _ in range(3):
        x = lax.stop_gradient(x)  # the last step alone carries the exact gradient
        log_cdf = log_normal_cdf(x)
        x -= (log_cdf - target) / normal_hazard(x, log_cdf)
    return jnp.where(lower, x, -x)


def _lentz(terms: _Terms, parameters: tuple[Array, ...], nudge: bool) -> Array:
    """Evaluate b₀ + a₁ / (b₁ + a₂ / (b₂ + ...)) by the modified Lentz method; NaN if it fails."""
    if nudge:
        # At whole parameters a fraction ends early, before its derivative has converged.
        # A twin with nudged parameters keeps the loop going.
        shapes = len(parameters) // 2  # the shape parameters come first
        parameters = tuple(
            jnp.stack([p, p + 0.371 * (i < shapes)]) for i, p in enumerate(parameters)
        )
    limits = jnp.finfo(parameters[0].dtype)

    def nonzero(x: Array) -> Array:
        return jnp.where(jnp.abs(x) < limits.tiny**0.25, limits.tiny**0.25, x)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        n, value, c, d, active = state
        a, b = terms(n, *parameters)
        c, d = nonzero(b + a / c), 1 / nonzero(b + a * d)
        moving = active & (jnp.abs(c * d - 1) > 2 * limits.eps)
        active_next = jnp.broadcast_to(moving.any(0), moving.shape) if nudge else moving
        return n + 1, jnp.where(active, value * c * d, value), c, d, active_next

    zero = jnp.zeros((), limits.dtype)
    first = nonzero(terms(zero, *parameters)[1])
    start: tuple[Array, ...] = (
        zero + 1,
        first,
        first,
        jnp.zeros_like(first),
        jnp.ones(first.shape, bool),
    )
    _, value, _, _, active = lax.while_loop(
        lambda state: state[-1].any() & (state[0] < _MOST_TERMS), step, start
    )
    value = special.nan_unless(~active, value)
    return value[0] if nudge else value


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fraction(terms: _Terms, *parameters: Array) -> Array:
    return _lentz(terms, parameters, nudge=False)


@_fraction.defjvp
def _fraction_jvp(
    terms: _Terms, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    # Reverse mode cannot pass through a while loop, so take each partial derivative forwards.
    def along(direction: Array) -> tuple[Array, Array]:
        seeds = tuple(jnp.full_like(p, d) for p, d in zip(primals, direction, strict=True))
        return jax.jvp(lambda *p: _lentz(terms, p, nudge=True), tuple(primals), seeds)

    values, slopes = jax.vmap(along)(jnp.eye(len(primals), dtype=primals[0].dtype))
    return values[0], (slopes * jnp.stack(tangents)).sum(0)


def _gamma_terms(n: Array, a: Array, x: Array) -> tuple[Array, Array]:
    """Legendre's fraction for the upper integral; a negated x asks for the lower one's."""
    lower, x = x < 0, jnp.abs(x)
    return n * jnp.where(lower, x, a - n), n + jnp.where(lower, a - x, x - a + n + 1)


@jax.jit
def gamma_tails(a: Array, x: Array) -> Tails:
    """The logarithms of the regularised incomplete gamma functions P(a, x) and Q(a, x)."""
    a, x = jnp.broadcast_arrays(special.nan_unless(a > 0, a), special.clip_positive(x))
    lower = x < jnp.maximum(a, 0.5)
    fraction = _fraction(_gamma_terms, a, jnp.where(lower, -x, x))
    return from_smaller_tail(special.log_poisson(a, x) + jnp.log(a / fraction), lower)


def _beta_terms(n: Array, a: Array, b: Array, y: Array, x: Array) -> tuple[Array, Array]:
    """The even part of the incomplete beta fraction (DiDonato and Morris 1992, BFRAC)."""
    later = jnp.where(n > 0, a + 2 * n - 1, 1)
    numerator = (a + n - 1) / later * ((a + b + n - 1) * x / later) * n * ((b - n) * x)
    rest = (a + n) / (a + 2 * n + 1) * (a * y - b * x + 1 + n * (1 + y))
    return numerator, n + n * (b - n) * x / later + rest


@jax.jit
def beta_tails(a: Array, b: Array, x: Array, y: Array) -> Tails:
    """The logarithms of the regularised incomplete beta function and its complement; y = 1 - x."""
    a = special.nan_unless((a > 0) & (b > 0) & (x >= 0) & (y >= 0), a)
    lower = x * (b + 1) < y * (a + 1)
    a, b = jnp.where(lower, a, b), jnp.where(lower, b, a)
    x, y = jnp.where(lower, x, y), jnp.where(lower, y, x)
    fraction = _fraction(_beta_terms, a, b, y, x)
    front = special.log_binomial(a, b, x, y) + jnp.log(a / (a + b) * b / fraction)
    return from_smaller_tail(front, lower)
