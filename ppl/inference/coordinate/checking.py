"""Checking whether the marginals of a mean-field approximation can be trusted."""

from dataclasses import replace

import numpy as np

from ppl.errors import StructureError
from ppl.inference.accuracy.assessment import assess
from ppl.inference.accuracy.candidates import Candidate, Gradients
from ppl.inference.accuracy.report import Accuracy
from ppl.inference.accuracy.surrogates import for_windows
from ppl.inference.coordinate.batch import Batch
from ppl.inference.coordinate.gibbs_check import (
    BySite,
    all_qs,
    check_by_gibbs,
    finite_or_nan,
    site_moments,
)
from ppl.inference.coordinate.posterior import as_fitted
from ppl.inference.coordinate.run import Attempt, Run
from ppl.inference.coordinate.sweeps import Position
from ppl.inference.core.target import Target
from ppl.inference.mixtures import Relabeller
from ppl.runtime import hosts

_CHEAP = 2**19  # The HMC check is cheap if a trajectory touches fewer entries than this.
_TRAJECTORIES = 64  # It is also cheap if the fit took more passes than this many trajectories.
_MOST_STARTS, _ALL_STARTS = 8, 4_000_000  # the most extra starts, and their total work per sweep
_COMPARABLE = 3.0  # Optima within this many nats are comparable.
_APART = 1.5  # Means differ if they are this many standard deviations apart.


def check_fit(run: Run, attempt: Attempt, seed: int) -> Accuracy:
    """Check a fit with the general accuracy check if it is cheap or needed, or else by Gibbs."""
    sweep, position = run.method.sweep, attempt.position
    derived, windows = sweep.derived, sweep.derived.original.windows
    assert position is not None
    problem, posterior, params = as_fitted(derived, position, seed)
    dimension = sum(site.size for site in problem.latents.values() if not site.discrete)
    gradients = 4 + 3 * dimension**0.25  # in a trajectory
    is_small = run.method.entries * gradients < _CHEAP
    # A slow fit has slow directions, which Gibbs sweeps would be slow to explore too.
    passes = len(attempt.history) / run.method.steps_per_pass
    is_cheap = is_small or _TRAJECTORIES * gradients < passes
    needs_density = bool(derived.rules or windows)
    target, obstacle = None, ""
    if dimension and (is_cheap or needs_density):
        try:
            target = Target(problem)
        except StructureError as error:
            obstacle = str(error)
    if target is None and needs_density:
        return Accuracy.unconfirmed(derived.original, obstacle)
    if target is None:
        accuracy = check_by_gibbs(sweep, position, run.method.work, seed)
        return replace(accuracy, problem=accuracy.problem or _rival(run, attempt, seed))
    means, sds = (
        {k: finite_or_nan(x) for k, x in own.items()} for own in posterior.exact_moments[:2]
    )
    candidate = replace(Candidate.of_posterior(target, params, posterior), means=means, sds=sds)
    if windows:
        whole = for_windows(candidate, windows)
        return whole if isinstance(whole, Accuracy) else assess(whole, seed)
    compiled = Gradients.compiled(target, params)
    accuracy = assess(replace(candidate, gradients=compiled), seed)
    if accuracy.problem or accuracy.modes:
        return accuracy
    return replace(accuracy, problem=_rival(run, attempt, seed))


def _rival(run: Run, attempt: Attempt, seed: int) -> str | None:
    """Search for another optimum that is about as high, and is not a relabelling of this one."""
    method, starter = run.method, run.starter
    if not isinstance(method, Batch) or hosts.count() > 1:
        return None
    # A product of real sites nearly always has other optima: its rotations, or changes of sign.
    count = int(np.clip(_ALL_STARTS // method.work, starter.has_factors, _MOST_STARTS))
    derived = method.sweep.derived
    relabeller = Relabeller(derived.original)

    def moments(position: Position | None) -> BySite:
        assert position is not None
        return site_moments(method.sweep, all_qs(method.sweep, position))

    own = moments(attempt.position)
    for number in range(1, count + 1):
        start = starter.draw(number, np.random.default_rng([number, seed, 1]), is_steered=False)
        position, history = method.begin(start), list[float]()
        most = max(2 * len(attempt.history), method.most_trial_steps // 5)
        while len(history) < most and np.isfinite(history).all():
            position, values = method.advance(position, history, most - len(history), False)
            history += values
            if method.is_settled(history, False):
                break
        if not history[-1] > attempt.value - _COMPARABLE - method.slack:
            continue
        if names := _differing(relabeller, own, moments(position)):
            return (
                f"another start reached an optimum about as high or higher, and differs in "
                f"{', '.join(map(repr, names[:4]))}. The fit describes only one of them."
            )
    return None


def _differing(relabeller: Relabeller, own: BySite, other: BySite) -> list[str]:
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
            if name not in labels and (np.abs(aligned[name] - mean) > _APART * variance**0.5).any()
        ]
