"""The terms of a model that read a field through its predictors, and quadratics fitted to them."""

from typing import NamedTuple

import jax
import numpy as np

from ppl.runtime.batching import HostMap
from ppl.runtime.types import AnyArray
from ppl.structure.fields.field import Field
from ppl.tracing.unconstrained import Space

# Concavity is checked at these distances from a predictor, in its sds, and to this relative error.
_DISTANCES, _ROUNDING = np.append(0, np.geomspace(0.3, 1e5, 34)), 1e-3
_DEEP = (
    15  # Once a row has fallen this far, a probability may round to 0 or 1 at the next distance.
)
_BISECTIONS = 12
_SEPARATIONS = 7  # random halves of the predictors, which are moved to see what the others read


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

    def is_concave_in_each(
        self, hyperparameters: np.ndarray, centre: np.ndarray, sds: np.ndarray
    ) -> bool:
        """Whether each row is concave in each of its predictors, on a wide grid about `centre`.

        If not, as with Student-t noise, any run of rows may be either signal or outliers. The field
        then has modes that no few starts would find, and the quadratics would suit only one.
        """
        sizes = [self._field.program.size(slot) for slot in self._field.predictors]
        owners = np.repeat(np.arange(len(sizes)), sizes)
        for is_own in (owners == number for number in range(len(sizes))):
            for sign in (-1, 1):
                unit = sign * sds * is_own
                values, slopes = self.evaluate(hyperparameters, centre + np.outer(_DISTANCES, unit))
                if not _is_concave((slopes * unit)[:, is_own], np.isfinite(values)):
                    return False
        return True

    def is_separable(
        self,
        hyperparameters: np.ndarray,
        centre: np.ndarray,
        sds: np.ndarray,
        rng: np.random.Generator,
    ) -> bool:
        """Whether each row reads one entry of one predictor, so that concave rows give one mode.

        Terms that read two can be concave in each but not in both, as a product is.
        """
        if len(self._field.predictors) != 1:
            return self._field.is_exact
        # Rows that read each other's entries change their slopes when only the others move.
        is_moved = rng.random((_SEPARATIONS, len(centre))) < 0.5
        slopes = self.evaluate(hyperparameters, np.vstack([centre, centre + sds * is_moved]))[1]
        return bool((is_moved | np.isclose(slopes[1:], slopes[0], 1e-9, 0)).all())

    def row_maxima(
        self, hyperparameters: np.ndarray, centre: np.ndarray, sds: np.ndarray
    ) -> np.ndarray:
        """Where each row's likelihood is highest, uphill from `centre`, if anywhere."""
        uphill = sds * np.sign(self.evaluate(hyperparameters, centre[None])[1][0])
        slopes = self.evaluate(hyperparameters, centre + np.outer(_DISTANCES, uphill))[1]
        turn = (uphill * slopes <= 0).argmax(0)
        near, far = _DISTANCES[(turn - 1).clip(0)], _DISTANCES[turn]
        for _ in range(_BISECTIONS):
            middle = (near + far) / 2
            slopes = self.evaluate(hyperparameters, (centre + middle * uphill)[None])[1][0]
            near, far = np.where(uphill * slopes > 0, [middle, far], [near, middle])
        return centre + far * uphill


def _is_concave(slopes: np.ndarray, is_finite: np.ndarray) -> bool:
    """Whether each column of slopes falls along `_DISTANCES`.

    Far down, the slopes may be lost to rounding, so there they need only stay negative. They do not
    count at all where the likelihood overflows, as `is_finite` says for each distance.
    """
    slopes = np.where(np.isfinite(slopes), slopes, np.nan)
    inner, outer = slopes[:-1], slopes[1:]
    falls = np.nancumsum(-inner.clip(max=0) * np.diff(_DISTANCES)[:, None], 0)
    limits = np.where(falls > _DEEP, np.where(is_finite[1:, None], 0, np.inf), inner)
    return not (outer - limits > _ROUNDING * (_ROUNDING**2 + np.abs(outer))).any()
