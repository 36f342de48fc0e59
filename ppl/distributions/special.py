"""Special functions that stay right at the edges of their range and at huge arguments.

Those that densities use are jitted, so each shows in a jaxpr under its own name.
"""

import contextlib
import contextvars
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ppl.distributions.arrays import ArrayInput, float_dtype, is_concrete
from ppl.runtime.types import Shape

LOG_2 = math.log(2)
LOG_PI = math.log(math.pi)
LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
SLACK = 2e-5  # how far rounding may take a sum of probabilities from 1


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Evaluate c[0] + c[1] x + c[2] x² + ... by Horner's rule."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def nan_unless(valid: ArrayLike, value: ArrayLike) -> Array:
    """Turn `value` to NaN where a parameter is not valid."""
    return jnp.where(valid, value, jnp.nan)


def if_positive(x: Array) -> Array:
    """A parameter that must be positive, or NaN."""
    return nan_unless(x > 0, x)


def clip_positive(value: Array) -> Array:
    """Keep a draw that underflowed or overflowed inside the positive numbers."""
    limits = jnp.finfo(value.dtype)
    return jnp.clip(value, limits.tiny, limits.max)


def clip_unit(value: Array) -> Array:
    """Keep a number that rounded to 0 or 1 strictly between them."""
    limits = jnp.finfo(value.dtype)
    return jnp.clip(value, limits.tiny, 1 - limits.epsneg)


def open_uniform(key: Array, shape: Shape) -> Array:
    """Draw uniform numbers that are never 0 or 1, for inverting a CDF."""
    return jnp.maximum(jax.random.uniform(key, shape), jnp.finfo(float_dtype()).eps / 4)


def _log1p_unit(t: Array) -> Array:
    """log(1 + t) on [0, 1]. This series vectorises, where XLA calls scalar libm for float64."""
    if t.dtype != jnp.float64:
        return jnp.log1p(t)
    halved = t > math.sqrt(2) - 1  # then take log 2 + log((1 + t) / 2)
    shift = halved.astype(t.dtype)
    s = (t - shift) / (t + 2 + shift)
    return s * polynomial(s * s, [2 / k for k in range(1, 21, 2)]) + shift * LOG_2


@jax.custom_jvp
def softplus(x: Array) -> Array:
    """log(1 + exp(x))."""
    return jnp.maximum(x, 0) + _log1p_unit(jnp.exp(-jnp.abs(x)))


@softplus.defjvp
def _softplus_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    return softplus(x), dx * _share(x, jnp.exp(-jnp.abs(x)))


@jax.custom_jvp
def _share(x: Array, small: Array) -> Array:
    """The logistic function of x, from the exp(-|x|) that its caller has already taken."""
    return lax.select(x > 0, jnp.ones_like(small), small) * (1 / (1 + small))


@_share.defjvp
def _share_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    x, small = primals
    return _share(x, small), tangents[0] * _share(x, small) * _share(-x, small)


def _gap(a: Array, b: Array) -> Array:
    return jnp.where(a == b, 0, a - b)  # equal infinities would give NaN


@jax.custom_jvp
def logaddexp(a: Array, b: Array) -> Array:
    """log(exp(a) + exp(b)), with finite gradients where both are -inf."""
    return jnp.maximum(a, b) + _log1p_unit(jnp.exp(-jnp.abs(_gap(a, b))))


@logaddexp.defjvp
def _logaddexp_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    gap = _gap(*primals)
    small = jnp.exp(-jnp.abs(gap))  # both shares come from it, so the lesser keeps its digits
    share_a, share_b = (_share(side, small) for side in (gap, -gap))
    return logaddexp(*primals), share_a * tangents[0] + share_b * tangents[1]


@jax.jit
def log1mexp(x: Array) -> Array:
    """log(1 - exp(x)) for x <= 0 (Mächler 2012)."""
    near_zero = x > -LOG_2
    near = safe_log(-jnp.expm1(jnp.where(near_zero, x, -1.0)))
    return jnp.where(near_zero, near, jnp.log1p(-jnp.exp(jnp.where(near_zero, -1.0, x))))


@jax.jit
def safe_log(x: Array) -> Array:
    """log(x), whose gradient at 0 is 0, so that an unused -inf does not spread NaN."""
    zero = x == 0
    return jnp.where(zero, -jnp.inf, jnp.log(jnp.where(zero, 1, x)))


@jax.jit
def xlogy(x: Array, y: Array) -> Array:
    """x log(y), with 0 log(0) = 0. The logarithm reads y alone, so that of data is taken once."""
    zero = y == 0
    return x * jnp.log(jnp.where(zero, 1, y)) + _times_log_zero(x, zero)


@jax.jit
def xlog1py(x: Array, y: Array) -> Array:
    """x log(1 + y), with 0 log(0) = 0."""
    zero = y == -1
    return x * jnp.log1p(jnp.where(zero, 0, y)) + _times_log_zero(x, zero)


def _times_log_zero(x: Array, zero: Array) -> Array:
    return jnp.where(zero & (x != 0), jnp.where(x > 0, -jnp.inf, jnp.inf), 0.0)


@jax.jit
def times(weight: Array, value: Array) -> Array:
    """weight × value, where a weight of 0 cancels an infinite value."""
    return weight * jnp.where((weight == 0) & jnp.isinf(value), 0, value)


@jax.jit
def log_gamma(x: Array) -> Array:
    """log Γ(x), and NaN for the negative x that no density allows."""
    return lax.lgamma(nan_unless(x >= 0, x))


def log_multivariate_gamma(x: Array, dimension: int) -> Array:
    """The logarithm of the multivariate gamma function."""
    terms = log_gamma(x[..., None] - jnp.arange(dimension) / 2)
    return terms.sum(-1) + dimension * (dimension - 1) / 4 * LOG_PI


@jax.jit
def if_simplex(probs: Array) -> Array:
    """Probabilities that sum to 1 but for rounding, or NaN."""
    sums_to_one = jnp.abs(probs.sum(-1, keepdims=True) - 1) <= SLACK
    return nan_unless(sums_to_one & (probs >= 0).all(-1, keepdims=True), probs)


@jax.jit
def normalise(probs: Array) -> Array:
    """Take the rounding out of probabilities that sum to 1; any others become NaN."""
    return if_simplex(probs) / probs.sum(-1, keepdims=True)


_wants_textbook = contextvars.ContextVar("wants_textbook", default=False)


@contextlib.contextmanager
def textbook_forms() -> Iterator[None]:
    """Within it no size counts as large, so densities show their sufficient statistics."""
    token = _wants_textbook.set(True)
    try:
        yield
    finally:
        _wants_textbook.reset(token)


def is_large(*sizes: ArrayInput, if_traced: bool = True) -> bool:
    """Say whether a textbook density could lose its digits to cancellation at these sizes.

    Traced sizes are unknown. They count as large in float32, and in float64 as `if_traced` says.
    """
    single = float_dtype() == np.float32
    limit = 100 if single else 1e6
    return not _wants_textbook.get() and any(
        np.max(np.asarray(size), initial=0) > limit if is_concrete(size) else single or if_traced
        for size in sizes
    )


def _stirling_series(x: Array) -> Array:
    return polynomial(1 / x / x, [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188]) / x


@jax.jit
def log_poisson_peak(count: Array) -> Array:
    """k log k - k - log k!, the log probability of a Poisson count that equals its rate."""
    large = count > 10
    big, small = jnp.where(large, count, 10), jnp.where(large, 1, count)
    stirling = -0.5 * jnp.log(big) - LOG_SQRT_2PI - _stirling_series(big)
    return jnp.where(large, stirling, xlogy(small, small) - small - lax.lgamma(small + 1))


@jax.jit
def deviance(count: Array, mean: Array, excess: Array) -> Array:
    """k log(k / m) + m - k without cancellation, given the excess k - m (Loader 2000)."""
    total = count + mean
    close = jnp.abs(excess) < 0.1 * total
    v = jnp.where(close, excess, 0) / jnp.where(close, total, 1)
    series = excess * v + count * v**3 * polynomial(v * v, [2 / k for k in range(3, 17, 2)])
    ratio = mean / jnp.where(count == 0, 1, count)
    return jnp.where(close, series, -xlogy(count, ratio) - excess)


@jax.jit
def log_poisson(count: Array, rate: Array) -> Array:
    """The Poisson log probability in Loader's saddle-point form; the count may be fractional."""
    return log_poisson_peak(count) - deviance(count, rate, count - rate)


@jax.jit
def log_poisson_from_log_rate(count: Array, log_rate: Array) -> Array:
    """As `log_poisson`, and right where the rate itself would underflow."""
    tiny = log_rate < -30
    plain = times(count, log_rate) - jnp.exp(log_rate) - lax.lgamma(count + 1)
    return jnp.where(tiny, plain, log_poisson(count, jnp.exp(jnp.where(tiny, 0, log_rate))))


@jax.jit
def log_binomial(successes: Array, failures: Array, p: Array, q: Array) -> Array:
    """The binomial log probability in saddle-point form, where q = 1 - p."""
    total = successes + failures
    excess = successes * q - failures * p
    peak = log_poisson_peak(successes) + log_poisson_peak(failures) - log_poisson_peak(total)
    return peak - deviance(successes, total * p, excess) - deviance(failures, total * q, -excess)


@jax.jit
def log_multinomial(counts: Array, log_probs: Array) -> Array:
    """The multinomial log probability: independent Poisson counts, given their total."""
    total = counts.sum(-1)
    held = jnp.maximum(log_probs, -60)  # below it a probability could underflow
    parts = log_poisson(counts, total[..., None] * jnp.exp(held)) + times(counts, log_probs - held)
    return parts.sum(-1) - log_poisson_peak(total)


@jax.jit
def log_negative_binomial(count: Array, mean: Array, concentration: Array) -> Array:
    """The negative binomial log probability, right for huge counts and concentrations alike."""
    valid = (mean >= 0) & (concentration > 0)
    total = nan_unless(valid, mean + concentration)
    binomial = log_binomial(count, concentration, mean / total, concentration / total)
    return binomial - jnp.log1p(count / concentration)


@jax.jit
def log_gamma_ratio(x: Array, step: Array | float) -> Array:
    """log Γ(x + step) - log Γ(x), without cancellation at huge x."""
    large = x > 10
    big, small = jnp.where(large, x, 10), jnp.where(large, 1, x)
    leading = (big + step - 0.5) * jnp.log1p(step / big) + step * (jnp.log(big) - 1)
    stirling = leading + _stirling_series(big + step) - _stirling_series(big)
    return jnp.where(large, stirling, log_gamma(small + step) - log_gamma(small))


@jax.jit
def gamma_entropy(concentration: Array) -> Array:
    """The entropy of a gamma distribution of rate 1."""
    large = concentration > 30
    big, a = jnp.where(large, concentration, 30), jnp.where(large, 1, concentration)
    series = polynomial(1 / big, [0.5 + LOG_SQRT_2PI, -1 / 3, -1 / 12, -1 / 90, 1 / 120, 1 / 210])
    plain = a + log_gamma(a) + (1 - a) * lax.digamma(a)
    return jnp.where(large, 0.5 * jnp.log(big) + series, plain)


def log_gamma_density(x: Array, concentration: Array, rate: Array) -> Array:
    """The gamma log density: the usual sum, unless a huge concentration would cancel in it."""
    normaliser = concentration * jnp.log(rate) - log_gamma(concentration)
    usual = xlogy(concentration - 1, x) - rate * x + normaliser
    if not is_large(concentration, if_traced=False):
        return usual
    large = concentration > 100
    count = jnp.where(large, concentration - 1, 1)
    return jnp.where(
        large, log_poisson(count, jnp.where(large, rate * x, 1)) + jnp.log(rate), usual
    )


@jax.jit
def log_dirichlet_multinomial(counts: Array, concentration: Array) -> Array:
    """The Dirichlet-multinomial log probability: negative binomial counts, given their total."""
    total, strength = counts.sum(-1), concentration.sum(-1)
    # Any common odds give the same answer; these keep every term small.
    odds = lax.stop_gradient(jnp.maximum(total, 1) / strength)
    parts = log_negative_binomial(counts, concentration * odds[..., None], concentration)
    return parts.sum(-1) - log_negative_binomial(total, strength * odds, strength)


@jax.custom_jvp
def log1p_square(z: Array) -> Array:
    """log(1 + z²), right where z² would overflow."""
    size = jnp.abs(z)
    huge = size > 1e9
    return jnp.where(huge, 2.0, 1.0) * jnp.log1p(jnp.where(huge, size - 1, size * size))


log1p_square.defjvps(lambda dz, _, z: dz * (2 * z / (1 + z * z)))


@jax.custom_jvp
def log_mix(weights: Array, log_terms: Array) -> Array:
    """log Σ weights × exp(log_terms) over the last axis, with the right slope at a weight of 0."""
    terms = jnp.where(weights == 0, -jnp.inf, jnp.log(weights) + log_terms)
    top = terms.max(-1)
    top = jnp.where(jnp.isfinite(top), top, 0)
    return top + jnp.log(jnp.exp(terms - top[..., None]).sum(-1))


@log_mix.defjvp
def _log_mix_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (weights, log_terms), (d_weights, d_terms) = primals, tangents
    total = log_mix(weights, log_terms)
    log_ratios = log_terms - jnp.where(total == -jnp.inf, jnp.inf, total)[..., None]
    # Capped, since a component of weight 0 can be any number of times likelier than the mixture.
    slopes = jnp.exp(jnp.minimum(log_ratios, -math.log(jnp.finfo(total.dtype).tiny)))
    return total, (slopes * d_weights + slopes * weights * d_terms).sum(-1)


@jax.jit
def log_mix_pair(weight_a: Array, weight_b: Array, a: Array, b: Array) -> Array:
    """`log_mix` of two terms, which takes one exponential and vectorises."""
    # A weight of 0 is raised to a floor, so that the slope in it survives the logarithm.
    # Its term is held within `lead` of the other, so that the floor never shows in the sum.
    limits = jnp.finfo(a.dtype)
    floor = float(limits.tiny / limits.eps)
    lead = math.log(float(limits.eps) / floor) - 2

    def weighted(weight: Array, term: Array, other: Array) -> Array:
        most = lax.stop_gradient(other) + jnp.where(weight == 0, lead, jnp.inf)
        return jnp.where(term > most, most, term) + jnp.log(weight + floor * (weight == 0))

    return logaddexp(weighted(weight_a, a, b), weighted(weight_b, b, a))
