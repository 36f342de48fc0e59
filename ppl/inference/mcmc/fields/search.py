"""Searching for the modes of a field and of its hyperparameters."""

import contextlib

import numpy as np

from ppl.errors import InferenceError
from ppl.inference.core.starts import Starts
from ppl.inference.mcmc.fields.explorer import Explorer, Optimum, Unsuited
from ppl.inference.mode_search.masses import NEGLIGIBLE
from ppl.inference.mode_search.maxima import LocalMaximum
from ppl.inference.mode_search.search import maxima_from
from ppl.structure.fields.likelihoods import Quadratics
from ppl.tracing.problem import Values

# The search for other modes has a budget of work. One start needs about this many gradients.
_SEARCH_WORK, _GRADIENTS_PER_START, _FEWEST_STARTS, _MOST_STARTS = 2e8, 25, 3, 12
_POOL_PER_START, _MOST_MODES = 6, 3
_APART = 6  # sds between the means of a predictor in two different modes of the field
_RIVAL = 7  # A mode whose rough log mass is within this of the best's may hold real mass.
_SHIFT = 3  # of an unconstrained hyperparameter, which multiplies a scale by 20
_PULL = 10  # the precision that holds a predictor at a start, relative to its posterior's


def find_optima(explorer: Explorer, init: Values | None) -> list[Optimum]:
    """The modes that matter, by decreasing mass.

    Raises:
        Unsuited: If there are none or too many, or the field itself may have several.
    """
    starts = Starts(explorer.posterior.plain, init)
    quadratics = explorer.use(Quadratics.around(np.zeros(len(explorer.field.design))))
    first = explorer.optimize(_first_start(explorer, starts), quadratics)
    is_concave, spread = explorer.is_concave(first), explorer.spread(first)
    is_separable = explorer.likelihood.is_separable(first.maximum.x, *spread, explorer.rng)
    if not (is_concave and is_separable):
        first = _only_field(explorer, first, starts, is_concave)
    optima = _with_other_modes(explorer, first, starts)
    if not all(optimum is first or explorer.is_concave(optimum) for optimum in optima):
        raise Unsuited
    return optima


def _first_start(explorer: Explorer, starts: Starts) -> np.ndarray:
    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        return explorer.marginal(explorer.posterior.hyperparameters_of(point)[None])[0], point

    try:
        return explorer.posterior.hyperparameters_of(starts.draw(objective, explorer.rng)[0])
    except InferenceError:
        raise Unsuited from None  # NUTS will find a start, or say why there is none.


def _with_other_modes(explorer: Explorer, first: Optimum, starts: Starts) -> list[Optimum]:
    """Return the modes that matter, by decreasing mass.

    Where there are two there may be more, so the search goes on until it finds nothing new.
    """
    work = _GRADIENTS_PER_START * (len(first.maximum.x) + 1) * explorer.posterior.move_work
    count = int(np.clip(_SEARCH_WORK / work, _FEWEST_STARTS, _MOST_STARTS))
    known, found, unexplored = [first.maximum], [first], [first]
    while unexplored:
        explorer.use(found[0].quadratics)
        points = [
            _dispersed(explorer, starts, count),
            *(_mirrored(explorer, x.maximum) for x in found),
        ]
        maxima = maxima_from(explorer.with_gradients, np.vstack(points), explorer.rng, known)
        new, known, count = list(found), maxima[: len(known)], _MOST_STARTS
        for maximum in maxima[len(known) :]:
            optimum = _under_own_quadratics(explorer, maximum, found[0].quadratics)
            if all(other.maximum.distance(optimum.maximum.x) > 1 for other in new):
                new.append(optimum)
        new.sort(key=lambda optimum: -optimum.log_mass)
        new = [x for x in new if x.log_mass > new[0].log_mass - NEGLIGIBLE]
        if not 0 < len(new) <= _MOST_MODES:
            raise Unsuited
        unexplored = [x for x in new if not any(x is earlier for earlier in found)]
        known, found = maxima, new
    explorer.use(found[0].quadratics)
    # A chain could hardly enter a mode whose field is far from the approximation.
    if not all(x.log_mass - explorer.log_mass(x.maximum) < NEGLIGIBLE / 2 for x in found[1:]):
        raise Unsuited
    return found


def _dispersed(explorer: Explorer, starts: Starts, count: int) -> np.ndarray:
    """Starts from all over the prior. Half are random, and half are the best of a pool."""
    pool = starts.disperse(_POOL_PER_START * count, explorer.rng)
    pool = explorer.posterior.hyperparameters_of(pool)
    values = explorer.marginal(pool)
    pool, values, half = pool[values > -np.inf], values[values > -np.inf], count // 2
    return np.vstack([pool[:half], pool[half:][np.argsort(-values[half:])]])[:count]


def _mirrored(explorer: Explorer, mode: LocalMaximum) -> np.ndarray:
    """The images of a mode with one sign changed, or one site's, or all, that are not low.

    A loading and the field that it multiplies can change their signs together.
    """
    signs = [*(1 - 2 * np.eye(len(mode.x))), -np.ones(len(mode.x))]
    for part in explorer.posterior.space.slices.values():
        signs.append(np.ones(len(mode.x)))
        signs[-1][part] = -1
    images = np.unique(signs, axis=0) * mode.x
    return images[explorer.marginal(images) > mode.value - 2 * NEGLIGIBLE]


def _under_own_quadratics(
    explorer: Explorer, maximum: LocalMaximum, quadratics: Quadratics
) -> Optimum:
    """A mode that was found under another's quadratics, which may understate it."""
    if explorer.field.is_exact:
        return Optimum(maximum, quadratics, maximum.laplace_log_mass)
    return explorer.optimize(maximum.x, explorer.use(quadratics))


def _only_field(explorer: Explorer, first: Optimum, starts: Starts, is_concave: bool) -> Optimum:
    """The best optimum from dispersed fields, provided that it is the only one that matters.

    One start follows every row, two are random, and the last is the best one's mirror image.
    If rows may be outliers, each hyperparameter is also moved far each way, since a stiffer
    field leaves a run of rows and a looser one takes it up. Such a model is left to NUTS, with
    what the search has shown.
    """
    x, (centre, sds), optima = first.maximum.x, explorer.spread(first), [first]
    pull = _PULL / (sds**2).clip(np.median(sds**2))

    def best_after_trying(point: np.ndarray, quadratics: Quadratics) -> Optimum:
        with contextlib.suppress(Unsuited):  # This start leads to no maximum.
            optima.append(explorer.optimize(point, explorer.use(quadratics)))
        return max(optima, key=lambda optimum: optimum.log_mass)

    following = Quadratics(pull * explorer.likelihood.row_maxima(x, centre, sds), pull)
    best = best_after_trying(x, following)
    for point in _dispersed(explorer, starts, 2):
        field = 2 * (np.abs(centre) + sds) * explorer.rng.standard_normal(len(centre))
        best = best_after_trying(point, Quadratics(pull * field, pull))
    for shift in () if is_concave else _SHIFT * np.vstack([np.eye(len(x)), -np.eye(len(x))]):
        best = best_after_trying(best.maximum.x + shift, best.quadratics)
    slopes, curvatures = best.quadratics
    best = best_after_trying(best.maximum.x, Quadratics(-slopes, curvatures))
    elsewhere = [x.log_mass for x in optima if _are_apart(explorer, x, best)]
    if max(elsewhere, default=-np.inf) > best.log_mass - _RIVAL:
        raise Unsuited(has_rivals=True)
    if is_concave:
        return best
    # Mass may also lie on shoulders that have no maximum, which only long trajectories reach.
    explorer.use(best.quadratics)
    raise Unsuited(start=explorer.sampler.mean_point(best.maximum.x) if elsewhere else None)


def _are_apart(explorer: Explorer, one: Optimum, other: Optimum) -> bool:
    (means, sds), (other_means, other_sds) = explorer.spread(one), explorer.spread(other)
    return bool((np.abs(means - other_means) > _APART * np.hypot(sds, other_sds)).any())
