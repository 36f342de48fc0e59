"""Metropolis-Hastings with a user's proposal, which works on the latents' own values."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.inference.mcmc.kernels.base import Kernel, Proposal, built_in
from ppl.inference.mcmc.kernels.transition import (
    Density,
    Info,
    Noise,
    Point,
    Tuning,
    accept_or_reject,
)
from ppl.inference.mcmc.kernels.user_moves import UserMove
from ppl.inference.mcmc.values import ValueTarget
from ppl.runtime.program import Program, stage


@built_in
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Proposed(Kernel):
    """`propose` maps a point and a key to a proposal and its Hastings correction."""

    propose: Program
    uses_gradients = _is_whitened = _starts_at_modes = False

    def step(
        self, noise: Noise, state: Point, density: Density, tuning: Tuning
    ) -> tuple[Point, Info]:
        position, correction = self.propose(state.position, noise.seed)
        # A step size of 0 asks for the density where the chain is.
        moves = tuning.step_size > 0
        proposal = density(jnp.where(moves, position, state.position))
        return accept_or_reject(noise.uniform(0), state, proposal, jnp.where(moves, correction, 0))


def stage_proposal(target: ValueTarget, proposal: Proposal) -> Proposed:
    move = UserMove(target.problem, proposal, tuple(target.problem.latents))

    def propose(x: Array, key: Array) -> tuple[Array, Array]:
        new, correction = move.propose(key, target.split(x))
        return target.join(new), correction

    return Proposed(stage(propose, np.zeros(target.dimension), np.zeros(2, np.uint32)))
