"""A stepper for data too large for memory, which carries its state from chunk to chunk.

A chunk of the data is called a window here.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ppl.errors import StructureError
from ppl.inference.accuracy.candidates import Candidate
from ppl.inference.accuracy.report import Accuracy
from ppl.inference.accuracy.surrogates import for_windows
from ppl.inference.svi.objectives.written import Result
from ppl.inference.svi.steppers.newton import Newton
from ppl.inference.svi.steppers.schedule import Scatter, Schedule
from ppl.tracing.chunks import Windows
from ppl.tracing.problem import Problem

_NEWTON_STEPS = 16  # Newton steps per window; an optax optimiser takes one epoch instead
_DRAWS = 4  # for the ELBO on each window


class Streamed:
    """Runs a stepper on one window of the data after another.

    `make(problem, weigh)` builds a stepper for one window, with `weigh` applied to the model and
    the guide. Newton steps use a control variate from exact passes over all the windows, so they
    converge to the optimum for all the rows.
    """

    def __init__(self, windows: Windows, make: Callable[[Problem, Any], Any]) -> None:
        self._windows, self._make = windows, make
        self._inner, self._turn, self._earlier = make(windows.first, windows.weighted), 0, 0
        self._plain = make(windows.first, lambda problem: problem)
        if len(make(windows.half, windows.weighted).point) != len(self._inner.point):
            raise StructureError(
                "The data are read in parts, so the guide cannot have parameters for each row. "
                "Write a guide that computes a row's latents from its data, or use vbem.fit."
            )
        self.most_steps, self.bounds_evidence = self._inner.most_steps, self._inner.bounds_evidence
        self.is_deep, self.cost = self._inner.is_deep, self._inner.cost
        self.has_network = self._inner.has_network
        self._is_newton = isinstance(self._inner, Newton)
        self._stay = _NEWTON_STEPS if self._is_newton else self._inner.minibatches.steps_per_pass
        self._anchored = 0, self.point  # the step of the last pass, and the point then

    @property
    def point(self) -> np.ndarray:
        return self._inner.point

    @point.setter
    def point(self, point: np.ndarray) -> None:
        self._inner.point = point

    @property
    def evaluations(self) -> int:
        return self._earlier + self._inner.evaluations

    def _on(self, window: Problem) -> Any:
        stepper = self._make(window, self._windows.weighted)
        stepper.restore(self._inner.state())
        return stepper

    def _mean_over_windows(self, function: Callable[[Any], Any]) -> Any:
        total = 0.0
        for number, window in enumerate(self._windows):
            stepper = self._on(window)
            total = total + self._windows.share(number) * np.asarray(function(stepper), float)
            self._earlier += stepper.evaluations
        return total

    def _anchor(self, step: int) -> None:
        self._anchored = step, self.point
        if (own := self._inner.anchor_here()) is not None:
            result = self._mean_over_windows(lambda x: (x.anchor_here() or (0, np.nan))[1])
            self._inner.anchor = (own[0], result) if np.isfinite(result).all() else None

    def start(self) -> Iterator[None]:
        yield from self._inner.start()
        if self._is_newton:
            self._anchor(0)

    def schedule(self, steps: int | None) -> Schedule:
        return self._inner.schedule(steps)

    def take(self, step: int, count: int, schedule: Schedule) -> np.ndarray:
        turn, done = divmod(step, self._stay)
        if turn != self._turn:
            if self._is_newton and not done and self._has_left_anchor(step):
                self._anchor(step)
            self._earlier += self._inner.evaluations
            self._inner, self._turn = self._on(self._windows.read(turn % self._windows.count)), turn
        return self._inner.take(step, min(count, self._stay - done), schedule)

    def _has_left_anchor(self, step: int) -> bool:
        """Whether to recompute the anchor. That is costly, so the steps must first double."""
        last, point = self._anchored
        return step >= 2 * max(last, self._stay) and self.measure([point, self.point]).spread > 0.5

    def measure(self, points: list[np.ndarray]) -> Scatter:
        return self._inner.measure(points)

    def refresh(self, centre: np.ndarray) -> None:
        self._inner.refresh(centre)

    def choose(self, average: np.ndarray) -> np.ndarray:
        return self._inner.choose(average)

    def is_stalled(self, point: np.ndarray, history: np.ndarray) -> bool:
        return self._inner.is_stalled(point, history)

    def estimates(self, point: np.ndarray, rng: np.random.Generator, count: int) -> np.ndarray:
        return self._mean_over_windows(lambda x: x.estimates(point, rng, _DRAWS)[:_DRAWS])

    def result(self, point: np.ndarray) -> Result:
        self._plain.restore(self._inner.state())
        result = self._plain.result(point)
        result.posterior.verdict = {"pareto_k": np.nan}  # each weight would take a pass

        def on_all_rows() -> Candidate | Accuracy | None:
            candidate = result.candidate()
            if not isinstance(candidate, Candidate):
                return candidate
            return for_windows(candidate, self._windows)

        return result._replace(candidate=on_all_rows)

    def state(self) -> dict[str, Any]:
        return {"inner": self._inner.state(), "anchored": self._anchored}

    def restore(self, state: dict[str, Any]) -> None:
        self._inner.restore(state["inner"])
        self._anchored, self._turn = state["anchored"], -1
