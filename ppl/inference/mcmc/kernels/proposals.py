"""Metropolis-Hastings with a user's proposal, which works on the latents' own values."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.inference.mcmc.adaptation.base import NoAdaptation
from ppl.inference.mcmc.kernels.base import Proposal
from ppl.inference.mcmc.kernels.staged import StagedKernel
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


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StagedProposal(StagedKernel):
    """`propose` maps a point and a key to a proposal and its Hastings correction."""

    propose: Program

    name, uses_gradients, is_built_in = "MetropolisHastings", False, True
    # A normal approximation may not suit the latents' own values, which can be bounded.
    adaptation = NoAdaptation(starts_near_mode=False)

    def advance(
        self, noise: Noise, point: Point, auxiliary: Array, density: Density, tuning: Tuning
    ) -> tuple[Point, Array, Info]:
        position, correction = self.propose(point.position, noise.seed)
        # A step size of 0 asks for the density where the chain is.
        moves = tuning.step_size > 0
        proposal = density(jnp.where(moves, position, point.position))
        correction = jnp.where(moves, correction, 0)
        point, info = accept_or_reject(noise.uniform(0), point, proposal, correction)
        return point, auxiliary, info


def stage_proposal(target: ValueTarget, proposal: Proposal) -> StagedProposal:
    move = UserMove(target.problem, proposal, tuple(target.problem.latents))

    def propose(x: Array, key: Array) -> tuple[Array, Array]:
        new, correction = move.propose(key, target.split(x))
        return target.join(new), correction

    return StagedProposal(stage(propose, np.zeros(target.dimension), np.zeros(2, np.uint32)))
