"""Running several starts, and continuing the best one to convergence."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ppl.errors import InferenceError
from ppl.inference.coordinate.batch import Batch
from ppl.inference.coordinate.faults import breakdown, collapse, precisions
from ppl.inference.coordinate.starting import Starter
from ppl.inference.coordinate.stochastic import Memory, Stochastic
from ppl.inference.coordinate.sweeps import Position
from ppl.runtime import hosts

_MOST_STARTS = 10
_ALL_STARTS = 4_000_000  # the total work per sweep that sets the default number of starts
_SAME_HEIGHT = 1e-3  # A later start must beat the best by more than this.
_PLAIN_FIELDS = ("step", "finished", "fault", "_is_last", "_chosen")


@dataclass
class Attempt:
    """One start's run. `value` is its objective, once it has been concluded."""

    carry: Any
    history: list[float] = field(default_factory=list)
    first: dict[str, Any] = field(default_factory=dict)  # the precisions after one step
    value: float = -np.inf
    position: Position | None = None


class Run:
    """A run over several starts, for the driver. If `steps` is given, each takes that many."""

    def __init__(
        self,
        method: Batch | Stochastic,
        starter: Starter,
        seed: int,
        steps: int | None,
        restarts: int | None,
        *,
        is_steered: bool,
    ) -> None:
        self.method, self.starter, self._seed, self._steps = method, starter, seed, steps
        is_single = is_steered or steps is not None or not starter.has_rivals
        usual = 1 if is_single else int(np.clip(_ALL_STARTS // method.work, 1, _MOST_STARTS))
        self._wanted = restarts or usual
        # By default a start that fails numerically is replaced, if another start could do better.
        self._most = restarts or (_MOST_STARTS if starter.has_rivals and not is_steered else 1)
        self.total = None if steps is None else steps * self._wanted
        self.step, self.finished = 0, False
        self.values: list[float] = []  # of the starts that have ended; NaN if they broke down
        self._is_last = False  # whether the starts are over, and `_chosen` is being refined
        self._chosen, self.fault = 0, ""
        self.current: Attempt | None = None
        self.best: Attempt | None = None

    def status(self) -> str:
        attempt = self.current or self.best
        return f"objective {attempt.history[-1]:.6g}" if attempt and attempt.history else ""

    def advance(self, most: int) -> None:
        if self.current is None:
            number = self._chosen if self._is_last else len(self.values)
            start = self.starter.draw(number, np.random.default_rng([number, self._seed]))
            self.current = Attempt(self.method.begin(start))
        attempt, method = self.current, self.method
        polish = self._is_last or self._wanted == 1
        limit = self._steps or (method.most_steps if polish else method.most_trial_steps)

        def has_ended() -> bool:
            is_settled = self._steps is None and method.is_settled(attempt.history, polish)
            return is_settled or len(attempt.history) >= limit

        if not has_ended():
            count = min(most, limit - len(attempt.history)) if attempt.history else 1
            goal = None if self._steps else polish
            attempt.carry, values = method.advance(attempt.carry, attempt.history, count, goal)
            attempt.history += values
            self.step += len(values)
            if len(attempt.history) == 1:
                attempt.first = precisions(method.sweep, attempt.carry.state)
            if not np.isfinite(values).all():
                return self._end(
                    attempt, breakdown(method.sweep, attempt.carry.state, attempt.history)
                )
        if has_ended():
            attempt.position, attempt.value = method.conclude(attempt.carry, attempt.history)
            state = attempt.position.state
            fault = collapse(method.sweep, attempt.first, state)
            if not np.isfinite(attempt.value):
                fault = breakdown(method.sweep, state, [attempt.value])
            self._end(attempt, fault)
        return None

    def _end(self, attempt: Attempt, fault: str | None) -> None:
        was_polishing, self.current = self._is_last, None
        self.fault = self.fault or fault or ""
        if was_polishing:
            # The best start is often one that is heading for a collapse. In that case the next best
            # is run again from its beginning, since only the best was kept.
            self.values[self._chosen] = np.nan if fault else attempt.value
            self.best, self.finished = (None, False) if fault else (attempt, True)
        else:
            if not fault and (self.best is None or attempt.value > self.best.value + _SAME_HEIGHT):
                self.best, self._chosen = attempt, len(self.values)
            self.values.append(np.nan if fault else attempt.value)
            sound = int(np.isfinite(self.values).sum())
            self._is_last = sound >= self._wanted or len(self.values) >= self._most
        if self.finished or not self._is_last:
            return
        if np.isnan(self.values).all():
            count = len(self.values)
            raise InferenceError(
                (f"All {count} starts broke down. " if count > 1 else "") + self.fault
            )
        if self.best is None:
            self._chosen = int(np.nanargmax(self.values))
        elif self._steps or self._wanted == 1 or self.method.is_settled(self.best.history, True):
            self.finished = True
        else:
            self.current, self.best = self.best, None

    def reported(self) -> Attempt:
        """The best attempt so far, concluded."""
        attempt = self.best or self.current
        if attempt is None or not attempt.history:
            raise InferenceError(f"The run was stopped before it had a result. {self.fault}")
        if attempt is self.current:
            attempt.position, attempt.value = self.method.conclude(attempt.carry, attempt.history)
        return attempt

    def state(self) -> dict[str, Any]:
        def plain(attempt: Attempt | None) -> Any:
            if attempt is None:
                return None
            carry = jax.device_get(attempt.carry._asdict())
            return {"carry": carry, "history": np.array(attempt.history), "first": attempt.first}

        fields = {name: getattr(self, name) for name in _PLAIN_FIELDS}
        attempts = {"current": plain(self.current), "best": plain(self.best)}
        return {**fields, **attempts, "values": np.array(self.values)}

    def restore(self, state: dict[str, Any]) -> None:
        def attempt(fields: Any) -> Attempt | None:
            kind = Position if isinstance(self.method, Batch) else Memory
            carry = fields and kind(**fields["carry"])
            if isinstance(carry, Position) and isinstance(self.method, Batch) and hosts.count() > 1:
                carry = self.method.with_own_rows(carry)
            return fields and Attempt(carry, fields["history"].tolist(), fields["first"])

        vars(self).update({name: state[name] for name in _PLAIN_FIELDS})
        self.values, self.current = state["values"].tolist(), attempt(state["current"])
        if best := attempt(state["best"]):
            best.position, best.value = self.method.conclude(best.carry, best.history)
            self.best = best
