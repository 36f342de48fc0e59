"""Convergence checks and their warnings. The thresholds are from Vehtari et al. (2021)."""

from collections.abc import Iterator

import numpy as np

from ppl.inference.mcmc.convergence import causes
from ppl.inference.mcmc.convergence.causes import Setup
from ppl.inference.mixtures import Relabeller, label_switching
from ppl.results import diagnostics
from ppl.results.origin import element_name
from ppl.results.posteriors.kinds import Draws
from ppl.runtime.precision import float_type
from ppl.tracing.problem import Problem

_MOST_RHAT = 1.01
_LEAST_ESS = 400
_LONG_CHAIN = 1000  # draws
_LARGEST_IN_FLOAT32 = 2**20  # At log densities of this size, neighbouring floats differ by 0.125.
# How many draws of each chain are examined, and how many distinct values they must have in all.
_COUNTED_DRAWS, _LEAST_DISTINCT = 400, 20


def check_convergence(
    posterior: Draws, relabeller: Relabeller, setup: Setup, divergences: int, transitions: int
) -> tuple[dict[str, float], str]:
    """Return the largest R-hat and smallest bulk ESS of the latents, and a warning or "".

    `divergences` counts those among all the chains' `transitions`, including any thinned away.
    """
    problem, superchains = relabeller.problem, setup.superchains
    latents = {name: site for name, site in problem.latents.items() if site.size}
    names = [name for name in latents if name in setup.checked] or list(latents)
    found = posterior.convergence(names)
    chains, draws = posterior.shape
    # Short chains differ even after convergence, so nested R-hat compares them in groups.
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
    warnings = list(_rounding(posterior))
    if divergences:
        warnings.append(f"{divergences} of {transitions} transitions diverged.")
        warnings.append(causes.cause_of_divergences(posterior, problem, setup))
    for name in names:
        must_vary = not latents[name].discrete or (setup.checked and np.isnan(bulk[0]))
        if must_vary and np.isnan(found[name].ess_bulk).all():
            warnings.append(f"{name!r} has too few distinct draws to be judged.")
            break
    else:
        warnings += _unreached(posterior, problem, setup)
    # Among thousands of elements, the largest R-hat exceeds 1.01 by chance alone, so the threshold
    # grows with their number. The effective sample size must still be large enough.
    count = sum(latents[name].size for name in names)
    disagree = rhat[0] - 1 > (_MOST_RHAT - 1) * max(1, np.log10(count) - 2)
    if disagree:
        measure = "nested R-hat" if is_nested else "R-hat"
        warnings.append(f"The chains disagree: {measure} is {rhat[0]:.3f} for {rhat[1]}.")
    least = min(bulk, tail)
    if least[0] < _LEAST_ESS:
        warnings.append(
            f"The effective sample size is only {least[0]:.0f} for {least[1]}, where {_LEAST_ESS} "
            "are needed."
        )
    if disagree or least[0] < _LEAST_ESS:
        diverged = bool(divergences)
        warnings.append(causes.cause_of_slow_mixing(posterior, relabeller, names, setup, diverged))
    elif missed := label_switching.missed_labelling(relabeller, posterior.chains):
        warnings.append(
            f"The draws miss a labelling of the components, which differs in {missed[1]!r} and "
            f"holds mass of its own. {causes.labelling_hint(relabeller, missed[0], setup)}"
        )
    measures = {"max_rhat": rhat[0], "min_ess": bulk[0]}
    return measures | ({"nested_rhat": rhat[0]} if is_nested else {}), " ".join(warnings)


def _rounding(posterior: Draws) -> Iterator[str]:
    """Warn if the log density is so large that float32 rounding distorts the acceptance test."""
    size = np.abs(posterior.stats["lp"]).min() if "lp" in posterior.stats else 0
    if float_type() == np.float32 and size > _LARGEST_IN_FLOAT32:
        yield (
            f"The log density has a size of {size:.2g}, at which float32 rounds away differences "
            "that matter, so the draws may be biased. Use dtype='float64'."
        )


def _unreached(posterior: Draws, problem: Problem, setup: Setup) -> Iterator[str]:
    """Warn if a user's move never changes an element, or cycles among a few values.

    R-hat and the effective sample size detect neither if all chains start at the same point.
    """
    for site in (problem.sites[name] for name in setup.by_user):
        values = posterior.values[site.name][:, :: -(-posterior.shape[1] // _COUNTED_DRAWS)]
        count = values.shape[0] * values.shape[1]
        if site.unconstrained_shape is None or count < 10 * _LEAST_DISTINCT:
            continue
        distinct = 1 + (np.diff(np.sort(values.reshape(count, -1), 0), axis=0) != 0).sum(0)
        # Some entries of a constrained value are fixed, as a correlation matrix's diagonal is.
        if (distinct >= _LEAST_DISTINCT).sum() < np.prod(site.unconstrained_shape):
            position = int(distinct.argmin())
            fix = "Give the move a random part there."
            if causes.acceptance_if_stuck(posterior) is not None:
                fix = "Nearly all proposals are rejected, so propose smaller moves."
            yield (
                f"{element_name(site, problem.plates, position)} is continuous, but takes only "
                f"{distinct[position]} distinct value{'s' * int(distinct[position] > 1)}, so your "
                f"move does not reach all of the posterior. {fix}"
            )
            return
