"""What the methods of `sbi.fit` share: their checkpoints, their fit and their warnings."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from ppl.errors import StructureError
from ppl.inference.accuracy.assessment import assess, warning
from ppl.inference.accuracy.candidates import Candidate
from ppl.inference.accuracy.report import Accuracy
from ppl.inference.core.driver import Outcome
from ppl.inference.core.target import Target
from ppl.inference.sbi.simulations import Simulations
from ppl.results.fit import Fit, make_fit
from ppl.results.posteriors.kinds import Approximation, Draws
from ppl.runtime.precision import float_type
from ppl.runtime.types import PyTree
from ppl.tracing.problem import Problem


class SimulationRun(ABC):
    """A `Run` for the driver that infers from simulations. Subclasses supply the algorithm."""

    algorithm: str

    def __init__(self, simulations: Simulations) -> None:
        self.simulations, self.seed = simulations, simulations.seed
        self.history: list[float] = []

    @property
    @abstractmethod
    def step(self) -> int: ...

    @property
    def total(self) -> int | None:
        return self.simulations.total

    @property
    @abstractmethod
    def finished(self) -> bool: ...

    @abstractmethod
    def advance(self, most: int) -> None: ...

    @abstractmethod
    def status(self) -> str: ...

    @abstractmethod
    def posterior(self) -> Approximation | None:
        """The approximation so far, or None if there is none yet."""

    @abstractmethod
    def diagnostics(self) -> dict[str, float]:
        """The algorithm's own diagnostics, once it has a posterior."""

    @abstractmethod
    def warning(self, has_density_check: bool) -> str | None:
        """Why the finished result should not be trusted, or None if it can be.

        If `has_density_check`, every latent is checked against the model's density, which replaces
        the algorithm's weaker tests of its accuracy.
        """

    def state(self) -> PyTree:
        simulations = self.simulations
        return {"blocks": simulations.blocks, "failed": simulations.failed, "history": self.history}

    def restore(self, state: PyTree) -> None:
        self.simulations.blocks, self.simulations.failed = state["blocks"], state["failed"]
        self.history = state["history"]

    def fit_so_far(self) -> Fit:
        return self._fit(False, {})

    def conclude(self) -> Outcome:
        if self.finished and (posterior := self.posterior()):
            problem = self.simulations.problem
            accuracy = _against_density(problem, posterior, self.seed)
            is_continuous = not any(site.discrete for site in problem.latents.values())
            message = self.warning(accuracy is not None and is_continuous)
            if accuracy and accuracy.failure and not message:
                message = warning("sbi.fit", accuracy, problem)
        else:
            accuracy, message = None, f"sbi.fit was interrupted ({self.status()})."
        checks = {
            "optimizer_converged": self.finished,
            **(accuracy.diagnostics if accuracy else {}),
        }
        return Outcome(self._fit(not message, checks), message, self.simulations.failure_warning())

    def _fit(self, converged: bool, checks: Mapping[str, object]) -> Fit:
        posterior = self.posterior()
        return make_fit(
            self.simulations.problem,
            posterior or Draws({}),
            method="sbi",
            seed=self.seed,
            dtype=float_type(),
            converged=converged,
            diagnostics={
                "algorithm": self.algorithm,
                "simulations": self.simulations.done,
                "failed_simulations": self.simulations.failed,
                **(self.diagnostics() if posterior else {}),
                **checks,
            },
            history=self.history,
        )


def _against_density(problem: Problem, posterior: Approximation, seed: int) -> Accuracy | None:
    """Run the accuracy check that other approximations get, if the model has a smooth density."""
    if problem.simulators or any(site.is_point_mass for site in problem.sites.values()):
        return None
    try:
        target = Target(problem)
    except StructureError:
        return None
    return assess(Candidate.of_posterior(target, {}, posterior), seed) if target.dimension else None
