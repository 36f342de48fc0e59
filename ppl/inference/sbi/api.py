"""`sbi.fit`: checking the model, running a method, and reporting the result."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from ppl.errors import ConvergenceWarning, DataWarning, ModelError, StructureError
from ppl.inference.accuracy.assessment import assess, warning
from ppl.inference.accuracy.candidates import Candidate
from ppl.inference.accuracy.report import Accuracy
from ppl.inference.core.analysis import ModelAnalysis
from ppl.inference.core.engine import Engine, Verdict
from ppl.inference.core.sharding import require_one_process
from ppl.inference.core.target import Target
from ppl.inference.sbi.abc import SequentialABC
from ppl.inference.sbi.npe import NeuralEstimation
from ppl.results.checkpoint import Checkpoint
from ppl.results.fit import Fit, make_fit
from ppl.results.posteriors.kinds import Approximation, Draws
from ppl.runtime.devices import mesh_of, placement
from ppl.runtime.limits import require_count, require_memory
from ppl.runtime.precision import precision
from ppl.runtime.stepping import run_in_chunks
from ppl.runtime.user_code.source import at, warn
from ppl.tracing.preparation import prepare
from ppl.tracing.problem import Problem

_METHODS = {"npe": NeuralEstimation, "abc": SequentialABC}
_FEWEST_SIMULATIONS = 100
_COPIES = 4  # of the simulations, as they are gathered and scaled


def fit(
    model: Callable[..., Any],
    data: Any = None,
    *,
    method: str = "npe",
    simulations: int = 10_000,
    seed: int | None = None,
    progress: bool | None = None,
    dtype: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    devices: Sequence[Any] | None = None,
) -> Fit:
    """Approximate the posterior from simulations alone, as a model with a `dist.Simulator` needs.

    Args:
        model: The model function.
        data: The model's arguments, as for `ppl.fit`.
        method: "npe" is neural posterior estimation. It trains a normalising flow that maps data to
            their posterior, so `fit.sample(n, data=new)` answers for other observations too. "abc"
            is approximate Bayesian computation, which keeps the latents whose simulations come
            nearest to the data.
        simulations: How many times the model may be run, at least 100.
        seed: An integer that makes the run repeatable. By default a fresh one is drawn.
        progress: Whether to show a progress bar. By default it shows in terminals and notebooks.
        dtype: The precision, "float64" or "float32". The default is "float64", except on a TPU.
        checkpoint: A file in which the run keeps its work. The same call resumes from it.
        devices: A list of JAX devices, of which the first does the work.

    Returns:
        A `Fit` with approximate draws. If they should not be trusted, a `ConvergenceWarning` says
        why, and `fit.converged` is false.

    Raises:
        ModelError: If the model or an option holds a mistake.
        DataError: If the data do not suit the model.
        StructureError: If the model has a param, an improper prior or a factor on its latents, or
            if it has no latent or no observed site.
        InferenceError: If too many simulations fail, or they would not fit in memory.

    >>> import jax, ppl
    >>> from ppl import distributions as dist
    >>> from ppl.inference import sbi
    >>> def measure(key, size):
    ...     return size + jax.random.normal(key)
    >>> def model(y):
    ...     ppl.observe("y", dist.Simulator(measure, ppl.sample("size", dist.Normal(0, 1))), y)
    >>> round(float(sbi.fit(model, 2.0, method="abc", seed=0).mean("size")))
    1
    """
    if not isinstance(method, str) or method not in _METHODS:
        raise ModelError(f"method must be 'npe' or 'abc', but is {method!r:.60}.")
    total = require_count("simulations", simulations, _FEWEST_SIMULATIONS)
    with placement(mesh=mesh_of(devices)):
        require_one_process("sbi.fit", "List only this process's devices.")
    on_device = jax.default_device(devices[0]) if devices else contextlib.nullcontext()
    with on_device, precision(dtype):
        problem = prepare(model, data, needs_density=False, imputes=False)
        if reason := _obstacle(problem):
            raise StructureError(reason)
        size = sum(site.size for site in problem.of_kind("sample", "observe").values())
        require_memory(
            8.0 * _COPIES * total * size, "Use fewer simulations, or summarise the data."
        )
        settings = {"sbi_method": method, "simulations": total}
        store = Checkpoint(checkpoint, problem, method="sbi", settings=settings, seed=seed)
        run: Any = _METHODS[method](problem, total, store.seed)
        return _run(run, method, store, progress, dtype)


def _obstacle(problem: Problem) -> str | None:
    """Why the model cannot be fitted by simulation, if there is a reason."""
    for name in problem.param_names:
        return f"sbi.fit learns no params, and {name!r} is one. Give it a prior with ppl.sample."
    for name, site in problem.of_kind("factor").items():
        if name not in problem.data_decide:
            return f"Simulations would ignore the factor {name!r}. Remove it.{at(site.line)}"
    for name, site in problem.latents.items():
        if site.is_improper:
            return f"Site {name!r} is Flat, so it cannot be simulated. Give it a proper prior."
    if not any(site.size for site in problem.latents.values()):
        return "sbi.fit has nothing to infer: the model has no latent."
    if not problem.of_kind("observe"):
        return "sbi.fit needs an observed site. For draws from the prior, use ppl.simulate."
    return None


def _against_density(problem: Problem, posterior: Approximation, seed: int) -> Accuracy | None:
    """The check that other approximations get, if the model has a smooth density."""
    if problem.simulators or any(site.is_point_mass for site in problem.sites.values()):
        return None
    try:
        target = Target(problem)
    except StructureError:
        return None
    return assess(Candidate.of_posterior(target, {}, posterior), seed) if target.dimension else None


def _run(run: Any, method: str, store: Checkpoint, progress: bool | None, dtype: Any) -> Fit:
    simulations = run.simulations

    def report(converged: bool = False, verdict: Mapping[str, Any] | None = None) -> Fit:
        posterior = run.posterior()
        counts = {"simulations": simulations.done, "failed_simulations": simulations.failed}
        return make_fit(
            simulations.problem,
            posterior or Draws({}),
            method="sbi",
            seed=store.seed,
            dtype=dtype,
            converged=converged,
            diagnostics={
                "algorithm": method,
                **counts,
                **(run.diagnostics() if posterior else {}),
                **(verdict or {}),
            },
            history=run.history,
        )

    def state() -> dict[str, Any]:
        return {"run": run.state(), "blocks": simulations.blocks, "failed": simulations.failed}

    if store.state:
        simulations.blocks, simulations.failed = store.state["blocks"], store.state["failed"]
        run.restore(store.state["run"])
    save = (lambda: store.save(report(), state())) if store.path else None
    run_in_chunks(run, label=f"sbi ({method})", progress=progress, save=save)
    flaw, accuracy = f"sbi.fit was interrupted ({run.status()}).", None
    if run.finished:
        problem = simulations.problem
        accuracy = _against_density(problem, run.posterior(), store.seed)
        is_whole = not any(site.discrete for site in problem.latents.values())
        flaw = run.flaw(accuracy is not None and is_whole)
        if accuracy and accuracy.problem and not flaw:
            flaw = warning("sbi.fit", accuracy, problem)
    verdict = {"optimizer_converged": run.finished, **(accuracy.diagnostics if accuracy else {})}
    fit = report(not flaw, verdict)
    store.save(fit, state())
    if simulations.failed:
        warn(
            f"{simulations.failed:,} of {simulations.done:,} simulations failed (gave NaN or inf). "
            "They count as unlike the data, so the posterior avoids latents that often fail.",
            DataWarning,
        )
    if flaw:
        warn(flaw, ConvergenceWarning)
    return fit


def _check(analysis: ModelAnalysis) -> Verdict:
    if not analysis.problem.simulators:
        return Verdict(False, "Only a model with a dist.Simulator needs it.")
    reason = _obstacle(analysis.problem)
    return Verdict(not reason, reason or 'Neural posterior estimation, or method="abc".')


ENGINE = Engine(fit, _check, needs_density=False)
