"""Full-batch sweeps, run many to a compiled call, and the rule for stopping them."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ppl.inference.coordinate.derived import owner
from ppl.inference.coordinate.starting import Start
from ppl.inference.coordinate.sweeps import Position, Sweep
from ppl.runtime import hosts
from ppl.runtime.compilation import jit
from ppl.runtime.placing import place
from ppl.runtime.precision import float_type
from ppl.runtime.program import Program, stage
from ppl.structure.conjugacy import Node
from ppl.structure.ir.primitives import library

_MOST_IN_A_CALL = 512
_OVERHEAD = 20_000  # of a sweep, in array entries
_POLISHING = 100_000_000  # the work, in array entries, allowed for converging beyond what is useful
_TIGHT = 1e-10  # nats left to gain
_PER_PARAMETER, _PER_OBSERVATION = 2e-5, 1e-7  # nats a sweep, below which a run may stop
_SLACK = 5e-3  # nats per parameter that may then remain, equal to a shift of 0.1 sd


class Goal(NamedTuple):
    """A stopping rule, in nats.

    A run stops when its projected remaining gain is below `left`. Once a step gains less than
    `each`, the looser limit `slack` applies instead.
    """

    left: Any
    each: Any
    slack: Any

    def is_met(self, recent: Any) -> Any:
        """Test the last three objective values. Growing gains mean a saddle, so they fail."""
        xp = library(recent)
        earlier, later = xp.abs(recent[1] - recent[0]), xp.abs(recent[2] - recent[1])
        rounding = 4 * np.finfo(float_type()).eps * xp.abs(recent[2])
        is_flat = xp.maximum(earlier, later) <= rounding
        is_flat |= (recent[2] <= recent[1]) & xp.isfinite(earlier)
        # Project the remaining gain by assuming that the gains form a geometric series (Aitken).
        allowed = xp.where(earlier < self.each, self.slack, self.left)
        return (is_flat & (self.left > 0)) | (earlier * earlier < allowed * (earlier - later))


def last_three(history: Sequence[float]) -> np.ndarray:
    return np.array([np.nan] * 3 + list(history[-3:]), float_type())[-3:]


@functools.partial(jit, large_products=True, joint=True)
def _sweeps(
    program: Program, position: Position, held: Any, goal: Goal, recent: Any, most: Any
) -> Any:
    sweep = program.unpacked()

    def step(carry: Any) -> Any:
        position, recent, values, count = carry
        position, value = sweep(position.state, held)
        return position, jnp.append(recent[1:], value), values.at[count].set(value), count + 1

    def goes_on(carry: Any) -> Any:
        _, recent, _, count = carry
        return (count == 0) | ((count < most) & jnp.isfinite(recent[2]) & ~goal.is_met(recent))

    values = jnp.zeros(_MOST_IN_A_CALL, recent.dtype)
    position, _, values, count = lax.while_loop(goes_on, step, (position, recent, values, 0))
    return position, values, count


class Batch:
    """Sweeps over all the data. `work` estimates the array entries that one sweep touches."""

    most_steps, most_trial_steps = 20_000, 500
    steps_per_pass = 1

    def __init__(self, sweep: Sweep) -> None:
        self.sweep, derived = sweep, sweep.derived
        observed = sum(x.size for x in derived.problem.of_kind("observe", "factor").values())
        nodes = [unit for unit in derived.units if isinstance(unit, Node)]
        entries = sum(math.prod(shape) for node in nodes for shape in node.shapes.values())
        entries, observed = hosts.gathered([entries, observed]).sum(0).tolist()
        passes = sweep.rounds + sum(4 * unit.size for unit in derived.smooth if unit.is_point)
        passes += sum(len(rule.weights) * len(units) for units, rule in derived.rules.items())
        self.work = _OVERHEAD + (entries + observed) * passes
        sites = derived.problem.latents
        shared = {x for unit in sweep.shared for x in unit.sites if x in sites}
        parameters = max(sum(sites[x].size for x in shared), 10)
        self._useful = max(_PER_PARAMETER * parameters, _PER_OBSERVATION * observed)
        self.slack, self.entries = _SLACK * parameters, entries + observed
        self._program: Program | None = None

    def _goal(self, step: int, polish: bool | None) -> Goal:
        is_patient = polish is None or (polish and step < _POLISHING // self.work)
        left, each = 0 if polish is None else _TIGHT, 0 if is_patient else self._useful
        number = float_type().type
        return Goal(number(left), number(each), number(self.slack))

    def is_settled(self, history: Sequence[float], polish: bool) -> bool:
        """Whether the run has converged. With `polish`, be stricter while sweeps are cheap."""
        with np.errstate(invalid="ignore"):
            return bool(self._goal(len(history), polish).is_met(last_three(history)))

    def _flags(self, state: Any, sites: Any) -> dict[str, Any]:
        """Return a flag for each site, which says whether to hold it fixed during a sweep.

        The last unit needs no flag. No other unit sees its update, so the caller just discards it.
        """
        last = self.sweep.order[-1].sites if self.sweep.rounds == 1 else ()
        return {x: np.bool_(x in sites) for x in map(owner, state) if x not in last}

    def placed(self, state: Any) -> Position:
        """Return a position on the device with this state, and zeros in place of `q`."""
        if self._program is None:
            self._program = place(stage(self.sweep, state, self._flags(state, ())))
        code = self._program.code
        types = code.result.unflatten([code.types[slot] for slot in code.block.outputs])[0]
        q = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), types.q)
        return jax.device_put(Position(state, q))

    def begin(self, start: Start) -> Position:
        common = self.sweep.common(start.state)  # each process has drawn its own
        position = self.placed(start.state | {key: hosts.agreed(x) for key, x in common.items()})
        for sites in start.holds:
            state = position.state
            kept = {key: x for key, x in state.items() if owner(key) in sites}
            flags = self._flags(state, sites)
            position = self._call(position, flags, self._goal(0, None), [], 1)[0]
            position = Position(position.state | kept, position.q)
        return position

    def with_own_rows(self, saved: Position) -> Position:
        """Restore a checkpoint, which holds only the first process's rows. Others refit theirs."""
        common = self.sweep.common(saved.state)
        rows = self.begin(Start(self.sweep.neutral() | common, [set(map(owner, common))]))
        return (
            saved if hosts.is_first() else Position(rows.state, rows.q | self.sweep.common(saved.q))
        )

    def advance(
        self, position: Position, history: Sequence[float], most: int, polish: bool | None
    ) -> tuple[Position, list[float]]:
        """Take up to `most` steps, and return the new position and the ELBO after each.

        With `polish=None`, convergence does not stop the steps early.
        """
        if self._program is None:  # the run was resumed
            self.placed(position.state)
        if polish and (patience := _POLISHING // self.work - len(history)) > 0:
            most = min(most, patience)
        goal, flags = self._goal(len(history), polish), self._flags(position.state, ())
        return self._call(position, flags, goal, history, min(most, _MOST_IN_A_CALL))

    def _call(
        self, position: Position, flags: Any, goal: Goal, history: Sequence[float], most: int
    ) -> tuple[Position, list[float]]:
        recent, most = last_three(history), np.int32(most)  # type: ignore[assignment]
        position, values, count = _sweeps(self._program, position, flags, goal, recent, most)
        return position, np.asarray(values)[: int(count)].tolist()

    def conclude(self, position: Position, history: Sequence[float]) -> tuple[Position, float]:
        """The position to report, and its objective."""
        return position, history[-1]
