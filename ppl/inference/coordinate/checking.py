"""Checking whether the marginals of a mean-field approximation can be trusted."""

from dataclasses import replace

import numpy as np

from ppl.errors import StructureError
from ppl.inference.accuracy.assessment import assess
from ppl.inference.accuracy.candidates import Candidate, Gradients
from ppl.inference.accuracy.report import Accuracy
from ppl.inference.accuracy.surrogates import for_chunks
from ppl.inference.coordinate.full_batch import FullBatch
from ppl.inference.coordinate.gibbs_check import (
    BySite,
    all_qs,
    check_by_gibbs,
    finite_or_nan,
    site_moments,
)
from ppl.inference.coordinate.multistart import Solution
from ppl.inference.coordinate.posterior import as_fitted
from ppl.inference.coordinate.starting import Initializer
from ppl.inference.coordinate.stochastic import Stochastic
from ppl.inference.coordinate.sweeps import Position
from ppl.inference.core.target import Target
from ppl.inference.mixtures import Relabeller
from ppl.runtime import hosts

_CHEAP = 2**19  # The HMC check is cheap if a trajectory touches fewer entries than this.
_TRAJECTORIES = 64  # It is also cheap if the fit took more passes than this many trajectories.
_MOST_STARTS = 8  # in the search for other optima
_WORK_OF_ALL_STARTS = 4_000_000  # in each sweep
_COMPARABLE = 3.0  # Optima within this many nats are comparable.
_LEAST_DIFFERENCE = 1.5  # Means differ if they are this many standard deviations apart.


def check_fit(
    method: FullBatch | Stochastic, initializer: Initializer, solution: Solution, seed: int
) -> Accuracy:
    """Check a fit with the general accuracy check if it is cheap or needed, or else by Gibbs."""
    sweep, position = method.sweep, solution.position
    derived, chunks = sweep.derived, sweep.derived.original.chunks
    problem, posterior, params = as_fitted(derived, position, seed)
    dimension = sum(site.size for site in problem.latents.values() if not site.discrete)
    gradients = 4 + 3 * dimension**0.25  # evaluations in one trajectory of HMC
    is_small = method.entries * gradients < _CHEAP
    # A slow fit has slow directions, which Gibbs sweeps would be slow to explore too.
    passes = len(solution.history) / method.steps_per_pass
    is_cheap = is_small or _TRAJECTORIES * gradients < passes
    needs_density = bool(derived.rules or chunks)
    target, obstacle = None, ""
    if dimension and (is_cheap or needs_density):
        try:
            target = Target(problem)
        except StructureError as error:
            obstacle = str(error)
    if target is None and needs_density:
        return Accuracy.unconfirmed(derived.original, obstacle)
    if target is None:
        accuracy = check_by_gibbs(sweep, position, method.work, seed)
        reason = accuracy.failure or _other_optimum(method, initializer, solution, seed)
        return replace(accuracy, failure=reason)
    means, sds = (
        {k: finite_or_nan(x) for k, x in own.items()} for own in posterior.exact_moments[:2]
    )
    candidate = replace(Candidate.of_posterior(target, params, posterior), means=means, sds=sds)
    if chunks:
        whole = for_chunks(candidate, chunks)
        return whole if isinstance(whole, Accuracy) else assess(whole, seed)
    compiled = Gradients.compiled(target, params)
    accuracy = assess(replace(candidate, gradients=compiled), seed)
    if accuracy.failure or accuracy.modes:
        return accuracy
    return replace(accuracy, failure=_other_optimum(method, initializer, solution, seed))


def _other_optimum(
    method: FullBatch | Stochastic, initializer: Initializer, solution: Solution, seed: int
) -> str | None:
    """Describe another optimum that is about as high and is no relabelling, if one is found."""
    if not isinstance(method, FullBatch) or hosts.count() > 1:
        return None
    # A product of real sites nearly always has other optima: its rotations, or changes of sign.
    count = int(np.clip(_WORK_OF_ALL_STARTS // method.work, initializer.has_factors, _MOST_STARTS))
    derived = method.sweep.derived
    relabeller = Relabeller(derived.original)

    def moments(position: Position) -> BySite:
        return site_moments(method.sweep, all_qs(method.sweep, position))

    own = moments(solution.position)
    for number in range(1, count + 1):
        start = initializer.draw(number, np.random.default_rng([number, seed, 1]), use_init=False)
        position, history = method.begin(start), list[float]()
        most = max(2 * len(solution.history), method.most_trial_steps // 5)
        while len(history) < most and np.isfinite(history).all():
            position, values = method.advance(position, history, most - len(history), False)
            history += values
            if method.has_converged(history, False):
                break
        if not history[-1] > solution.objective - _COMPARABLE - method.loose_tolerance:
            continue
        if names := _differing_sites(relabeller, own, moments(position)):
            return (
                f"another start reached an optimum about as high or higher, and differs in "
                f"{', '.join(map(repr, names[:4]))}. The fit describes only one of them."
            )
    return None


def _differing_sites(relabeller: Relabeller, own: BySite, other: BySite) -> list[str]:
    """List the sites whose means differ between two optima, after aligning mixture labels."""
    labels = {name for x in relabeller.mixtures for name in x.components.labels}
    finite = {name for name in own if relabeller.problem.sites[name].discrete}
    means = [{x: mean for x, (mean, _) in part.items() if x not in finite} for part in (other, own)]
    aligned = {name: mean for name, (mean, _) in other.items()}
    if means[0] and all(np.isfinite(x).all() for part in means for x in part.values()):
        aligned |= relabeller.align(*means)
    with np.errstate(invalid="ignore"):
        return [
            name
            for name, (mean, variance) in own.items()
            if name not in labels
            and (np.abs(aligned[name] - mean) > _LEAST_DIFFERENCE * variance**0.5).any()
        ]
