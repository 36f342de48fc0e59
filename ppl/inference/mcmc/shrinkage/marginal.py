"""The moves of the shrinkage sampler that integrate out all the coefficients at once.

They cost a matrix factorisation, and in return no correlation between the columns slows them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cholesky, solve_triangular

from ppl.inference.mcmc.shrinkage.state import (
    Design,
    Rows,
    State,
    Tuning,
    adapted,
    choose,
    computed,
    is_usable,
    two_humped,
)
from ppl.runtime.jaxpr.stand_ins import row_of

# Rounding errors in a factor are about 1e-16 of the ratio of the signal's variance to the noise's.
# States where that ratio is above this are left to the sweeps, which factorise nothing.
_MOST_SIGNAL = 1e11


class Noise(NamedTuple):
    """The random numbers of `marginal_update`, or how many it takes, as in `sweeps.Noise`."""

    global_uniforms: Array
    global_exponentials: Array
    global_normals: Array
    coefficient_normals: Array
    row_normals: Array


class _Marginal(NamedTuple):
    """The posterior of the coefficients given the other latents, and the density of those.

    A wide regression integrates out its shrunk coefficients through the covariance of the rows,
    and then the others through their precision. A tall one treats them all in the second way.
    """

    log_density: Array
    variances: Array
    rows: Rows
    covariance_root: Array  # of the standardised rows; empty if the regression is tall
    precision_root: Array
    mean: Array  # of the coefficients that `precision_root` covers


def is_wide(design: Design) -> bool:
    return design.shrunk_count > len(design.squares)


def marginal_update(
    design: Design, tuning: Tuning, state: State, noise: Noise, moves: Array, gain: Array
) -> State:
    """Move the globals in their first `moves` directions, and then draw all the coefficients."""
    steps = two_humped(noise.global_normals, noise.global_uniforms)

    def step(number: Array, carry: tuple[State, _Marginal]) -> tuple[State, _Marginal]:
        (state, current), direction = carry, jnp.maximum(number - 1, 0)
        distance = jnp.exp(row_of(state.marginal_log_steps, direction)) * row_of(steps, direction)
        moved = tuning.moved(state, direction, jnp.where(number > 0, distance, 0))
        proposed = _marginal(design, moved)
        change = proposed.log_density - current.log_density  # NaN if either is unusable
        is_accepted = change > -row_of(noise.global_exponentials, direction)
        state, current = choose(computed(is_accepted | (number == 0)), (moved, proposed), carry)
        own_gain = 2 * gain * (number > 0)  # These steps are few, so each counts for more.
        log_steps = adapted(state.marginal_log_steps, direction, is_accepted, own_gain)
        return state._replace(marginal_log_steps=log_steps), current

    marginal = _marginal(design, state)
    if len(steps):
        # The first step stays in place, so that the factorisation is compiled only once.
        blank = jax.tree.map(jnp.zeros_like, marginal)
        state, marginal = lax.fori_loop(np.int32(0), moves + 1, step, (state, blank))
    shrunk, fixed = jnp.split(_draw(design, marginal, noise), [design.shrunk_count])
    drawn = state._replace(shrunk=shrunk, fixed=fixed)
    return choose(jnp.isfinite(marginal.log_density), drawn, state)


def _marginal(design: Design, state: State) -> _Marginal:
    scales = design.scales(state.global_values, state.local_values)
    rows, variances = design.rows(state, scales), scales.variances
    roots = jnp.sqrt(rows.weights)
    columns, targets = jnp.vstack([design.shrunk, design.fixed]) * roots, rows.targets * roots
    precisions = jnp.zeros(len(design.fixed))
    if is_wide(design):
        scaled = design.shrunk * roots * jnp.sqrt(variances)[:, None]
        covariance_root = _root(scaled.T @ scaled + jnp.eye(len(targets)))
        both = jnp.vstack([design.fixed * roots, targets])
        both = solve_triangular(covariance_root, both.T, lower=True).T
        columns, targets, log_volume = both[:-1], both[-1], _log_determinant(covariance_root)
    else:
        covariance_root, log_volume = jnp.zeros((0, 0)), jnp.sum(jnp.log(variances)) / 2
        precisions = jnp.hstack([1 / variances, precisions])
    precision_root = _root(columns @ columns.T + jnp.diag(precisions))
    mean = _solve(precision_root, columns @ targets)
    squares = jnp.sum((targets - mean @ columns) ** 2) + jnp.sum(precisions * mean**2)
    value = scales.global_term + jnp.sum(scales.local_terms) - squares / 2
    value -= log_volume + _log_determinant(precision_root)
    is_accurate = rows.weights @ design.squares @ variances < _MOST_SIGNAL
    value = jnp.where(is_accurate & is_usable(variances).all() & (value < np.inf), value, np.nan)
    return _Marginal(value, variances, rows, covariance_root, precision_root, mean)


def _draw(design: Design, marginal: _Marginal, noise: Noise) -> Array:
    """Draw the coefficients, if wide as Bhattacharya, Chakraborty & Mallick (2016) do."""
    count = design.shrunk_count * is_wide(design)
    normals = noise.coefficient_normals
    last = marginal.mean + solve_triangular(marginal.precision_root.T, normals[count:])
    if not is_wide(design):
        return last
    from_prior, roots = (
        jnp.sqrt(marginal.variances) * normals[:count],
        jnp.sqrt(marginal.rows.weights),
    )
    residuals = marginal.rows.targets - from_prior @ design.shrunk - last @ design.fixed
    solved = roots * _solve(marginal.covariance_root, roots * residuals - noise.row_normals)
    return jnp.hstack([from_prior + marginal.variances * (design.shrunk @ solved), last])


def _root(matrix: Array) -> Array:
    # JAX 0.12.2 can fail to compile `lax.linalg.cholesky` here, but not this jitted form of it.
    return cholesky(matrix, lower=True)


def _solve(root: Array, vector: Array) -> Array:
    return solve_triangular(root, solve_triangular(root, vector, lower=True), lower=True, trans=1)


def _log_determinant(root: Array) -> Array:
    return jnp.sum(jnp.log(jnp.diagonal(root)))
