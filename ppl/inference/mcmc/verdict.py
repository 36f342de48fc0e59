"""Whether the draws can be trusted, and if not, why. Thresholds from Vehtari et al. (2021)."""

import itertools
from collections.abc import Collection
from typing import Any, Protocol

import numpy as np

from ppl.inference.mcmc import labels
from ppl.results import diagnostics
from ppl.results.origin import element_name
from ppl.results.posteriors import Draws
from ppl.runtime.precision import float_type
from ppl.tracing.problem import Problem

_MOST_RHAT = 1.01
_LEAST_ESS = 400
_LONG_CHAIN = 1000  # draws
_ALIKE, _APART = 1.03, 1.05  # R-hats with and without a mixture's components sorted
_MOST_GUESSES = 4  # at which axes hold the components
_LARGEST_IN_FLOAT32 = 2**20  # a log density; beyond it, neighbouring floats differ by 0.125
_LEAST_BFMI = 0.3  # Betancourt (2016)
_FUNNEL_MEND = (
    "Write what it scales in non-centred form, as ppl.effects.noncentre(model, [site]) does, or "
    "give it a prior that keeps it from 0."
)


class Progress(Protocol):
    """What the verdict reads of a run."""

    draws: int
    chains: Any
    counts: dict[str, int]

    @property
    def finished(self) -> bool: ...

    @property
    def kept(self) -> int: ...


def judge(
    posterior: Draws,
    problem: Problem,
    run: Progress,
    judged: Collection[str] | None = None,
    advice: str = "Take more draws.",
    superchains: int | None = None,
) -> tuple[dict[str, float], str]:
    """The worst R-hat and bulk ESS of the `judged` latents, and a complaint, or "" if none.

    `advice` is for slow mixing whose cause is not found.
    """
    if not run.finished:
        when = f"after {run.kept} of {run.draws} draws" if run.kept else "during warm-up"
        return {"max_rhat": np.nan, "min_ess": np.nan}, f"The run was interrupted {when}."
    # Sites that were summed out are drawn exactly, so they have nothing of their own to report.
    latents = {name: site for name, site in problem.latents.items() if site.size}
    judged = [k for k, site in latents.items() if not site.finite] if judged is None else judged
    names = [name for name in latents if name in judged] or list(latents)
    found = posterior.convergence(names)
    chains, draws = posterior.shape
    # Short chains differ even when all are right, so they are compared in groups.
    is_nested = superchains is not None and superchains < chains and draws < _LONG_CHAIN
    if superchains and is_nested:
        for name in names:
            nested = diagnostics.nested_rhat(posterior.values[name], superchains)
            found[name] = found[name]._replace(rhat=nested)

    def worst(measure: str, sign: int) -> tuple[float, str]:
        arrays = {name: np.ravel(getattr(found[name], measure)) for name in names}
        scores = {name: np.nan_to_num(sign * x, nan=-np.inf) for name, x in arrays.items()}
        name = max(names, key=lambda name: scores[name].max())
        position = int(scores[name].argmax())
        return float(arrays[name][position]), element_name(latents[name], problem.plates, position)

    rhat, bulk, tail = worst("rhat", 1), worst("ess_bulk", -1), worst("ess_tail", -1)
    complaints = [*_rounding(posterior), *_divergences(posterior, problem, run)]
    for name in names:
        must_vary = not latents[name].discrete or (judged and np.isnan(bulk[0]))
        if must_vary and np.isnan(found[name].ess_bulk).all():
            complaints.append(f"{name!r} has too few distinct draws to be judged.")
            break
    # Among thousands of elements, the largest R-hat exceeds 1.01 by chance alone.
    count = sum(latents[name].size for name in names)
    disagree = rhat[0] - 1 > (_MOST_RHAT - 1) * max(1, np.log10(count) - 2)
    if disagree:
        measure = "nested R-hat" if is_nested else "R-hat"
        complaints.append(f"The chains disagree: {measure} is {rhat[0]:.3f} for {rhat[1]}.")
    least = min(bulk, tail)
    if least[0] < _LEAST_ESS:
        complaints.append(
            f"The effective sample size is only {least[0]:.0f} for {least[1]}, where {_LEAST_ESS} "
            "are needed."
        )
    if disagree or least[0] < _LEAST_ESS:
        complaints.append(_cause_of_slow_mixing(posterior, problem, run, names, advice))
    measures = {"max_rhat": rhat[0], "min_ess": bulk[0]}
    return measures | ({"nested_rhat": rhat[0]} if is_nested else {}), " ".join(complaints)


def _rounding(posterior: Draws) -> Any:
    """Moves are accepted by differences of log densities, which a large one rounds away."""
    size = np.abs(posterior.stats["lp"]).min() if "lp" in posterior.stats else 0
    if float_type() == np.float32 and size > _LARGEST_IN_FLOAT32:
        yield (
            f"The log density has a size of {size:.2g}, at which float32 rounds away differences "
            "that matter, so the draws may be biased. Use dtype='float64'."
        )


def _divergences(posterior: Draws, problem: Problem, run: Progress) -> Any:
    count = run.counts["divergences"]
    if not count:
        return
    yield f"{count} of {run.counts['sampled'] * len(run.chains)} transitions diverged."
    if scale := _funnel_scale(posterior, problem, posterior.stats["diverging"]):
        yield f"They come where {scale!r} is small, which is a funnel. {_FUNNEL_MEND}"
    elif runaway := _runaway(posterior, problem):
        yield runaway
    else:
        yield (
            "The draws may miss part of the posterior. Raise the kernel's target_accept toward "
            "0.99, and give each latent a support that keeps all parameters valid."
        )


def _scales(posterior: Draws, problem: Problem) -> dict[str, np.ndarray]:
    """The logs of the draws of the positive latents, as (chain, draw, element)."""
    return {
        name: np.log(np.maximum(posterior.values[name], 1e-300)).reshape(*posterior.shape, -1)
        for name, site in problem.latents.items()
        if site.bounds[0] == 0 and not site.discrete and not site.event_dim and site.size <= 100
    }


def _funnel_scale(posterior: Draws, problem: Problem, troubled: np.ndarray) -> str | None:
    """The latent that is most unusually small at the troubled draws, if one clearly is."""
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
    """Words on a latent with a flat prior whose draws range over many orders of magnitude."""
    for name, site in problem.latents.items():
        sizes = np.abs(posterior.values[name]) if site.is_improper else np.zeros(0)
        if sizes.size and (sizes.std((0, 1)) > 1e4 + 0.1 * sizes.mean((0, 1))).any():
            return (
                f"{name!r} has a flat prior and wanders as far as {sizes.max():.3g}, so the "
                "posterior may be improper, as it is when a logistic regression's data are "
                "separable or its predictors collinear. Give it a proper prior."
            )
    return None


def _cause_of_slow_mixing(
    posterior: Draws, problem: Problem, run: Progress, names: list[str], advice: str
) -> str:
    if runaway := _runaway(posterior, problem):
        return "" if run.counts["divergences"] else runaway
    if switching := _label_switching(posterior, problem, names):
        return switching
    chains, draws = posterior.shape
    for name in names if chains > 1 and draws >= 100 else ():
        values = posterior.values[name]
        if values[0, 0].size <= 1000 and (values.mean(1).std(0) > 3 * values.std(1).max(0)).any():
            return (
                f"They sit in different modes of {name!r}. If these only swap labels, as in a "
                "mixture, order the components; otherwise the draws do not weigh the modes rightly."
            )
    uses_gradients = "energy" in posterior.stats and posterior.stats["n_steps"].max() > 1
    if uses_gradients and draws >= 100 and not run.counts["divergences"]:
        energy = posterior.stats["energy"]
        is_sluggish = (np.diff(energy) ** 2).mean(1) < _LEAST_BFMI * energy.var(1)
        high = energy < np.quantile(energy, 0.1)
        if is_sluggish.any() and (scale := _funnel_scale(posterior, problem, high)):
            return f"The posterior narrows where {scale!r} is small: a funnel. {_FUNNEL_MEND}"
    return advice


def _label_switching(posterior: Draws, problem: Problem, names: list[str]) -> str | None:
    """Words on a latent of a mixture whose chains agree better once its components are sorted."""
    for count in labels.component_counts(problem):
        for guess in itertools.islice(labels.guesses(problem.latents, count), _MOST_GUESSES):
            for part in guess.continuous:
                sites = [problem.sites[name] for name in part.names]
                if sites[0].name not in names or sum(site.size for site in sites) > 1000:
                    continue
                flat = {x.name: posterior.values[x.name].reshape(-1, *x.shape) for x in sites}
                draws = part.components(flat).reshape(*posterior.shape, count, -1)
                before, after = (
                    np.nan_to_num(diagnostics.convergence(x).rhat).max(0)
                    for x in (draws, np.sort(draws, 2))
                )
                if not ((before > _APART) & (after - 1 < (before - 1) / 3)).any():
                    continue
                is_whole = (
                    max(after.max(), diagnostics.convergence(posterior.stats["lp"]).rhat) < _ALIKE
                )
                cause, agree = ("The", "agree") if is_whole else ("One", "agree far better")
                return (
                    f"{cause} cause is label switching: the chains {agree} on {sites[0].name!r} "
                    "once the components are sorted. So means and sds mix the components up, while "
                    "predictions do not depend on their labels. Sort each draw, or order the "
                    "components in the model."
                )
    return None
