"""The default steppers: quasi-Newton initialisation, then stochastic Newton steps.

Only the gradients are compiled. The rest of each step is computed in NumPy.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from typing import Any

import jax
import numpy as np

from ppl.inference.core.density import Evaluator, value_and_gradient, with_gradient
from ppl.inference.core.gaussians import balanced_normals
from ppl.inference.svi.noise import Minibatches, Noise, Purpose, Rows, generator
from ppl.inference.svi.objectives.written import CurvedBound, Result
from ppl.inference.svi.run import Breakdown
from ppl.inference.svi.steppers.schedule import Scatter, Schedule, scatter_of
from ppl.numerics.bfgs import Ascent, Objective
from ppl.numerics.hessians import measure
from ppl.numerics.metrics import LowRankMetric

PARTICLES = 8  # the default number of draws per step
FIXED_DRAWS = 16  # the draws used for initialisation and for estimating the curvature
RATE = 0.4  # the learning rate; 1 would be a full Newton step
START_STEPS = 400
START_TOLERANCE = 1e-3
OVERFLOW = "The guide's parameters have overflowed: the posterior may be improper."


class Newton(ABC):
    """The base class of the steppers that precondition the gradient with the curvature.

    With minibatches, each step subtracts its batch's gradient at an `anchor` point and adds the
    full-data gradient there. This control variate removes most of the noise (SVRG; Johnson and
    Zhang, 2013).
    """

    most_steps = 50_000
    bounds_evidence = True
    has_network = is_deep = False
    cost = 1
    point: np.ndarray
    metric: LowRankMetric
    rate: float

    def __init__(self, minibatches: Minibatches, particles: int, seed: int) -> None:
        self.minibatches, self.particles, self.seed = minibatches, particles, seed
        # a point, and the full-data value and gradient there
        self.anchor: tuple[np.ndarray, np.ndarray] | None = None
        self._previous: np.ndarray | None = None
        self._sets_anchors = bool(minibatches) and not minibatches.are_of_a_window

    @abstractmethod
    def _step(self, step: int, rate: float) -> tuple[float, np.ndarray, Callable[[], str]]:
        """The ELBO, the next point, and a function that explains them if they are not finite."""

    @abstractmethod
    def anchor_here(self) -> tuple[np.ndarray, np.ndarray] | None: ...

    def schedule(self, steps: int | None) -> Schedule:
        if self._sets_anchors and self.anchor is None:  # a resumed run has its own
            self.anchor = self.anchor_here()
        return Schedule.starting(self.point, int(np.ceil(2 / self.rate)))

    def take(self, step: int, count: int, schedule: Schedule) -> np.ndarray:
        history = np.empty(count)
        for i in range(count):
            # Move the anchor at most once per epoch, so that it adds at most a batch's work per
            # step.
            is_due = (step + i + 1) % max(self.minibatches.steps_per_pass, 50) == 0
            if self.anchor and is_due and self._sets_anchors:
                self.anchor = self.anchor_here() or self.anchor
            history[i], point, explain = self._step(step + i, self.rate * schedule.rate)
            if not (np.isfinite(history[i]) and np.isfinite(point).all()):
                cause = explain()
                self.point = self.point if self._previous is None else self._previous
                raise Breakdown(step + i, cause, history[:i])
            self._previous, self.point = self.point, point
            schedule.total += point - schedule.origin
        return history

    def choose(self, average: np.ndarray) -> np.ndarray:
        return average

    def is_stalled(self, point: np.ndarray, history: np.ndarray) -> bool:
        """Never: a Newton step is a rescaled gradient, so it vanishes only at an optimum."""
        return False

    def _widened(self, sds: np.ndarray) -> np.ndarray:
        """Widen `sds` toward the posterior's, as a guide without correlations is too narrow."""
        return np.clip(self.metric.sd / 2, sds, 10 * sds)

    def _ascent(self, gradient: np.ndarray, rate: float, units: np.ndarray) -> np.ndarray:
        """A Newton step times `rate`, shortened so that no coordinate moves more than its unit."""
        change = rate * self.metric.covariance_times(gradient)
        return change / max(1.0, np.abs(change / units).max(initial=0))

    def state(self) -> dict[str, Any]:
        return {"point": self.point, "metric": vars(self.metric), "anchor": self.anchor}

    def restore(self, state: dict[str, Any]) -> None:
        self.point, self.anchor = state["point"], state["anchor"]
        self.metric = LowRankMetric(**state["metric"])


def _climb(objective: Objective, x: np.ndarray) -> Generator[None, None, np.ndarray | None]:
    """Maximise a deterministic objective by BFGS. Returns None if it is not finite at `x`."""
    ascent = Ascent(x, *objective(x), START_TOLERANCE)
    if ascent.value == -np.inf:
        return None
    while not ascent.finished and ascent.steps < START_STEPS:
        ascent.step(objective)
        yield None
    return ascent.x


def climb_far(objective: Objective, x: np.ndarray) -> Generator[None, None, np.ndarray | None]:
    """Maximise by BFGS, restarting in whitened coordinates while that promises a gain."""
    end = yield from _climb(objective, x)
    for _ in range(0 if end is None else 4):
        origin: Any = end
        metric = measure(lambda y: objective(y)[1], origin)
        gradient = objective(origin)[1]
        if gradient @ metric.covariance_times(gradient) < 1:
            break

        def whitened(
            white: np.ndarray, origin: Any = origin, metric: LowRankMetric = metric
        ) -> Any:
            value, gradient = objective(origin + metric.unwhiten(white))
            return value, metric.whiten_gradients(gradient)

        step = yield from _climb(whitened, np.zeros(len(x)))
        if step is None:
            break
        end = origin + metric.unwhiten(step)
    return end


class BoundNewton(Newton):
    """Newton steps on the free parameters of a bound, such as the params of a written guide."""

    def __init__(
        self, bound: CurvedBound, minibatches: Minibatches, particles: int, seed: int
    ) -> None:
        super().__init__(minibatches, particles, seed)
        self._begin(bound)

    def _begin(self, bound: CurvedBound) -> None:
        self.bound, self.bounds_evidence = bound, bound.bounds_evidence
        self.point = bound.layout.flatten(bound.start)
        self.metric = LowRankMetric.diagonal(np.ones(len(self.point)))
        self._evaluators: dict[bool, Evaluator] = {}
        shares = {name: self.minibatches.share(site.axes) for name, site in bound.latents.items()}
        self.rate = RATE * min([1.0, self.particles / PARTICLES, *shares.values()])
        # Draws made from JAX keys differ between a batch and the full data, so the control variate
        # cannot be used for them.
        self._anchors = all(shares[name] == 1 for name in bound.keyed)
        # A full covariance needs more pairs of fixed draws than it has rows, or the ELBO on those
        # draws is unbounded.
        shape = bound.noise_shape({})
        pairs = max(
            FIXED_DRAWS // 2, min(2 * shape.normals, int(np.sqrt(8 * len(self.point))), 128)
        )
        rng = generator(self.seed, Purpose.START)
        self._fixed = balanced_normals(rng, 2 * pairs, shape.normals), shape.draw(rng, 2 * pairs)[1]

    @property
    def evaluations(self) -> int:
        return sum(evaluator.evaluations for evaluator in self._evaluators.values())

    def _at(self, points: np.ndarray, noise: Noise, rows: Rows, looseness: float) -> np.ndarray:
        """For each draw, the ELBO's estimate and then its gradient."""
        bound, shared = self.bound, (rows, np.array([looseness]))
        each = np.broadcast_to(points, (len(noise[0]), bound.layout.size)), noise
        if bool(rows) not in self._evaluators:

            def evaluate(shared: Any, row: Any) -> Any:
                (rows, looseness), (point, noise) = shared, row
                return with_gradient(
                    lambda x: bound.elbo(bound.layout.unflatten(x), noise, rows, looseness[0]),
                    point,
                )

            example = jax.tree.map(lambda array: array[0], each)
            self._evaluators[bool(rows)] = Evaluator(evaluate, shared, example, FIXED_DRAWS + 1)
        return self._evaluators[bool(rows)](shared, each)

    def _on_fixed_draws(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        return value_and_gradient(self._at(point, self._fixed, {}, 1.0).mean(axis=0))

    def start(self) -> Iterator[None]:
        """Maximise the ELBO on fixed draws (Giordano, Ingram and Broderick, 2024)."""
        end = yield from climb_far(self._on_fixed_draws, self.point)
        if end is not None:
            self._previous, self.point = self.point, end
            self.refresh(end)

    def refresh(self, centre: np.ndarray) -> None:
        self.metric = measure(lambda x: self._on_fixed_draws(x)[1], centre, self.metric.scales)

    def anchor_here(self) -> tuple[np.ndarray, np.ndarray] | None:
        if not self._anchors:
            return None
        result = self._at(self.point, self.bound.noise_shape({}).zeros(1), {}, 0.0)[0]
        return (self.point, result) if np.isfinite(result).all() else None

    def _step(self, step: int, rate: float) -> tuple[float, np.ndarray, Callable[[], str]]:
        point, rows = self.point, self.minibatches.rows(step)
        shape = self.bound.noise_shape(rows)
        noise = shape.draw(generator(self.seed, Purpose.STEP, step), self.particles)
        results = self._at(point, noise, rows, 0.0)
        if self.anchor is not None:
            results += self.anchor[1] - self._at(self.anchor[0], shape.zeros(1), rows, 0.0)

        def explain() -> str:
            worst = np.argmin(np.isfinite(results).all(axis=1))
            draw = noise[0][worst], noise[1][worst]
            if cause := self.bound.fault(self.bound.layout.unflatten(point), draw, rows):
                return cause
            wrong = np.flatnonzero(~np.isfinite(results[worst, 1:]))
            return self.bound.blame_param(wrong[0]) if len(wrong) else OVERFLOW

        mean = results.mean(axis=0, dtype=float)
        return mean[0], point + self._ascent(mean[1:], rate, self.metric.scales), explain

    def measure(self, points: list[np.ndarray]) -> Scatter:
        return scatter_of((np.array(points) - points[0]) / self._widened(self.metric.scales))

    def estimates(self, point: np.ndarray, rng: np.random.Generator, count: int) -> np.ndarray:
        return self._at(point, self.bound.noise_shape({}).draw(rng, count), {}, 0.0)[:, 0]

    def result(self, point: np.ndarray) -> Result:
        return self.bound.result(self.bound.layout.unflatten(point), self.seed)
