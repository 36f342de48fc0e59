"""Pólya-gamma weights, given which a logistic likelihood is normal (Polson, Scott & Windle, 2013).

A row with the outcome y and the logit η has a weight ω ~ PG(1, η). Given that, it is as if
(y - 1/2) / ω had been observed with mean η and precision ω.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.inference.mcmc.shrinkage.state import computed

# The density of 4ω has two alternating series. On its own side of this point, three terms of
# either are exact to the last digit.
_SWITCH = 2 / np.pi


def weights_from(scores: Array, logits: Array) -> Array:
    """The weights that have these scores.

    A chain holds each weight as its score under a log-normal of about its moments given the logit.
    Scores are nearly independent of the logits, so they do not hold those in place as weights do.
    """
    return jnp.exp(_log_weights(scores, logits)[0])


def scores_from(weights: Array, logits: Array) -> Array:
    centre, sd = _log_normal(logits)
    return (jnp.log(weights) - centre) / sd


def log_joint(outcomes: Array, scores: Array, logits: Array) -> Array:
    """The log density of each outcome and its score, up to a constant."""
    logarithms, sd = _log_weights(scores, logits)
    weights = computed(jnp.exp(logarithms))
    tilt = (outcomes - 0.5) * logits - weights * logits**2 / 2
    return tilt + _log_density_of_logarithm(weights, logarithms, sd)


def update_scores(scores: Array, logits: Array, normals: Array, exponentials: Array) -> Array:
    """Make a Metropolis step for each score, with a standard normal proposal.

    Unlike rejection sampling, that takes a fixed count of random numbers. The proposal has the
    heavier tails on both sides, and is seldom rejected.
    """
    old, new = (log_joint(jnp.zeros(()), x, logits) + x**2 / 2 for x in (scores, normals))
    return jnp.where(new - old > -exponentials, normals, scores)


def _log_weights(scores: Array, logits: Array) -> tuple[Array, Array]:
    centre, sd = _log_normal(logits)
    return centre + sd * scores, sd


def _log_normal(logits: Array) -> tuple[Array, Array]:
    """About the mean and the sd of log ω. The constants are fitted, and affect only efficiency."""
    squares = logits**2
    variance = 0.62 / jnp.sqrt(1 + squares / 11)
    log_mean = -jnp.log(16 + 4 * squares * (8 + squares) / (12 + squares)) / 2
    return computed((log_mean - variance / 2, jnp.sqrt(variance)))


def _log_density_of_logarithm(weight: Array, logarithm: Array, sd: Array) -> Array:
    """The log density of log ω / `sd`, where ω ~ PG(1, 0)."""
    x, log_x = 4 * weight, logarithm + np.log(4)
    is_left = x < _SWITCH
    rate = jnp.where(is_left, 2 / x, np.pi**2 * x / 2)
    ratio = computed(jnp.exp(-2 * jnp.minimum(rate, 20)))  # Beyond this it adds nothing.
    first = jnp.where(is_left, 1.5 * (np.log(_SWITCH) - log_x), 0) + np.log(np.pi / 2) - rate / 4
    return first + jnp.log(sd * (1 - 3 * ratio + 5 * ratio**3)) + log_x
