"""Finding the modes of the hyperparameters, and the approximations that the sampler starts with."""

import contextlib
import os
from typing import NamedTuple

import numpy as np
from scipy import special

from ppl.errors import InferenceError
from ppl.inference.core.starts import Starts
from ppl.inference.mcmc.chains import map_over_chains
from ppl.inference.mcmc.fields.compiled import FieldSampler, Rows
from ppl.inference.mcmc.fields.posterior import FieldPosterior
from ppl.inference.mcmc.fields.proposal import (
    MOST_MODES,
    Normal,
    Proposal,
    fit_proposal,
    refine_proposal,
)
from ppl.inference.mode_search.masses import NEGLIGIBLE
from ppl.inference.mode_search.maxima import LocalMaximum
from ppl.inference.mode_search.maximizations import Maximizations
from ppl.inference.mode_search.search import maxima_from
from ppl.structure.fields.likelihoods import Quadratics
from ppl.tracing.problem import Values

# Each round fits the quadratics, and then maximises over the hyperparameters.
_MOST_ROUNDS, _FITTING_STEPS, _MAXIMIZING_STEPS = 12, 25, 12
# The shares of a step that are tried. From a poor start, huge counts need a tiny one.
_SHARES = 0.5 ** np.array([0, 1, 2, 3, *range(4, 41, 2)])
_LEAST_GAIN = 0.3  # in the log density, for which another step or round is worth taking
_FEW_PAIRS, _MANY_PAIRS = 4, 32  # of antithetic draws, for the rounds and for the last fit
MOST_ENTRIES = 2**20  # of the predictors, over all the draws of one fit
_DIFFERENCE = 1e-6  # the relative step of a finite difference
# The search for other modes has a budget of work. One start needs about this many gradients.
_SEARCH_WORK, _GRADIENTS_PER_START, _FEWEST_STARTS, _MOST_STARTS = 2e8, 25, 3, 12
_POOL_PER_START = 6
_WORTH_THREADS = 2e6
# Each hyperparameter is followed, in its sds, until the log density has fallen by `_FALL`.
_FALL, _DISTANCES = 7.0, 1.5 ** np.arange(20)
_MOST_ERROR, _MOST_ERROR_IN_TAILS = 0.02, 0.2  # in the log density
_APART = 6  # sds between the means of a predictor in two different modes of the field
_RIVAL = 7  # A mode whose rough log mass is within this of the best's may hold real mass.
_SHIFT = 3  # of an unconstrained hyperparameter, which multiplies a scale by 20
_PULL = 10  # the precision that holds a predictor at a start, relative to its posterior's
_IMAGINED_DRAWS = 1200
# A round of importance sampling has a budget of work, and needs some draws for each dimension.
_REFINING_WORK, _MOST_REFINING, _FEWEST_REFINING = 1e8, 500, 40


class Unsuited(Exception):
    """The field sampler would not serve this posterior.

    Attributes:
        has_rivals: Whether the field has separate modes that hold real mass.
        start: A point in the field's main mode, if it has minor ones that could trap a chain.
    """

    def __init__(self, *, has_rivals: bool = False, start: np.ndarray | None = None) -> None:
        super().__init__()
        self.has_rivals, self.start = has_rivals, start


class Tuning(NamedTuple):
    """The approximations of a posterior.

    Attributes:
        quadratics: Those that suit the mode with most mass.
        modes: The normal approximation of the hyperparameters at each mode, with that one first.
        proposal: A better approximation of the hyperparameters.
    """

    quadratics: Quadratics
    modes: list[Normal]
    proposal: Proposal


class _Optimum(NamedTuple):
    """A mode of the hyperparameters under the quadratics that suit it."""

    maximum: LocalMaximum
    quadratics: Quadratics
    log_mass: float


class Tuner:
    """Explores the density of the hyperparameters with the field at its approximate mean.

    That is their exact marginal if the field is normal, and is like Laplace's approximation of it
    otherwise. Nothing that is found here can bias the draws, unless a mode is missed.
    """

    def __init__(
        self, posterior: FieldPosterior, sampler: FieldSampler, rng: np.random.Generator
    ) -> None:
        self._posterior, self._sampler, self._rng = posterior, sampler, rng
        self._field, self._likelihood = posterior.field, posterior.likelihood
        self._noise = self._antithetic(_FEW_PAIRS)
        self.evaluations = 0

    def tune(self, init: Values | None) -> Tuning:
        """Approximate the posterior.

        Raises:
            Unsuited: If that fails, or the field's coordinates are not accurate.
        """
        starts = Starts(self._posterior.plain, init)
        quadratics = self._use(Quadratics.around(np.zeros(len(self._field.design))))
        first = self._optimize(self._first_start(starts), quadratics)
        is_concave, spread = self._is_concave(first), self._spread(first)
        if not (is_concave and self._likelihood.is_separable(first.maximum.x, *spread, self._rng)):
            first = self._only_field(first, starts, is_concave)
        best, *others = self._with_other_modes(first, starts)
        if is_concave and not all(x is first or self._is_concave(x) for x in (best, *others)):
            raise Unsuited
        mode = best.maximum
        pairs = np.clip(MOST_ENTRIES // (2 * len(self._field.design) + 1), _FEW_PAIRS, _MANY_PAIRS)
        quadratics = self._fit(self._use(best.quadratics), mode.x, self._antithetic(pairs), 1)
        modes = [_normal_at(optimum.maximum) for optimum in (best, *others)]
        shares = [np.exp(optimum.log_mass - best.log_mass) for optimum in others]
        return Tuning(quadratics, modes, self._proposal(modes, shares, quadratics))

    def _proposal(
        self, modes: list[Normal], shares: list[float], quadratics: Quadratics
    ) -> Proposal:
        """`shares` are the masses of the other modes, relative to that of the first."""
        rng, count = self._rng, _IMAGINED_DRAWS
        samples = [(self._imagined_draws(modes[0], quadratics) + self._bias(modes[0]), count / 4)]
        for mode, share in zip(modes[1:], shares, strict=True):
            samples.append(
                (rng.multivariate_normal(*mode, count, method="eigh"), share * count / 4)
            )
        proposal = fit_proposal(samples, modes, rng)
        count = int(min(_REFINING_WORK / self._posterior.move_work, _MOST_REFINING))
        if count < _FEWEST_REFINING * len(modes[0].mean):
            return proposal
        return refine_proposal(proposal, self._averaged_marginal, count, modes, rng)

    def _use(self, quadratics: Quadratics) -> Quadratics:
        self._sampler.use_weights(self._field.precision.weights(*quadratics))
        return quadratics

    def _antithetic(self, pairs: int) -> np.ndarray:
        half = self._rng.standard_normal((pairs, self._field.size))
        return np.vstack([half, -half])

    def _at(self, hyperparameters: np.ndarray, coordinates: np.ndarray) -> Rows:
        """The density at one value of the hyperparameters, and at rows of coordinates."""
        self.evaluations += len(coordinates)
        return self._sampler.evaluate(np.tile(hyperparameters, (len(coordinates), 1)), coordinates)

    def _predictors_in(self, rows: Rows) -> np.ndarray:
        return self._likelihood.predictors(rows.scores, rows.table[:, : self._field.size])

    def _marginal(self, points: np.ndarray) -> np.ndarray:
        return self._means(points, np.zeros((1, self._field.size)))

    def _averaged_marginal(self, points: np.ndarray) -> np.ndarray:
        """A closer estimate of the marginal, from two opposite draws of the field."""
        if self._field.is_exact:
            return self._marginal(points)
        return self._means(points, self._noise[::_FEW_PAIRS])

    def _means(self, points: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        """The mean log density over some rows of coordinates, at each row of hyperparameters."""

        def means(part: np.ndarray) -> np.ndarray:
            pairs = np.repeat(part, len(coordinates), 0), np.tile(coordinates, (len(part), 1))
            return self._sampler.evaluate(*pairs).log_densities.reshape(len(part), -1).mean(1)

        if not len(points):
            raise Unsuited  # The density is finite at none of a pool of starts.
        self.evaluations += len(points) * len(coordinates)
        is_dear = len(points) * self._posterior.move_work > _WORTH_THREADS
        count = max((os.cpu_count() or 1) * is_dear, len(points) * coordinates.size // MOST_ENTRIES)
        parts = np.array_split(points, np.clip(count, 1, len(points)))
        return np.concatenate(map_over_chains(means, parts, is_dear))

    def _with_gradients(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The marginal and its gradient, by forward differences."""
        dimension, steps = points.shape[1], _DIFFERENCE * (1 + np.abs(points))
        moved = points[:, None] + np.eye(dimension + 1, dimension, -1) * steps[:, None]
        values = self._marginal(moved.reshape(-1, dimension)).reshape(len(points), -1)
        gradients = (values[:, 1:] - values[:, :1]) / steps
        return np.where(np.isfinite(gradients).all(1), values[:, 0], -np.inf), gradients

    def _first_start(self, starts: Starts) -> np.ndarray:
        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            return self._marginal(self._posterior.hyperparameters_of(point)[None])[0], point

        try:
            return self._posterior.hyperparameters_of(starts.draw(objective, self._rng)[0])
        except InferenceError:
            raise Unsuited from None  # NUTS will find a start, or say why there is none.

    def _optimize(self, x: np.ndarray, quadratics: Quadratics) -> _Optimum:
        """Fit the quadratics and maximise over the hyperparameters, in turn."""
        for _ in range(0 if self._field.is_exact else _MOST_ROUNDS):
            quadratics = self._fit(quadratics, x, self._noise, _FITTING_STEPS)
            run = Maximizations(x[None], *self._with_gradients(x[None]))
            before = run.values[0]
            for _ in range(_MAXIMIZING_STEPS):
                latest = run.values[0]
                if run.step(self._with_gradients)[0] or 0 < run.values[0] - latest < 0.01:
                    break
            x = run.x[0]
            if not run.values[0] - before > _LEAST_GAIN:
                break
        maxima = maxima_from(self._with_gradients, x[None], self._rng)
        if not maxima:
            raise Unsuited
        return _Optimum(maxima[0], quadratics, self._log_mass(maxima[0]))

    def _log_mass(self, maximum: LocalMaximum) -> float:
        """A rough log mass of a mode, from the field's ELBO there."""
        if self._field.is_exact:
            return maximum.laplace_log_mass
        return self._at(maximum.x, self._noise).log_densities.mean() + maximum.metric.log_det

    def _fit(
        self, quadratics: Quadratics, x: np.ndarray, noise: np.ndarray, steps: int
    ) -> Quadratics:
        """Improve the quadratics that are in use by up to `steps` natural-gradient steps."""
        if self._field.is_exact:
            return quadratics
        rows = self._at(x, noise)
        for _ in range(steps):
            aim = self._likelihood.regress(rows.scores, self._predictors_in(rows), quadratics)
            for share in _SHARES:
                trial = self._use(quadratics.towards(aim, share))
                tried = self._at(x, noise)
                gain = tried.log_densities.mean() - rows.log_densities.mean()
                if gain > -_LEAST_GAIN:
                    break
            else:
                return self._use(quadratics)
            quadratics, rows = trial, tried
            if gain < _LEAST_GAIN:
                break
        return quadratics

    def _with_other_modes(self, first: _Optimum, starts: Starts) -> list[_Optimum]:
        """Return the modes that matter, by decreasing mass.

        Where there are two there may be more, so the search goes on until it finds nothing new.
        """
        work = _GRADIENTS_PER_START * (len(first.maximum.x) + 1) * self._posterior.move_work
        count = int(np.clip(_SEARCH_WORK / work, _FEWEST_STARTS, _MOST_STARTS))
        known, found, unexplored = [first.maximum], [first], [first]
        while unexplored:
            self._use(found[0].quadratics)
            points = [self._dispersed(starts, count), *(self._mirrored(x.maximum) for x in found)]
            maxima = maxima_from(self._with_gradients, np.vstack(points), self._rng, known)
            new, known, count = list(found), maxima[: len(known)], _MOST_STARTS
            for maximum in maxima[len(known) :]:
                optimum = self._under_own_quadratics(maximum, found[0].quadratics)
                if all(other.maximum.distance(optimum.maximum.x) > 1 for other in new):
                    new.append(optimum)
            new.sort(key=lambda optimum: -optimum.log_mass)
            new = [x for x in new if x.log_mass > new[0].log_mass - NEGLIGIBLE]
            if not 0 < len(new) <= MOST_MODES:
                raise Unsuited
            unexplored = [x for x in new if not any(x is earlier for earlier in found)]
            known, found = maxima, new
        self._use(found[0].quadratics)
        # A chain could hardly enter a mode whose field is far from the approximation.
        if not all(x.log_mass - self._log_mass(x.maximum) < NEGLIGIBLE / 2 for x in found[1:]):
            raise Unsuited
        return found

    def _dispersed(self, starts: Starts, count: int) -> np.ndarray:
        """Starts from all over the prior. Half are random, and half are the best of a pool."""
        pool = starts.disperse(_POOL_PER_START * count, self._rng)
        pool = self._posterior.hyperparameters_of(pool)
        values = self._marginal(pool)
        pool, values, half = pool[values > -np.inf], values[values > -np.inf], count // 2
        return np.vstack([pool[:half], pool[half:][np.argsort(-values[half:])]])[:count]

    def _mirrored(self, mode: LocalMaximum) -> np.ndarray:
        """The images of a mode with one sign changed, or one site's, or all, that are not low.

        A loading and the field that it multiplies can change their signs together.
        """
        signs = [*(1 - 2 * np.eye(len(mode.x))), -np.ones(len(mode.x))]
        for part in self._posterior.space.slices.values():
            signs.append(np.ones(len(mode.x)))
            signs[-1][part] = -1
        images = np.unique(signs, axis=0) * mode.x
        return images[self._marginal(images) > mode.value - 2 * NEGLIGIBLE]

    def _under_own_quadratics(self, maximum: LocalMaximum, quadratics: Quadratics) -> _Optimum:
        """A mode that was found under another's quadratics, which may understate it."""
        if self._field.is_exact:
            return _Optimum(maximum, quadratics, maximum.laplace_log_mass)
        return self._optimize(maximum.x, self._use(quadratics))

    def _spread(self, optimum: _Optimum) -> tuple[np.ndarray, np.ndarray]:
        """The predictors' means and rough sds at a mode, whose quadratics are put in use."""
        self._use(optimum.quadratics)
        predictors = self._predictors_in(self._at(optimum.maximum.x, self._noise))
        return predictors.mean(0), predictors.std(0)

    def _is_concave(self, optimum: _Optimum) -> bool:
        return self._likelihood.is_concave_in_each(optimum.maximum.x, *self._spread(optimum))

    def _only_field(self, first: _Optimum, starts: Starts, is_concave: bool) -> _Optimum:
        """The best optimum from dispersed fields, provided that it is the only one that matters.

        One start follows every row, two are random, and the last is the best one's mirror image.
        If rows may be outliers, each hyperparameter is also moved far each way, since a stiffer
        field leaves a run of rows and a looser one takes it up. Such a model is left to NUTS, with
        what the search has shown.
        """
        x, (centre, sds), optima = first.maximum.x, self._spread(first), [first]
        pull = _PULL / (sds**2).clip(np.median(sds**2))

        def best_after_trying(point: np.ndarray, quadratics: Quadratics) -> _Optimum:
            with contextlib.suppress(Unsuited):  # This start leads to no maximum.
                optima.append(self._optimize(point, self._use(quadratics)))
            return max(optima, key=lambda optimum: optimum.log_mass)

        following = Quadratics(pull * self._likelihood.row_maxima(x, centre, sds), pull)
        best = best_after_trying(x, following)
        for point in self._dispersed(starts, 2):
            field = 2 * (np.abs(centre) + sds) * self._rng.standard_normal(len(centre))
            best = best_after_trying(point, Quadratics(pull * field, pull))
        for shift in () if is_concave else _SHIFT * np.vstack([np.eye(len(x)), -np.eye(len(x))]):
            best = best_after_trying(best.maximum.x + shift, best.quadratics)
        slopes, curvatures = best.quadratics
        best = best_after_trying(best.maximum.x, Quadratics(-slopes, curvatures))
        elsewhere = [x.log_mass for x in optima if self._are_apart(x, best)]
        if max(elsewhere, default=-np.inf) > best.log_mass - _RIVAL:
            raise Unsuited(has_rivals=True)
        if is_concave:
            return best
        # Mass may also lie on shoulders that have no maximum, which only long trajectories reach.
        self._use(best.quadratics)
        raise Unsuited(start=self._sampler.mean_point(best.maximum.x) if elsewhere else None)

    def _are_apart(self, one: _Optimum, other: _Optimum) -> bool:
        (means, sds), (other_means, other_sds) = self._spread(one), self._spread(other)
        return bool((np.abs(means - other_means) > _APART * np.hypot(sds, other_sds)).any())

    def _bias(self, mode: Normal) -> np.ndarray:
        """One Newton step from a mode towards that of the density averaged over the field.

        With many groups of few rows, the two can be several sds apart.
        """
        if self._field.is_exact:
            return np.zeros(len(mode.mean))
        axes = np.linalg.cholesky(mode.covariance).T
        values = self._means(mode.mean + np.vstack([axes, -axes]) / 4, self._noise)
        return (
            np.nan_to_num(2 * (values[: len(axes)] - values[len(axes) :]), posinf=0, neginf=0)
            @ axes
        )

    def _imagined_draws(self, mode: Normal, quadratics: Quadratics) -> np.ndarray:
        """Draws with the correlations at the mode, and with marginals that are measured.

        Each marginal is measured along the line of the others' conditional means, as in Martins,
        Simpson, Lindgren & Rue (2013).
        """
        sds = np.sqrt(mode.covariance.diagonal())
        correlation = mode.covariance / np.outer(sds, sds)
        scores = self._rng.multivariate_normal(0 * sds, correlation, _IMAGINED_DRAWS, method="eigh")
        height, columns = self._marginal(mode.mean[None])[0], []
        self._require_accurate(mode.mean, quadratics, _MOST_ERROR)
        for entry, line in enumerate(mode.covariance / sds[:, None]):
            left, right = (
                self._profile(mode.mean, x, entry, height, quadratics) for x in (-line, line)
            )
            distances, roots = np.vstack([-left[::-1], [0, 0], right]).T
            grid = np.linspace(distances[0], distances[-1], 400)
            mass = np.cumsum(np.exp(-(np.interp(grid, distances, roots) ** 2) / 2))
            columns.append(np.interp(special.ndtr(scores[:, entry]), mass / mass[-1], grid))
        return mode.mean + sds * np.transpose(columns)

    def _profile(
        self, x: np.ndarray, line: np.ndarray, entry: int, height: float, quadratics: Quadratics
    ) -> np.ndarray:
        """Rows of a distance from the mode, and the root of twice the fall in log density there.

        The field's coordinates must serve as far as the posterior reaches. A very small scale makes
        the precision ill-conditioned, and a zero one makes it undefined.
        """
        rows, own = [], line * (np.arange(len(x)) == entry)
        for distance, step in zip(_DISTANCES, np.diff(_DISTANCES, prepend=0), strict=True):
            # Once a scale is negligible the others stop following it, so that is tried as well.
            points = x + step * np.array([line, own][: 1 + (distance > 2)])
            values = self._marginal(points)
            fall = height - values.max()
            if not np.isfinite(fall):
                break
            rows.append((distance, np.sqrt(2 * max(fall, 0))))
            if fall > _FALL:
                self._require_accurate(x, quadratics, _MOST_ERROR_IN_TAILS)
                return np.array(rows)
            x = points[values.argmax()]
        raise Unsuited

    def _require_accurate(self, x: np.ndarray, quadratics: Quadratics, tolerance: float) -> None:
        """Check that the model agrees with the approximation, once its likelihood is quadratic.

        The log density should then fall from the mean by half the squared length of the
        coordinates. This shows any rounding that the factorisation has magnified.
        """
        noise = np.vstack([np.zeros(self._field.size), self._noise[0], -self._noise[0]])
        rows = self._at(x, noise)
        predictors = self._predictors_in(rows)
        values = rows.log_densities - self._likelihood.evaluate(rows.scores, predictors)[0]
        values += quadratics.at(predictors) + (noise**2).sum(1) / 2
        if not np.abs(values - values[0]).max() < tolerance:
            raise Unsuited


def _normal_at(maximum: LocalMaximum) -> Normal:
    root = maximum.metric.unwhiten(np.eye(len(maximum.x)))
    return Normal(maximum.x, root.T @ root)
