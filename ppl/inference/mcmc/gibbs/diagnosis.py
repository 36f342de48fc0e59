"""What is particular to Gibbs sampling in checking a run and explaining its faults."""

from collections.abc import Sequence

import numpy as np

from ppl.inference.accuracy.assessment import modes_missed_by
from ppl.inference.mcmc.convergence.causes import MODES_ADVICE, Setup, with_higher_target_accept
from ppl.inference.mcmc.gibbs.kernel_update import KernelUpdate
from ppl.inference.mcmc.gibbs.modes import missed_mode
from ppl.inference.mcmc.gibbs.sweeps import Sweeper
from ppl.inference.mcmc.gibbs.updates import Update
from ppl.inference.mixtures import Relabeller
from ppl.inference.mixtures.components import Draws as SiteDraws
from ppl.results.posteriors.kinds import Draws
from ppl.runtime.program import stage
from ppl.runtime.user_code.source import at
from ppl.tracing.problem import Problem

_MOST_NAMED = 8


def convergence_setup(updates: Sequence[Update], problem: Problem) -> Setup:
    """The sites whose convergence is checked, and the advice that suits these updates."""
    # Finite sites that are all drawn at once depend on the past only through the other latents.
    exact = [x.names for x in updates if x.is_exact_block]
    checked = [k for k in problem.latents if len(exact) != 1 or k not in exact[0]]
    kernels = [(x.names, x.kernel) for x in updates if isinstance(x, KernelUpdate)]
    blocks = [f"{names}: {code}" for names, x in kernels if (code := with_higher_target_accept(x))]
    continuous = tuple(k for k, site in problem.latents.items() if site.size and not site.discrete)
    advice = Setup.slow_advice
    if sum(x.names[0] in continuous for x in updates) > 1 and not updates[-1].collapsed:
        names = continuous if len(continuous) <= _MOST_NAMED else "names"
        advice = (
            "Take more draws, or update latents that are strongly correlated in one block, with "
            f"mcmc.Gibbs(blocks={{{names}: mcmc.NUTS()}})."
        )
    return Setup(
        checked,
        by_user=[name for update in updates if update.is_custom for name in update.names],
        shorter_steps=f"mcmc.Gibbs(blocks={{{', '.join(blocks)}}})" if blocks else "",
        slow_advice=advice,
        is_gibbs=True,
    )


def unvisited_mode_warning(
    posterior: Draws, relabeller: Relabeller, modes: Sequence[SiteDraws]
) -> str:
    """A warning if the draws miss one of the `modes` that warm-up found, or ""."""
    if site := missed_mode(relabeller, modes, posterior.chains):
        return (
            f"A search found another mode, which differs in {site!r} and may hold as much mass, "
            f"but no chain visits it. The draws describe one mode only. {MODES_ADVICE}"
        )
    return ""


def distant_mode_warning(
    posterior: Draws, problem: Problem, updates: Sequence[Update], seed: int
) -> str:
    """A warning if a new search finds a mode that the draws miss, or "".

    The pilot chains start within the prior's range. Without conjugacy, a mode may lie beyond it.
    """
    is_inexact = any(isinstance(update, KernelUpdate) for update in updates)
    has_gradients = any(not site.discrete for site in problem.latents.values())
    if is_inexact and has_gradients and (missed := modes_missed_by(problem, posterior, seed)):
        return f"A search shows that {missed} {MODES_ADVICE}"
    return ""


def describe_fault(sweeper: Sweeper, values: dict[str, np.ndarray]) -> str:
    """Name the first update that gave its site an impossible value, or else the first bad term."""
    joint, sites = sweeper.joint, sweeper.joint.problem.sites
    if known := sweeper.updates[-1].fault(values):
        return known
    methods = {name: update.method for update in sweeper.updates for name in update.names}
    suspects = [name for name in methods if not np.isfinite(values[name]).all()]
    if not suspects:
        terms = stage(joint.checked_terms, values).on_host(values)
        suspects = [name for name in sites if not np.isfinite(terms.get(name, 0)).all()]
    for name in suspects:
        if name not in methods:
            return f"Site {name!r} has a log density that is not finite.{at(sites[name].line)}"
        return (
            f"Site {name!r}, which is updated by {methods[name]}, has the value "
            f"{values[name]!s:.80}, where it must be {sites[name].support} and have a finite "
            "density. If its conditional is improper, give it a proper prior. If the data or "
            "covariates lie far from 0, centre and scale them." + at(sites[name].line)
        )
    return "The terms overflow when they are added up."
