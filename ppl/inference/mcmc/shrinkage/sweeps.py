"""The cheap moves of the shrinkage sampler, each of which passes over the design matrix once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.inference.mcmc.shrinkage.polya_gamma import update_weights
from ppl.inference.mcmc.shrinkage.state import (
    Design,
    State,
    Tuning,
    adapted,
    combination,
    two_humped,
)
from ppl.runtime.jaxpr.stand_ins import row_of
from ppl.runtime.types import PyTree
from ppl.structure.shrinkage.regression import Scales

_WALK = 3.4  # the half-width of a uniform step of a local, in units of its spread
_T_SCALE = 0.8  # of the t proposal of a local, likewise
_SMALLEST_VARIANCE = 1e-290  # Beyond this the squares of the coefficients underflow.


class Noise(NamedTuple):
    """The random numbers of one sweep, or how many it takes. Each name says the distribution."""

    walk_uniforms: Array
    jump_uniforms: Array
    global_uniforms: Array
    walk_exponentials: Array
    jump_exponentials: Array
    global_exponentials: Array
    mixing_exponentials: Array
    coefficient_normals: Array
    global_normals: Array
    mixing_normals: Array


class Point(NamedTuple):
    """A state, with what has been computed from it."""

    state: State
    scales: Scales
    fitted: Array  # the columns times the coefficients
    accepted: Array  # how many steps of the globals have been accepted so far


def choose(condition: Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), if_true, if_false)


def is_usable(variances: Array) -> Array:
    return (variances > _SMALLEST_VARIANCE) & (variances < 1 / _SMALLEST_VARIANCE)


def sweep(design: Design, tuning: Tuning, point: Point, noise: Noise, gain: Array) -> Point:
    """Update every latent once. `gain` is the rate at which the globals' steps adapt."""
    if design.is_logistic:
        point = _update_mixing(design, point, noise)
    point = _update_coefficients(design, tuning, point, noise)
    return _update_globals(design, tuning, point, noise, gain) if len(tuning.directions) else point


def _update_mixing(design: Design, point: Point, noise: Noise) -> Point:
    state = point.state
    logits = design.offset + combination(state.global_values, design.shifts)
    logits += point.fitted[: len(logits)]
    mixing = update_weights(state.mixing, logits, noise.mixing_normals, noise.mixing_exponentials)
    return point._replace(state=state._replace(mixing=mixing))


def _update_coefficients(design: Design, tuning: Tuning, point: Point, noise: Noise) -> Point:
    """Update each coefficient in turn, together with its locals.

    The locals make two Metropolis steps with that coefficient integrated out: a random walk, and a
    jump that is independent of where they are. So a coefficient can go from nothing to a large
    value at once. The proposals do not depend on the other coefficients, and are prepared together.
    """
    state, count = point.state, design.shrunk_count
    centres = tuning.centres + combination(state.global_values, tuning.slopes)
    walked = state.local_values + _WALK * tuning.spreads * (2 * noise.walk_uniforms - 1)
    # This is the quantile function of Student's t with 2 degrees of freedom.
    t = (2 * noise.jump_uniforms - 1) * lax.rsqrt(
        2 * noise.jump_uniforms * (1 - noise.jump_uniforms)
    )
    options = state.local_values, walked, centres + _T_SCALE * tuning.spreads * t
    scales = [point.scales, *(design.scales(state.global_values, x) for x in options[1:])]

    def log_proposal(local_values: Array) -> Array:
        t = (local_values - centres) / (_T_SCALE * tuning.spreads)
        return design.by_coefficient(-1.5 * jnp.log(2 + t * t))

    targets, weights = design.rows(state, point.scales)
    information = weights @ design.squares
    variances, scores = zip(*(_marginal(x, information) for x in scales), strict=True)
    stay, walk, jump = map(log_proposal, options)
    # Each step is taken if the data's part of its log ratio exceeds a threshold.
    thresholds = (
        scores[0] - scores[1] - noise.walk_exponentials,
        scores[0] - stay - scores[2] + jump - noise.jump_exponentials,
        scores[1] - walk - scores[2] + jump - noise.jump_exponentials,
    )
    of_fixed = jnp.sum(design.columns[count:] ** 2 * weights, 1)
    table = _Column(
        state.coefficients,
        noise.coefficient_normals,
        jnp.hstack([information, of_fixed]),
        *(jnp.hstack([x, 1 / of_fixed]) for x in variances),
        *(jnp.hstack([x, jnp.full_like(of_fixed, np.inf)]) for x in thresholds),
    )

    def update(residuals: Array, given: tuple[Array, _Column]) -> tuple[Array, PyTree]:
        column, own = given
        coefficient, choice = own.updated(jnp.sum(column * weights * residuals))
        return residuals - (coefficient - own.coefficient) * column, (coefficient, choice)

    residuals, (coefficients, choices) = lax.scan(
        update, targets - point.fitted, (design.columns, table)
    )
    choices = choices[:count]
    local_values = lax.select_n(design.by_local(choices), *options)
    # The first three of the scales have an entry for each coefficient.
    chosen = [lax.select_n(choices, *(x[field] for x in scales)) for field in range(3)]
    state = state._replace(local_values=local_values, coefficients=coefficients)
    return Point(state, Scales(*chosen, *point.scales[3:]), targets - residuals, point.accepted)


def _marginal(scales: Scales, information: Array) -> tuple[Array, Array]:
    """Each coefficient's variance given the others, and its locals' log density without it.

    That density lacks the part that depends on the residuals (Tipping & Faul, 2003).
    """
    ratio = 1 + scales.variances * information
    score = scales.local_terms - jnp.log(ratio) / 2
    is_valid = is_usable(scales.variances) & jnp.isfinite(score)
    return scales.variances / ratio, jnp.where(is_valid, score, -np.inf)


class _Column(NamedTuple):
    """What the update of one coefficient needs, apart from the residuals."""

    coefficient: Array
    normal: Array
    information: Array
    variance: Array  # given the other coefficients, with the locals as they are
    variance_if_walked: Array
    variance_if_jumped: Array
    to_walk: Array  # the thresholds
    to_jump: Array
    to_jump_if_walked: Array

    def updated(self, gradient: Array) -> tuple[Array, Array]:
        """The new coefficient, and which locals go with it, given the likelihood's gradient."""
        evidence = gradient + self.information * self.coefficient
        weight = evidence**2 / 2
        walks = weight * (self.variance_if_walked - self.variance) > self.to_walk
        variance = jnp.where(walks, self.variance_if_walked, self.variance)
        threshold = jnp.where(walks, self.to_jump_if_walked, self.to_jump)
        jumps = weight * (self.variance_if_jumped - variance) > threshold
        variance = jnp.where(jumps, self.variance_if_jumped, variance)
        choice = jnp.where(jumps, np.int32(2), walks.astype(np.int32))
        return variance * evidence + jnp.sqrt(variance) * self.normal, choice


def _update_globals(
    design: Design, tuning: Tuning, point: Point, noise: Noise, gain: Array
) -> Point:
    """Make a Metropolis step in each direction of the globals.

    Each coefficient is rescaled with its approximate posterior sd. So a small one keeps its ratio
    to its prior sd, and a large one its value (Papaspiliopoulos, Roberts & Sköld, 2007).
    """
    count, steps = design.shrunk_count, two_humped(noise.global_normals, noise.global_uniforms)

    def sds(scales: Scales) -> Array:
        return jnp.sqrt(scales.variances / (1 + scales.variances * tuning.information))

    standardised = point.state.coefficients[:count] / sds(point.scales)

    def log_density(point: Point) -> Array:
        state, scales, fitted, _ = point
        ratio = 1 + scales.variances * tuning.information
        priors = scales.local_terms - (jnp.log(ratio) + standardised**2 / ratio) / 2
        priors = jnp.where(is_usable(scales.variances), priors, -np.inf)
        targets, weights = design.rows(state, scales)
        return scales.global_term + jnp.sum(priors) - jnp.sum(weights * (targets - fitted) ** 2) / 2

    def step(direction: Array, carry: tuple[Point, Array]) -> tuple[Point, Array]:
        state = carry[0].state
        distance = jnp.exp(row_of(state.sweep_log_steps, direction)) * row_of(steps, direction)
        moved = tuning.moved(state, direction, distance)
        scales = design.scales(moved.global_values, moved.local_values)
        coefficients = jnp.hstack([standardised * sds(scales), state.coefficients[count:]])
        moved = moved._replace(coefficients=coefficients)
        proposed = Point(moved, scales, coefficients @ design.columns, carry[0].accepted + 1)
        value = log_density(proposed)
        is_accepted = value - carry[1] > -row_of(noise.global_exponentials, direction)
        is_accepted &= value < np.inf
        point, value = choose(is_accepted, (proposed, value), carry)
        log_steps = adapted(state.sweep_log_steps, direction, is_accepted, gain)
        return point._replace(state=point.state._replace(sweep_log_steps=log_steps)), value

    directions = np.int32(len(tuning.directions))
    return lax.fori_loop(np.int32(0), directions, step, (point, log_density(point)))[0]
