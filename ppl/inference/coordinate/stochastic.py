"""Stochastic variational inference on minibatches (Hoffman, Blei, Wang & Paisley, 2013).

Each step first optimises `q` for the rows of a minibatch. Each shared node then takes a
natural-gradient step: it moves its natural parameters part of the way to those that a full data set
of such rows would give.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ppl.errors import StructureError
from ppl.inference.coordinate.batch import Batch
from ppl.inference.coordinate.derived import Derived, owner
from ppl.inference.coordinate.starting import Start
from ppl.inference.coordinate.sweeps import Position, Sweep, call
from ppl.inference.svi.noise import Minibatches
from ppl.runtime.compilation import jit
from ppl.runtime.placing import place
from ppl.runtime.precision import float_type
from ppl.runtime.program import Program, stage
from ppl.structure.conjugacy import Node
from ppl.structure.conjugacy.derivation import batch_key
from ppl.structure.conjugacy.families import Arrays, State
from ppl.structure.conjugacy.pairs import Pair
from ppl.tracing.problem import Problem

ROUNDS = 50  # for the latents of rows that start afresh
_DELAY, _DECAY = 10, 0.7  # of the step size
_MOST_IN_A_CALL = 32
_CHEAP_STEPS = 100_000_000  # entries, over all the full steps at the end
_LEAST_WINDOW = 50  # steps
_PER_OBSERVATION = 1e-4  # nats from one window to the next, below which a run has converged


class Memory(NamedTuple):
    """The shared nodes: their statistics, natural parameters about their means, and entropy."""

    state: Arrays
    natural: Arrays
    entropy: Any


@functools.partial(jit, joint=True)
def _steps(program: Program, memory: Memory, rows: Any, rates: Any, count: Any) -> Any:
    step = program.unpacked()

    def body(i: Any, carry: Any) -> Any:
        memory, value = step(carry[0], rows[i], rates[i])
        return memory, carry[1].at[i].set(value)

    return lax.fori_loop(0, count, body, (memory, jnp.zeros_like(rates)))


def blended(sweep: Sweep, memory: Memory, state: State, rate: Any) -> tuple[Memory, Arrays]:
    """Update the shared nodes, mixing new messages into the old with weight `rate`.

    Returns the new memory and each node's `q`.
    """
    state, natural, entropy, qs = dict(state), {}, 0.0, {}
    for unit in sweep.shared:

        def message(node: Node, now: State, unit: Any = unit, before: State = state) -> Arrays:
            fresh = sweep.message(node, now)
            old = {key: memory.natural.get(key, 0.0) for key in fresh}
            if memory.natural and isinstance(unit, Pair) and node is unit.scale:
                shift = now[unit.normal.site] - before[unit.normal.site]
                old[node.power] += unit.cost_of_moving(memory.natural, shift)
            mixed = {key: jnp.asarray(rate * x + (1 - rate) * old[key]) for key, x in fresh.items()}
            # Drop the linear terms of a real node, which vanish once its centre moves to the new
            # mean.
            natural.update({k: x for k, x in mixed.items() if not k.startswith("offset\0")})
            return mixed

        q, part = sweep.update(unit, state, message)
        state, entropy, qs[unit.sites[0]] = state | part, entropy + unit.entropy(q), q
    return Memory({key: state[key] for key in memory.state}, natural, entropy), qs


class Stochastic:
    """Minibatch steps, with the interface of `Batch`.

    The constructor raises `StructureError` if the model cannot be fitted on minibatches.
    """

    def __init__(self, derived: Derived, seed: int, parts: int = 1) -> None:
        """`derived` describes one of `parts` equal parts of the rows."""
        problem, self._seed = derived.problem, seed
        if problem.own_rows:
            raise StructureError("the rows are spread over several processes")
        self._batches = Minibatches(seed, problem)
        if len(self._batches.sizes) > 1:
            raise StructureError("more than one plate has a batch size")
        if derived.smooth or derived.points:
            raise StructureError("the model has a param, or a site with no closed-form update")
        ((self._plate, (size, batch)),) = self._batches.sizes.items()
        self._inside = [name for name, site in problem.sites.items() if self._plate in site.axes]
        self.sweep = Sweep(derived, 1, self._inside)
        self._programs: dict[str, Program] = {}
        self.use(derived.original)
        self._whole = Batch(self.sweep)
        self.work = parts * self._whole.work
        self.entries = parts * self._whole.entries
        self.steps_per_pass = one_pass = parts * (size // batch)
        self._window = -(-_LEAST_WINDOW // one_pass) * one_pass
        self.most_steps, self.most_trial_steps = 200 * self._window, 4 * self._window
        observed = parts * sum(site.size for site in problem.of_kind("observe").values())
        self._useful = _PER_OBSERVATION * observed

    def use(self, problem: Problem) -> None:
        """Take minibatches from this problem's rows."""
        self._batches = Minibatches(self._seed, problem)
        self._example = self._batches.rows(0)
        self._share = 1 / problem.plates[self._plate].scale(len(self._example[self._plate]))
        part = Derived(problem, batches=self._example, kept=self.sweep.derived.kept)
        self._part = Sweep(part, ROUNDS, self._inside)
        self._require_local_rows()
        self._programs.pop("_step", None)

    def _require_local_rows(self) -> None:
        part, whole, inside = self._part, self.sweep, self._inside
        shapes = [[getattr(unit, "shapes", None) for unit in x.shared] for x in (part, whole)]
        sources = {x.term.source for unit in part.local for x in part.derived.products_of(unit)}
        sites = {site for unit in part.local for site in unit.sites}
        if part.plan.given or shapes[0] != shapes[1] or not (sources | sites) <= set(inside):
            raise StructureError(f"the rows of plate {self._plate!r} are tied to sites outside it")

    def _run(self, function: Any, *arguments: Any) -> Any:
        if function.__name__ not in self._programs:
            self._programs[function.__name__] = place(stage(function, *arguments))
        return call(self._programs[function.__name__], *arguments)

    def _remembered(self, state: State) -> Memory:
        sites = {site for unit in self.sweep.shared for site in unit.sites}
        shared = {key: x for key, x in state.items() if owner(key) in sites}
        return blended(self.sweep, Memory(shared, {}, 0.0), state, 1.0)[0]

    def begin(self, start: Start) -> Memory:
        return self._run(self._remembered, self._whole.begin(start).state)

    def _step(
        self, memory: Memory, rows: Any, rate: Any, into: Memory | None = None
    ) -> tuple[Memory, Any]:
        """Fit the rows given `memory`, and blend their messages into `into` or else `memory`."""
        part = self._part

        def unscaled(node: Node, state: State) -> Arrays:
            return {key: x * self._share for key, x in part.message(node, state).items()}

        state = memory.state | part.neutral(self._example) | {batch_key(self._plate): rows}
        position = part.settle_rows(state, ROUNDS, unscaled, {})
        entropy = sum(unit.entropy(position.of(unit)) for unit in part.local) / self._share
        value = part.plan.expected_log_joint(position.state) + entropy + memory.entropy
        into = into or memory
        return blended(part, into, position.state | into.state, rate)[0], value

    def advance(
        self, memory: Memory, history: Sequence[float], most: int, polish: bool | None
    ) -> tuple[Memory, list[float]]:
        done = len(history)
        count = min(most, _MOST_IN_A_CALL, self._window - done % self._window)
        steps = np.minimum(done + np.arange(_MOST_IN_A_CALL), done + count - 1)
        rows = self._batches.stacked(steps.tolist())[self._plate]
        # The rate never falls below the batch's fraction of the rows. A smaller rate would only
        # forget old messages more slowly.
        rates = (self._share + (1 - self._share) * (steps + _DELAY) ** -_DECAY).astype(float_type())
        if "_step" not in self._programs:
            self._programs["_step"] = place(stage(self._step, memory, rows[0], rates[0]))
        memory, values = _steps(self._programs["_step"], memory, rows, rates, np.int32(count))
        return memory, np.asarray(values)[:count].tolist()

    def is_settled(self, history: Sequence[float], polish: bool) -> bool:
        """Compare the last two windows of steps. Each sees all rows equally, so noise cancels."""
        window = self._window
        end = len(history) // window * window
        if end < 2 * window:
            return False
        means = np.reshape(history[end - 2 * window : end], (2, window)).mean(1)
        return bool(means[1] - means[0] < self._useful)

    def settle_rows(self, shared: State, rows: State) -> Position:
        return self.sweep.settle_rows({**shared, **rows}, ROUNDS, self.sweep.message, {})

    def conclude(self, memory: Memory, history: Sequence[float]) -> tuple[Position, float]:
        """Fit `q` for every row, then take full-batch steps to remove the noise and the lag.

        These stop when they converge, or when they have cost as much as the run so far. Cheap steps
        may go on for longer.
        """
        state = self._run(self.settle_rows, memory.state, self.sweep.neutral()).state
        most = max(len(history) // self.steps_per_pass, _CHEAP_STEPS // self.work, 1)
        position, values = self._whole.advance(self._whole.placed(state), [], most, False)
        return position, values[-1]
