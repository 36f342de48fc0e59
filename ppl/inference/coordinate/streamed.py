"""Stochastic steps on data too large for memory, one chunk of rows (a "chunk") at a time."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ppl.inference.coordinate.derived import DerivedUpdates
from ppl.inference.coordinate.stochastic import SharedNodes, Stochastic, natural_step
from ppl.inference.coordinate.sweeps import Position
from ppl.runtime.precision import float_type
from ppl.tracing.chunks import DataChunks
from ppl.tracing.problem import Problem

_FULL_STEPS = 2


def in_batches(problem: Problem, plate: str, *, whole: bool = False) -> Problem:
    """Give a plate a batch size: its full size if `whole` is set or if it has none."""
    rows = problem.plates[plate]
    rows = replace(rows, batch_size=rows.size if whole else rows.batch_size or rows.size)
    return replace(problem, plates={**problem.plates, plate: rows})


class Streamed(Stochastic):
    """Minibatch steps over successive chunks of the data.

    `derived` describes the first chunk. Runs start on it, and the result holds its rows.
    """

    def __init__(self, derived: DerivedUpdates, chunks: DataChunks, seed: int) -> None:
        super().__init__(derived, seed, chunks.count)
        self._chunks = chunks
        self._steps_per_window = self._batches.steps_per_pass
        self._visit_number = -1

    def _load_window(self, number: int, *, whole: bool = False) -> None:
        chunk = self._chunks.weighted(self._chunks.read(number))
        self.use_rows(in_batches(chunk, self._plate, whole=whole))

    def advance(
        self, nodes: SharedNodes, history: Sequence[float], most: int, strict: bool | None
    ) -> tuple[SharedNodes, list[float]]:
        visit_number, done = divmod(len(history), self._steps_per_window)
        if visit_number != self._visit_number:
            self._load_window(visit_number % self._chunks.count)
            self._visit_number = visit_number
        return super().advance(nodes, history, min(most, self._steps_per_window - done), strict)

    def finish(self, nodes: SharedNodes, history: Sequence[float]) -> tuple[Position, float]:
        """Take full-data steps, which remove the bias towards the most recent chunks.

        The ELBO that is returned is the one from before the last step.
        """
        for _ in range(_FULL_STEPS):
            nodes, elbo = self._full_step(nodes)
        return self._compiled_call(self._position, nodes, self.sweep.initial_local_state()), elbo

    def _full_step(self, nodes: SharedNodes) -> tuple[SharedNodes, float]:
        """Average the messages of all chunks."""
        average, seen, elbo, self._visit_number = nodes, 0.0, 0.0, -1
        for number in range(self._chunks.count):
            self._load_window(number, whole=True)
            share = self._chunks.share(number)
            seen += share
            rate = np.asarray(share / seen, float_type())
            average, value = self._compiled_call(
                self._step, nodes, self._example_rows[self._plate], rate, average
            )
            elbo += share * float(value)
        return average, elbo

    def _position(self, nodes: SharedNodes, rows: dict[str, np.ndarray]) -> Position:
        position = self.fit_rows(nodes.state, rows)
        return Position(
            position.state, position.q | natural_step(self.sweep, nodes, position.state, 0)[1]
        )
