"""What a run needs of a rewritten density: its tuning, its starts, and the way back from it."""

import abc
import functools
from collections.abc import Collection

import jax
import numpy as np

from ppl.inference.core.starts import Starts
from ppl.inference.core.target import Target
from ppl.inference.mcmc.compiled import Sampler
from ppl.inference.mode_search.copies import LabelCopies
from ppl.numerics.evaluation import Evaluate, Objective
from ppl.runtime.program import Program, stage
from ppl.structure.rewrites import skew
from ppl.tracing.problem import Values

# Where the density of a log scale is measured, relative to its mode.
_OFFSETS = np.array([-9, -4, -2.5, -1.5, -1, -0.6, -0.3, 0, 0.2, 0.4, 0.7, 1, 1.5, 2, 3, 5])


class RewrittenTarget(abc.ABC):
    """A `Target` in other coordinates, with the same posterior.

    Attributes:
        plain: The target in the model's own coordinates.
        tuning: The arrays that adjust the coordinates. Any values give the right posterior.
        descriptions: A line for each rewrite.
        recentred: The sites whose funnels the coordinates remove.
        fallback: The target to sample instead, if tuning shows that this one is not accurate.
    """

    descriptions: tuple[str, ...]
    recentred: Collection[str]
    fallback: "Target | RewrittenTarget | None" = None

    def __init__(self, plain: Target, dimension: int, tuning: Values) -> None:
        self.plain, self.problem = plain, plain.problem
        self.dimension, self.tuning = dimension, tuning

    @abc.abstractmethod
    def log_density(self, x: jax.Array, tuning: Values) -> jax.Array: ...

    @abc.abstractmethod
    def restore(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Convert rows to the model's own coordinates, and draw what was integrated out."""

    @abc.abstractmethod
    def starts(self, init: Values | None) -> "RewrittenStarts": ...

    @property
    def program(self) -> Program:
        """The log density and its gradient, under the current tuning."""
        return self._staged.with_last(self.tuning)

    @functools.cached_property
    def _staged(self) -> Program:
        return stage(jax.value_and_grad(self.log_density), np.zeros(self.dimension), self.tuning)

    def use_tuning(self, tuning: Values, sampler: Sampler) -> None:
        self.tuning = dict(tuning)
        sampler.use(self.program)

    def draws(self, points: np.ndarray, params: Values | None, seed: int) -> dict[str, np.ndarray]:
        points = self.restore(points, np.random.default_rng([seed, 1, 1]))
        return self.plain.draws(points, params, seed)


class RewrittenStarts(abc.ABC):
    """The plain target's starts, in the coordinates of a rewritten one."""

    def __init__(self, plain: Target, init: Values | None, slices: dict[str, slice]) -> None:
        self.plain, self.problem, self.slices = Starts(plain, init), plain.problem, slices
        self.init = self.plain.init
        self.is_copy = LabelCopies(plain, to_target=self._in_plain)

    @abc.abstractmethod
    def tune(self, sampler: Sampler, rng: np.random.Generator) -> bool:
        """Tune the target to the posterior near a mode. Return whether it is accurate there."""

    @abc.abstractmethod
    def disperse(self, count: int, rng: np.random.Generator, tied: bool) -> np.ndarray: ...

    @abc.abstractmethod
    def _convert(self, point: np.ndarray) -> np.ndarray:
        """Convert a start to the new coordinates."""

    @abc.abstractmethod
    def _in_plain(self, x: np.ndarray) -> np.ndarray:
        """The plain target's coordinates, with what was integrated out at its conditional mean."""

    def draw(
        self, objective: Objective, rng: np.random.Generator
    ) -> tuple[np.ndarray, float, np.ndarray]:
        point, value, gradient = self.plain.draw(lambda point: objective(self._convert(point)), rng)
        return self._convert(point), value, gradient


def measure_skew(evaluate: Evaluate, mode: np.ndarray, coordinate: int) -> np.ndarray:
    """Fit a transform that removes the skew of one log scale, unless its left tail is short."""
    points = np.tile(mode, (len(_OFFSETS), 1))
    points[:, coordinate] += _OFFSETS
    values = np.maximum(evaluate(points)[0], -1e30)
    if values[_OFFSETS == -1] < values[_OFFSETS == 0] - 8:
        return skew.no_skew(())
    return skew.fit_skew(points[:, coordinate], values)
