"""From a model to a run of belief propagation, and from the run to its results."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ppl.effects.states import encode_states
from ppl.errors import ConvergenceWarning, InferenceError, ModelError, suggest
from ppl.inference.accuracy.report import Accuracy
from ppl.inference.bp.propagation import Options
from ppl.inference.bp.runs import DiscreteRun, GaussianRun
from ppl.inference.core.analysis import ModelAnalysis
from ppl.inference.core.engine import Engine, Verdict, graph_obstacle
from ppl.inference.core.graphs import derive
from ppl.results.checkpoint import Checkpoint
from ppl.results.fit import Fit, make_fit
from ppl.results.origin import Origin
from ppl.runtime.precision import precision, resolve_dtype
from ppl.runtime.randomness import resolve_seed
from ppl.runtime.stepping import run_in_chunks
from ppl.runtime.user_code.source import warn
from ppl.structure.graphs.graph import FactorGraph
from ppl.tracing.survey import SiteInfo


def fit(
    model: Callable[..., Any],
    data: Any = None,
    *,
    graph: str = "factor",
    update: str = "shafer-shenoy",
    schedule: str | None = None,
    damping: float | None = None,
    steps: int | None = None,
    tolerance: float | None = None,
    init: Mapping[str, Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    devices: Sequence[Any] | None = None,
    seed: int | None = None,
    progress: bool | None = None,
    dtype: Any = None,
) -> Fit:
    """Approximate each latent's marginal posterior by sum-product belief propagation.

    The results are exact on a tree. On a graph with loops they are approximate, except for Gaussian
    means, and they are checked once the messages have settled.

    Args:
        model: The model function.
        data: The model's arguments, as for `ppl.fit`.
        graph: "factor" passes messages about single variables. "cluster" passes messages about
            several at once, which is often more accurate.
        update: "shafer-shenoy" stores messages, and "belief-update" stores beliefs and divides them
            (Lauritzen-Spiegelhalter). Both have the same fixed points.
        schedule: "parallel" updates all messages at once, and "sequential" one after another. The
            default is sequential on a tree, and otherwise parallel.
        damping: The share of its old value that a log message keeps, at least 0 and below 1. The
            default is 0 on a tree, and otherwise 0.5.
        steps: The most sweeps. The default is 1,000, and on a tree one more for each cluster.
        tolerance: The run ends once no message would change by more than this. The default is 1e-9,
            or 2e-5 in float32.
        init: Values of latents, by name, toward which the first messages lean.
        checkpoint: A file in which the run keeps its work. The same call resumes from it.
        devices: The JAX devices across which the parallel schedule shards the factors.
        seed: The seed of the check. The messages themselves are not random.
        progress: Whether to show a progress bar. By default it shows in terminals and notebooks.
        dtype: The precision, "float64" or "float32". The default is "float64", except on a TPU.

    Returns:
        A `Fit` with the marginals, whose `log_evidence` is the Bethe approximation. If the messages
        have not settled or the check finds the marginals far off, a `ConvergenceWarning` says so,
        and `fit.converged` is false.

    Raises:
        ModelError: If the model or an option holds a mistake.
        DataError: If the data do not suit the model, or the evidence is found to be impossible.
        StructureError: If the latents are neither all finite nor all linear-Gaussian, or the model
            has a param.
        InferenceError: If the messages break down, or a Gaussian posterior is improper.

    >>> import ppl
    >>> from ppl import distributions as dist
    >>> from ppl.inference import bp
    >>> def magnet():
    ...     with ppl.plate("atom", 3):
    ...         up = ppl.sample("up", dist.Bernoulli([0.9, 0.5, 0.5]))
    ...     ppl.factor("aligned", 2.0 * (up[1:] == up[:-1]))
    >>> bp.fit(magnet).mean("up").round(3)
    array([0.9  , 0.805, 0.732])
    """
    dtype = resolve_dtype(dtype, devices)
    options = Options(graph, update, schedule, damping, steps, tolerance, dtype, devices)
    with precision(dtype):
        run = _start(model, data, options, init, maximise=False)
        file = None if checkpoint is None else _resumed(run, checkpoint, seed)
        seed = file.seed if file else resolve_seed(seed)
        save = functools.partial(_save, run, file) if file else None
        run_in_chunks(run, label="bp", progress=progress, save=save)
        accuracy = None
        if run.converged:
            is_exact = run.solver.layout.is_tree
            accuracy = Accuracy(None, 0, 1) if is_exact else run.check(np.random.default_rng(seed))
        result = _result(run, seed, accuracy)
        if file:
            file.save(result, run.snapshot())
    _warn_unless_converged(run)
    if accuracy and accuracy.problem:
        warn(
            f"Do not trust this result of bp.fit: {accuracy.problem} The messages have settled, "
            "but the loops are too strong. Use exact.fit if the graph is narrow, or else mcmc.fit.",
            ConvergenceWarning,
        )
    return result


def most_probable(
    model: Callable[..., Any],
    data: Any = None,
    *,
    graph: str = "factor",
    update: str = "shafer-shenoy",
    schedule: str | None = None,
    damping: float | None = None,
    steps: int | None = None,
    tolerance: float | None = None,
    init: Mapping[str, Any] | None = None,
    devices: Sequence[Any] | None = None,
    seed: int | None = None,
    progress: bool | None = None,
    dtype: Any = None,
) -> dict[str, np.ndarray]:
    """Look for the most probable joint state of the latents by max-product belief propagation.

    It is certain to be found on a tree, and wherever exact elimination is cheap. If the messages do
    not settle, there is a `ConvergenceWarning`.

    Args:
        model: The model function.
        data: The model's arguments, as for `ppl.fit`.
        graph: "factor" or "cluster". This option and the next five are as in `bp.fit`.
        update: "shafer-shenoy" or "belief-update".
        schedule: "parallel" or "sequential".
        damping: The share of its old value that a log message keeps.
        steps: The most sweeps.
        tolerance: The run ends once no message would change by more than this.
        init: Values of latents, by name, toward which the first messages lean.
        devices: The JAX devices across which the parallel schedule shards the factors.
        seed: It has no effect on the result.
        progress: Whether to show a progress bar. By default it shows in terminals and notebooks.
        dtype: The precision, "float64" or "float32". The default is "float64", except on a TPU.

    Returns:
        The value of each latent, by name.

    Raises:
        Error: In the same cases as `bp.fit`.

    >>> import ppl
    >>> from ppl import distributions as dist
    >>> from ppl.inference import bp
    >>> def stripes():
    ...     with ppl.plate("stripe", 4):
    ...         dark = ppl.sample("dark", dist.Bernoulli([0.9, 0.6, 0.5, 0.5]))
    ...     ppl.factor("contrast", 2.0 * (dark[1:] != dark[:-1]))
    >>> bp.most_probable(stripes)
    {'dark': array([1, 0, 1, 0])}
    """
    resolve_seed(seed)
    dtype = resolve_dtype(dtype, devices)
    options = Options(graph, update, schedule, damping, steps, tolerance, dtype, devices)
    with precision(dtype):
        run = _start(model, data, options, init, maximise=True)
        run_in_chunks(run, label="bp", progress=progress)
        best = run.most_probable()
    _warn_unless_converged(run)
    return best


def _start(
    model: Callable[..., Any], data: Any, options: Options, init: Any, maximise: bool
) -> DiscreteRun | GaussianRun:
    origin, graph = derive(model, data)
    values = _checked_init(origin, init)
    if isinstance(graph, FactorGraph):
        return DiscreteRun(origin, graph, options, values, maximise)
    return GaussianRun(origin, graph, options, values)


def _checked_init(origin: Origin, init: Any) -> dict[str, np.ndarray]:
    if init is not None and not isinstance(init, Mapping):
        raise ModelError(f"init must map the names of latents to values, but is {init!r:.60}.")
    latents = {name: site for name, site in origin.sites.items() if site.kind == "sample"}
    for name in init or {}:
        if name not in latents:
            raise ModelError(f"init names {name!r}, which is no latent. {suggest(name, latents)}")
    return {name: _initial_value(latents[name], value) for name, value in (init or {}).items()}


def _initial_value(site: SiteInfo, given: Any) -> np.ndarray:
    low, high = site.bounds
    with contextlib.suppress(TypeError, ValueError):
        value = encode_states(site.name, site.states, given, True) if site.states else given
        value = np.broadcast_to(np.asarray(value, float), site.shape)
        allowed = np.isfinite(value) & (low <= value) & (value <= high)
        if (allowed & (value == value.round()) if site.discrete else allowed).all():
            return value
    needs = f"whole numbers from {low:g} to {high:g}" if site.discrete else "finite numbers"
    raise ModelError(
        f"init gives {site.name!r} {given!r:.60}, but it needs {needs}, of shape {site.shape}."
    )


def _resumed(run: DiscreteRun | GaussianRun, path: Any, seed: int | None) -> Checkpoint:
    """The file that keeps the run's work. If it exists, the run goes on from there."""
    # `steps` and `tolerance` only say when to stop, so a later call may go further.
    settings = {**run.settings, "init": run.init, "devices": len(run.options.devices or [None])}
    file = Checkpoint(path, run.origin.problem, method="bp", settings=settings, seed=seed)
    if file.state is not None:
        run.restore(file.state)
    return file


def _save(run: DiscreteRun | GaussianRun, file: Checkpoint) -> None:
    # Gaussian beliefs may pass through improper ones on their way, and then give no result.
    with contextlib.suppress(InferenceError):
        file.save(_result(run, file.seed, None), run.snapshot())


def _result(run: DiscreteRun | GaussianRun, seed: int, accuracy: Accuracy | None) -> Fit:
    """`accuracy` is None if the marginals have not been checked."""
    is_tree = run.solver.layout.is_tree
    return make_fit(
        run.origin,
        run.posterior(),
        method=f"bp ({run.method})",
        seed=seed,
        dtype=run.options.dtype,
        converged=accuracy is not None and accuracy.problem is None,
        diagnostics={
            **run.settings,
            "tree": is_tree,
            "sweeps": run.step,
            "messages": run.step * run.solver.propagation.messages_per_sweep,
            "residual": run.state.residual,
            "optimizer_converged": run.converged,
            **(accuracy.diagnostics if accuracy else {}),
        },
        history=np.negative(run.residuals),
        log_evidence=run.solver.log_evidence(run.state),
        evidence_kind="exact" if is_tree and run.converged else "estimate",
    )


def _warn_unless_converged(run: DiscreteRun | GaussianRun) -> None:
    if run.converged:
        return
    propagation, half = run.solver.propagation, len(run.residuals) // 2
    if not run.finished:
        cause, mend = "was interrupted", "Run it again, with checkpoint= to keep its work."
    elif not half or max(run.residuals[-10:]) < 0.9 * max(run.residuals[:half][-10:]):
        cause, mend = "has not converged", "The changes are shrinking, so give it more steps."
    else:
        cause = "has not converged"
        mend = (
            f"Try more steps, more damping than {propagation.damping:g}, schedule='sequential' or "
            "graph='cluster'; or use exact.fit or mcmc.fit."
        )
    warn(
        f"Belief propagation {cause} after {run.step} sweeps: a message still changes by "
        f"{float(run.state.residual):.2g}, and the tolerance is {propagation.tolerance:g}. {mend}",
        ConvergenceWarning,
    )


def _check(analysis: ModelAnalysis) -> Verdict:
    obstacle = graph_obstacle(analysis)
    method = "Belief propagation: exact on a tree, approximate around loops."
    return Verdict(not obstacle, obstacle or method)


ENGINE = Engine(fit, _check, learns_params=False)
