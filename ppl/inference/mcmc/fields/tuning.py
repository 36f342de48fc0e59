"""The approximations that the field sampler starts with."""

from typing import NamedTuple

import numpy as np

from ppl.inference.mcmc.fields.explorer import FEW_PAIRS, MOST_ENTRIES, Explorer, Optimum
from ppl.inference.mcmc.fields.proposal import (
    MOST_ANCHORS,
    Normal,
    Proposal,
    fit_proposal,
    refine_proposal,
)
from ppl.inference.mcmc.fields.ridges import find_arms, follow_ridges, imagined_draws
from ppl.inference.mcmc.fields.search import find_optima
from ppl.structure.fields.likelihoods import Quadratics
from ppl.tracing.problem import Values

_MANY_PAIRS = 32  # of antithetic draws, for the last fit of the quadratics
_MOST_ERROR, _MOST_ERROR_IN_TAILS = 0.02, 0.2  # in the log density
_IMAGINED_DRAWS, _IMAGINED_WORTH = 1200, 300  # how many are made, and what they count for
# A round of importance sampling has a budget of work, and needs some draws for each dimension.
_REFINING_WORK, _MOST_REFINING, _FEWEST_REFINING = 1e8, 500, 40


class Tuning(NamedTuple):
    """The approximations of a posterior.

    Attributes:
        quadratics: Those that suit the mode with most mass.
        modes: The normal approximation of the hyperparameters at each mode, with that one first.
        anchors: The regions that every later proposal must cover: separate modes, and arms.
        proposal: A better approximation of the hyperparameters.
    """

    quadratics: Quadratics
    modes: list[Normal]
    anchors: list[Normal]
    proposal: Proposal


def tune(explorer: Explorer, init: Values | None) -> Tuning:
    """Approximate the posterior.

    Raises:
        Unsuited: If that fails, or the field's coordinates are not accurate.
    """
    optima, rng = find_optima(explorer, init), explorer.rng
    modes = [_normal_at(optimum) for optimum in optima]
    pairs = np.clip(MOST_ENTRIES // (2 * len(explorer.field.design) + 1), FEW_PAIRS, _MANY_PAIRS)
    quadratics, best = explorer.use(optima[0].quadratics), modes[0]
    quadratics = explorer.fit(quadratics, best.mean, explorer.antithetic(pairs), 1)
    # The field's coordinates must serve as far as the posterior reaches. A very small scale makes
    # the precision ill-conditioned, and a zero one makes it undefined.
    explorer.require_accurate(best.mean, quadratics, _MOST_ERROR)
    ridges = follow_ridges(explorer, best)
    for tail in (x for pair in ridges for ridge in pair for x in ridge.points[-2:-1]):
        explorer.require_accurate(tail, quadratics, _MOST_ERROR_IN_TAILS)

    draws = imagined_draws(best, ridges, _IMAGINED_DRAWS, rng) + _bias(explorer, best)
    samples = [(draws, float(_IMAGINED_WORTH))]
    for optimum, mode in zip(optima[1:], modes[1:], strict=True):
        worth = _IMAGINED_WORTH * np.exp(optimum.log_mass - optima[0].log_mass)
        samples.append((rng.multivariate_normal(*mode, _IMAGINED_DRAWS, method="eigh"), worth))
    anchors = [*(modes if len(modes) > 1 else ()), *find_arms(best, ridges)][:MOST_ANCHORS]
    proposal = fit_proposal(samples, anchors, rng)
    count = int(min(_REFINING_WORK / explorer.posterior.move_work, _MOST_REFINING))
    if count >= _FEWEST_REFINING * len(best.mean):
        proposal = refine_proposal(proposal, explorer.averaged_marginal, count, anchors, rng)
    return Tuning(quadratics, modes, anchors, proposal)


def _normal_at(optimum: Optimum) -> Normal:
    maximum = optimum.maximum
    root = maximum.metric.unwhiten(np.eye(len(maximum.x)))
    return Normal(maximum.x, root.T @ root)


def _bias(explorer: Explorer, mode: Normal) -> np.ndarray:
    """One Newton step from a mode towards that of the density averaged over the field.

    With many groups of few rows, the two can be several sds apart.
    """
    if explorer.field.is_exact:
        return np.zeros(len(mode.mean))
    axes = np.linalg.cholesky(mode.covariance).T
    values = explorer.means(mode.mean + np.vstack([axes, -axes]) / 4, explorer.noise)
    slopes = 2 * (values[: len(axes)] - values[len(axes) :])
    return np.where(np.isfinite(slopes), slopes, 0) @ axes
