"""From a problem to a Gibbs run, and from the run to a `Fit`."""

from typing import Any

import jax
import numpy as np

from ppl.errors import ConvergenceWarning
from ppl.inference.accuracy.assessment import modes_missed_by
from ppl.inference.core.sharding import require_one_process
from ppl.inference.mcmc.convergence.causes import MODES_ADVICE, Setup, careful_kernel
from ppl.inference.mcmc.convergence.verdict import judge
from ppl.inference.mcmc.gibbs.custom_updates import (
    WrittenConditional,
    WrittenProposal,
    written_programs,
)
from ppl.inference.mcmc.gibbs.modes import missed_mode
from ppl.inference.mcmc.gibbs.planning import describe, plan_sweep
from ppl.inference.mcmc.gibbs.run import GibbsRun
from ppl.inference.mcmc.gibbs.settings import Rule, Settings
from ppl.inference.mcmc.gibbs.starting import Starter
from ppl.inference.mcmc.gibbs.sweeps import Sweeper
from ppl.inference.mcmc.gibbs.tuned import Tuned
from ppl.inference.mcmc.kernels.base import Kernel, Options
from ppl.inference.mixtures import Relabeller
from ppl.inference.mixtures.label_switching import aligned
from ppl.results.checkpoint import Checkpoint
from ppl.results.fit import Fit, make_fit
from ppl.results.posteriors.kinds import Draws
from ppl.runtime.devices import placement
from ppl.runtime.stepping import run_in_chunks
from ppl.runtime.user_code.source import warn
from ppl.tracing.problem import Problem

_METHOD = "Gibbs"
_MOST_NAMED = 8


def fit_gibbs(kernel: Settings, problem: Problem, options: Options) -> Fit:
    """Do the work of `mcmc.fit`, in the precision of the run and on its first device."""
    require_one_process("Gibbs sampling", "Use NUTS, or vbem.fit.")
    with placement(mesh=None), jax.default_device(options.devices[0] if options.devices else None):
        return _fit(kernel, problem, options)


def _fit(kernel: Settings, problem: Problem, options: Options) -> Fit:
    sizes, init, checkpoint = options.sizes, options.init, options.checkpoint
    sweeper = Sweeper(*plan_sweep(problem, kernel))
    starter = Starter(sweeper, init)
    blocks = [_options(rule) for rule in kernel.rules.values()]
    choices: dict[str, Any] = {
        "updates": list(describe(sweeper.updates)),
        "blocks": blocks,
        "memory": kernel.memory,
    }
    if checkpoint is not None:
        choices["your updates"] = written_programs(sweeper.updates)
        if kernels := _by_users_kernels(sweeper):
            choices["your kernels"] = [update.kernel._settings() for update in kernels]
    settings = {**sizes, **choices, "init": init and dict(init)}
    store = Checkpoint(checkpoint, problem, method=_METHOD, settings=settings, seed=options.seed)
    run = GibbsRun(sweeper, starter, problem.sites, kernel.memory, seed=store.seed, **sizes)
    if store.state is not None:
        run.restore(store.state)

    def save() -> None:
        store.save(_gather(run, problem, store.seed)[0], run.snapshot())

    run_in_chunks(run, label=_METHOD, progress=options.progress, save=save if store.path else None)
    result, warning = _gather(run, problem, store.seed)
    if warning:
        warn(warning, ConvergenceWarning)
    return result


def _options(rule: Rule) -> dict[str, object]:
    """A block's settings, without the user's code, which its traced programs identify."""
    if not (isinstance(rule, Kernel) and rule._is_built_in):
        return {}
    return {name: value for name, value in vars(rule).items() if not callable(value)}


def _by_users_kernels(sweeper: Sweeper) -> list[Tuned]:
    return [x for x in sweeper.updates if isinstance(x, Tuned) and not x.kernel._is_built_in]


def _setup(sweeper: Sweeper, problem: Problem) -> Setup:
    """The sites whose convergence is checked, and the advice that suits these updates."""
    updates = sweeper.updates
    # Finite sites that are all drawn at once depend on the past only through the other latents.
    exact = [x.names for x in updates if x.is_exact_block]
    judged = [k for k in problem.latents if len(exact) != 1 or k not in exact[0]]
    written = [x for x in updates if isinstance(x, WrittenConditional | WrittenProposal)]
    tuned = [x for x in updates if isinstance(x, Tuned) and x.kernel.uses_gradients]
    blocks = [f"{x.names}: {kernel}" for x in tuned if (kernel := careful_kernel(x.kernel))]
    continuous = tuple(k for k, site in problem.latents.items() if site.size and not site.discrete)
    advice = "Take more draws."
    if sum(x.names[0] in continuous for x in updates) > 1 and not updates[-1].collapsed:
        names = continuous if len(continuous) <= _MOST_NAMED else "names"
        advice = (
            "Take more draws, or update latents that are strongly correlated in one block, with "
            f"mcmc.Gibbs(blocks={{{names}: mcmc.NUTS()}})."
        )
    return Setup(
        judged,
        by_user=[
            name for update in (*written, *_by_users_kernels(sweeper)) for name in update.names
        ],
        smaller_steps=f"mcmc.Gibbs(blocks={{{', '.join(blocks)}}})" if blocks else "",
        slow_advice=advice,
        is_gibbs=True,
    )


def _gather(run: GibbsRun, problem: Problem, seed: int) -> tuple[Fit, str]:
    """The fit so far, and its warning or ""."""
    sweeper, posterior = run.sweeper, run.record.posterior(run.kept)
    relabelled = tuple(run.warmup.relabelled)
    relabeller = sweeper.joint.relabeller
    relabeller = relabeller if relabeller.problem is problem else Relabeller(problem)
    # Warm-up has matched the chains by their assignments, if they have any.
    is_matched = any(x.components.labels for x in sweeper.joint.relabeller.mixtures)
    if not is_matched and not run.record.thinned:
        values, changed = aligned(relabeller, posterior.values)
        posterior, relabelled = (
            Draws(values, posterior.stats),
            tuple(sorted({*relabelled, *changed})),
        )
    measures, warning = judge(posterior, relabeller, run, _setup(sweeper, problem))
    if not warning and (site := missed_mode(relabeller, run.warmup.rivals, posterior.chains)):
        warning = (
            f"A search found another mode, which differs in {site!r} and may hold as much mass, "
            f"but no chain visits it. The draws describe one mode only. {MODES_ADVICE}"
        )
    # The extra chains start within the prior's range. Without conjugacy, a mode may lie beyond it.
    is_inexact = any(isinstance(update, Tuned) for update in sweeper.updates)
    has_gradients = any(not site.discrete for site in problem.latents.values())
    may_search = is_inexact and has_gradients and not run.record.thinned
    if not warning and may_search and (missed := modes_missed_by(problem, posterior, seed)):
        warning = f"A search shows that {missed} {MODES_ADVICE}"
    diagnostics = {
        **measures,
        "gradient_evaluations": run.counts["evaluations"],
        "divergences": run.counts["divergences"],
        "sampling_seconds": run.seconds,
        "warmup": run.counts["warmup"],
        "thin": run.thin,
        "restarted_chains": tuple(run.warmup.restarted),
        "relabelled_chains": relabelled,
        "updates": describe(sweeper.updates),
        "thinned": tuple(run.record.thinned),
    }
    result = make_fit(
        problem,
        posterior,
        method=_METHOD,
        seed=seed,
        dtype=sweeper.dtype,
        converged=not warning,
        diagnostics=diagnostics,
        history=np.mean(posterior.stats["lp"], 0),
    )
    return result, warning
