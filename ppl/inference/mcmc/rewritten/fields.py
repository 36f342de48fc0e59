"""Sampling a model with its latent Gaussian field integrated out, or standardised."""

import functools

import jax
import numpy as np

from ppl.errors import InferenceError, listed
from ppl.inference.core.target import Target
from ppl.inference.mcmc.compiled import Sampler
from ppl.inference.mcmc.rewritten.base import RewrittenStarts, RewrittenTarget, measure_skew
from ppl.numerics.backend import namespace
from ppl.numerics.bfgs import BFGSState
from ppl.runtime.batching import map_rows
from ppl.runtime.program import Program, stage
from ppl.runtime.types import AnyArray
from ppl.structure.fields.density import FieldDensity
from ppl.structure.fields.field import Field
from ppl.structure.fields.likelihoods import (
    QuadraticFitter,
    Quadratics,
    is_log_concave,
    normality_error,
)
from ppl.structure.rewrites import skew
from ppl.tracing.problem import Values

# Each round fits the quadratics, and then maximises over the hyperparameters.
_MOST_ROUNDS, _FITTING_STEPS, _MAXIMIZING_STEPS = 6, 6, 20
_TOLERANCE, _LEAST_GAIN = 0.01, 0.2  # in the log density: within a round, and for another round
_FEW_PAIRS, _MANY_PAIRS = 4, 32  # of antithetic draws, for the rounds and for the last fit
_MOST_ENTRIES = 2**21  # of the predictors, over all the draws of the last fit
# The posterior reaches along each hyperparameter until its log density has fallen by this much.
_FALL, _DISTANCES = 7.0, np.geomspace(0.01, 100, 32)
_MOST_ERROR, _MOST_ERROR_IN_TAILS = 0.02, 0.2  # in the log density


class FieldTarget(RewrittenTarget):
    """A `FieldDensity`, with the skew removed from the scales among its hyperparameters."""

    def __init__(self, plain: Target, field: Field, fallback: Target | RewrittenTarget) -> None:
        self.density = density = FieldDensity(field, plain.space, plain.log_density)
        self.fallback, self.recentred = fallback, tuple(field.shapes)
        how = "integrated out, and drawn afterwards" if field.is_exact else "standardised"
        self.descriptions = (f"{listed(self.recentred)}: a latent Gaussian field, {how}",)
        tuning = {
            "weights": field.precision.weights(*Quadratics.standard(len(field.design))),
            "skew": skew.no_skew((density.hyperparameters.dimension,)),
        }
        super().__init__(plain, density.dimension, tuning)

    def log_density(self, x: jax.Array, tuning: Values) -> jax.Array:
        x, log_jacobian = _with_skew(x, tuning["skew"])
        return self.density.log_density(x, tuning["weights"]) + log_jacobian

    def restore(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        noise = rng.standard_normal((len(points), self.density.noise_size))
        return map_rows(self._restore.with_last(self.tuning), points, noise)

    @functools.cached_property
    def _restore(self) -> Program:
        def restore(x: jax.Array, noise: jax.Array, tuning: Values) -> jax.Array:
            return self.density.restore(_with_skew(x, tuning["skew"])[0], noise, tuning["weights"])

        examples = np.zeros(self.dimension), np.zeros(self.density.noise_size)
        return stage(restore, *examples, self.tuning)

    def may_have_one_mode(self) -> bool:
        """A first check that the likelihood is log-concave, before anything is compiled."""
        origin = np.zeros(self.density.hyperparameters.dimension)
        return is_log_concave(self.density, origin, np.zeros(len(self.density.field.design)))

    def starts(self, init: Values | None) -> "FieldStarts":
        return FieldStarts(self, init)


def _with_skew(x: AnyArray, skews: AnyArray) -> tuple[jax.Array, jax.Array]:
    """Apply the skews to the hyperparameters, which come first. Also return the log Jacobian."""
    xp, count = namespace(x), skews.shape[1]
    hyperparameters, derivatives = skew.apply_skew(x[:count], skews)
    return xp.concatenate([hyperparameters, x[count:]]), xp.log(derivatives).sum()


class FieldStarts(RewrittenStarts):
    """The starts of a `FieldTarget`, and its tuning."""

    def __init__(self, target: FieldTarget, init: Values | None) -> None:
        self._target, self._density, self._field = target, target.density, target.density.field
        self._space = space = target.density.hyperparameters
        slices = dict(space.slices)
        if not self._field.is_exact:  # Messages name the field after its largest site.
            largest = max(self._field.shapes, key=lambda name: target.problem.sites[name].size)
            slices[largest] = slice(space.dimension, target.dimension)
        super().__init__(target.plain, init, slices)

    def disperse(self, count: int, rng: np.random.Generator, tied: bool) -> np.ndarray:
        """Disperse the hyperparameters, with the field at its approximate mean given each."""
        points, slices = self.plain.disperse(count, rng, tied), self._density.original.slices
        own = np.hstack([points[:, slices[name]] for name in self._space.shapes])
        return self._at_mean(skew.invert_skew(own, self._target.tuning["skew"]))

    def _at_mean(self, hyperparameters: np.ndarray) -> np.ndarray:
        rest = self._target.dimension - self._space.dimension
        return np.concatenate([hyperparameters, np.zeros((*hyperparameters.shape[:-1], rest))], -1)

    def _convert(self, point: np.ndarray) -> np.ndarray:
        tuning, count = self._target.tuning, self._space.dimension
        x = self._density.convert(point, tuning["weights"])
        return np.append(skew.invert_skew(x[:count], tuning["skew"]), x[count:])

    def _in_plain(self, x: np.ndarray) -> np.ndarray:
        tuning = self._target.tuning
        x = np.asarray(_with_skew(x, tuning["skew"])[0])
        conditional = self._density.conditional(x, tuning["weights"])
        coordinates = np.append(x[self._space.dimension :], np.zeros(self._density.noise_size))
        sites = conditional.sites(conditional.variables(coordinates[:, None]))
        return self._density.point_at(x, sites)

    def tune(self, sampler: Sampler, rng: np.random.Generator) -> bool:
        try:
            start = self.draw(sampler.evaluate, rng)[0][: self._space.dimension]
        except InferenceError:
            return False  # The ordinary target will find a start, or say why there is none.
        mode, quadratics = self._find_mode(start, sampler, rng)
        if not self._is_accurate(mode, quadratics, sampler, rng):
            return False
        skews = skew.no_skew(mode.shape)
        for name, part in self._space.slices.items():
            if self.problem.sites[name].bounds == (0, np.inf):
                for entry in range(part.start, part.stop):
                    skews[:, entry] = measure_skew(sampler.evaluate_all, self._at_mean(mode), entry)
        self._target.use_tuning({**self._target.tuning, "skew": skews}, sampler)
        return True

    def _is_accurate(
        self, mode: np.ndarray, quadratics: Quadratics, sampler: Sampler, rng: np.random.Generator
    ) -> bool:
        """Whether the coordinates serve wherever the hyperparameters have posterior mass.

        A very small scale makes the precision ill-conditioned, and a zero one makes it undefined.
        """
        density, noise = self._density, self._antithetic(_FEW_PAIRS, rng)
        if not normality_error(density, quadratics, mode, noise) < _MOST_ERROR:
            return False
        for direction in (-1, 1):
            tail = self._tail(mode, direction, sampler)
            if tail is None:
                return False
            if not normality_error(density, quadratics, tail, noise) < _MOST_ERROR_IN_TAILS:
                return False
        conditional = density.conditional(mode, self._target.tuning["weights"])
        mean = conditional.predictors(conditional.variables(np.zeros((self._field.size, 1))))
        return is_log_concave(density, mode, mean[:, 0])

    def _tail(self, mode: np.ndarray, direction: int, sampler: Sampler) -> np.ndarray | None:
        """How far each hyperparameter reaches one way, or None if the density fails sooner."""
        floor, tail = sampler.evaluate(self._at_mean(mode))[0] - _FALL, mode.copy()
        for entry in range(len(mode)):
            moved = mode.copy()
            for distance in _DISTANCES:
                moved[entry] = mode[entry] + direction * distance
                value = sampler.evaluate(self._at_mean(moved))[0]
                if not np.isfinite(value):
                    return None
                if value < floor:
                    break
                tail[entry] = moved[entry]
        return tail

    def _find_mode(
        self, hyperparameters: np.ndarray, sampler: Sampler, rng: np.random.Generator
    ) -> tuple[np.ndarray, Quadratics]:
        """The approximate mode of the hyperparameters, and the quadratics that suit it."""
        target, field = self._target, self._field

        def marginal(x: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = sampler.evaluate(self._at_mean(x))
            return value, gradient[: len(x)]

        def mean_density(points: np.ndarray, weights: np.ndarray) -> float:
            target.use_tuning({**target.tuning, "weights": weights}, sampler)
            return sampler.evaluate_all(points)[0].mean()

        def refit(quadratics: Quadratics, noise: np.ndarray) -> Quadratics:
            if not field.is_exact:
                quadratics = fitter.improve(quadratics, hyperparameters, noise, _FITTING_STEPS)
                weights = field.precision.weights(*quadratics)
                target.use_tuning({**target.tuning, "weights": weights}, sampler)
            return quadratics

        fitter = QuadraticFitter(self._density, mean_density)
        noise = self._antithetic(_FEW_PAIRS, rng)
        quadratics = Quadratics.standard(len(field.design))
        for _ in range(_MOST_ROUNDS):
            quadratics = refit(quadratics, noise)
            value, gradient = marginal(hyperparameters)
            optimizer = BFGSState(hyperparameters, value, gradient, tolerance=_TOLERANCE)
            hyperparameters = optimizer.run(marginal, _MAXIMIZING_STEPS).x
            if not optimizer.value - value > _LEAST_GAIN:
                break
        pairs = np.clip(_MOST_ENTRIES // (2 * len(field.design) + 1), _FEW_PAIRS, _MANY_PAIRS)
        return hyperparameters, refit(quadratics, self._antithetic(pairs, rng))

    def _antithetic(self, pairs: int, rng: np.random.Generator) -> np.ndarray:
        half = rng.standard_normal((self._field.size, pairs))
        return np.hstack([half, -half])
