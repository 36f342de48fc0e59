"""Preparing a written guide for the check of its accuracy."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from ppl.errors import StructureError
from ppl.inference.accuracy.candidates import Candidate, conditioned
from ppl.inference.accuracy.comparison import RARE
from ppl.inference.accuracy.discrete import check_by_weights, check_probabilities, unseen_states
from ppl.inference.accuracy.report import Accuracy
from ppl.inference.core.density import Evaluator
from ppl.inference.core.target import Target
from ppl.inference.svi.noise import Noise
from ppl.inference.svi.written.sampling import GuidePosterior, Sampler
from ppl.results.posteriors.base import REFERENCE_DRAWS
from ppl.structure.recovery import average_probs
from ppl.tracing.problem import Problem

# The finite sites' exact probabilities are averaged over this many draws of the continuous sites.
_AVERAGED_DRAWS = 200
_WEIGHTED_DRAWS, _MOST_WEIGHTED_ENTRIES, _BLOCK = 2**14, 2**24, 256


def prepare_check(
    posterior: GuidePosterior, sampler: Sampler, log_weight: Callable[[Noise], jax.Array], seed: int
) -> Candidate | Accuracy | None:
    """Return the guide's continuous sites as a candidate, or a verdict from its discrete sites.

    A site for which the guide is a point estimate is fixed at that point. If all sites are, there
    is nothing to check and the result is None.
    """
    problem, guided, means = posterior.problem, posterior.guide.latents, posterior.exact_moments[0]
    points = {name: means[name] for name in means if guided[name].is_point_mass}
    if points.keys() == guided.keys():
        return None
    problem = conditioned(problem, points)
    try:
        target = Target(problem)
    except StructureError:  # the discrete latents cannot be summed out
        return _check_by_importance_sampling(problem, posterior, sampler, log_weight, seed)
    params = {name: posterior.params[name] for name in problem.param_names}
    if finite := [name for name in problem.latents if name in guided and guided[name].discrete]:
        assert target.hidden is not None
        kept = list(target.space.shapes)
        drawn = posterior.sample_of(kept, _AVERAGED_DRAWS, seed) if kept else {}
        exact = average_probs(target.hidden, params, values={name: drawn[name] for name in kept})
        lowest = {name: problem.sites[name].bounds[0] for name in finite}
        own = {x: posterior.probs(x, lowest[x] + np.arange(exact[x].shape[-1])) for x in finite}
        is_exact = not kept and all(map(posterior.knows_probs, finite))
        accuracy = check_probabilities(
            problem, own, exact, RARE if is_exact else 10 / REFERENCE_DRAWS
        )
        if accuracy.failure or not kept:
            return accuracy
    return replace(Candidate.of_posterior(target, params, posterior), points=points)


def _check_by_importance_sampling(
    problem: Problem,
    posterior: GuidePosterior,
    sampler: Sampler,
    log_weight: Callable[[Noise], jax.Array],
    seed: int,
) -> Accuracy:
    names = [name for name in problem.latents if name in posterior.guide.latents]
    if sum(problem.sites[name].size for name in names) * _WEIGHTED_DRAWS > _MOST_WEIGHTED_ENTRIES:
        return Accuracy.unconfirmed(problem, "They are too many to sum out or to weigh.")
    noise = sampler.independent_noise(_WEIGHTED_DRAWS, [seed, 2])
    example = jax.tree.map(lambda array: array[0], noise)
    weigh = Evaluator(lambda _, row: jnp.asarray(log_weight(row), float), (), example, _BLOCK)
    draws = sampler.latents(posterior.params, noise, {}, names)
    if unseen := unseen_states(problem, posterior.guide, draws):
        return unseen
    with np.errstate(all="ignore"):
        return check_by_weights(problem, draws, weigh((), noise).astype(float))
