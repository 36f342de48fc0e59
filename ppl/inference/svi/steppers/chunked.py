"""A stepper for data too large for memory, which carries its state from chunk to chunk."""

from collections.abc import Callable, Iterator

import numpy as np
from jax.typing import ArrayLike

from ppl.errors import StructureError
from ppl.inference.accuracy.candidates import Candidate
from ppl.inference.accuracy.report import Accuracy
from ppl.inference.accuracy.surrogates import for_chunks
from ppl.inference.svi.objectives.base import Result
from ppl.inference.svi.steppers.base import Stepper
from ppl.inference.svi.steppers.newton import NewtonStepper
from ppl.inference.svi.steppers.schedule import Scatter, Schedule
from ppl.runtime.types import PyTree
from ppl.tracing.chunks import DataChunks
from ppl.tracing.problem import Problem

_NEWTON_STEPS = 16  # Newton steps per chunk; an optax optimiser takes one pass instead
_DRAWS = 4  # for the ELBO on each chunk


class ChunkedStepper:
    """Runs a stepper on one chunk of the data after another.

    `make(problem, weigh)` builds a stepper for one chunk, with `weigh` applied to the model and
    the guide. Newton steps use a control variate from exact passes over all the chunks, so they
    converge to the optimum for all the rows.
    """

    def __init__(
        self, chunks: DataChunks, make: Callable[[Problem, Callable[[Problem], Problem]], Stepper]
    ) -> None:
        self._chunks, self._make = chunks, make
        self._inner = make(chunks.first, chunks.weighted)
        self._visit = 0  # how many times the steps have moved on to another chunk
        self._earlier_evaluations = 0
        self._unweighted = make(chunks.first, lambda problem: problem)
        if len(make(chunks.half, chunks.weighted).point) != len(self._inner.point):
            raise StructureError(
                "The data are read in parts, so the guide cannot have parameters for each row. "
                "Write a guide that computes a row's latents from its data, or use vbem.fit."
            )
        self.most_steps, self.bounds_evidence = self._inner.most_steps, self._inner.bounds_evidence
        self.is_deep, self.cost = self._inner.is_deep, self._inner.cost
        self.has_network = self._inner.has_network
        self.minibatches = self._inner.minibatches
        is_newton = isinstance(self._inner, NewtonStepper)
        self._steps_per_chunk = _NEWTON_STEPS if is_newton else self.minibatches.steps_per_pass
        self._anchored = 0, self.point  # the step of the last pass, and the point then

    @property
    def point(self) -> np.ndarray:
        return self._inner.point

    @property
    def evaluations(self) -> int:
        return self._earlier_evaluations + self._inner.evaluations

    def _stepper_on(self, chunk: Problem) -> Stepper:
        stepper = self._make(chunk, self._chunks.weighted)
        stepper.restore(self._inner.state())
        return stepper

    def _mean_over_chunks(self, function: Callable[[Stepper], ArrayLike]) -> np.ndarray:
        total = np.zeros(())
        for number, chunk in enumerate(self._chunks):
            stepper = self._stepper_on(chunk)
            total = total + self._chunks.share(number) * np.asarray(function(stepper), float)
            self._earlier_evaluations += stepper.evaluations
        return total

    def _move_anchor(self, step: int) -> None:
        """Give Newton steps an anchor at the current point, from a pass over all the chunks."""
        if not isinstance(inner := self._inner, NewtonStepper):
            return
        self._anchored = step, self.point
        if (own := inner.anchor_here()) is not None:
            result = self._mean_over_chunks(_value_and_gradient)
            inner.anchor = (own[0], result) if np.isfinite(result).all() else None

    def start(self) -> Iterator[None]:
        yield from self._inner.start()
        self._move_anchor(0)

    def schedule(self, steps: int | None) -> Schedule:
        return self._inner.schedule(steps)

    def take_steps(self, step: int, count: int, schedule: Schedule) -> np.ndarray:
        visit, done = divmod(step, self._steps_per_chunk)
        if visit != self._visit:
            if isinstance(self._inner, NewtonStepper) and not done and self._has_left_anchor(step):
                self._move_anchor(step)
            self._earlier_evaluations += self._inner.evaluations
            self._inner = self._stepper_on(self._chunks.read(visit % self._chunks.count))
            self._visit = visit
        return self._inner.take_steps(step, min(count, self._steps_per_chunk - done), schedule)

    def _has_left_anchor(self, step: int) -> bool:
        """Whether to recompute the anchor. That is costly, so the steps must first double."""
        last, point = self._anchored
        is_due = step >= 2 * max(last, self._steps_per_chunk)
        return is_due and self.scatter([point, self.point]).spread > 0.5

    def scatter(self, points: list[np.ndarray]) -> Scatter:
        return self._inner.scatter(points)

    def update_curvature(self, point: np.ndarray) -> None:
        self._inner.update_curvature(point)

    def point_to_report(self, average: np.ndarray) -> np.ndarray:
        return self._inner.point_to_report(average)

    def is_stalled(self, point: np.ndarray, history: np.ndarray, tolerance: float) -> bool:
        return self._inner.is_stalled(point, history, tolerance)

    def elbo_estimates(self, point: np.ndarray, rng: np.random.Generator, count: int) -> np.ndarray:
        return self._mean_over_chunks(lambda x: x.elbo_estimates(point, rng, _DRAWS)[:_DRAWS])

    def result(self, point: np.ndarray) -> Result:
        self._unweighted.restore(self._inner.state())
        result = self._unweighted.result(point)
        result.posterior.verdict = {"pareto_k": np.nan}  # each weight would take a pass

        def on_all_rows() -> Candidate | Accuracy | None:
            candidate = result.candidate()
            if not isinstance(candidate, Candidate):
                return candidate
            return for_chunks(candidate, self._chunks)

        return result._replace(candidate=on_all_rows)

    def state(self) -> dict[str, PyTree]:
        return {"inner": self._inner.state(), "anchored": self._anchored}

    def restore(self, state: dict[str, PyTree]) -> None:
        self._inner.restore(state["inner"])
        self._anchored, self._visit = state["anchored"], -1


def _value_and_gradient(stepper: Stepper) -> ArrayLike:
    """What a Newton stepper's anchor would hold on its own chunk, or NaN if it can have none."""
    anchor = stepper.anchor_here() if isinstance(stepper, NewtonStepper) else None
    return np.nan if anchor is None else anchor[1]
