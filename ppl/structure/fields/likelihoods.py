"""Fitting a quadratic to the log likelihood of each of a field's predictors."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from ppl.runtime.batching import map_rows_on_host
from ppl.runtime.program import Program, stage
from ppl.structure.fields.density import FieldDensity
from ppl.structure.fields.field import Conditional

_MOST_HALVINGS = 12
_LEAST_GAIN = 0.1  # in the ELBO, for which another step is worth taking
# Concavity is checked at these distances from a predictor, and to this relative error.
_DISTANCES = np.geomspace(0.1, 1000, 12)
_OFFSETS, _ROUNDING = np.concatenate([-_DISTANCES[::-1], [0], _DISTANCES]), 1e-3

# Gives the mean log density of a `FieldDensity` over some rows of vectors, under some weights.
MeanDensity = Callable[[np.ndarray, np.ndarray], float]


class Quadratics(NamedTuple):
    """The function `slope * η - curvature * η² / 2` for each entry η of the predictors."""

    slopes: np.ndarray
    curvatures: np.ndarray

    @classmethod
    def standard(cls, count: int) -> "Quadratics":
        """A start that keeps each predictor near 0, where no link function overflows."""
        return cls(np.zeros(count), np.ones(count))

    def towards(self, other: "Quadratics", share: float) -> "Quadratics":
        return Quadratics(*(a + share * (b - a) for a, b in zip(self, other, strict=True)))


class QuadraticFitter:
    """Improves the quadratics by natural-gradient steps on the ELBO of the field's approximation.

    A step regresses each predictor's gradient on its value, over draws of the approximation (Khan &
    Lin, 2017; Salimans & Knowles, 2013). Such averages fit a skewed likelihood far better than the
    derivatives at the mode do, and they need no second derivative.
    """

    def __init__(self, density: FieldDensity, mean_density: MeanDensity) -> None:
        self._density, self._mean_density = density, mean_density
        self._gradients = functools.cache(functools.partial(_staged_gradients, density))

    def improve(
        self, quadratics: Quadratics, hyperparameters: np.ndarray, noise: np.ndarray, steps: int
    ) -> Quadratics:
        """Take up to `steps` steps. `noise` has a column of coordinates for each draw."""
        points = np.hstack([np.tile(hyperparameters, (noise.shape[1], 1)), noise.T])
        weights_of = self._density.field.precision.weights
        elbo = self._mean_density(points, weights_of(*quadratics))
        for _ in range(steps):
            conditional = self._density.conditional(hyperparameters, weights_of(*quadratics))
            aim = self._regress(conditional, hyperparameters, noise, quadratics)
            for halvings in range(_MOST_HALVINGS):
                trial = quadratics.towards(aim, 0.5**halvings)
                gain = self._mean_density(points, weights_of(*trial)) - elbo
                if gain > -_LEAST_GAIN:
                    break
            else:
                break
            quadratics, elbo = trial, elbo + gain
            if gain < _LEAST_GAIN:
                break
        return quadratics

    def _regress(
        self,
        conditional: Conditional,
        hyperparameters: np.ndarray,
        noise: np.ndarray,
        fallback: Quadratics,
    ) -> Quadratics:
        predictors = conditional.predictors(conditional.variables(noise)).T
        gradients = self._gradients(len(predictors)).on_host(hyperparameters, predictors)
        means = predictors.mean(0)
        deviations = predictors - means
        curvatures = -(deviations * gradients).sum(0) / (deviations**2).sum(0)
        # A negative curvature could leave the precision indefinite.
        curvatures = curvatures.clip(0)
        slopes = gradients.mean(0) + curvatures * means
        is_known = np.isfinite(slopes)
        return Quadratics(*np.where(is_known, [slopes, curvatures], fallback))


def _staged_gradients(density: FieldDensity, rows: int) -> Program:
    """The gradient of the likelihood, given the hyperparameters and some rows of predictors."""
    field, space = density.field, density.hyperparameters

    def gradients(x: jax.Array, predictors: jax.Array) -> jax.Array:
        gradient = jax.grad(field.other_log_density, 1)
        return jax.vmap(gradient, (None, 0))(space.split(x), predictors)

    return stage(gradients, np.zeros(space.dimension), np.zeros((rows, len(field.design))))


def is_log_concave(density: FieldDensity, hyperparameters: np.ndarray, centre: np.ndarray) -> bool:
    """Whether each row's log likelihood is concave in each predictor, on a grid about `centre`.

    If it is not, the field may have several modes. The quadratics would suit only one of them, and
    would draw the chains and the search for modes towards it.
    """
    field = density.field
    if field.is_exact:
        return True
    gradients = _staged_gradients(density, len(_OFFSETS))
    sizes = [field.program.size(slot) for slot in field.predictors]
    owners = np.repeat(np.arange(len(sizes)), sizes)
    for number in range(len(sizes)):
        predictors = centre + np.outer(_OFFSETS, owners == number)
        slopes = gradients.on_host(hyperparameters, predictors)[:, owners == number]
        if (np.diff(slopes, axis=0) > _ROUNDING * (_ROUNDING + np.abs(slopes[1:]))).any():
            return False
    return True


def normality_error(
    density: FieldDensity, quadratics: Quadratics, hyperparameters: np.ndarray, noise: np.ndarray
) -> float:
    """How far the model is from the field's approximation, once its likelihood is the quadratics.

    The log density should then fall from the mean by half the squared length of the coordinates,
    which are the columns of `noise`. The largest difference is returned. It shows any rounding that
    an ill-conditioned precision has magnified, and would show a precision that is wrong.
    """
    field, space = density.field, density.hyperparameters
    conditional = density.conditional(hyperparameters, field.precision.weights(*quadratics))
    noise = np.hstack([np.zeros((len(noise), 1)), noise])
    variables = conditional.variables(noise)
    sites = [conditional.sites(column[:, None]) for column in variables.T]
    points = np.array([density.point_at(hyperparameters, values) for values in sites])
    predictors = conditional.predictors(variables).T

    def exact_terms(point: jax.Array, predictors: jax.Array) -> jax.Array:
        given = space.split(hyperparameters)
        return density.model_density(point) - field.other_log_density(given, predictors)

    values = map_rows_on_host(exact_terms, points, predictors)
    values += predictors @ quadratics.slopes - predictors**2 @ quadratics.curvatures / 2
    values += (noise**2).sum(0) / 2 + conditional.spare_log_density(noise)
    return float(np.abs(values - values[0]).max())
