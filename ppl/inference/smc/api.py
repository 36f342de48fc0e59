"""`smc.fit`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ppl.errors import ConvergenceWarning, InferenceError, ModelError, StructureError
from ppl.inference.core.analysis import ModelAnalysis
from ppl.inference.core.engine import Engine, Verdict, check_gradients
from ppl.inference.core.sharding import parting, prepared
from ppl.inference.core.target import Target
from ppl.inference.smc.guard import ModeGuard
from ppl.inference.smc.moves import Mover
from ppl.inference.smc.path import Path, near_limits
from ppl.inference.smc.tempering import Tempering
from ppl.results.checkpoint import Checkpoint
from ppl.results.fit import Fit, make_fit
from ppl.results.posteriors.kinds import Approximation
from ppl.runtime.limits import require_count, require_memory
from ppl.runtime.precision import float_type
from ppl.runtime.program import stage
from ppl.runtime.stepping import run_in_chunks
from ppl.runtime.user_code.source import warn
from ppl.tracing.problem import Problem

_FEWEST_PARTICLES = 50
_STUCK = 0.9  # a correlation between stages
_LEAST_ESS = 50  # at which a mean has an error of a seventh of an sd
_LARGEST_ERROR = 0.5  # of the log evidence
_NEAR_LIMIT, _MOST_NEAR = 0.9, 0.01  # of the way to the limit of a float; and of the draws there


def fit(
    model: Callable[..., Any],
    data: Any = None,
    *,
    particles: int = 2000,
    seed: int | None = None,
    progress: bool | None = None,
    dtype: Any = None,
    init: Mapping[str, Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    devices: Sequence[Any] | None = None,
) -> Fit:
    """Draw from the posterior by sequential Monte Carlo with likelihood tempering.

    The particles start as draws from the prior, which must be proper. They are reweighted,
    resampled and moved as the power of the likelihood rises from 0 to 1. Unlike MCMC, this weighs
    separate modes against each other, and it estimates the evidence.

    Args:
        model: The model function.
        data: The model's arguments, as for `ppl.fit`.
        particles: The number of particles, at least 50.
        seed: An integer that makes the run repeatable. By default a fresh one is drawn.
        progress: Whether to show a progress bar. By default it shows in terminals and notebooks.
        dtype: The precision, "float64" or "float32". The default is "float64", except on a TPU.
        init: It must be left out, since the particles start from the prior.
        checkpoint: A file in which the run keeps its work. The same call resumes from it.
        devices: The JAX devices across which the particles are sharded, or the rows if there are
            many.

    Returns:
        A `Fit` with the draws and an estimate of `log_evidence`. If they should not be trusted, a
        `ConvergenceWarning` says why, and `fit.converged` is false.

    Raises:
        ModelError: If the model or an option holds a mistake, or `init` is given.
        DataError: If the data do not suit the model.
        StructureError: If the model has a param, an improper prior, no continuous latent, or
            discrete latents that cannot be summed out.
        InferenceError: If too few particles have a finite density, or they would not fit in memory.

    >>> import ppl
    >>> from ppl import distributions as dist
    >>> from ppl.inference import smc
    >>> def square(y):
    ...     ppl.observe("y", dist.Normal(ppl.sample("root", dist.Normal(0, 3)) ** 2, 0.1), y)
    >>> roots = smc.fit(square, {"y": 4.0}, seed=0).sample(2000)["root"]
    >>> print(abs(roots).mean().round(1), (roots > 0).mean().round(1))
    2.0 0.5
    """
    particles = require_count("particles", particles, _FEWEST_PARTICLES)
    if init:
        raise ModelError("smc.fit takes no init: its particles must start as draws of the prior.")
    with prepared(model, data, dtype, devices) as problem:
        _check_suitable(problem, particles)
        target, settings = Target(problem), {"particles": particles}
        store = Checkpoint(checkpoint, problem, method="smc", settings=settings, seed=seed)
        path = Path(target)
        x = path.first_particles(particles, store.seed)
        program = stage(path.evaluate, x[0], np.zeros((), float_type()))
        with parting(program, particles):
            mover = Mover(program)
            run = Tempering(mover, ModeGuard(target, mover, x), x, store.seed)
            _check_start(run, target)
            if store.state is not None:
                run.restore(store.state)

            def save() -> None:
                store.save(_report(run, target)[0], run.state())

            run_in_chunks(run, label="smc", progress=progress, save=save if store.path else None)
        result, flaw = _report(run, target)
    if flaw:
        warn(flaw, ConvergenceWarning)
    return result


def _check_suitable(problem: Problem, particles: int) -> None:
    if problem.param_names:
        raise StructureError(
            f"{problem.param_names[0]!r} is a param, which smc.fit cannot learn. Give it a prior "
            "with ppl.sample, fix it with ppl.do, or use svi.fit or optimize.fit."
        )
    if not any(site.size and not site.discrete for site in problem.latents.values()):
        raise StructureError(
            "smc.fit moves continuous latents, and the model has none. For a model whose latents "
            "are all discrete, use exact.fit."
        )
    size = sum(site.size for site in problem.of_kind("sample", "deterministic").values())
    require_memory(8 * particles * size * 8, "Use fewer particles, or svi.fit.")


def _check_start(run: Tempering, target: Target) -> None:
    sound = run.particles.likelihood > -np.inf
    if sound.sum() < _FEWEST_PARTICLES // 5:
        x, cause = run.particles.x[np.argmin(sound)], "Some draws are beyond the range of a float."
        raise InferenceError(
            f"Only {sound.sum()} of {len(sound):,} draws of the prior give the data a finite log "
            "density and gradient. Use more particles, or priors nearer to the posterior. "
            + (cause if np.isnan(x).all() else target.fault_at(x))
        )


def _evidence_error(run: Tempering) -> float:
    """As if each stage's weights followed the last one's like an AR(1) process."""
    if run.bridge_error is not None:
        return run.bridge_error
    variances, memories = run.stages[:, 2], run.stages[:, 3].clip(0, _STUCK)
    return float(np.sqrt(np.sum(variances * (1 + memories) / (1 - memories))))


def _flaw(run: Tempering, target: Target, draws: Mapping[str, np.ndarray]) -> str | None:
    if not run.finished:
        return f"smc.fit was interrupted at a heat of {run.heat:.2g}, short of the posterior's 1."
    for name in target.space.shapes:
        is_near = near_limits(target.problem.sites[name], draws[name], _NEAR_LIMIT)
        if (is_near.mean(0) > _MOST_NEAR).any():
            return (
                f"The posterior of {name!r} reaches beyond the range of a float, so smc.fit misses "
                "a part of it and of the evidence. Give it a less extreme prior."
            )
    if run.lost_modes:
        return run.lost_modes
    sizes = run.effective_sizes()
    slowest = next(k for k, part in target.space.slices.items() if sizes.argmin() < part.stop)
    if (run.stages[-3:, 3] > _STUCK).all():
        return (
            f"The particles of smc.fit have stopped moving, most of all in {slowest!r}, so they "
            "may be copies of a few. If the posterior has a funnel, write it in non-centred form, "
            "as ppl.effects.noncentre does."
        )
    if sizes.min() < _LEAST_ESS:
        return (
            f"The effective sample size of smc.fit is only {sizes.min():.0f} for {slowest!r}. Use "
            "more particles."
        )
    if (error := _evidence_error(run)) > _LARGEST_ERROR:
        return f"The log evidence of smc.fit has an error of about {error:.1f}. Use more particles."
    return None


def _report(run: Tempering, target: Target) -> tuple[Fit, str | None]:
    """The fit so far, and what is wrong with it."""
    x = np.random.default_rng(run.seed).permutation(run.draws).astype(float_type())
    draws = target.draws(x, None, run.seed)
    posterior = Approximation(None, draws, probs=target.probs(x, None))
    flaw = _flaw(run, target, draws)
    result = make_fit(
        target.problem,
        posterior,
        method="smc",
        seed=run.seed,
        dtype=float_type(),
        converged=flaw is None,
        diagnostics={
            "heats": run.stages[:, 0],
            "log_evidence_error": _evidence_error(run),
            "gradient_evaluations": run.mover.evaluations,
        },
        history=run.stages[:, 1],
        log_evidence=run.stages[-1, 1] if run.finished else None,
        evidence_kind="estimate" if run.finished else None,
    )
    return result, flaw


def _check(analysis: ModelAnalysis) -> Verdict:
    verdict = check_gradients(analysis, "Tempered particles, with the evidence")
    flat = [name for name, site in analysis.problem.latents.items() if site.is_improper]
    if verdict.applies and flat:
        return Verdict(False, f"It starts from the prior, and {flat[0]!r} is Flat.")
    return verdict


ENGINE = Engine(fit, _check, learns_params=False)
