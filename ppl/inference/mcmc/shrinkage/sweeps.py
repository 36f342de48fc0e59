"""The cheap moves of the shrinkage sampler, each of which passes over the design matrix once."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.inference.mcmc.shrinkage.state import (
    Design,
    State,
    Tuning,
    adapted,
    choose,
    combination,
    computed,
    is_usable,
    two_humped,
)
from ppl.runtime.jaxpr.stand_ins import row_of
from ppl.structure.shrinkage.regression import Scales

_WALK_PERIOD = 8  # The locals walk in one of this many sweeps, and jump in the others.
_WALK = 3.4  # the half-width of a uniform step of a local, in units of its spread
_T_SCALE = 0.8  # of the t proposal of a local, likewise


class Noise(NamedTuple):
    """The random numbers of one sweep, or how many it takes. Each name says the distribution."""

    local_uniforms: Array
    global_uniforms: Array
    stretch_uniforms: Array
    local_exponentials: Array
    global_exponentials: Array
    mixing_exponentials: Array
    stretch_exponentials: Array
    coefficient_normals: Array
    global_normals: Array
    mixing_normals: Array
    stretch_normals: Array


class Point(NamedTuple):
    """A state, with what has been computed from it."""

    state: State
    scales: Scales
    fitted: Array  # the columns times the coefficients
    accepted: Array  # how many steps of the globals have been accepted so far


LogLikelihood = Callable[[Point], Array]


def update_coefficients(
    design: Design, tuning: Tuning, point: Point, noise: Noise, number: Array
) -> Point:
    """Update each coefficient in turn, together with its locals. `number` is the sweep's.

    The locals make a Metropolis step with that coefficient integrated out (Tipping & Faul, 2003),
    so it can go from nothing to a large value at once. Only one term of the acceptance ratio
    depends on the other coefficients, and the rest is computed for all of them beforehand.
    """
    state, old = point.state, point.scales
    walks = number % _WALK_PERIOD == _WALK_PERIOD // 2
    proposed, log_ratios = _propose_locals(tuning, state, noise.local_uniforms, walks)
    new = computed(design.scales(state.global_values, proposed))
    targets, weights = computed(design.rows(state, old))
    information = weights @ design.squares
    before, after = 1 + old.variances * information, 1 + new.variances * information
    log_ratios = design.by_coefficient(log_ratios) + new.local_terms - old.local_terms
    log_ratios += jnp.log(before / after) / 2
    is_valid = is_usable(new.variances) & (log_ratios < np.inf)
    thresholds = jnp.where(is_valid, -noise.local_exponentials - log_ratios, np.inf)
    variances = old.variances / before, new.variances / after
    normals, of_fixed = jnp.split(noise.coefficient_normals, [design.shrunk_count])
    table = _Column(state.shrunk, information, thresholds, *variances, normals)

    def update(residuals: Array, given: tuple[Array, _Column]) -> tuple[Array, tuple[Array, Array]]:
        column, own = given
        value, is_accepted = computed(own.updated(jnp.sum(column * weights * residuals)))
        return residuals - (value - own.value) * column, (value, is_accepted)

    residuals = targets - point.fitted
    residuals, results = lax.scan(update, residuals, (design.shrunk, table))
    shrunk, accepted = results
    residuals, fixed = _draw_fixed(design, state.fixed, residuals, weights, of_fixed)
    local_values = jnp.where(design.by_local(accepted), proposed, state.local_values)
    state = state._replace(local_values=local_values, shrunk=shrunk, fixed=fixed)
    # The first three of the scales have an entry for each coefficient, and the rest are unchanged.
    scales = Scales._make(choose(accepted, new[:3], old[:3]) + old[3:])
    return computed(Point(state, scales, targets - residuals, point.accepted))


def _propose_locals(
    tuning: Tuning, state: State, uniforms: Array, walks: Array
) -> tuple[Array, Array]:
    """Propose a random walk, or else values that are independent of the present ones.

    Returns the values, and their parts of the log Hastings ratio.
    """
    centres = tuning.centres + combination(state.global_values, tuning.slopes)
    widths, signed = _T_SCALE * tuning.spreads, 2 * uniforms - 1
    # This is the quantile function of Student's t with 2 degrees of freedom.
    t = signed / jnp.sqrt(2 * uniforms * (1 - uniforms))
    log_ratios = 1.5 * jnp.log((2 + t**2) / (2 + ((state.local_values - centres) / widths) ** 2))
    walked = state.local_values + _WALK * tuning.spreads * signed
    return computed(choose(walks, (walked, 0.0), (centres + widths * t, log_ratios)))


class _Column(NamedTuple):
    """What the update of one shrunk coefficient needs, apart from the residuals."""

    value: Array
    information: Array
    threshold: Array  # which the residuals' term of the log acceptance ratio must exceed
    variance: Array  # given the other coefficients
    proposed_variance: Array
    normal: Array

    def updated(self, gradient: Array) -> tuple[Array, Array]:
        """The new value, and whether the locals move, given the log likelihood's gradient."""
        evidence = gradient + self.information * self.value
        is_accepted = evidence**2 * (self.proposed_variance - self.variance) / 2 > self.threshold
        variance = jnp.where(is_accepted, self.proposed_variance, self.variance)
        return variance * evidence + jnp.sqrt(variance) * self.normal, is_accepted


def _draw_fixed(
    design: Design, values: Array, residuals: Array, weights: Array, normals: Array
) -> tuple[Array, Array]:
    """Draw in turn each coefficient that is not shrunk. Returns the residuals, and the values."""

    def update(residuals: Array, given: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        column, value, normal = given
        sd = 1 / jnp.sqrt(jnp.sum(column**2 * weights))
        change = computed(sd * (sd * jnp.sum(column * weights * residuals) + normal))
        return residuals - change * column, value + change

    if not len(values):
        return residuals, values
    return lax.scan(update, residuals, (design.fixed, values, normals))


def normal_log_likelihood(design: Design, point: Point) -> Array:
    targets, weights = design.rows(point.state, point.scales)
    return -jnp.sum(weights * (targets - point.fitted) ** 2) / 2


def update_globals(
    design: Design,
    tuning: Tuning,
    point: Point,
    noise: Noise,
    gain: Array,
    log_likelihood: LogLikelihood,
) -> Point:
    """Make a Metropolis step in each direction of the globals, whose lengths adapt at `gain`.

    Each coefficient keeps its place in an approximation of its conditional posterior. So a small
    one shrinks with its prior sd, and a large one stays (Papaspiliopoulos, Roberts & Sköld, 2007).
    """
    if not len(tuning.directions):
        return point
    steps = two_humped(noise.global_normals, noise.global_uniforms)

    def approximation(scales: Scales) -> tuple[Array, Array, Array]:
        """Each coefficient's mean and sd, and the factor by which the data reduce its variance."""
        factor = jnp.mean(scales.precision) / tuning.precision
        ratio = 1 + scales.variances * tuning.information * factor
        variances = scales.variances / ratio
        return variances * tuning.evidence * factor, jnp.sqrt(variances), ratio

    means, sds, _ = approximation(point.scales)
    standardised = computed((point.state.shrunk - means) / sds)

    def log_density(point: Point) -> Array:
        state, scales = point.state, point.scales
        ratio = approximation(scales)[2]
        priors = scales.local_terms - (jnp.log(ratio) + state.shrunk**2 / scales.variances) / 2
        priors = jnp.where(is_usable(scales.variances), priors, -np.inf)
        return scales.global_term + jnp.sum(priors) + log_likelihood(point)

    def step(direction: Array, carry: tuple[Point, Array]) -> tuple[Point, Array]:
        state = carry[0].state
        distance = jnp.exp(row_of(state.sweep_log_steps, direction)) * row_of(steps, direction)
        moved = tuning.moved(state, direction, distance)
        scales = computed(design.scales(moved.global_values, moved.local_values))
        means, sds, _ = approximation(scales)
        moved = moved._replace(shrunk=means + sds * standardised)
        proposed = Point(moved, scales, design.fitted(moved), carry[0].accepted + 1)
        value = log_density(proposed)
        is_accepted = value - carry[1] > -row_of(noise.global_exponentials, direction)
        is_accepted, value = computed((is_accepted & (value < np.inf), value))
        point, value = choose(is_accepted, (proposed, value), carry)
        log_steps = adapted(state.sweep_log_steps, direction, is_accepted, gain)
        return point._replace(state=point.state._replace(sweep_log_steps=log_steps)), value

    directions = np.int32(len(tuning.directions))
    return lax.fori_loop(np.int32(0), directions, step, (point, log_density(point)))[0]
