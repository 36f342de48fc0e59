"""The moves of the shrinkage sampler that integrate out all the coefficients at once.

They cost a matrix factorisation, and in return no correlation between the columns slows them.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from ppl.inference.mcmc.shrinkage.state import Design, Rows, State, Tuning, adapted, two_humped
from ppl.inference.mcmc.shrinkage.sweeps import choose, is_usable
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
    return design.shrunk_count > design.columns.shape[1]


def marginal_update(
    design: Design, tuning: Tuning, state: State, noise: Noise, moves: Array, gain: Array
) -> State:
    """Move the globals in their first `moves` directions, and then draw all the coefficients."""
    steps = two_humped(noise.global_normals, noise.global_uniforms)

    def step(direction: Array, carry: tuple[State, _Marginal]) -> tuple[State, _Marginal]:
        state, current = carry
        distance = jnp.exp(row_of(state.marginal_log_steps, direction)) * row_of(steps, direction)
        moved = tuning.moved(state, direction, distance)
        proposed = _marginal(design, moved)
        change = proposed.log_density - current.log_density  # NaN if either is unusable
        is_accepted = change > -row_of(noise.global_exponentials, direction)
        state, current = choose(is_accepted, (moved, proposed), carry)
        log_steps = adapted(state.marginal_log_steps, direction, is_accepted, gain)
        return state._replace(marginal_log_steps=log_steps), current

    marginal = _marginal(design, state)
    if len(steps):
        state, marginal = lax.fori_loop(np.int32(0), moves, step, (state, marginal))
    drawn = _draw(design, marginal, noise)
    is_drawn = jnp.isfinite(marginal.log_density)
    return state._replace(coefficients=jnp.where(is_drawn, drawn, state.coefficients))


def _marginal(design: Design, state: State) -> _Marginal:
    scales = design.scales(state.global_values, state.local_values)
    rows, variances, count = design.rows(state, scales), scales.variances, design.shrunk_count
    roots = jnp.sqrt(rows.weights)
    columns, targets = design.columns * roots, rows.targets * roots
    precisions = jnp.zeros(len(columns) - count)
    if is_wide(design):
        scaled = columns[:count] * jnp.sqrt(variances)[:, None]
        covariance_root = _root(scaled.T @ scaled + jnp.eye(len(targets)))
        both = jnp.vstack([columns[count:], targets])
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
    count = len(design.columns) - len(marginal.mean)
    normals = noise.coefficient_normals
    last = marginal.mean + solve_triangular(marginal.precision_root.T, normals[count:])
    if not is_wide(design):
        return last
    from_prior, roots = (
        jnp.sqrt(marginal.variances) * normals[:count],
        jnp.sqrt(marginal.rows.weights),
    )
    residuals = marginal.rows.targets - jnp.hstack([from_prior, last]) @ design.columns
    solved = roots * _solve(marginal.covariance_root, roots * residuals - noise.row_normals)
    return jnp.hstack([from_prior + marginal.variances * (design.columns @ solved)[:count], last])


def _root(matrix: Array) -> Array:
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


def _solve(root: Array, vector: Array) -> Array:
    return solve_triangular(root, solve_triangular(root, vector, lower=True), lower=True, trans=1)


def _log_determinant(root: Array) -> Array:
    return jnp.sum(jnp.log(jnp.diagonal(root)))
