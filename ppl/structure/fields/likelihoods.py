"""The terms of a model that read a field through its predictors, and quadratics fitted to them."""

from typing import NamedTuple

import jax
import numpy as np

from ppl.runtime.batching import HostMap
from ppl.runtime.types import AnyArray
from ppl.structure.fields.field import Field
from ppl.tracing.unconstrained import Space

# Concavity is checked at these distances from a predictor, and to this relative error.
_DISTANCES = np.geomspace(0.1, 1000, 12)
_OFFSETS, _ROUNDING = np.concatenate([-_DISTANCES[::-1], [0], _DISTANCES]), 1e-3
_SEARCHED = np.geomspace(1e-4, 1e5, 100)  # distances, for the maximum of a row


class Quadratics(NamedTuple):
    """The function `slope * η - curvature * η² / 2` for each entry η of the predictors."""

    slopes: np.ndarray
    curvatures: np.ndarray

    @classmethod
    def around(cls, centres: np.ndarray) -> "Quadratics":
        """Quadratics that keep each predictor within about 1 of its centre."""
        return cls(centres, np.ones(len(centres)))

    def towards(self, other: "Quadratics", share: float) -> "Quadratics":
        return Quadratics(*(a + share * (b - a) for a, b in zip(self, other, strict=True)))

    def at(self, predictors: np.ndarray) -> np.ndarray:
        """The sum of the quadratics, for each row of predictors."""
        return predictors @ self.slopes - predictors**2 @ self.curvatures / 2


class Likelihood:
    """The terms that are not quadratic in the field, evaluated in NumPy.

    In every method, `hyperparameters` is one vector, or has a row for each row of the other array.
    """

    def __init__(self, field: Field, space: Space) -> None:
        self._field, design = field, field.design
        # The variables come in the order of elimination, after one that is always 1.
        self._variables = np.append(0, 1 + field.precision.plan.positions)[design.variables]
        distinct, self._coefficients = np.unique(design.coefficients, return_inverse=True)

        def coefficients(x: jax.Array) -> AnyArray:
            return field.coefficients.evaluate(distinct, field.factors(space.split(x)))

        def log_density(predictors: jax.Array, x: jax.Array) -> jax.Array:
            return field.other_log_density(space.split(x), predictors)

        self._coefficients_at = HostMap(coefficients)
        self._with_gradients = HostMap(jax.value_and_grad(log_density))

    def predictors(self, hyperparameters: np.ndarray, variables: np.ndarray) -> np.ndarray:
        """The predictors, given each row of variables."""
        if self._field.is_exact:
            return variables[:, :0]
        padded = np.hstack([np.ones((len(variables), 1)), variables])
        values = self._coefficients_at(hyperparameters)
        columns = values[:, self._coefficients] * padded[:, self._variables]
        return (self._field.design.numbers @ columns.T).T

    def evaluate(
        self, hyperparameters: np.ndarray, predictors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The sum of the terms, and its gradient with respect to the predictors."""
        if self._field.is_exact:
            return np.zeros(len(predictors)), predictors
        shape = len(predictors), hyperparameters.shape[-1]
        return self._with_gradients(predictors, np.broadcast_to(hyperparameters, shape))

    def regress(
        self, hyperparameters: np.ndarray, predictors: np.ndarray, fallback: Quadratics
    ) -> Quadratics:
        """Regress each predictor's gradient on its value, over some draws.

        For draws of the approximation this is a natural-gradient step on its ELBO (Khan & Lin,
        2017; Salimans & Knowles, 2013). Such averages fit a skewed likelihood far better than the
        derivatives at the mode do, and they need no second derivative.
        """
        gradients, means = self.evaluate(hyperparameters, predictors)[1], predictors.mean(0)
        deviations = predictors - means
        curvatures = -(deviations * gradients).sum(0) / (deviations**2).sum(0)
        # A negative curvature could leave the precision indefinite.
        curvatures = curvatures.clip(0)
        slopes = gradients.mean(0) + curvatures * means
        return Quadratics(*np.where(np.isfinite(slopes), [slopes, curvatures], fallback))

    def is_log_concave(
        self, hyperparameters: np.ndarray, centre: np.ndarray, rng: np.random.Generator
    ) -> bool:
        """Whether each row is concave in a predictor of its own, on a wide grid about `centre`.

        If not, the field may have several modes, of which the quadratics would suit only one. Terms
        that read two predictors can be concave in each but not in both, as a product is.
        """
        if len(self._field.predictors) != 1:
            return self._field.is_exact
        # Rows that read each other's entries fail along a direction of random signs.
        signs = rng.choice([-1, 1], len(centre))
        slopes = signs * self.evaluate(hyperparameters, centre + np.outer(_OFFSETS, signs))[1]
        return not (np.diff(slopes, axis=0) > _ROUNDING * (_ROUNDING + np.abs(slopes[1:]))).any()

    def row_maxima(self, hyperparameters: np.ndarray, centre: np.ndarray) -> np.ndarray:
        """Roughly where each row's likelihood is highest, uphill from `centre`, if anywhere."""
        uphill = np.sign(self.evaluate(hyperparameters, centre[None])[1][0])
        distances = np.zeros(len(centre))
        for some in np.split(_SEARCHED, len(_SEARCHED) // len(_OFFSETS)):
            slopes = self.evaluate(hyperparameters, centre + np.outer(some, uphill))[1]
            has_turned = uphill * slopes <= 0
            is_new = (distances == 0) & has_turned.any(0)
            distances[is_new] = some[has_turned.argmax(0)[is_new]]
        return centre + distances * uphill
