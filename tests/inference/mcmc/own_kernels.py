"""Kernels as a user would write them, with public names only."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ppl.inference import mcmc


class MALA(mcmc.Kernel):
    """The example in the manual."""

    target_accept = 0.574

    def step(self, noise, state, density, tuning):
        size = tuning.step_size

        def drifted(point):
            return point.position + size**2 / 2 * point.gradient

        proposal = density(drifted(state) + size * noise.normal)
        forward = -jnp.sum(noise.normal**2) / 2
        backward = -jnp.sum((state.position - drifted(proposal)) ** 2) / (2 * size**2)
        return mcmc.accept_or_reject(noise.uniform(0), state, proposal, backward - forward)


class Independent(mcmc.Kernel):
    """Untuned proposals from a wide normal around the origin, so the origin must stay fixed."""

    uses_gradients = False

    def __init__(self, scale=2.0):
        self.scale = scale

    def step(self, noise, state, density, tuning):
        proposal = density(self.scale * jax.random.normal(noise.key, state.position.shape))
        correction = jnp.sum(proposal.position**2 - state.position**2) / (2 * self.scale**2)
        return mcmc.accept_or_reject(noise.uniform(0), state, proposal, correction)


class Heading(NamedTuple):
    point: mcmc.Point
    is_forward: jax.Array


class GuidedWalk(mcmc.Kernel):
    """Keeps its direction until a move is rejected, so it needs a state of its own."""

    uses_gradients, target_accept = False, 0.6

    def init(self, key, point, density):
        return Heading(point, jax.random.bernoulli(key, shape=point.position.shape))

    def step(self, noise, state, density, tuning):
        move = tuning.step_size * jnp.abs(noise.normal) * jnp.where(state.is_forward, 1, -1)
        proposal = density(state.point.position + move)
        point, info = mcmc.accept_or_reject(noise.uniform(0), state.point, proposal)
        turns = (point.position == state.point.position).all()
        refreshes = noise.uniform(1 + jnp.arange(len(move))) < 0.1
        return Heading(point, state.is_forward ^ turns ^ refreshes), info
