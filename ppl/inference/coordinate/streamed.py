"""Stochastic steps on data too large for memory, one chunk of rows (a "window") at a time."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ppl.inference.coordinate.derived import Derived
from ppl.inference.coordinate.stochastic import Memory, Stochastic, blended
from ppl.inference.coordinate.sweeps import Position
from ppl.runtime.precision import float_type
from ppl.tracing.chunks import Windows
from ppl.tracing.problem import Problem

_FULL_STEPS = 2


def in_batches(problem: Problem, plate: str, *, whole: bool = False) -> Problem:
    """Give a plate a batch size: its full size if `whole` is set or if it has none."""
    rows = problem.plates[plate]
    rows = replace(rows, batch_size=rows.size if whole else rows.batch_size or rows.size)
    return replace(problem, plates={**problem.plates, plate: rows})


class Streamed(Stochastic):
    """Minibatch steps over successive windows of the data.

    `derived` describes the first window. Runs start on it, and the result holds its rows.
    """

    def __init__(self, derived: Derived, windows: Windows, seed: int) -> None:
        super().__init__(derived, seed, windows.count)
        self._windows, self._stay, self._turn = windows, self._batches.steps_per_pass, -1

    def _visit(self, number: int, *, whole: bool = False) -> None:
        window = self._windows.weighted(self._windows.read(number))
        self.use(in_batches(window, self._plate, whole=whole))

    def advance(
        self, memory: Memory, history: Sequence[float], most: int, polish: bool | None
    ) -> tuple[Memory, list[float]]:
        turn, done = divmod(len(history), self._stay)
        if turn != self._turn:
            self._visit(turn % self._windows.count)
            self._turn = turn
        return super().advance(memory, history, min(most, self._stay - done), polish)

    def conclude(self, memory: Memory, history: Sequence[float]) -> tuple[Position, float]:
        """Take full-data steps, which remove the bias towards the most recent windows.

        The ELBO that is returned is the one from before the last step.
        """
        for _ in range(_FULL_STEPS):
            memory, elbo = self._full_step(memory)
        return self._run(self._position, memory, self.sweep.neutral()), elbo

    def _full_step(self, memory: Memory) -> tuple[Memory, float]:
        """Average the messages of all windows."""
        average, seen, elbo, self._turn = memory, 0.0, 0.0, -1
        for number in range(self._windows.count):
            self._visit(number, whole=True)
            share = self._windows.share(number)
            seen += share
            rate = np.asarray(share / seen, float_type())
            average, value = self._run(
                self._step, memory, self._example[self._plate], rate, average
            )
            elbo += share * float(value)
        return average, elbo

    def _position(self, memory: Memory, rows: dict[str, np.ndarray]) -> Position:
        position = self.settle_rows(memory.state, rows)
        return Position(
            position.state, position.q | blended(self.sweep, memory, position.state, 0)[1]
        )
