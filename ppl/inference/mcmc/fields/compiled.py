"""The single compiled function that serves the field sampler's tuning, warm-up and sampling.

Everything that depends on the data is an argument, so the next fit reuses the result.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from ppl.inference.core.reuse import once
from ppl.inference.mcmc.fields.moves import Moves, Place, State, uniforms_of_move
from ppl.inference.mcmc.fields.posterior import FieldPosterior
from ppl.inference.mcmc.fields.proposal import Proposal
from ppl.inference.mcmc.kernels.transition import SEED_COLUMNS, STATS, Info, Noise
from ppl.numerics.sparse.columns import LARGEST_FUSED_TAIL
from ppl.numerics.sparse.sequential import natively
from ppl.runtime.compilation import jit, on_this_thread
from ppl.runtime.jaxpr.fusion import for_fused_loop
from ppl.runtime.jaxpr.stand_ins import row_of, with_row
from ppl.runtime.program import Program
from ppl.runtime.types import AnyArray
from ppl.structure.fields.conditional import FieldMap, zeros_of
from ppl.tracing.problem import Problem

# Mean acceptance probabilities. The hyperparameters' target rises with the log of the reach, so
# that only a proposal that fits very well goes nearly without local moves.
_TARGET_OF_FIELD, _TARGET_OF_HYPERPARAMETERS, _TARGET_PER_REACH = 0.88, 0.3, 0.13
_LONGEST = np.log([3.0, 25.0])  # of the step size and the reach
_SHORTEST = np.log([0.005, 0.02])
_ENTRIES_PER_CALL = 2**14  # XLA declines to fuse a loop over much larger tables.
_LARGE_FACTOR, _FEWEST_IF_LARGE = 2**17, 24  # entries, and transitions


class Controls(NamedTuple):
    """The settings of one call."""

    # The learning rate at the call's transition t is gain / √(offset + t).
    gain: float = 0.0
    offset: int = 1
    shows_variables: bool = False  # The rows hold the field's variables, not the model's point.
    is_query: bool = False  # The chain is put where each row of the noise says.


class Rows(NamedTuple):
    """A table with a row for each transition. Its last columns are as the properties list them."""

    table: np.ndarray
    dimension: int  # of the hyperparameters

    @property
    def scores(self) -> np.ndarray:
        return self.table[..., -len(STATS) - 2 - self.dimension : -len(STATS) - 2]

    @property
    def log_densities(self) -> np.ndarray:
        """The log posterior of the scores and the field's coordinates."""
        return self.table[..., -len(STATS) - 2]

    @property
    def moves_accepted(self) -> np.ndarray:
        """The sum of the acceptance probabilities of the hyperparameters' moves."""
        return self.table[..., -len(STATS) - 1]

    @property
    def stats(self) -> np.ndarray:
        return self.table[..., -len(STATS) :]

    def stat(self, name: str) -> np.ndarray:
        return self.stats[..., STATS.index(name)]


class _Density(NamedTuple):
    """A staged function of the model's coordinates, in one of two forms."""

    fusable: Program | None
    unfusable: Program | None

    @classmethod
    def of(cls, program: Program) -> "_Density":
        fusable = for_fused_loop(program)
        return cls(fusable, None if fusable else program)

    def function(self, is_fused: bool) -> Callable[[Array], Array]:
        if self.fusable is None or is_fused:
            program = self.fusable or self.unfusable
            assert program is not None
            return program.unpacked()
        return lambda x: natively(False, Program.__call__, self.fusable, x)


class _Parts(NamedTuple):
    field: FieldMap
    log_joint: _Density
    gradient: _Density | None


def _parts_of(problem: Problem, posterior: FieldPosterior) -> _Parts:
    """The parts of a sampler, which is one fused loop if they all allow it."""
    field, value = posterior.map, _Density.of(posterior.log_joint)
    gradient = _Density.of(posterior.gradient) if posterior.gradient else None
    may_fuse = all(density is None or density.fusable for density in (value, gradient))
    may_fuse &= field.columns.tail_size <= LARGEST_FUSED_TAIL
    if may_fuse and (coefficients := for_fused_loop(field.coefficients)):
        columns = replace(field.columns, is_fused=True)
        field = replace(field, columns=columns, coefficients=coefficients)
    return _Parts(field, value, gradient)


# The log step size and the log reach, and the state.
_Chain = tuple[Array, State]


def _empty_chain(field: FieldMap, dimension: int) -> _Chain:
    size = field.columns.size
    logs, scores, log_jacobian = zeros_of(2, dimension, ())
    place = Place(*zeros_of(size, size, len(field.copies), ()))
    return logs, State(scores, place, field.empty_conditional(dimension), log_jacobian)


def _transitions(
    parts: _Parts, proposal: Proposal, packed: Array, noise: Array, numbers: Array
) -> Array:
    """Run some transitions of one chain, and return its packed state followed by their rows.

    A row of `noise` holds normals, how often the hyperparameters move, and the scores of a query.
    `numbers` are the number of transitions, and the `Controls`.
    """
    field, dimension = parts.field, proposal.means.shape[1]
    is_fused, size = field.columns.is_fused, field.columns.size
    gradient = parts.gradient.function(is_fused) if parts.gradient else None
    moves = Moves(field, proposal, parts.log_joint.function(is_fused), gradient)
    count, gain, offset, shows_variables, is_query = jnp.unstack(numbers)
    width = max(size, len(field.copies))

    def advance(number: Array, carry: tuple[_Chain, Array]) -> tuple[_Chain, Array]:
        (logs, state), table = carry
        normals, asked_tries, asked = jnp.split(
            row_of(noise, number), np.cumsum([size + SEED_COLUMNS, 1])
        )
        tries = asked_tries[0]
        random, (step, reach) = Noise.from_normals(normals), jnp.unstack(jnp.exp(logs))
        state, accepted, info = _transition(
            moves, state, random, tries.astype(np.int32), step, reach, is_query > 0, asked
        )
        target = _TARGET_OF_HYPERPARAMETERS + _TARGET_PER_REACH * logs[1].clip(0)
        excess = info.acceptance - _TARGET_OF_FIELD, (accepted - tries * target) / tries.clip(1)
        logs += gain * lax.rsqrt(offset + number) * jnp.stack(excess)
        logs, place = logs.clip(_SHORTEST, _LONGEST), state.place
        variables, point = (jnp.pad(x, (0, width - len(x))) for x in (place.variables, place.point))
        info = info._replace(acceptance=(info.acceptance + accepted) / (1 + tries))
        stats = jnp.array([state.log_density, accepted, place.log_joint, logs[0], *info])
        row = jnp.concatenate(
            [jnp.where(shows_variables > 0, variables, point), state.scores, stats]
        )
        return (logs, state), with_row(table, number, row)

    chain = ravel_pytree(_empty_chain(field, dimension))[1](packed)
    table = jnp.zeros((len(noise), width + dimension + 2 + len(STATS)))
    chain, table = lax.fori_loop(np.int32(0), count.astype(np.int32), advance, (chain, table))
    return jnp.concatenate([x.ravel() for x in jax.tree.leaves((chain, table))])


def _transition(
    moves: Moves,
    state: State,
    noise: Noise,
    tries: Array,
    step: Array,
    reach: Array,
    is_query: Array,
    asked: Array,
) -> tuple[State, Array, Info]:
    """Move the hyperparameters `tries` times and the field once. A query makes only one move."""

    def move_hyperparameters(number: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        uniforms = uniforms_of_move(noise, number, len(asked))
        state, acceptance = moves.move_hyperparameters(carry[0], uniforms, reach, is_query, asked)
        return state, carry[1] + acceptance

    def move_field(_: Array, carry: tuple[Place, Array]) -> tuple[Place, Array]:
        place, info = moves.move_field(state._replace(place=carry[0]), noise, step, is_query)
        return place, jnp.array(info, float)

    coordinates = jnp.where(is_query, noise.normal, state.place.coordinates)
    state = state._replace(place=state.place._replace(coordinates=coordinates))
    state, accepted = lax.fori_loop(np.int32(0), tries, move_hyperparameters, (state, 0.0))
    # A loop of at most one turn copies less than a conditional does.
    turns = jnp.where(is_query, 1 - tries, 1)
    start = state.place, jnp.zeros(len(Info._fields))
    place, results = lax.fori_loop(np.int32(0), turns, move_field, start)
    info = Info(*jnp.unstack(results))
    return state._replace(place=place), accepted, info._replace(evaluations=info[1] + tries)


_FUSED, _IN_PARTS = jit(_transitions, fused_loop=True), jit(_transitions, contains_fused_loop=True)


class FieldSampler:
    """The moves, compiled for one model. A chain is a packed vector, which `place` makes.

    Attributes:
        size: The number of the field's variables.
        dimension: The number of the hyperparameters' coordinates.
        fewest_transitions: How many a call should make, to be worth its fixed cost.
    """

    def __init__(self, posterior: FieldPosterior) -> None:
        parts = once(posterior.own.problem, _parts_of, posterior)
        self._field = field = parts.field
        self.size, self.dimension = field.columns.size, posterior.space.dimension
        self._run, dimension = _FUSED if field.columns.is_fused else _IN_PARTS, self.dimension
        # Every call copies the factor several times, which for a large one takes many transitions
        # to repay.
        is_large = field.columns.stored > max(_LARGE_FACTOR, _FEWEST_IF_LARGE * self.size)
        self.fewest_transitions = _FEWEST_IF_LARGE if is_large else 1
        fewest = max(8, self.fewest_transitions)
        self._most_rows = int(np.clip(_ENTRIES_PER_CALL // self.size, fewest, 64))
        self._empty = np.zeros(sum(x.size for x in jax.tree.leaves(_empty_chain(field, dimension))))
        with on_this_thread():
            self._parts = jax.device_put(parts)
            self._standard = self._proposal = jax.device_put(Proposal.standard(dimension))
        # Compile now, so that the run's timing excludes compilation.
        self._call(self._empty, self._standard, self._noise(0), Controls())

    def use_weights(self, weights: np.ndarray) -> None:
        """Use the approximation that `Precision.weights` gave. Chains must then be placed again."""
        with on_this_thread():
            placed: AnyArray = jax.device_put(self._field.all_weights(weights))
        self._parts = self._parts._replace(field=replace(self._parts.field, weights=placed))

    def use_proposal(self, proposal: Proposal) -> None:
        """Propose from this distribution. Chains must then be placed again."""
        with on_this_thread():
            self._proposal = jax.device_put(proposal)

    def evaluate(self, hyperparameters: np.ndarray, coordinates: np.ndarray | float = 0.0) -> Rows:
        """Evaluate the density at some rows. A run of equal hyperparameters is factorised once."""
        noise = self._query(hyperparameters, coordinates)
        noise[1:, -self.dimension - 1] = (hyperparameters[1:] != hyperparameters[:-1]).any(1)
        controls = Controls(shows_variables=True, is_query=True)
        return Rows(self._call(self._empty, self._standard, noise, controls)[1], self.dimension)

    def mean_point(self, hyperparameters: np.ndarray) -> np.ndarray:
        """The model's own coordinates, with the field at its approximate mean."""
        noise = self._query(hyperparameters[None], 0.0)
        table = self._call(self._empty, self._standard, noise, Controls(is_query=True))[1]
        return table[0, : len(self._field.copies)]

    def place(
        self, scores: np.ndarray, coordinates: np.ndarray, logs: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """Return a chain at some scores of the proposal, and its log density.

        `logs` are the logs of its step size and of the reach of its local proposals.
        """
        empty, noise = np.append(logs, self._empty[2:]), self._query(scores[None], coordinates)
        chain, table = self._call(empty, self._proposal, noise, Controls(is_query=True))
        return chain, float(Rows(table, self.dimension).log_densities[0])

    def unpack(self, chain: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The arguments with which `place` makes a chain."""
        logs, scores, coordinates, _ = np.split(chain, np.cumsum([2, self.dimension, self.size]))
        return scores, coordinates, logs

    def advance(
        self, chain: np.ndarray, rng: np.random.Generator, tries: np.ndarray, controls: Controls
    ) -> tuple[np.ndarray, np.ndarray]:
        """Make a transition for each entry of `tries`. Return the chain and the table of `Rows`."""
        noise = self._noise(len(tries))
        rng.standard_normal(out=noise)
        noise[:, -self.dimension - 1] = tries
        return self._call(chain, self._proposal, noise, controls)

    def _noise(self, count: int) -> np.ndarray:
        return np.zeros((count, self.size + SEED_COLUMNS + 1 + self.dimension))

    def _query(self, scores: np.ndarray, coordinates: np.ndarray | float) -> np.ndarray:
        noise = self._noise(len(scores))
        noise[:, : self.size], noise[:, -self.dimension :] = coordinates, scores
        noise[:, -self.dimension - 1] = 1
        return noise

    def _call(
        self, chain: np.ndarray, proposal: Proposal, noise: np.ndarray, controls: Controls
    ) -> tuple[np.ndarray, np.ndarray]:
        tables, most = [], self._most_rows
        for first in range(0, max(len(noise), 1), most):
            rows = noise[first : first + most]
            count = len(rows)
            if count < most:
                rows = np.concatenate([rows, self._noise(most - count)])
            numbers = np.array([count, *controls._replace(offset=controls.offset + first)], float)
            with on_this_thread():
                output = np.asarray(self._run(self._parts, proposal, chain, rows, numbers))
            chain = output[: len(chain)]
            tables.append(output[len(chain) :].reshape(most, -1)[:count].copy())
        return chain, np.concatenate(tables)
