"""Hamiltonian Monte Carlo (Duane et al., 1987; Neal, 2011)."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.inference.mcmc.kernels.transition import (
    Density,
    Info,
    Noise,
    Point,
    choose,
    energy,
    leapfrog,
    relative_weight,
)

# The steps taken, the point, its momentum, and whether its log density is finite.
_Path = tuple[Array | np.int32, Point, Array, Array | np.bool_]


def hmc_transition(
    density: Density, start: Point, step: Array, noise: Noise, count: Array
) -> tuple[Point, Info]:
    """Take `count` leapfrog steps, and accept or reject the end point."""
    start_energy = energy(start, noise.normal)

    def advance(state: _Path) -> _Path:
        taken, point, momentum, _ = state
        point, momentum = leapfrog(density, point, momentum, step)
        return taken + 1, point, momentum, jnp.isfinite(point.log_density)

    # Stopping at a non-finite density preserves reversibility, as the reverse path meets it too.
    path: _Path = np.int32(0), start, noise.normal, np.True_
    taken, end, momentum, _ = lax.while_loop(lambda x: (x[0] < count) & x[3], advance, path)
    end_energy = energy(end, momentum)
    weight, diverged = relative_weight(start_energy, end_energy)
    point = choose(noise.uniform(0) < weight, end, start)
    error = end_energy - start_energy
    return point, Info(jnp.minimum(weight, 1.0), taken, diverged, start_energy, error)
