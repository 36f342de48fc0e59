"""What a run needs from a method of maximising the objective."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from ppl.inference.svi.noise import Minibatches
from ppl.inference.svi.objectives.base import Result
from ppl.inference.svi.steppers.schedule import Scatter, Schedule
from ppl.runtime.types import PyTree


class NonFiniteStep(Exception):
    """The objective stopped being finite. The stepper is left at its last finite point."""

    def __init__(self, step: int, cause: str, history: np.ndarray) -> None:
        super().__init__(f"The ELBO or its gradient is not finite at step {step}. {cause}")
        self.history = history  # the ELBOs of this call's steps before the failure


class Stepper(Protocol):
    """A method of maximising the ELBO. `point` holds the guide's and the model's parameters."""

    minibatches: Minibatches
    most_steps: int  # the limit on the steps, if the user gives none
    bounds_evidence: bool  # false if the guide has a point mass
    has_network: bool  # whether the params of the guide or the model include a network
    is_deep: bool  # whether the params are those of a deep network
    cost: int  # the relative cost of one ELBO estimate, per term of the model

    @property
    def point(self) -> np.ndarray: ...

    @property
    def evaluations(self) -> int:
        """The number of gradients computed so far."""

    def start(self) -> Iterator[None]:
        """Move to a good initial point, yielding regularly so that the run can be interrupted."""

    def schedule(self, steps: int | None) -> Schedule:
        """A schedule that begins at `point`, for so many steps or until convergence."""

    def take_steps(self, step: int, count: int, schedule: Schedule) -> np.ndarray:
        """Take 1 to `count` steps, add them to the schedule's window, and return their ELBOs."""

    def scatter(self, points: list[np.ndarray]) -> Scatter:
        """How far these points lie from each other, in posterior sds."""

    def update_curvature(self, point: np.ndarray) -> None:
        """Estimate again, at this point, any curvature that was estimated at the start."""

    def point_to_report(self, average: np.ndarray) -> np.ndarray:
        """Choose between the average of the iterates and the latest one."""

    def is_stalled(self, point: np.ndarray, history: np.ndarray, tolerance: float) -> bool:
        """Whether the ELBO shows a point to be more than `tolerance` sds from the optimum."""

    def elbo_estimates(self, point: np.ndarray, rng: np.random.Generator, count: int) -> np.ndarray:
        """Estimates of the ELBO at a point, in antithetic pairs."""

    def result(self, point: np.ndarray) -> Result: ...

    def state(self) -> dict[str, PyTree]: ...

    def restore(self, state: dict[str, PyTree]) -> None: ...
