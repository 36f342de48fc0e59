"""Halving the step size within a trajectory, where the posterior is too curved for a whole step.

This is the deterministic form of WALNUTS (Bou-Rabee, Carpenter, Kleppe & Liu, 2025). A step is
attempted as 1, 2, 4, ... leapfrog steps, until the energy stays within a tolerance along them. The
way back must choose the same number, or the sampler would not be reversible. So each smaller
number is then attempted backward from the new point, and all of those must fail.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.inference.mcmc.kernels.transition import Density, Point, choose, energy, leapfrog

# A step that still fails after this many halvings is a divergence.
_MOST_HALVINGS = 15
# So is one that meets a density of zero, or an undefined one, after this many.
_HALVINGS_AT_A_WALL = 5
_TOLERANCE = 2.0  # on the range of the energy within one step

_Count = Array | np.int32


class Step(NamedTuple):
    """The end of one step of a trajectory."""

    point: Point
    momentum: Array
    energy: Array
    evaluations: _Count = np.int32(1)
    is_reversible: Array | bool = True  # If not, the trajectory must not include it.


# The level of the next attempt, the step so far, and whether to make that attempt.
_Search = tuple[_Count, Step, Array]
# The latest point of an attempt, and the lowest and the highest energy along it.
_Path = tuple[Step, Array, Array]


def whole_step(density: Density, point: Point, momentum: Array, size: Array) -> Step:
    point, momentum = leapfrog(density, point, momentum, size)
    return Step(point, momentum, energy(point, momentum))


def refined_step(density: Density, point: Point, momentum: Array, size: Array) -> Step:
    """Take a step in as many parts as it needs. If no number will do, its energy is infinite.

    One loop makes the attempts in both directions, so that the density is compiled once. Its level
    n ≥ 0 goes forward with n halvings, and its level -n - 1 goes backward with n halvings. Failure
    always leads to the next level, so the backward attempts are over when it reaches 0.
    """

    def attempt(state: _Search) -> _Search:
        level, start, _ = state
        is_forward, halvings = level >= 0, jnp.maximum(level, -1 - level)
        part = jnp.where(is_forward, size, -size) / (1 << halvings).astype(size.dtype)
        end, holds = _integrate(density, start, part, 1 << halvings)
        is_walled = ~jnp.isfinite(end.energy) & (halvings >= _HALVINGS_AT_A_WALL)
        gives_up = ~holds & (is_walled | (halvings == _MOST_HALVINGS))
        kept = choose(holds & is_forward, end[:3], start[:3])
        step = Step(*kept, end.evaluations, is_reversible=is_forward | ~(holds | gives_up))
        step = step._replace(energy=jnp.where(gives_up & is_forward, np.inf, step.energy))
        level = jnp.where(holds & is_forward, -level, level + 1)
        return level, step, step.is_reversible & ~gives_up & (level != 0)

    start = Step(point, momentum, energy(point, momentum), np.int32(0), jnp.array(True))
    first: _Search = np.int32(0), start, jnp.array(True)
    return lax.while_loop(lambda state: state[2], attempt, first)[1]


def _integrate(density: Density, start: Step, size: Array, count: Array) -> tuple[Step, Array]:
    """Take up to `count` leapfrog steps, and return whether the energy stayed within tolerance."""

    def holds(state: _Path) -> Array:
        last, lowest, highest = state
        return (highest - lowest <= _TOLERANCE) & jnp.isfinite(last.energy)

    def goes_on(state: _Path) -> Array:
        taken = state[0].evaluations - start.evaluations
        return (taken == 0) | ((taken < count) & holds(state))

    def advance(state: _Path) -> _Path:
        last, lowest, highest = state
        new = whole_step(density, last.point, last.momentum, size)
        new = new._replace(evaluations=last.evaluations + 1, is_reversible=last.is_reversible)
        return new, jnp.minimum(lowest, new.energy), jnp.maximum(highest, new.energy)

    path = lax.while_loop(goes_on, advance, (start, start.energy, start.energy))
    return path[0], holds(path)
