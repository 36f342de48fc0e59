"""The moves that a sweep adds for a logistic regression, after those of the coefficients."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.inference.mcmc.shrinkage import polya_gamma
from ppl.inference.mcmc.shrinkage.state import Design, Tuning, choose, computed, two_humped
from ppl.inference.mcmc.shrinkage.sweeps import LogLikelihood, Noise, Point, update_globals


def update_weights_and_globals(
    design: Design, tuning: Tuning, point: Point, noise: Noise, number: Array, gain: Array
) -> Point:
    """Update the Pólya-gamma weights, and then make two kinds of move with their scores held."""
    logits = computed(design.logits(point.state, point.fitted))
    scores = computed(polya_gamma.scores_from(point.state.mixing, logits))
    randomness = noise.mixing_normals, noise.mixing_exponentials
    scores = computed(polya_gamma.update_scores(scores, logits, *randomness))

    def log_likelihood(point: Point) -> Array:
        logits = computed(design.logits(point.state, point.fitted))
        terms = computed(polya_gamma.log_joint(design.values, scores, logits))
        priors = design.fixed_precisions * point.fitted[len(logits) :] ** 2
        return jnp.sum(terms) - jnp.sum(priors) / 2

    # Where the classes are separable, the outcomes let all coefficients grow with a global scale.
    own = choose(number % 2 == 1, tuning.noncentred(), tuning)
    point = update_globals(design, own, point, noise, gain, log_likelihood)
    point = _stretch(design, tuning, point, noise, log_likelihood)
    mixing = polya_gamma.weights_from(scores, design.logits(point.state, point.fitted))
    # The two tunings alternate, and a transition has an even number of sweeps.
    state = point.state._replace(
        mixing=mixing,
        sweep_log_steps=point.state.noncentred_log_steps,
        noncentred_log_steps=point.state.sweep_log_steps,
    )
    return point._replace(state=state)


def _stretch(
    design: Design, tuning: Tuning, point: Point, noise: Noise, log_likelihood: LogLikelihood
) -> Point:
    """Make a Metropolis step that multiplies the large coefficients by one factor.

    If the classes are nearly separable, the outcomes say little about that factor, but the weights
    say much. So the updates that are given the weights change it slowly.
    """
    old, variances = point.state.shrunk, point.scales.variances
    # Each row gives the factor's logarithm a precision of about 0.3, and the priors about 15.
    step = 2.3 / np.sqrt(0.3 * len(design.values) + 15)
    distance = step * two_humped(noise.stretch_normals, noise.stretch_uniforms)
    exponents = distance * (1 - 1 / (1 + variances * tuning.information))
    moved = point.state._replace(shrunk=computed(old * jnp.exp(exponents)))
    proposed = point._replace(state=moved, fitted=design.fitted(moved))
    change = jnp.sum(exponents - (moved.shrunk**2 - old**2) / variances / 2)
    change += log_likelihood(proposed) - log_likelihood(point)
    return choose(computed(change > -noise.stretch_exponentials[0]), proposed, point)
