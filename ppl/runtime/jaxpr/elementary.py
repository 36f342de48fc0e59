"""Elementary and gamma functions in plain arithmetic, which can be fused and vectorised."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# log 2 in two parts. The first has so few digits that its product with an exponent is exact.
_LOG_2_HIGH = 22713 / 2**15
_LOG_2_LOW = 1.4286068203094173e-06
# The Bernoulli numbers of even order. With these, Stirling's series is exact in float64 from 8 on.
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}
_BERNOULLI[16] = -3617 / 510


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Evaluate c[0] + c[1] x + ... by Estrin's scheme, whose pairs do not wait for each other."""
    terms: list[Array | float] = list(coefficients)
    while len(terms) > 1:
        pairs = [low + high * x for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = [*pairs, *terms[2 * len(pairs) :]], x * x
    return jnp.asarray(terms[0])


def _nearest_integer(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


@jax.jit
def exp(x: Array) -> Array:
    """exp(x) in float64, as 2ⁿ exp(r) with |r| <= log(2) / 2. Results under 4e-308 may be 0."""
    x = jnp.where(x < -708.7, -708.7, jnp.where(x > 710, 710, x))
    n = _nearest_integer(x * (1 / math.log(2)))
    r = (x - n * _LOG_2_HIGH) - n * _LOG_2_LOW
    doubled = _polynomial(r, [2 / math.factorial(k) for k in range(13)])
    # Adding 2⁵² leaves the biased exponent of 2ⁿ⁻¹ in the lowest bits. 2ⁿ itself could overflow.
    bits = lax.bitcast_convert_type(n + (2.0**52 + 1022), np.int64) << 52
    # Without the barrier, XLA would repeat all this for each reader.
    return lax.optimization_barrier(doubled * lax.bitcast_convert_type(bits, np.float64))


def _sin_pi(x: Array) -> Array:
    """sin(πx), for x from -1/2 to 1/2."""
    taylor = [(-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(10)]
    return x * _polynomial(x * x, taylor)


def _shifted(y: Array) -> tuple[Array, list[Array]]:
    """Return y + 8 if y is small, and y (y + 1) ... (y + 7) as four factors (y + j) (y + 7 - j)."""
    first = y * (y + 7)
    return jnp.where(y < 8, y + 8, y), [first, first + 6, first + 10, first + 12]


@jax.jit
def lgamma(x: Array) -> Array:
    """log |Γ(x)|, by Stirling's series, the recurrence and the reflection formula."""
    y = jnp.where(x < 0, 1 - x, x)
    z, (a, b, c, d) = _shifted(y)
    inverse = 1 / z
    series = _polynomial(inverse * inverse, [B / (k * (k - 1)) for k, B in _BERNOULLI.items()])
    stirling = (z - 0.5) * (jnp.log(z) - 1) + (
        inverse * series + 0.5 * math.log(2 * math.pi / math.e)
    )
    rising = jnp.where(y < 8, (a * b) * (c * d), 1)
    sine = _sin_pi(jnp.abs(x - _nearest_integer(x)))
    divisor = jnp.where(x < 0, sine / (math.pi * rising), rising)
    result = jnp.where(x < 0, -stirling, stirling) - jnp.log(divisor)
    is_pole = (x <= 0) & (x == _nearest_integer(x))
    return lax.optimization_barrier(jnp.where(is_pole, np.inf, result))


@jax.jit
def digamma(x: Array) -> Array:
    """The derivative of `lgamma`, by the same formulas."""
    y = jnp.where(x < 0, 1 - x, x)
    z, (a, b, c, d) = _shifted(y)
    inverse = 1 / z
    series = _polynomial(inverse * inverse, [B / k for k, B in _BERNOULLI.items()])
    reciprocals = (2 * y + 7) * (((a + b) * (c * d) + (c + d) * (a * b)) / ((a * b) * (c * d)))
    result = jnp.log(z) - inverse * (0.5 + inverse * series) - jnp.where(y < 8, reciprocals, 0)
    fraction = x - _nearest_integer(x)
    cotangent = _sin_pi(0.5 - jnp.abs(fraction)) / _sin_pi(fraction)
    result -= jnp.where(x < 0, math.pi * cotangent, 0)
    return lax.optimization_barrier(jnp.where((x < 0) & (fraction == 0), np.nan, result))
