"""Neural posterior estimation (Papamakarios and Murray, 2016), in one round from the prior."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
from scipy.special import chdtri

from ppl.errors import StructureError
from ppl.inference.accuracy.comparison import Moments, compare
from ppl.inference.accuracy.report import verdict_on
from ppl.inference.sbi.base import SimulationRun
from ppl.inference.sbi.regression import regress
from ppl.inference.sbi.simulations import BLOCKS, Batch, Simulations, concatenated
from ppl.results.posteriors.base import REFERENCE_DRAWS
from ppl.results.posteriors.estimator import Estimator, Weights, identity_weights, to_noise
from ppl.results.posteriors.scaling import EXTRAPOLATION_WARNING, Scaling, examples_of
from ppl.results.posteriors.simulated import Simulated
from ppl.runtime.compilation import jit
from ppl.runtime.types import AnyArray, PyTree
from ppl.tracing.problem import Problem

if TYPE_CHECKING:
    import optax

_MOST_LATENTS, _MOST_FEATURES = 200, 2000
_HELD_OUT, _MOST_HELD_OUT = 0.1, 5000
_BATCH, _UPDATES = 128, 50  # simulations in an update, and updates in a round
_RATE, _AVERAGING = 3e-3, 0.98
_PATIENCE, _HALVINGS = 4, 4  # stalled rounds that halve the rate, and halvings that end the run
_LEAST_GAIN = 2e-3  # nats
_MOST_ROUNDS = 2000
_COVERAGE = 0.9  # of the regions whose coverage is measured
_NEIGHBOURS = 200  # simulations on which the flow is tested near the observation


class _Training(NamedTuple):
    """What the updates change."""

    weights: Weights
    average: Weights  # the moving average of the weights, which the flow is scored with
    optimizer_state: "optax.OptState"


def _optimizer() -> "optax.GradientTransformation":
    import optax

    return optax.chain(optax.zero_nans(), optax.clip_by_global_norm(5.0), optax.adam(1.0))


@jit
def _train_round(state: _Training, batches: Sequence[jax.Array], rate: jax.Array) -> _Training:
    """Update the weights, their moving average and the optimizer's state on each minibatch."""

    def loss(weights: Weights, batch: Sequence[jax.Array]) -> jax.Array:
        return -jax.vmap(to_noise, (None, 0, 0))(weights, *batch)[1].mean()

    def update(state: _Training, batch: Sequence[jax.Array]) -> tuple[_Training, None]:
        weights, average, optimizer_state = state
        changes, optimizer_state = _optimizer().update(
            jax.grad(loss)(weights, batch), optimizer_state
        )
        weights = jax.tree.map(lambda x, change: x + rate * change, weights, changes)
        average = jax.tree.map(lambda a, x: x + _AVERAGING * (a - x), average, weights)
        return _Training(weights, average, optimizer_state), None

    return jax.lax.scan(update, state, batches)[0]


@jit
def _scores(weights: Weights, points: AnyArray, features: AnyArray) -> tuple[jax.Array, jax.Array]:
    """Return each simulation's log density under the flow, and the base noise that it maps to."""
    noise, log_density = jax.vmap(to_noise, (None, 0, 0))(weights, points, features)
    return log_density, noise


class NeuralEstimation(SimulationRun):
    """Simulates, then trains the flow until the held-out log density stops improving.

    `history` holds that log density after each round. It is empty until training has begun.
    """

    algorithm = "npe"
    _estimator: Estimator  # with the best weights so far
    _training: _Training

    def __init__(self, problem: Problem, total: int, seed: int) -> None:
        super().__init__(Simulations(problem, total, seed, ()))
        sizes = self.simulations.coordinates.dimension, self.simulations.present.sum()
        if sizes[0] > _MOST_LATENTS or sizes[1] > _MOST_FEATURES:
            raise StructureError(
                f"NPE takes up to {_MOST_LATENTS} latent and {_MOST_FEATURES:,} observed numbers, "
                f"but the model has {sizes[0]:,} and {sizes[1]:,}. Draw the latents that are of no "
                "interest inside the simulator, and observe summaries of the data."
            )
        self._batches: list[Batch] = []
        self._stalled = self._halvings = 0
        self._coverage = np.nan

    @property
    def step(self) -> int:
        return self.simulations.done + len(self.history)

    @property
    def total(self) -> int | None:
        return None if self.history else self.simulations.total

    @property
    def finished(self) -> bool:
        return self._halvings > _HALVINGS or len(self.history) >= _MOST_ROUNDS

    def status(self) -> str:
        return f"training: {max(self.history):.3f}" if self.history else "simulating"

    def advance(self, most: int) -> None:
        if self.simulations.blocks < BLOCKS:
            self._batches.append(self.simulations.run_block())
            return
        with jax.enable_x64(False):  # everything that the flow sees is standardised
            if not self.history:
                self._set_up()
            else:
                self._train()
            self._validate()

    def _set_up(self) -> None:
        """Standardise the simulations, and start the flow at a linear regression."""
        self.simulations.require_successes()
        self._batches = [concatenated(self._batches)]
        (points, data, _), discrete = self._batches[0], self.simulations.coordinates.discrete
        rng = np.random.default_rng([self.seed, 1])
        # Dequantise, so that discrete latents have a density.
        points = points + discrete * rng.uniform(-0.5, 0.5, points.shape)
        scalings = Scaling.of(data), Scaling.of(points)
        features, points = scalings[0].forward(data), scalings[1].forward(points)
        held = int(min(max(_HELD_OUT * len(data), 10), _MOST_HELD_OUT))
        # Leave discrete latents out of the regression, as the flow learns their steps most easily
        # if they stay in place.
        slopes, _ = regress(features[held:], points[held:] * ~discrete, np.ones(len(data) - held))
        residuals = points - features @ slopes[:-1] - slopes[-1]
        coupled = np.outer(~discrete, ~discrete) | np.eye(len(discrete), dtype=bool)
        covariance = coupled * (residuals.T @ residuals) / len(data)
        factor = np.linalg.cholesky(covariance + 1e-12 * np.eye(len(discrete)))
        rows = (
            np.linalg.solve(factor, residuals.T).T.astype(np.float32),
            features.astype(np.float32),
        )
        self._held_out, self._training_rows = [x[:held] for x in rows], [x[held:] for x in rows]
        weights = identity_weights(len(discrete), data.shape[1], rng)
        examples = examples_of(features)
        present = self.simulations.present
        self._estimator = Estimator(*scalings, slopes, factor, present, examples, weights)
        optimizer_state = jax.eval_shape(_optimizer().init, weights)
        self._training = _Training(
            weights,
            weights,
            jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), optimizer_state),
        )

    def _train(self) -> None:
        rng = np.random.default_rng([self.seed, 2, len(self.history)])
        picks = rng.integers(len(self._training_rows[0]), size=(_UPDATES, _BATCH))
        rate = np.float32(_RATE / 2**self._halvings)
        self._training = _train_round(self._training, [x[picks] for x in self._training_rows], rate)

    def _validate(self) -> None:
        """Score the held-out simulations, keep the best weights, and adapt the learning rate."""
        average = self._training.average
        densities, noise = map(np.asarray, _scores(average, *self._held_out))
        score = float(np.nan_to_num(densities.mean(dtype=float), nan=-np.inf))
        best = max(self.history, default=-np.inf)
        if score > best:
            self._estimator = self._estimator._replace(weights=jax.device_get(average))
            radius = chdtri(self.simulations.coordinates.dimension, 1 - _COVERAGE)
            self._coverage = float(((noise**2).sum(1) < radius).mean())
        self._stalled = 0 if score > best + _LEAST_GAIN else self._stalled + 1
        # More simulations take more rounds to go through.
        if self._stalled >= _PATIENCE * np.sqrt(max(len(self._training_rows[0]) / 10_000, 1)):
            self._stalled, self._halvings = 0, self._halvings + 1
        self.history.append(score)

    def posterior(self) -> Simulated | None:
        if not self.history:
            return None

        def reference() -> Mapping[str, np.ndarray]:
            return posterior.sample(4 * REFERENCE_DRAWS, self.seed)

        problem, observation = self.simulations.problem, self.simulations.observation
        posterior = Simulated(reference, observation, self._estimator, problem)
        return posterior

    def diagnostics(self) -> dict[str, float]:
        updates = _UPDATES * (len(self.history) - 1)
        return {"coverage": self._coverage, "gradient_evaluations": updates}

    def warning(self, has_density_check: bool) -> str | None:
        if self._estimator.is_extrapolating(self.simulations.observation):
            return EXTRAPOLATION_WARNING
        if has_density_check:
            return None
        error = np.sqrt(_COVERAGE * (1 - _COVERAGE) / len(self._held_out[0]))
        if not self._coverage > _COVERAGE - 0.05 - 3 * error:
            return (
                f"The flow is overconfident: its {_COVERAGE:.0%} regions hold the latents of "
                f"{self._coverage:.0%} of held-out simulations. Use more simulations, or fewer "
                "and better summaries of the data."
            )
        if self._halvings <= _HALVINGS:
            return f"The flow was still improving after {_MOST_ROUNDS:,} rounds of training."
        return self._miscalibration(self._held_out) or self._miscalibration(self._training_rows)

    def _miscalibration(self, rows: list[np.ndarray]) -> str | None:
        """Test the flow's calibration on the simulations that are nearest to the observation.

        A correct flow maps their latents to standard normal noise (Zhao, Dalmasso, Izbicki and Lee,
        2021). Held-out rows reveal overfitting, while the more numerous training rows lie nearer to
        the observation.
        """
        estimator, count = self._estimator, min(_NEIGHBOURS, len(self._held_out[0]))
        offsets = rows[1] - estimator.features(self.simulations.observation)
        nearest = np.argsort(np.linalg.norm(offsets, axis=1))[:count]
        with jax.enable_x64(False):
            noise = np.asarray(_scores(estimator.weights, *(x[nearest] for x in rows))[1], float)
        zeros, ones = np.zeros(noise.shape[1]), np.ones(noise.shape[1])
        found = Moments(
            noise.mean(0), noise.std(0), noise.std(0) / count**0.5, ones / (2 * count) ** 0.5
        )
        errors = compare(Moments.exact(zeros, ones), found)
        problem = verdict_on(
            errors,
            self.simulations.coordinates.slices.values(),
            self.simulations.label,
            faulty=errors.far_off | errors.likely_wrong,
        ).failure
        return problem and (
            f"On the simulations that are most like the observation, {problem} Use more "
            "simulations, narrower priors, or fewer and better summaries of the data."
        )

    def state(self) -> PyTree:
        trained = [self._estimator.weights, jax.tree.leaves(self._training)] if self.history else []
        return super().state() | {
            "batches": [batch._asdict() for batch in self._batches],
            "trained": jax.device_get(trained),
            "rest": [self._stalled, self._halvings, self._coverage],
        }

    def restore(self, state: PyTree) -> None:
        super().restore(state)
        self._batches = [Batch(**batch) for batch in state["batches"]]
        self._stalled, self._halvings, self._coverage = state["rest"]
        if self.history:
            with jax.enable_x64(False):
                self._set_up()
            best_weights, leaves = state["trained"]
            self._estimator = self._estimator._replace(weights=best_weights)
            self._training = jax.tree.unflatten(jax.tree.structure(self._training), leaves)
