"""The run that `vbem.fit`, `vmp.fit` and `em.fit` share, given which sites to estimate."""

import os
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from ppl.errors import ConvergenceWarning, StructureError
from ppl.inference.accuracy.assessment import has_network, warning
from ppl.inference.accuracy.report import Accuracy
from ppl.inference.coordinate.batch import Batch
from ppl.inference.coordinate.checking import check_fit
from ppl.inference.coordinate.derived import Derived
from ppl.inference.coordinate.faults import flaw_of_modes
from ppl.inference.coordinate.posterior import result
from ppl.inference.coordinate.run import Attempt, Run
from ppl.inference.coordinate.starting import Starter, checked_start
from ppl.inference.coordinate.stochastic import Stochastic
from ppl.inference.coordinate.streamed import Streamed, in_batches
from ppl.inference.coordinate.sweeps import Sweep
from ppl.inference.coordinate.weights import lower_bound, verdict
from ppl.results.checkpoint import Checkpoint
from ppl.results.fit import Fit, make_fit
from ppl.runtime.limits import require_count
from ppl.runtime.precision import float_type
from ppl.runtime.stepping import run_in_chunks
from ppl.runtime.user_code.source import warn
from ppl.tracing.checks.rows import check_minibatches
from ppl.tracing.problem import Problem

_ROUNDS = {"vbem": 5, "em": 5, "vmp": 1}  # the most updates of row latents in a step


def ascend(
    problem: Problem,
    name: str,
    *,
    estimated: Collection[str] = (),
    priors: bool = True,
    steps: int | None,
    restarts: int | None,
    init: Mapping[str, Any] | None,
    seed: int | None,
    progress: bool | None,
    checkpoint: str | os.PathLike[str] | None,
) -> Fit:
    """Run the engine called `name`, in the precision now in force."""
    steps = None if steps is None else require_count("steps", steps)
    restarts = None if restarts is None else require_count("restarts", restarts)
    values, probs = checked_start(problem, init)
    if problem.windows:
        problem = in_batches(problem, problem.windows.plate)
    derived = Derived(problem, estimated, priors=priors, init=init)
    starts = [x for x in jax.tree.leaves(derived.params) if not callable(x)]
    settings: dict[str, Any] = {
        "steps": steps,
        "restarts": restarts,
        "init": [values, probs, starts],
    }
    settings |= {"estimate": list(estimated), "objective": "map" if priors else "mle"}
    store = Checkpoint(checkpoint, problem, method=name, settings=settings, seed=seed)
    method, facts = _method(derived, name, store.seed)
    starter = Starter(method.sweep, values, probs)
    run = Run(method, starter, store.seed, steps, restarts, is_steered=bool(init))
    if store.state is not None:
        run.restore(store.state)

    def report(has_settled: bool = False, accuracy: Accuracy | None = None) -> Fit:
        attempt = run.reported()
        posterior, params = result(derived, attempt.position, store.seed)  # type: ignore[arg-type]
        kind = _kind(derived)
        value = lower_bound(derived, attempt.position, attempt.value, store.seed)  # type: ignore[arg-type]
        # An ELBO is reported as a bound, even when it is tight.
        evidence = "bound" if name != "em" and kind == "exact" else kind
        is_exact = has_settled and kind == "exact" and isinstance(method, Batch)
        judged = {} if name == "em" else verdict(derived, attempt.position, store.seed, is_exact)
        return make_fit(
            problem,
            posterior,
            method=name,
            seed=store.seed,
            dtype=float_type(),
            converged=has_settled and not (accuracy and accuracy.problem),
            diagnostics={
                "log_density" if name == "em" else "elbo": value,
                "objective_kind": kind,
                "steps": run.step,
                "starts": np.array(run.values),
                "updates": derived.describe(),
                "optimizer_converged": has_settled,
                **(accuracy.diagnostics if accuracy else {}),
                **facts,
                **judged,
            },
            history=attempt.history,
            params=params,
            log_evidence=None if estimated else value,
            evidence_kind=None if estimated else evidence,
        )

    def save() -> None:
        if run.best or (run.current and run.current.history):
            store.save(report(), run.state())

    run_in_chunks(run, label=name, progress=progress, save=save if store.path else None)
    attempt, accuracy = run.reported(), None
    flaw = _flaw(run, attempt, steps)
    if name != "em" and flaw is None and not has_network(problem):
        is_exact = _kind(derived) == "exact"
        accuracy = Accuracy(None, 0, 1) if is_exact else check_fit(run, attempt, store.seed)
    fit = report(flaw is None, accuracy)
    if store.path:
        store.save(fit, run.state())
    if flaw:
        warn(f"{name}.fit has not converged: {flaw}", ConvergenceWarning)
    elif accuracy and accuracy.problem:
        warn(warning(f"{name}.fit", accuracy, problem), ConvergenceWarning)
    return fit


def _method(derived: Derived, name: str, seed: int) -> tuple[Batch | Stochastic, dict[str, Any]]:
    facts, windows = {}, derived.problem.windows
    if name != "em" and any(plate.batch_size for plate in derived.problem.plates.values()):
        try:
            method = Streamed(derived, windows, seed) if windows else Stochastic(derived, seed)
        except StructureError as error:
            if windows:
                raise StructureError(
                    f"{name}.fit cannot read the data in parts, as {error}. Use svi.fit, or pass "
                    "arrays that are in memory."
                ) from None
            facts["minibatches"] = f"not used, as {error}"
        else:
            check_minibatches(derived.problem)
            return method, {"minibatches": "used"}
    return Batch(Sweep(derived, _ROUNDS[name])), facts


def _kind(derived: Derived) -> str:
    """Return whether the objective is "exact" or a "bound" for the marginal log density."""
    spread = [unit for unit in derived.units if not derived.is_point(unit)]
    return "bound" if derived.rules or derived.are_coupled(spread) else "exact"


def _flaw(run: Run, attempt: Attempt, steps: int | None) -> str | None:
    history = attempt.history
    if not run.finished:
        return f"it was interrupted at step {run.step}."
    if flaw := flaw_of_modes(run.method.sweep, attempt.position):  # type: ignore[arg-type]
        return flaw
    derived = run.method.sweep.derived
    is_immediate = not derived.smooth and not derived.are_coupled(derived.units)
    if run.method.is_settled(history, False) or (is_immediate and isinstance(run.method, Batch)):
        return None
    mend = "Take more steps, or leave out `steps` so that it stops by itself."
    if steps is None:
        mend = (
            "It may have no optimum: give every latent a proper prior, or start nearer with init=."
        )
    return f"its objective was still changing after {len(history):,} steps. {mend}"
