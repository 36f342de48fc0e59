"""Checking the marginals of belief propagation on a graph with loops.

If exact elimination is cheap, the marginals are compared with its result. Otherwise, finite beliefs
are compared with other fixed points and with Gibbs chains that start from the beliefs, and Gaussian
beliefs are compared with draws from the posterior.
"""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from ppl.errors import InferenceError, StructureError
from ppl.inference.accuracy.comparison import RARE, Errors, Moments, compare
from ppl.inference.accuracy.report import Accuracy, verdict_on
from ppl.inference.bp.discrete import DiscreteBP, impossible
from ppl.inference.bp.gaussian import GaussianBP
from ppl.inference.bp.gibbs import Gibbs
from ppl.inference.bp.lanczos import normal_draws
from ppl.inference.bp.sweeps import State
from ppl.structure.graphs.graph import FactorGraph, SiteLayout
from ppl.structure.solve import DiscretePlan, plan_discrete, plan_gaussian
from ppl.structure.solve.discrete import pad_states

_CHEAP = 2**27  # bytes for an exact solution
_WORK = 2**25  # table or matrix entries that the draws may read, unless that leaves too few draws
_FEWEST_CHAINS, _MOST_CHAINS = 8, 256
_FEWEST_SWEEPS, _MOST_SWEEPS = 12, 200
_FEWEST_DRAWS, _MOST_DRAWS, _PRODUCTS_PER_DRAW = 24, 512, 16
_MOST_STARTS = 8
_RESTART_TOLERANCE, _RESTART_SWEEPS = 1e-3, 200
_DISTINCT = 0.2  # fixed points differ if some probability does by this much
_NEGLIGIBLE = 10.0  # a fixed point with this many nats less evidence is ignored


def cheap_plan(graph: FactorGraph) -> DiscretePlan | None:
    """A plan for exact elimination, if that is cheap."""
    try:
        return plan_discrete(graph, memory=_CHEAP)
    except StructureError:
        return None


def require_possible(graph: FactorGraph, plan: DiscretePlan, log_weight: float) -> None:
    if log_weight == -np.inf:
        variable = plan.first_impossible(graph.tables) or 0
        raise impossible(f"it leaves no possible state for {graph.describe(variable)}")


def check_discrete(solver: DiscreteBP, state: State, rng: np.random.Generator) -> Accuracy:
    graph, probs = solver.graph, solver.marginals(state)
    if plan := cheap_plan(graph):
        log_partition, flat = plan.solve(graph.tables)
        require_possible(graph, plan, log_partition)
        return _against_probabilities(graph, probs, pad_states(flat, graph.cardinalities))
    mixed = _against_probabilities(graph, probs, _over_fixed_points(solver, state, rng))
    if mixed.failure:
        failure = f"it has found only one of several fixed points, and {mixed.failure}"
        return dataclasses.replace(mixed, failure=failure)
    return _against_gibbs(graph, probs, rng)


def _over_fixed_points(solver: DiscreteBP, state: State, rng: np.random.Generator) -> np.ndarray:
    """Average the marginals of the fixed points from several starts, weighted by Bethe evidence.

    For each fixed point with non-negligible weight, a further run starts at its least probable
    states.
    """
    sizes = solver.graph.cardinalities
    found = [(solver.log_evidence(state), solver.marginals(state))]

    def least_probable(probs: np.ndarray) -> np.ndarray:
        return np.where(probs > 0, probs, np.inf).argmin(1)

    affordable = _WORK // (_RESTART_SWEEPS * max(solver.propagation.messages_per_sweep, 1))
    starts = [rng.integers(sizes) for _ in range(min(affordable, _MOST_STARTS) // 2)]
    starts.append(least_probable(found[0][1]))
    for _ in range(_MOST_STARTS):
        if not starts:
            break
        end = solver.run_from(starts.pop(), _RESTART_TOLERANCE, _RESTART_SWEEPS)
        if end is None:
            continue
        evidence, probs = solver.log_evidence(end), solver.marginals(end)
        is_new = all(np.abs(probs - known).max() > _DISTINCT for _, known in found)
        if is_new and evidence > max(known for known, _ in found) - _NEGLIGIBLE:
            found.append((evidence, probs))
            starts.append(least_probable(probs))
    evidences, marginals = zip(*found, strict=True)
    return np.average(marginals, 0, np.exp(np.subtract(evidences, max(evidences))))


def _against_gibbs(graph: FactorGraph, probs: np.ndarray, rng: np.random.Generator) -> Accuracy:
    affordable = _WORK / sum(batch.variables.size * probs.shape[1] for batch in graph.batches)
    chains = int(np.clip(np.sqrt(affordable), _FEWEST_CHAINS, _MOST_CHAINS))
    half = int(np.clip(affordable / chains, _FEWEST_SWEEPS, _MOST_SWEEPS)) // 2
    gibbs = Gibbs(graph, rng)
    states, totals = gibbs.start(probs, chains), np.zeros((*probs.T.shape, chains), np.float32)
    for _ in range(half):
        gibbs.sweep(states)
    possible = gibbs.are_possible(states)
    if possible.sum() < _FEWEST_CHAINS // 2:
        zeros = [repr(x.site) for x in graph.batches if np.isneginf(x.log_tables).any()]
        return Accuracy(
            "its marginals could not be confirmed, because draws from them break the hard "
            f"constraints of {', '.join(list(dict.fromkeys(zeros))[:4])}. The evidence may even "
            "have probability zero."
        )
    for _ in range(half):
        gibbs.sweep(states, totals)
    means = totals[..., possible].transpose(2, 1, 0).reshape(possible.sum(), -1) / half
    # So few draws cannot tell a rare state from one that never occurs.
    floor = RARE + 2 / (len(means) * half)
    own = Moments.of_probabilities(probs.ravel(), floor)
    sampled = Moments.of_probabilities(means.mean(0, float), floor)
    error = np.maximum(means.std(0, ddof=1), np.maximum(own.sd, sampled.sd) / np.sqrt(2 * half))
    error = error / np.sqrt(len(means))
    log_sd_error = error * np.abs(0.5 - sampled.mean) / sampled.sd**2
    errors = compare(own, Moments(sampled.mean, sampled.sd, error, log_sd_error))
    return _finite_verdict(graph, errors, 2 * half * chains)


def _against_probabilities(
    graph: FactorGraph, probs: np.ndarray, reference: np.ndarray
) -> Accuracy:
    return _finite_verdict(
        graph,
        compare(
            Moments.of_probabilities(probs.ravel()), Moments.of_probabilities(reference.ravel())
        ),
    )


def _finite_verdict(graph: FactorGraph, errors: Errors, evaluations: int = 0) -> Accuracy:
    """Judge `errors`, which has an entry for the indicator of each state of each variable."""
    width = int(graph.cardinalities.max())

    def label(entry: int) -> str:
        variable, state = divmod(entry, width)
        site = next(x for x in graph.sites.values() if x.start <= variable < x.start + x.size)
        return f"{graph.describe(variable)} == {site.lowest + state}"

    return _verdict(errors, graph.sites, width, label, evaluations)


def _verdict(
    errors: Errors,
    sites: Mapping[str, SiteLayout],
    width: int,
    label: Callable[[int], str],
    evaluations: int,
) -> Accuracy:
    """Judge `errors`, which has `width` adjacent entries for each variable."""
    spans = [slice(width * x.start, width * (x.start + x.size)) for x in sites.values()]
    return verdict_on(errors, spans, label, evaluations)


def exact_variances(solver: GaussianBP) -> np.ndarray | None:
    """Return exact variances, or None if that is costly. Raise if the posterior is improper."""
    graph = solver.graph
    try:
        plan = plan_gaussian(graph, memory=_CHEAP)
    except StructureError:
        return None
    solution = plan.solve(np.asarray(graph.precision, float), np.asarray(graph.linear, float))
    if not (is_identified := solution.retained > np.finfo(float).eps ** 0.75).all():
        raise InferenceError(solver.improper(int(is_identified.argmin())))
    return solution.variance


def check_gaussian(solver: GaussianBP, state: State, rng: np.random.Generator) -> Accuracy:
    """Check the variances. The means need no check, as they are exact at any fixed point."""
    graph, count = solver.graph, 0
    zeros, own = np.zeros(graph.size), solver.moments(state)[1]
    variances, error = exact_variances(solver), zeros
    if variances is None:
        precision = solver.unit_precision()
        count = int(
            np.clip(_WORK / (_PRODUCTS_PER_DRAW * precision.nnz), _FEWEST_DRAWS, _MOST_DRAWS)
        )
        draws = normal_draws(precision, rng.standard_normal((graph.size, count)))
        if draws is None:
            return Accuracy(
                f"the variances of {', '.join(map(repr, graph.sites))} could not be confirmed, "
                "because the posterior is improper or nearly so."
            )
        # By the law of total variance, each variance is the conditional variance given the
        # neighbours, which is 1 in these units, plus the variance of the conditional mean.
        explained = ((draws - precision @ draws) ** 2).mean(1)
        variances = (1 + explained) * solver.units**2
        error = np.maximum(explained / (1 + explained), 1 - solver.units**2 / own)
        error = error / np.sqrt(2 * count)
    reference = Moments(zeros, np.sqrt(variances), zeros, error)
    errors = compare(Moments.exact(zeros, np.sqrt(own)), reference)
    return _verdict(errors, graph.sites, 1, graph.describe, count)
