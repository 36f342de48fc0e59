"""Pólya-gamma weights, given which a logistic likelihood is normal (Polson, Scott & Windle, 2013).

A row with the outcome y and the logit η has a weight ω ~ PG(1, η). Given that, it is as if
(y - 1/2) / ω had been observed with mean η and precision ω.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

# The density of 4ω has two alternating series. On its own side of this point, three terms of
# either are exact to the last digit.
_SWITCH = 2 / np.pi


def update_weights(weights: Array, logits: Array, normals: Array, exponentials: Array) -> Array:
    """Make a Metropolis step for each weight, with a log-normal proposal of about its moments.

    Unlike rejection sampling, that takes a fixed count of random numbers. The proposal has the
    heavier tails on both sides, and is accepted about 19 times in 20.
    """
    tilt = jnp.maximum(jnp.abs(logits), 1e-3)
    spread = 0.55 / jnp.sqrt(1 + (tilt / 3.8) ** 2)  # the variance of the logarithm
    centre = jnp.log(jnp.tanh(tilt / 2) / (2 * tilt)) - spread / 2

    def log_ratio(weight: Array, logarithm: Array) -> Array:
        target = _log_density_of_logarithm(weight, logarithm) - weight * logits**2 / 2
        return target + (logarithm - centre) ** 2 / (2 * spread)

    logarithms = centre + jnp.sqrt(spread) * normals
    proposed = jnp.exp(logarithms)
    gain = log_ratio(proposed, logarithms) - log_ratio(weights, jnp.log(weights))
    return jnp.where(gain > -exponentials, proposed, weights)


def _log_density_of_logarithm(weight: Array, logarithm: Array) -> Array:
    """The log density of log ω, where ω ~ PG(1, 0)."""
    x, log_x = 4 * weight, logarithm + np.log(4)
    is_left = x < _SWITCH
    rate = jnp.where(is_left, 2 / x, np.pi**2 * x / 2)
    ratio = jnp.exp(-2 * rate)
    first = jnp.where(is_left, 1.5 * (np.log(_SWITCH) - log_x), 0) + np.log(np.pi / 2) - rate / 4
    return first + jnp.log(1 - 3 * ratio + 5 * ratio**3) + log_x
