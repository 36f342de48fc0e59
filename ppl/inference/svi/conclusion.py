"""Running SVI to its end, checking convergence and accuracy, and building the `Fit`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.errors import ConvergenceWarning, InferenceError
from ppl.inference.accuracy import assessment
from ppl.inference.accuracy.report import Accuracy
from ppl.inference.svi.objectives.written import Result
from ppl.inference.svi.run import Breakdown, Run
from ppl.results.checkpoint import Checkpoint
from ppl.results.fit import Fit, make_fit
from ppl.runtime import hosts
from ppl.runtime.precision import float_type
from ppl.runtime.stepping import run_in_chunks
from ppl.runtime.user_code.source import warn
from ppl.tracing.problem import Problem
from ppl.tracing.supports.limits import with_walls_named

# The key, in a checkpoint's state and in `diagnostics`, that marks a second run with the default
# method, after the user's optimiser stopped short of the optimum.
REPLACED = "optimizer_replaced"


def total_size(problem: Problem, *kinds: str) -> int:
    """The approximate number of entries in sites of these kinds, over all processes and chunks."""
    size = sum(site.size for site in problem.of_kind(*kinds).values())
    return int(hosts.gathered(size).sum()) * (problem.windows.count if problem.windows else 1)


@dataclass
class Conclusion:
    """Finishes a run and reports it. `marks` are added to the diagnostics and the saved state."""

    problem: Problem
    run: Run
    store: Checkpoint
    marks: Mapping[str, bool]

    def optimize(self, progress: bool | None) -> bool:
        """Run to the end. Returns False if the run ended but did not reach an optimum."""
        run, store = self.run, self.store

        def save() -> None:
            store.save(self._report(run.stepper.result(run.latest())), self._state())

        try:
            run_in_chunks(run, label="svi", progress=progress, save=save if store.path else None)
        except Breakdown as breakdown:
            last = self._report(run.stepper.result(run.stepper.point))
            raise InferenceError(str(breakdown), last) from None
        if not run.finished:
            return True
        self._final_state = self._state() if store.path else None
        self._evaluate(run.conclude())
        self._shortfall = _shortfall(run, self._point, self._elbo)
        return self._shortfall is None

    def _evaluate(self, point: np.ndarray) -> None:
        terms = total_size(self.problem, "sample", "observe", "factor")
        self._point, (self._elbo, self._elbo_error) = point, self.run.elbo(point, terms)

    def fit(self) -> Fit:
        """Check the result of `optimize` against the density, save it, and warn if need be."""
        run = self.run
        if not run.finished or run.schedule is None:
            message = f"svi.fit was interrupted at step {run.step}, before the guide had settled."
            warn(message, ConvergenceWarning)
            return self._report(run.stepper.result(run.latest()))
        result = run.stepper.result(self._point)
        diagnostics = self._diagnostics() | {"guide_error": run.schedule.error}
        return self._checked(result, self._accuracy(result), self._shortfall, diagnostics)

    def fit_at(self, point: np.ndarray, first_elbo: float) -> Fit:
        """Check and report a point from the user's own loop, which began at `first_elbo`."""
        run, self._final_state = self.run, None
        self._evaluate(point)
        self._shortfall = _undefined_elbo(self._elbo)
        with np.errstate(all="ignore"):
            history = np.array([first_elbo, self._elbo])
            if self._shortfall is None and run.stepper.is_stalled(point, history):
                self._shortfall = (
                    f"The ELBO still rises from this state, after {run.step} steps. Take more "
                    "steps, or let the learning rate decay so that the last steps are less noisy."
                )
        result, diagnostics = run.stepper.result(point), self._diagnostics()
        accuracy = self._accuracy(result)
        # The last iterate is noisy, but that needs no warning if the accuracy check passes.
        is_accurate = accuracy and not accuracy.problem and not self.problem.param_names
        return self._checked(
            result, accuracy, None if is_accurate else self._shortfall, diagnostics
        )

    def _diagnostics(self) -> dict[str, Any]:
        return {
            "elbo": self._elbo,
            "elbo_error": self._elbo_error,
            "optimizer_converged": self._shortfall is None,
            # the accuracy check counts its own separately
            "gradient_evaluations": self.run.evaluations,
        }

    def _checked(
        self,
        result: Result,
        accuracy: Accuracy | None,
        complaint: str | None,
        diagnostics: dict[str, Any],
    ) -> Fit:
        if accuracy and accuracy.problem:
            if complaint:
                complaint += f" As it stands, {accuracy.problem}"
            else:
                complaint = assessment.warning("svi.fit", accuracy, self.problem)
        diagnostics |= accuracy.diagnostics if accuracy else {}
        fit = self._report(result, not complaint, **diagnostics)
        self.store.save(fit, self._final_state)
        if complaint:
            warn(with_walls_named(complaint, self.problem), ConvergenceWarning)
        return fit

    def _accuracy(self, result: Result) -> Accuracy | None:
        if not np.isfinite(self._elbo) or assessment.has_network(self.problem):
            return None
        candidate = result.candidate()
        if candidate is None or isinstance(candidate, Accuracy):
            return candidate
        return assessment.assess(candidate, self.store.seed, self.run.evaluations)

    def _state(self) -> dict[str, Any]:
        return {**self.run.state(), **self.marks}

    def _report(self, result: Result, converged: bool = False, **diagnostics: Any) -> Fit:
        run = self.run
        elbo = diagnostics.get("elbo") if run.stepper.bounds_evidence else None
        diagnostics |= {} if elbo is None else result.posterior.verdict
        counts = {"gradient_evaluations": run.evaluations, "steps": run.step}
        return make_fit(
            self.problem,
            result.posterior,
            method="svi",
            seed=self.store.seed,
            dtype=float_type(),
            converged=converged,
            diagnostics={**counts, **diagnostics, **self.marks},
            history=run.history,
            params=result.params,
            log_evidence=elbo,
            evidence_kind=None if elbo is None else "bound",
        )


def _undefined_elbo(elbo: float) -> str | None:
    if np.isfinite(elbo):
        return None
    return (
        f"The final ELBO is {elbo}: the guide now and then draws values at which the model is "
        "not defined. Give the latents supports within which it is."
    )


def _shortfall(run: Run, point: np.ndarray, elbo: float) -> str | None:
    """Why a run that has ended is not at an optimum of the ELBO, if it is not."""
    schedule: Any = run.schedule
    if undefined := _undefined_elbo(elbo):
        return undefined
    if schedule.settled or (run.total is not None and (schedule.roughly_settled or run.is_level)):
        with np.errstate(all="ignore"):
            if not run.stepper.is_stalled(point, run.history):
                return None
        return (
            f"svi.fit has not settled after {run.step} steps: the optimiser has stopped moving, "
            "but the ELBO still rises from there. Its learning rate may have decayed too soon. "
            "Raise that, or leave out `optimizer`."
        )
    if not np.isfinite(schedule.error):
        cause = "that is too few to tell"
    elif schedule.drifting:
        cause = "the guide is still moving"
    else:
        cause = f"its error is still about {schedule.error:.2g} posterior sd"
    advice = "Take more steps, or leave out `steps` so that it stops by itself."
    if run.total is None:
        advice = (
            "The posterior may be improper, or the gradients too noisy: try more particles, "
            "larger minibatches, another optimiser, or ppl.effects.noncentre."
        )
    return f"svi.fit has not settled after {run.step} steps: {cause}. {advice}"
