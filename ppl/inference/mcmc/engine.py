"""`mcmc.fit`: from a model to a run, and from the run to a `Fit`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ppl.errors import ConvergenceWarning, ModelError, StructureError
from ppl.inference.mcmc.causes import Setup, careful_kernel
from ppl.inference.mcmc.compiled import STATS, Sampler
from ppl.inference.mcmc.gibbs.kernel import Gibbs
from ppl.inference.mcmc.kernels import HMC, NUTS, ChEES, Kernel, MetropolisHastings, RandomWalk
from ppl.inference.mcmc.labels import aligned
from ppl.inference.mcmc.proposals import ValueStarts, ValueTarget, stage_proposal
from ppl.inference.mcmc.rewritten import RewrittenStarts, RewrittenTarget, rewritten
from ppl.inference.mcmc.run import ChainsRun
from ppl.inference.mcmc.starting import TargetStarts
from ppl.inference.mcmc.verdict import judge
from ppl.inference.mixtures import Relabeller
from ppl.inference.spreading import parting, prepared, require_one_process
from ppl.inference.target import Target
from ppl.results.checkpoint import Checkpoint
from ppl.results.fit import Fit, make_fit
from ppl.results.posteriors import Draws
from ppl.runtime import hosts
from ppl.runtime.devices import placement
from ppl.runtime.driver import drive
from ppl.runtime.limits import require_count, require_memory
from ppl.runtime.precision import float_type
from ppl.runtime.program import Program, stage
from ppl.runtime.source import warn
from ppl.structure.recovery import average_probs
from ppl.tracing.problem import Problem

AnyKernel = NUTS | HMC | ChEES | MetropolisHastings | Gibbs


def fit(
    model: Callable[..., Any],
    data: Any = None,
    *,
    kernel: AnyKernel | None = None,
    draws: int = 1000,
    warmup: int | None = None,
    chains: int = 4,
    thin: int = 1,
    rewrite: bool = True,
    seed: int | None = None,
    progress: bool | None = None,
    dtype: Any = None,
    init: Mapping[str, Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    devices: Sequence[Any] | None = None,
) -> Fit:
    """Draw from the posterior, by default with NUTS.

    Each of the `chains` keeps `draws` draws, one in every `thin`. With `warmup=None` the warm-up
    takes as long as the posterior needs. A `ConvergenceWarning` says when not to trust the result.
    With `rewrite`, NUTS and HMC sample an easier form of the same posterior where they find one.
    The chains are parted among `devices`, or the rows are if there are many.

    >>> import ppl
    >>> from ppl import distributions as dist
    >>> from ppl.inference import mcmc
    >>> def coin(heads):
    ...     bias = ppl.sample("bias", dist.Beta(1, 1))
    ...     ppl.observe("heads", dist.Binomial(100, bias), heads)
    >>> print(mcmc.fit(coin, {"heads": 70}, seed=0).mean("bias").round(2))
    0.7
    """
    kernel = NUTS() if kernel is None else kernel
    if not isinstance(kernel, AnyKernel):
        raise ModelError(
            "kernel must be mcmc.NUTS(), mcmc.HMC(), mcmc.ChEES(), mcmc.MetropolisHastings() or "
            f"mcmc.Gibbs(), with the parentheses, but is {kernel!r:.80}."
        )
    sizes: dict[str, Any] = {
        "draws": require_count("draws", draws),
        "warmup": None if warmup is None else require_count("warmup", warmup, 0),
        "chains": require_count("chains", chains),
        "thin": require_count("thin", thin),
    }
    with prepared(model, data, dtype, devices) as problem:
        _check_suitable(problem)
        if isinstance(kernel, Gibbs):
            from ppl.inference.mcmc.gibbs.engine import fit_gibbs  # large, so loaded on first use

            require_one_process("Gibbs sampling", "Use NUTS, or vbem.fit.")
            options: Any = {
                "seed": seed,
                "progress": progress,
                "init": init,
                "checkpoint": checkpoint,
            }
            with placement(mesh=None), jax.default_device(devices[0] if devices else None):
                return fit_gibbs(problem, kernel, sizes, **options)
        _check_room(problem, draws * chains)
        method, target = type(kernel).__name__, _target(problem, kernel, rewrite)
        if target.dimension == 0:
            store = Checkpoint(checkpoint, problem, method=method, settings=sizes, seed=seed)
            result = _independent_fit(target, method, chains, draws, store.seed)
            store.save(result, {})
            return result
        kernel_in_use, program, starts = _staged(kernel, target, init)
        settings = {
            **sizes,
            "kernel": _settings(kernel, kernel_in_use),
            "init": init and dict(init),
        }
        settings["rewrites"] = list(_rewrites(target))
        store = Checkpoint(checkpoint, problem, method=method, settings=settings, seed=seed)
        with parting(program, chains):
            sampler = Sampler(kernel_in_use, program, target.dimension, chains)
            run = ChainsRun(sampler, starts, seed=store.seed, **sizes)
            if store.state is not None:
                run.restore(store.state)

            def save() -> None:
                store.save(_gather(run, target, method, store.seed, False)[0], run.snapshot())

            drive(run, label=method, progress=progress, save=save if store.path else None)
        result, complaint = _gather(run, target, method, store.seed, release=True)
    if complaint:
        warn(complaint, ConvergenceWarning)
    return result


def _check_suitable(problem: Problem) -> None:
    if problem.param_names:
        raise StructureError(
            f"{problem.param_names[0]!r} is a param, which MCMC cannot learn. Give it a prior with "
            "ppl.sample, fix it with ppl.do, or use svi.fit or optimize.fit."
        )
    if not sum(site.size for site in problem.latents.values()):
        raise ModelError("The model has no latents to draw. Declare one with ppl.sample.")


def _check_room(problem: Problem, count: int) -> None:
    sites = problem.of_kind("sample", "deterministic").values()
    largest = max(sites, key=lambda site: site.size)
    require_memory(
        float_type().itemsize * count * (len(STATS) + sum(site.size for site in sites)),
        f"The largest site is {largest.name!r}, of shape {largest.shape}. Keep fewer draws (with "
        "thin= to run as long), record fewer deterministic sites, or use svi.fit.",
    )


def _target(problem: Problem, kernel: AnyKernel, rewrite: bool) -> Any:
    if getattr(kernel, "proposal", None) is not None:
        require_one_process("A proposal of your own", "Use the default one, or NUTS.")
        return ValueTarget(problem)
    target = Target(problem)
    # The rewrites read all the rows.
    may_rewrite = rewrite and isinstance(kernel, Kernel) and hosts.count() == 1
    return rewritten(target) if may_rewrite and target.dimension else target


def _staged(kernel: Any, target: Any, init: Any) -> tuple[Kernel, Program, Any]:
    """The kernel to compile, its density, and the source of starts."""
    starts: Any
    if isinstance(target, RewrittenTarget):
        program = stage(target.value_and_gradient, np.zeros(target.dimension), target.tuning)
        return kernel, program.with_last(target.tuning), RewrittenStarts(target, init, program)
    if isinstance(target, ValueTarget):
        starts, kernel = ValueStarts(target, init), stage_proposal(target, kernel.proposal)
    else:
        starts = TargetStarts(target, init)
        kernel = RandomWalk() if isinstance(kernel, MetropolisHastings) else kernel
    density = (
        jax.value_and_grad(target.log_density) if kernel.uses_gradients else target.log_density
    )
    return kernel, stage(density, np.zeros(target.dimension)), starts


def _rewrites(target: Any) -> tuple[str, ...]:
    return tuple(target.form.descriptions()) if isinstance(target, RewrittenTarget) else ()


def _settings(kernel: AnyKernel, in_use: Kernel) -> Any:
    """What tells this kernel from another in a checkpoint. A proposal is told by its program."""
    if isinstance(kernel, MetropolisHastings):
        return vars(in_use)
    return vars(kernel)


def _gather(run: ChainsRun, target: Any, method: str, seed: int, release: bool) -> tuple[Fit, str]:
    """The fit so far, and what is wrong with it. With `release`, the run gives up its draws."""
    chains, kept, about_modes = len(run.chains), run.kept, run.complaint_about_modes()
    values: dict[str, np.ndarray] = {}
    table, filled = np.empty((chains, kept, len(STATS))), 0
    width = sum(site.size for site in target.problem.of_kind("sample", "deterministic").values())
    for positions, stats in run.take_blocks(release, width):
        window = slice(filled, filled + positions.shape[1])
        points = positions.reshape(-1, target.dimension)
        for name, rows in target.draws(points, None, (seed + filled) % 2**63).items():
            if name not in values:
                values[name] = np.empty((chains, kept, *rows.shape[1:]), rows.dtype)
            values[name][:, window] = rows.reshape(*positions.shape[:2], *rows.shape[1:])
        table[:, window], filled = stats, window.stop
    for name, site in target.problem.of_kind("sample", "deterministic").items():
        values.setdefault(name, np.empty((chains, 0, *site.shape)))
    relabeller = Relabeller(target.problem)
    values, relabelled = aligned(relabeller, values)
    posterior = Draws(values, _named_stats(table), _exact_probs(target, values) if kept else None)
    measures, complaint = judge(posterior, relabeller, run, _setup(run, target), run.superchains)
    complaint = f"{complaint} {about_modes}".strip()
    cost = "gradient" if run.sampler.kernel.uses_gradients else "density"
    diagnostics = {
        **measures,
        f"{cost}_evaluations": run.counts["evaluations"],
        "divergences": run.counts["divergences"],
        "sampling_seconds": run.seconds,
        "warmup": run.counts["warmup"],
        "thin": run.thin,
        "rewrites": _rewrites(target),
        "modes": max(len(run.modes.peaks), 1),
        "restarted_chains": tuple(run.warmup.restarted),
        "relabelled_chains": relabelled,
    }
    result = make_fit(
        target.problem,
        posterior,
        method=method,
        seed=seed,
        dtype=float_type(),
        converged=not complaint,
        diagnostics=diagnostics,
        history=posterior.stats["lp"].mean(0),
    )
    return result, complaint


def _setup(run: ChainsRun, target: Any) -> Setup:
    latents, kernel = target.problem.latents, run.sampler.kernel
    if isinstance(target, ValueTarget):
        return Setup(latents, by_user=latents)
    # Finite sites are summed out and then drawn exactly, so they have nothing of their own to show.
    return Setup(
        [name for name, site in latents.items() if not site.finite],
        recentred=target.form.recentred if isinstance(target, RewrittenTarget) else (),
        smaller_steps=careful_kernel(kernel) and f"kernel={careful_kernel(kernel)}",
    )


def _exact_probs(target: Any, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray] | None:
    """The probabilities of the sites that were summed out, given chains of the others."""
    target = target.plain if isinstance(target, RewrittenTarget) else target
    if getattr(target, "hidden", None) is None:
        return None
    kept = {name: values[name] for name in target.space.shapes}
    flat = {name: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for name, x in kept.items()}
    return average_probs(target.hidden, None, values=flat)


def _named_stats(table: np.ndarray) -> dict[str, np.ndarray]:
    stats = dict(zip(STATS, np.moveaxis(table, -1, 0), strict=True))
    stats["step_size"] = np.exp(stats.pop("log_step"))
    return stats | {"n_steps": stats["n_steps"].astype(int), "diverging": stats["diverging"] > 0}


def _independent_fit(target: Any, method: str, chains: int, draws: int, seed: int) -> Fit:
    """With every latent summed out there is nothing to sample, and the draws are exact."""
    flat = target.draws(np.zeros((chains * draws, 0)), None, seed)
    values = {name: x.reshape(chains, draws, *x.shape[1:]) for name, x in flat.items()}
    posterior = Draws(values, probs=_exact_probs(target, values))
    diagnostics = {"max_rhat": 1.0, "min_ess": float(chains * draws), "sampling_seconds": 0.0}
    return make_fit(
        target.problem,
        posterior,
        method=method,
        seed=seed,
        dtype=float_type(),
        converged=True,
        diagnostics={**diagnostics, "gradient_evaluations": 0, "divergences": 0},
    )
