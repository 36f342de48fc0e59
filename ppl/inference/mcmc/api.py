"""`mcmc.fit`: from a model to a run, and from the run to a `Fit`."""

import os
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from jax.typing import DTypeLike

from ppl.errors import ConvergenceWarning, ModelError, StructureError
from ppl.inference.core.analysis import ModelAnalysis
from ppl.inference.core.engine import Engine, check_gradients
from ppl.inference.core.sharding import parting, prepared
from ppl.inference.core.target import Target
from ppl.inference.mcmc.compiled import STATS, Sampler
from ppl.inference.mcmc.convergence.causes import Setup, careful_kernel
from ppl.inference.mcmc.convergence.verdict import judge
from ppl.inference.mcmc.kernels.base import Kernel, Options, Sizes
from ppl.inference.mcmc.kernels.built_in import NUTS
from ppl.inference.mcmc.kernels.checked import CheckedKernel
from ppl.inference.mcmc.rewritten import RewrittenStarts, RewrittenTarget, find_rewrites, rewritten
from ppl.inference.mcmc.run import ChainsRun
from ppl.inference.mcmc.starting import TargetStarts
from ppl.inference.mcmc.values import ValueStarts, ValueTarget
from ppl.inference.mixtures import Relabeller
from ppl.inference.mixtures.label_switching import aligned
from ppl.results.checkpoint import Checkpoint
from ppl.results.fit import Fit, make_fit
from ppl.results.posteriors.kinds import Draws
from ppl.runtime import hosts
from ppl.runtime.limits import require_count, require_memory
from ppl.runtime.precision import float_type
from ppl.runtime.program import Program, stage
from ppl.runtime.stepping import run_in_chunks
from ppl.runtime.user_code.source import warn
from ppl.structure.recovery import average_probs
from ppl.tracing.problem import Problem, Values

AnyTarget = Target | RewrittenTarget | ValueTarget
AnyStarts = TargetStarts | RewrittenStarts | ValueStarts

_UNTUNED_ADVICE = (
    "ppl does not tune this kernel, so try another step size, or run longer with draws= or thin=."
)


def fit(
    model: Callable[..., object],
    data: object = None,
    *,
    kernel: Kernel | None = None,
    draws: int = 1000,
    warmup: int | None = None,
    chains: int = 4,
    thin: int = 1,
    rewrite: bool = True,
    seed: int | None = None,
    progress: bool | None = None,
    dtype: DTypeLike | None = None,
    init: Values | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    devices: "Sequence[jax.Device] | None" = None,
) -> Fit:
    """Draw from the posterior, by default with NUTS.

    Args:
        model: The model function.
        data: Its arguments, as for `ppl.fit`.
        kernel: The transition: one of ppl's kernels, an `External` one, or your own `Kernel`.
        draws: How many draws each chain keeps.
        warmup: How many transitions to adapt on and discard. By default, as many as are needed.
        chains: The number of chains.
        thin: Keep one draw for this many transitions.
        rewrite: Whether a gradient kernel may sample an easier form of the same posterior.
        seed: The same seed gives the same draws.
        progress: Whether to show a progress bar. By default it shows in terminals and notebooks.
        dtype: The precision, "float64" or "float32".
        init: Starting values for some or all latents, by name.
        checkpoint: A file in which the run keeps its work. The same call resumes from it.
        devices: The devices to shard the chains across, or the rows if there are many.

    Returns:
        A `Fit` with the draws. If they should not be trusted, a `ConvergenceWarning` says why, and
        `fit.converged` is false.

    Raises:
        ModelError: If the model, the kernel or an option holds a mistake.
        StructureError: If the model has a param, or a latent that the kernel cannot move.
        InferenceError: If no starting point has a finite density, or the draws would not fit in
            memory.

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
    if not isinstance(kernel, Kernel):
        raise ModelError(
            "kernel must be an mcmc.Kernel such as mcmc.NUTS() or mcmc.Gibbs(), with the "
            f"parentheses, but is {kernel!r:.80}. Wrap a kernel from another library in "
            "mcmc.External(lambda log_density: ...), or subclass mcmc.Kernel to write your own."
        )
    sizes: Sizes = {
        "draws": require_count("draws", draws),
        "warmup": None if warmup is None else require_count("warmup", warmup, 0),
        "chains": require_count("chains", chains),
        "thin": require_count("thin", thin),
    }
    options = Options(sizes, rewrite, seed, progress, init, checkpoint, devices)
    with prepared(model, data, dtype, devices) as problem:
        _check_suitable(problem)
        if engine := kernel._own_engine():
            return engine(problem, options)
        return _fit_chains(problem, kernel, options)


def _fit_chains(problem: Problem, kernel: Kernel, options: Options) -> Fit:
    """Run chains of a kernel that moves one flat vector."""
    sizes, init, method = options.sizes, options.init, kernel._name
    chains, draws = sizes["chains"], sizes["draws"]
    _check_room(problem, draws * chains)

    def open_checkpoint(settings: Mapping[str, object]) -> Checkpoint:
        return Checkpoint(
            options.checkpoint, problem, method=method, settings=settings, seed=options.seed
        )

    plain = kernel._target(problem)
    if plain.dimension == 0:
        store = open_checkpoint(sizes)
        result = _independent_fit(plain, method, chains, draws, store.seed)
        store.save(result, {})
        return result
    # The rewrites read all the rows, so they cannot be used across processes.
    may_rewrite = options.rewrite and kernel._allows_rewrites and hosts.count() == 1
    target: AnyTarget = rewritten(plain) if may_rewrite and isinstance(plain, Target) else plain
    program, starts = _density_and_starts(target, kernel.uses_gradients, init)
    staged = kernel._staged(plain) or CheckedKernel(kernel, target.dimension)
    store = open_checkpoint(
        {
            **sizes,
            "kernel": staged._settings(),
            "init": init and dict(init),
            "rewrites": list(_rewrites(target)),
        }
    )
    with parting(program, chains):
        sampler = Sampler(staged, program, target.dimension, chains)
        run = ChainsRun(sampler, starts, seed=store.seed, **sizes)
        if store.state is not None:
            run.restore(store.state)

        def save() -> None:
            store.save(_gather(run, target, method, store.seed, False)[0], run.snapshot())

        run_in_chunks(
            run, label=method, progress=options.progress, save=save if store.path else None
        )
    result, warning = _gather(run, target, method, store.seed, release=True)
    if warning:
        warn(warning, ConvergenceWarning)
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


def _density_and_starts(
    target: AnyTarget, with_gradient: bool, init: Values | None
) -> tuple[Program, AnyStarts]:
    """Stage the target's density, and choose the source of starts that suits its coordinates."""
    example = np.zeros(target.dimension)
    if isinstance(target, RewrittenTarget):
        program = stage(target.value_and_gradient, example, target.tuning)
        return program.with_last(target.tuning), RewrittenStarts(target, init, program)
    starts = (
        ValueStarts(target, init) if isinstance(target, ValueTarget) else TargetStarts(target, init)
    )
    density = jax.value_and_grad(target.log_density) if with_gradient else target.log_density
    return stage(density, example), starts


def _rewrites(target: AnyTarget) -> tuple[str, ...]:
    return tuple(target.form.descriptions()) if isinstance(target, RewrittenTarget) else ()


def _gather(
    run: ChainsRun, target: AnyTarget, method: str, seed: int, release: bool
) -> tuple[Fit, str]:
    """The fit so far, and what is wrong with it. With `release`, the run gives up its draws."""
    chains, kept, about_modes = len(run.chains), run.kept, run.warning_about_modes()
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
    stats = _named_stats(table, run.sampler.kernel)
    posterior = Draws(values, stats, _exact_probs(target, values) if kept else None)
    measures, warning = judge(posterior, relabeller, run, _setup(run, target), run.superchains)
    warning = f"{warning} {about_modes}".strip()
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
        converged=not warning,
        diagnostics=diagnostics,
        history=posterior.stats["lp"].mean(0),
    )
    return result, warning


def _setup(run: ChainsRun, target: AnyTarget) -> Setup:
    latents, kernel = target.problem.latents, run.sampler.kernel
    if isinstance(target, ValueTarget):
        return Setup(latents, by_user=latents)
    # Finite sites are summed out and then drawn exactly, so they have nothing of their own to show.
    continuous = [name for name, site in latents.items() if not site.finite]
    is_untuned = not kernel._is_whitened
    return Setup(
        continuous,
        by_user=() if kernel._is_built_in else continuous,
        recentred=target.form.recentred if isinstance(target, RewrittenTarget) else (),
        smaller_steps=_smaller_steps(kernel),
        slow_advice=_UNTUNED_ADVICE if is_untuned else Setup.slow_advice,
        is_untuned=is_untuned,
    )


def _smaller_steps(kernel: Kernel) -> str:
    """What a user would change to shorten the kernel's steps, or "" if nothing can."""
    if not kernel._is_built_in:
        return f"a {'higher target_accept' if kernel.target_accept else 'smaller step size'}"
    return careful_kernel(kernel) and f"kernel={careful_kernel(kernel)}"


def _exact_probs(
    target: AnyTarget, values: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray] | None:
    """The probabilities of the sites that were summed out, given chains of the others."""
    target = target.plain if isinstance(target, RewrittenTarget) else target
    if not isinstance(target, Target) or target.hidden is None:
        return None
    kept = {name: values[name] for name in target.space.shapes}
    flat = {name: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for name, x in kept.items()}
    return average_probs(target.hidden, None, values=flat)


def _named_stats(table: np.ndarray, kernel: Kernel) -> dict[str, np.ndarray]:
    stats = dict(zip(STATS, np.moveaxis(table, -1, 0), strict=True))
    log_step = stats.pop("log_step")
    if kernel._is_whitened:  # The others choose their own steps, whose size ppl does not know.
        stats["step_size"] = np.exp(log_step)
    return stats | {"n_steps": stats["n_steps"].astype(int), "diverging": stats["diverging"] > 0}


def _independent_fit(target: AnyTarget, method: str, chains: int, draws: int, seed: int) -> Fit:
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


def _describe(analysis: ModelAnalysis) -> tuple[str, ...]:
    """A line for each way in which NUTS changes the density that it samples."""
    form = find_rewrites(Target(analysis.problem))
    return tuple(form.descriptions()) if form else ()


ENGINE = Engine(
    fit, lambda analysis: check_gradients(analysis, "NUTS"), _describe, learns_params=False
)
