"""Why chains diverge or mix slowly, and what would help in the model at hand."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ppl.effects import Handler, Site
from ppl.effects.noncentring import can_noncentre
from ppl.effects.stack import Forward
from ppl.inference.mcmc.kernels.base import Kernel
from ppl.inference.mixtures import Relabeller, label_switching
from ppl.inference.mixtures.relabelling import Mixture
from ppl.results import diagnostics
from ppl.results.posteriors.kinds import Draws
from ppl.structure.ir.program import trace_program
from ppl.tracing.problem import Problem, Values

# The energy mixes slowly if its ESS per draw is below this, as at a BFMI of about 0.35.
_SLOW_ENERGY = 0.1
_LEAST_ACCEPTANCE = 0.05  # A chain that accepts less than this is stuck.
_CAREFUL = 0.99  # the target_accept that warnings recommend


@dataclass(frozen=True)
class Setup:
    """What the convergence check needs to know about how the draws were made."""

    judged: Collection[str]  # the latents that are not drawn exactly, given the others
    by_user: Collection[str] = ()  # the latents updated by a user's proposal or conditional
    recentred: Collection[str] = ()  # the latents already reparameterised to remove a funnel
    smaller_steps: str = ""  # the option that shortens the kernel's steps, if any is left
    slow_advice: str = "Take more draws."
    is_gibbs: bool = False
    is_untuned: bool = False  # the user chose the step size, and warm-up left it alone


MODES_ADVICE = "Use ppl.fit, which can weigh modes, or constrain the model to one of them."


def careful_kernel(kernel: Kernel) -> str:
    """The code for this kernel with a higher `target_accept`, or "" if that cannot be raised."""
    is_hasty = kernel._is_built_in and (kernel.target_accept or 1.0) < _CAREFUL
    return f"mcmc.{kernel._name}(target_accept={_CAREFUL})" if is_hasty else ""


def cause_of_divergences(posterior: Draws, problem: Problem, setup: Setup) -> str:
    if scale := _funnel_scale(posterior, problem, posterior.stats["diverging"]):
        hint = _funnel_hint(problem, scale, setup)
        return f"They come where {scale!r} is small, which is a funnel. {hint}"
    if runaway := _runaway(posterior, problem):
        return runaway
    steps = f"Take shorter steps, with {setup.smaller_steps}. " if setup.smaller_steps else ""
    return (
        f"The draws may miss part of the posterior. {steps}If some values of a latent make a "
        "parameter invalid, give it a support that leaves them out."
    )


def cause_of_slow_mixing(
    posterior: Draws, relabeller: Relabeller, names: Sequence[str], setup: Setup, diverged: bool
) -> str:
    problem = relabeller.problem
    if runaway := _runaway(posterior, problem):
        return "" if diverged else runaway
    if setup.is_untuned:
        acceptance = posterior.stats["acceptance_rate"].mean(1).min()
        if acceptance < _LEAST_ACCEPTANCE:
            return (
                f"A chain accepts only {acceptance:.1%} of its proposals. ppl does not tune this "
                "kernel, so give it a smaller step size."
            )
    if switched := label_switching.switched_site(relabeller, posterior.chains):
        return (
            f"One cause is label switching: the chains agree far better on {switched[1]!r} once "
            "the components are sorted. So means and sds mix the components up. "
            + labelling_hint(relabeller, switched[0], setup)
        )
    chains, draws = posterior.shape
    for name in names if chains > 1 and draws >= 100 else ():
        values = posterior.values[name]
        if values[0, 0].size <= 1000 and (values.mean(1).std(0) > 3 * values.std(1).max(0)).any():
            if setup.is_untuned:
                break  # Steps that are far too short look the same.
            return (
                f"They sit in different modes of {name!r}, which the draws do not weigh rightly. "
                + MODES_ADVICE
            )
    uses_gradients = "energy" in posterior.stats and posterior.stats["n_steps"].max() > 1
    if uses_gradients and draws >= 100 and not diverged:
        energy = posterior.stats["energy"]
        is_sluggish = diagnostics.ess(energy) < _SLOW_ENERGY * energy.size
        high = energy < np.quantile(energy, 0.1)
        if is_sluggish and (scale := _funnel_scale(posterior, problem, high)):
            hint = _funnel_hint(problem, scale, setup)
            return f"The posterior narrows where {scale!r} is small: a funnel. {hint}"
    return setup.slow_advice


def labelling_hint(relabeller: Relabeller, mixture: Mixture, setup: Setup) -> str:
    """Advice for chains that differ in their labels, or that miss some labellings."""
    problem, count = relabeller.problem, mixture.components.count
    if mixture.is_symmetric:
        sentences = ["Predictions do not depend on the labels."]
    else:
        sentences = ["The priors tell the components apart: give them one prior if they are alike."]
        if not setup.is_gibbs and label_switching.is_swappable(problem, mixture):
            sentences.append("As they are, kernel=mcmc.Gibbs() moves between the labellings.")
    sites = (problem.sites[name] for name in mixture.components.axes)
    if vector := next((x.name for x in sites if x.is_real and x.shape == (count,)), None):
        sentences.append(
            f"To fix the labels, sample {vector!r} from dist.Flat(dist.constraints.ordered_vector, "
            f"{count}), and add its prior with ppl.factor."
        )
    return " ".join(sentences)


def _funnel_hint(problem: Problem, scale: str, setup: Setup) -> str:
    """Advice on a funnel. It names `noncentre` only for sites that allow it and still need it."""
    suited: set[str] = set()

    def terms(values: Values) -> Values:
        return problem.trace(
            values, handler=lambda model: _FindsNoncentrable(model, suited)
        ).log_terms()

    example = problem.probe_values()
    outputs = trace_program(terms, example, ()).outputs
    scaled = [k for k in problem.latents if k != scale and scale in outputs[k].sites]
    if sites := [name for name in scaled if name in suited and name not in setup.recentred]:
        return (
            f"Fit ppl.effects.noncentre(model, {sites}), the non-centred form, or give {scale!r} a "
            "prior that keeps it from 0."
        )
    steps = f", or take shorter steps, with {setup.smaller_steps}" if setup.smaller_steps else ""
    return f"Give it a prior that keeps it from 0{steps}."


class _FindsNoncentrable(Handler):
    def __init__(self, model: Callable[..., object], found: set[str]) -> None:
        super().__init__(model)
        self.found = found

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind == "sample" and can_noncentre(request):
            self.found.add(request.name)
        return forward(request)


def _scales(posterior: Draws, problem: Problem) -> dict[str, np.ndarray]:
    """The logs of the draws of the positive latents, as (chain, draw, element)."""
    return {
        name: np.log(np.maximum(posterior.values[name], 1e-300)).reshape(*posterior.shape, -1)
        for name, site in problem.latents.items()
        if site.bounds[0] == 0 and not site.discrete and not site.event_dim and site.size <= 100
    }


def _funnel_scale(posterior: Draws, problem: Problem, troubled: np.ndarray) -> str | None:
    """The latent that is most unusually small at the `troubled` draws, if one clearly is."""
    shifts = {}
    candidates = _scales(posterior, problem) | {
        name: posterior.values[name][..., None]
        for name, site in problem.latents.items()
        if site.is_real and not site.shape  # it may be a log scale
    }
    for name, logs in candidates.items():
        if troubled.any() and logs.size:
            shift = (logs[troubled].mean(0) - logs.mean((0, 1))) / (logs.std((0, 1)) + 1e-300)
            # In a funnel, the density also rises as the scale falls.
            rises = _correlation(posterior.stats["lp"], logs[..., shift.argmin()]) < -0.5
            shifts[name] = shift.min() if rises else 0.0
    lowest = min(shifts, key=shifts.__getitem__, default=None)
    return lowest if lowest and shifts[lowest] < -0.5 else None


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    return float(((a - a.mean()) * (b - b.mean())).mean() / (a.std() * b.std() + 1e-300))


def _runaway(posterior: Draws, problem: Problem) -> str | None:
    """A warning if a latent with a flat prior has draws that span many orders of magnitude."""
    for name, site in problem.latents.items():
        sizes = np.abs(posterior.values[name]) if site.is_improper else np.zeros(0)
        if sizes.size and (sizes.std((0, 1)) > 1e4 + 0.1 * sizes.mean((0, 1))).any():
            return (
                f"{name!r} has a flat prior and wanders as far as {sizes.max():.3g}, so the "
                "posterior may be improper, as it is when a logistic regression's data are "
                "separable or its predictors collinear. Give it a proper prior."
            )
    return None
