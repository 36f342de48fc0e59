"""Accuracy checks for an approximation's discrete sites, which have no gradients."""

from collections.abc import Mapping

import numpy as np

from ppl.inference.accuracy.comparison import Errors, Moments, compare
from ppl.inference.accuracy.report import Accuracy, verdict_on
from ppl.results import pareto
from ppl.results.origin import element_name
from ppl.tracing.problem import Problem

Arrays = Mapping[str, np.ndarray]

_GROUPS = 32  # into which weighted draws are split, for standard errors
# If a larger share of the draws is at a guide's bound, the posterior may extend beyond it.
_EDGE_SHARE = 0.001
_LEAST_EFFECTIVE_DRAWS = 200


def check_probabilities(
    problem: Problem, approximate: Arrays, reference: Arrays, floor: float
) -> Accuracy:
    """Compare the probabilities of finite sites' states, which run along the last axis.

    Probabilities below `floor` are not distinguished.
    """
    widths = {name: probs.shape[-1] for name, probs in approximate.items()}

    def moments(probs: Arrays) -> Moments:
        flat = np.concatenate([probs[name].ravel() for name in widths])
        return Moments.of_probabilities(flat, floor)

    return _verdict(problem, compare(moments(approximate), moments(reference)), widths)


def check_by_weights(problem: Problem, draws: Arrays, log_weights: np.ndarray) -> Accuracy:
    """Compare the draws' moments with their importance-weighted ones, if those are reliable."""
    weights = np.exp(log_weights - log_weights.max())
    effective = weights.sum() ** 2 / np.sum(weights**2)
    if not (
        effective > _LEAST_EFFECTIVE_DRAWS and pareto.pareto_k(log_weights) < pareto.UNRELIABLE
    ):
        return Accuracy.unconfirmed(
            problem, "Its importance weights are too uneven, so it is probably far off."
        )
    values = np.hstack([x.reshape(len(weights), -1) for x in draws.values()]).astype(float)
    # Systematic resampling keeps a draw's copies together, so the groups stay independent.
    ranks = (np.arange(len(weights)) + 0.5) / len(weights)
    resampled = values[np.searchsorted(np.cumsum(weights) / weights.sum(), ranks)]
    groups = resampled.reshape(_GROUPS, -1, values.shape[1])
    weighted = Moments.of_groups(groups.mean(axis=1), groups.var(axis=1))
    errors = compare(Moments.of_sample(values), weighted, _GROUPS)
    return _verdict(problem, errors, dict.fromkeys(draws, 1))


def unseen_states(problem: Problem, guide: Problem, draws: Arrays) -> Accuracy | None:
    """Fail the check if the guide may never draw some states, as weights cannot detect that."""
    for name, values in draws.items():
        (low, high), (lowest, highest) = guide.sites[name].bounds, problem.sites[name].bounds
        at_edge = ((values == low) & (low > lowest)) | ((values == high) & (high < highest))
        is_constant = (values == values[0]).all(axis=0)
        if np.any((at_edge.mean(axis=0) > _EDGE_SHARE) | is_constant):
            reason = f"The guide never draws some states of {name!r} that may matter."
            return Accuracy.unconfirmed(problem, reason)
    return None


def _verdict(problem: Problem, errors: Errors, widths: Mapping[str, int]) -> Accuracy:
    """Each entry of a site has `widths[site]` adjacent entries in `errors`."""
    ends = np.cumsum([problem.sites[name].size * width for name, width in widths.items()])
    spans = dict(zip(widths, map(slice, [0, *ends[:-1]], ends), strict=True))

    def label(position: int) -> str:
        name = next(name for name, span in spans.items() if position < span.stop)
        entry, state = divmod(position - spans[name].start, widths[name])
        element = element_name(problem.sites[name], problem.plates, entry)
        lowest = problem.sites[name].bounds[0]
        return element if widths[name] == 1 else f"{element} == {lowest + state:g}"

    return verdict_on(errors, spans.values(), label)
