"""The two moves of the field sampler, as JAX code."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.inference.mcmc.fields.proposal import Proposal
from ppl.inference.mcmc.kernels.transition import DIVERGENCE, Info, Noise, choose
from ppl.runtime.jaxpr.stand_ins import row_of
from ppl.structure.fields.conditional import Conditional, FieldMap

_MOST_STEPS = 200
_JUMPS = 0.1  # the least share of proposals that do not depend on the current point
_UNIFORMS_OF_FIELD = 3


class Place(NamedTuple):
    """The field at some coordinates, with the model's own coordinates and log density there."""

    coordinates: Array
    variables: Array
    point: Array
    log_joint: Array


class State(NamedTuple):
    """A chain's state. `scores` are the hyperparameters, in the terms of the `Proposal`."""

    scores: Array
    place: Place
    conditional: Conditional
    log_jacobian: Array  # of the map from the scores to the hyperparameters

    @property
    def log_density(self) -> Array:
        """The log posterior of the scores and the field's coordinates."""
        spare = self.conditional.spare_log_density(self.place.coordinates)
        total = self.place.log_joint + self.conditional.log_jacobian + self.log_jacobian + spare
        return jnp.where(jnp.isfinite(total), total, -np.inf)


class Moves(NamedTuple):
    """What the moves read.

    Both call the model's own log density, so they are exact however poor the approximations are.
    `gradient` is None for a field whose conditional posterior is normal.
    """

    field: FieldMap
    proposal: Proposal
    log_joint: Callable[[Array], Array]
    gradient: Callable[[Array], Array] | None

    def _place(self, conditional: Conditional, coordinates: Array) -> Place:
        variables = self.field.variables(conditional, coordinates)
        point = self.field.point(conditional, variables)
        return Place(coordinates, variables, point, self.log_joint(point))

    def move_hyperparameters(
        self, state: State, uniforms: Array, reach: Array, forced: Array, asked: Array
    ) -> tuple[State, Array]:
        """Propose hyperparameters, or if `forced` take those `asked`. Also give the acceptance."""
        scores = jnp.where(forced, asked, self._propose(state.scores, uniforms[1:], reach))
        hyperparameters, slopes = self.proposal.marginals.apply(scores)
        conditional = self.field.given(hyperparameters)
        place = self._place(conditional, state.place.coordinates)
        new = State(scores, place, conditional, jnp.sum(jnp.log(slopes)))
        gain = new.log_density - state.log_density
        gain += _log_sum(self.proposal.log_parts(state.scores))
        gain -= _log_sum(self.proposal.log_parts(scores))
        acceptance = _acceptance(gain)
        return choose(forced | (uniforms[0] < acceptance), new, state), acceptance

    def _propose(self, scores: Array, uniforms: Array, reach: Array) -> Array:
        """A move that is reversible with respect to the proposal's mixture.

        It draws a component given the scores, and takes a Crank-Nicolson step that preserves that
        component (Cotter et al., 2013). A step of full size is an independent draw of the mixture.
        """
        proposal, (radii, angles) = self.proposal, uniforms[3:].reshape(2, -1)
        size = jnp.where(uniforms[0] < _JUMPS, 1, jnp.minimum(reach * uniforms[1], 1))
        logs = proposal.log_parts(scores)
        weights = jnp.where(size < 1, jnp.exp(logs - jnp.max(logs)), proposal.weights)
        totals = jnp.sum(np.tri(len(logs)) * weights, 1)
        chosen = jnp.sum(totals <= uniforms[2] * totals[-1], dtype=np.uint32)
        normals = jnp.sqrt(-2 * jnp.log1p(-radii)) * jnp.cos(2 * np.pi * angles)
        mean, root = (row_of(jnp.asarray(x), chosen) for x in (proposal.means, proposal.roots))
        return mean + jnp.sqrt(1 - size**2) * (scores - mean) + size * jnp.sum(root * normals, 1)

    def move_field(
        self, state: State, noise: Noise, step: Array, forced: Array
    ) -> tuple[Place, Info]:
        """Move the field's coordinates, or if `forced` set them to the noise.

        Without the remainder of the likelihood, a quarter turn would give an independent draw.
        """
        start = state.place.coordinates
        coordinates, momentum, count = noise.normal, start, jnp.zeros((), np.int32)
        if self.gradient is not None:
            angle = np.pi / 2 * (0.8 + 0.4 * noise.uniform(0))
            steps = jnp.ceil(angle / (step * (0.6 + 0.8 * noise.uniform(1)))).clip(1, _MOST_STEPS)
            count = jnp.where(forced, 0, steps).astype(np.int32)
            end = self._trajectory(state.conditional, start, noise.normal, angle / steps, count)
            coordinates, momentum = jnp.where(forced, noise.normal, end[0]), end[1]
        new = state._replace(place=self._place(state.conditional, coordinates))
        energy = jnp.sum(noise.normal**2) / 2 - state.log_density
        error = jnp.sum(momentum**2) / 2 - new.log_density - energy
        acceptance = _acceptance(-error)
        place = choose(forced | (noise.uniform(2) < acceptance), new.place, state.place)
        return place, Info(acceptance, count + 1, ~(error < DIVERGENCE), energy, error)

    def _trajectory(
        self, conditional: Conditional, position: Array, momentum: Array, step: Array, count: Array
    ) -> tuple[Array, Array]:
        """Rotate, kick by the remainder, and rotate again (Casas, Sanz-Serna & Shaw, 2022)."""
        cosine, sine = jnp.cos(step / 2), jnp.sin(step / 2)

        def rotated(position: Array, momentum: Array) -> tuple[Array, Array]:
            return cosine * position + sine * momentum, cosine * momentum - sine * position

        def advance(_: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            assert self.gradient is not None
            position, momentum = rotated(*pair)
            point = self.field.point(conditional, self.field.variables(conditional, position))
            gradient = self.field.pull_back(conditional, self.gradient(point))
            return rotated(position, momentum + step * conditional.projected(gradient + position))

        return lax.fori_loop(np.int32(0), count, advance, (position, momentum))


def uniforms_of_move(noise: Noise, number: Array, dimension: int) -> Array:
    """The uniform draws of a transition's numbered move of the hyperparameters."""
    count = 4 + 2 * dimension
    return noise.uniform(_UNIFORMS_OF_FIELD + number * count + np.arange(count, dtype=np.int32))


def _log_sum(logs: Array) -> Array:
    highest = jnp.max(logs)
    return highest + jnp.log(jnp.sum(jnp.exp(logs - highest)))


def _acceptance(log_ratio: Array) -> Array:
    return jnp.where(jnp.isnan(log_ratio), 0, jnp.exp(jnp.minimum(log_ratio, 0)))
