"""The log tail probabilities of the normal, gamma and beta distributions.

They are accurate far into the tails, and differentiable in every argument.
"""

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
# A fraction needs about as many terms as the cube root of its largest parameter.
_MAX_TERMS = 200_000


def _normal_far_tail(x: Array) -> tuple[Array, Array, Array]:
    """Evaluate the asymptotic series for the far lower tail, in which erfc would underflow.

    Returns:
        A mask of the entries that are that far out, their distance -x, and the series, which is
        that distance times the Mills ratio.
    """
    far = x < (-30 if x.dtype == jnp.float64 else -10)
    distance = jnp.where(far, -x, 30)
    return far, distance, special.polynomial(1 / distance**2, [1, -1, 3, -15, 105, -945, 10395])


@jax.custom_jvp
def log_normal_cdf(x: Array) -> Array:
    """Return log Φ(x), the log CDF of the standard normal distribution."""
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
    """Return φ(x) / Φ(x), the derivative of log Φ. It is the hazard function at -x."""
    far, distance, series = _normal_far_tail(x)
    near = jnp.exp(jnp.where(far, 0, -0.5 * x**2 - special.LOG_SQRT_2PI - log_cdf))
    return jnp.where(far, distance / series, near)


@jax.jit
def normal_quantile(log_below: Array, log_above: Array) -> Array:
    """Return the standard normal quantile, by Newton's method on the log of the smaller tail."""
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


def _lentz(terms: _Terms, parameters: tuple[Array, ...], for_derivative: bool) -> Array:
    """Evaluate b₀ + a₁ / (b₁ + a₂ / (b₂ + ...)) by the modified Lentz method.

    Args:
        terms: Gives aₙ and bₙ, from n and the parameters.
        parameters: Arrays of the same shape. The first half are shape parameters.
        for_derivative: Whether to iterate until the derivatives have converged as well.

    Returns:
        The value of the fraction, or NaN where it has not converged.
    """
    if for_derivative:
        # If a shape parameter is an integer, the fraction terminates before its derivative has
        # converged. A second copy, with shifted parameters, keeps the loop running.
        shape_count = len(parameters) // 2
        parameters = tuple(
            jnp.stack([p, p + 0.371 * (i < shape_count)]) for i, p in enumerate(parameters)
        )
    limits = jnp.finfo(parameters[0].dtype)

    def nonzero(x: Array) -> Array:
        return jnp.where(jnp.abs(x) < limits.tiny**0.25, limits.tiny**0.25, x)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        n, value, c, d, active = state
        a, b = terms(n, *parameters)
        c, d = nonzero(b + a / c), 1 / nonzero(b + a * d)
        is_changing = active & (jnp.abs(c * d - 1) > 2 * limits.eps)
        active_next = (
            jnp.broadcast_to(is_changing.any(0), is_changing.shape)
            if for_derivative
            else is_changing
        )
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
        lambda state: state[-1].any() & (state[0] < _MAX_TERMS), step, start
    )
    value = special.nan_unless(~active, value)
    return value[0] if for_derivative else value


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _continued_fraction(terms: _Terms, *parameters: Array) -> Array:
    return _lentz(terms, parameters, for_derivative=False)


@_continued_fraction.defjvp
def _continued_fraction_jvp(
    terms: _Terms, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    # Reverse mode cannot differentiate a while loop, so each partial derivative is computed in
    # forward mode.
    def along(direction: Array) -> tuple[Array, Array]:
        seeds = tuple(jnp.full_like(p, d) for p, d in zip(primals, direction, strict=True))
        return jax.jvp(lambda *p: _lentz(terms, p, for_derivative=True), tuple(primals), seeds)

    values, partials = jax.vmap(along)(jnp.eye(len(primals), dtype=primals[0].dtype))
    return values[0], (partials * jnp.stack(tangents)).sum(0)


def _gamma_terms(n: Array, a: Array, x: Array) -> tuple[Array, Array]:
    """Return the terms of Legendre's continued fraction for the upper incomplete gamma function.

    If x is negative, return instead those for the lower function at |x|.
    """
    lower, x = x < 0, jnp.abs(x)
    return n * jnp.where(lower, x, a - n), n + jnp.where(lower, a - x, x - a + n + 1)


@jax.jit
def gamma_tails(a: Array, x: Array) -> Tails:
    """Return the logarithms of the regularised incomplete gamma functions P(a, x) and Q(a, x)."""
    a, x = jnp.broadcast_arrays(special.nan_unless(a > 0, a), special.clip_positive(x))
    lower = x < jnp.maximum(a, 0.5)
    fraction = _continued_fraction(_gamma_terms, a, jnp.where(lower, -x, x))
    return from_smaller_tail(special.log_poisson(a, x) + jnp.log(a / fraction), lower)


def _beta_terms(n: Array, a: Array, b: Array, y: Array, x: Array) -> tuple[Array, Array]:
    """Return the terms of the continued fraction for the incomplete beta function.

    This is its even part, as in the routine BFRAC of DiDonato and Morris (1992).
    """
    divisor = jnp.where(n > 0, a + 2 * n - 1, 1)
    numerator = (a + n - 1) / divisor * ((a + b + n - 1) * x / divisor) * n * ((b - n) * x)
    rest = (a + n) / (a + 2 * n + 1) * (a * y - b * x + 1 + n * (1 + y))
    return numerator, n + n * (b - n) * x / divisor + rest


@jax.jit
def beta_tails(a: Array, b: Array, x: Array, y: Array) -> Tails:
    """Return the logarithms of the regularised incomplete beta function and its complement.

    The caller supplies y = 1 - x, because it may be able to compute that more accurately.
    """
    a = special.nan_unless((a > 0) & (b > 0) & (x >= 0) & (y >= 0), a)
    lower = x * (b + 1) < y * (a + 1)
    a, b = jnp.where(lower, a, b), jnp.where(lower, b, a)
    x, y = jnp.where(lower, x, y), jnp.where(lower, y, x)
    fraction = _continued_fraction(_beta_terms, a, b, y, x)
    log_tail = special.log_binomial(a, b, x, y) + jnp.log(a / (a + b) * b / fraction)
    return from_smaller_tail(log_tail, lower)
