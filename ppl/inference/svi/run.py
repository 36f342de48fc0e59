"""A run of SVI: a stepper moves the guide, and a schedule decides for how long."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from ppl.inference.svi.noise import Purpose, generator
from ppl.inference.svi.objectives.written import Result
from ppl.inference.svi.steppers.schedule import Scatter, Schedule, has_levelled_off

_EVIDENCE_ERROR = 0.005  # the target standard error of the final ELBO, in nats
_EVIDENCE_BLOCK = 64
_MOST_EVIDENCE_DRAWS = 2**14
_EVIDENCE_WORK = 2**27  # the most terms of the model that the final ELBO may evaluate


class Breakdown(Exception):
    """The objective stopped being finite. The stepper is left at its last finite point."""

    def __init__(self, step: int, cause: str, history: np.ndarray) -> None:
        super().__init__(f"The ELBO or its gradient is not finite at step {step}. {cause}")
        self.history = history  # the ELBOs of this chunk's steps before the failure


class Stepper(Protocol):
    """A method of maximising the ELBO. `point` holds the guide's and the model's parameters."""

    point: np.ndarray
    most_steps: int  # the limit on the steps, if the user gives none
    bounds_evidence: bool
    has_network: bool  # whether the params of the guide or the model include a network
    is_deep: bool  # whether the params are those of a deep network
    cost: int  # the relative cost of one ELBO estimate, per term of the model

    @property
    def evaluations(self) -> int: ...

    def start(self) -> Iterator[None]:
        """Move to a good initial point, yielding regularly so that the run can be interrupted."""

    def schedule(self, steps: int | None) -> Schedule: ...

    def take(self, step: int, count: int, schedule: Schedule) -> np.ndarray:
        """Take 1 to `count` steps, add them to the schedule's window, and return their ELBOs."""

    def measure(self, points: list[np.ndarray]) -> Scatter: ...

    def refresh(self, centre: np.ndarray) -> None:
        """Estimate again, at `centre`, any curvature that was estimated at the start."""

    def choose(self, average: np.ndarray) -> np.ndarray:
        """The point to report: either the average of the iterates or the latest one."""

    def is_stalled(self, point: np.ndarray, history: np.ndarray) -> bool:
        """Whether the ELBO shows that the iterates have stopped at a point that is not optimal."""

    def estimates(self, point: np.ndarray, rng: np.random.Generator, count: int) -> np.ndarray:
        """Estimates of the ELBO at a point, in antithetic pairs."""

    def result(self, point: np.ndarray) -> Result: ...

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


class Run:
    """Runs for `steps` steps or, if that is None, until the schedule reports convergence."""

    def __init__(
        self, stepper: Stepper, steps: int | None, seed: int, state: Any = None, observed: int = 1
    ) -> None:
        self.stepper, self.total, self.seed = stepper, steps, seed
        self._observed = observed  # how many numbers the model observes
        self.schedule: Schedule | None = None  # until the start is done
        self.step, self._chunks, self._earlier = 0, [np.zeros(0)], 0
        self._starting = stepper.start()
        if state:
            stepper.restore(state["stepper"])
            self.schedule = stepper.schedule(steps).restored(state["schedule"])
            self.step, self._chunks = len(state["history"]), [state["history"]]
            self._earlier = state["evaluations"] - stepper.evaluations

    @property
    def finished(self) -> bool:
        if self.schedule is None:
            return False
        if self.total is None:
            return self.schedule.settled or self.step >= self.stepper.most_steps
        return self.step >= self.total

    @property
    def history(self) -> np.ndarray:
        return np.concatenate(self._chunks)

    @property
    def evaluations(self) -> int:
        return self._earlier + self.stepper.evaluations

    def advance(self, most: int) -> None:
        with np.errstate(all="ignore"):
            if self.schedule is not None:
                self._take(most, self.schedule)
            elif next(self._starting, StopIteration) is StopIteration:
                self.schedule = self.stepper.schedule(self.total)

    def _take(self, most: int, schedule: Schedule) -> None:
        stepper = self.stepper
        count = min(most, schedule.room, (self.total or stepper.most_steps) - self.step)
        try:
            self._chunks.append(stepper.take(self.step, count, schedule))
        except Breakdown as breakdown:
            self._chunks.append(breakdown.history)
            raise
        self.step += len(self._chunks[-1])
        schedule.filled += len(self._chunks[-1])
        if not schedule.room:
            if schedule.close_window(stepper.point, stepper.measure):
                stepper.refresh(stepper.point)
            if self.total is None and schedule.average() is not None and self.is_level:
                schedule.settled = True

    @property
    def is_level(self) -> bool:
        """Whether a deep network's ELBO has levelled off. Its weights never stop drifting."""
        return self.stepper.is_deep and has_levelled_off(self.history / self._observed)

    def status(self) -> str:
        if not self.step:
            return "finding a start"
        return f"ELBO {self._chunks[-1].mean():.6g}"

    def latest(self) -> np.ndarray:
        """The best estimate of the optimum that needs no further computation."""
        average = self.schedule.average() if self.schedule else None
        return self.stepper.point if average is None else average

    def conclude(self) -> np.ndarray:
        """Judge the last windows of a run that has ended, and return the point to report."""
        if self.schedule is None:
            return self.stepper.point
        with np.errstate(all="ignore"):
            if not self.schedule.settled:
                self.schedule.judge(self.stepper.measure)
            average = self.schedule.average()
            return self.stepper.point if average is None else self.stepper.choose(average)

    def elbo(self, point: np.ndarray, terms: int) -> tuple[float, float]:
        """The ELBO at a point and its standard error. `terms` is the size of the model."""
        rng = generator(self.seed, Purpose.EVIDENCE)
        most = np.clip(_EVIDENCE_WORK // max(terms * self.stepper.cost, 1), 1, _MOST_EVIDENCE_DRAWS)
        pairs, error = np.zeros(0), np.inf
        with np.errstate(all="ignore"):
            while error > _EVIDENCE_ERROR and 2 * len(pairs) < most:
                draws = self.stepper.estimates(point, rng, _EVIDENCE_BLOCK).astype(float)
                pairs = np.append(pairs, draws.reshape(-1, 2).mean(axis=1))
                error = pairs.std(ddof=1) / np.sqrt(len(pairs))
            return float(pairs.mean()), float(error)

    def state(self) -> dict[str, Any]:
        """The state for a checkpoint. An interrupted initialisation is not saved, but repeated."""
        if self.schedule is None:
            return {}
        return {
            "stepper": self.stepper.state(),
            "schedule": self.schedule.state(),
            "history": self.history,
            "evaluations": self.evaluations,
        }
