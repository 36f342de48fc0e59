"""Neural posterior estimation (Papamakarios and Murray, 2016), in one round from the prior."""

from typing import Any

import jax
import numpy as np
from scipy.special import chdtri

from ppl.errors import StructureError
from ppl.inference.accuracy.comparison import Moments, compare
from ppl.inference.accuracy.report import describe
from ppl.inference.sbi.regression import regress
from ppl.inference.sbi.simulations import BLOCKS, Batch, Simulations, joined
from ppl.results.posteriors.estimator import Estimator, Weights, identity_weights, to_noise
from ppl.results.posteriors.kinds import REFERENCE_DRAWS
from ppl.results.posteriors.scaling import UNLIKE, Scaling, examples_of
from ppl.results.posteriors.simulated import Simulated
from ppl.runtime.compilation import jit
from ppl.tracing.problem import Problem

_MOST_LATENTS, _MOST_FEATURES = 200, 2000
_HELD_OUT, _MOST_HELD_OUT = 0.1, 5000
_BATCH, _UPDATES = 128, 50  # simulations in an update, and updates in a round
_RATE, _AVERAGING = 3e-3, 0.98
_PATIENCE, _HALVINGS = 4, 4  # stalled rounds that halve the rate, and halvings that end the run
_LEAST_GAIN = 2e-3  # nats
_MOST_ROUNDS = 2000
_LEVEL = 0.9  # of the regions whose coverage is measured
_NEIGHBOURS = 200  # simulations on which the flow is tested near the observation


def _optimiser() -> Any:
    import optax

    return optax.chain(optax.zero_nans(), optax.clip_by_global_norm(5.0), optax.adam(1.0))


@jit
def _round(state: Any, batches: Any, rate: Any) -> Any:
    """Update the weights, their moving average and the optimiser's memory on each minibatch."""

    def loss(weights: Weights, batch: Any) -> Any:
        return -jax.vmap(to_noise, (None, 0, 0))(weights, *batch)[1].mean()

    def update(state: Any, batch: Any) -> tuple[Any, None]:
        weights, average, memory = state
        changes, memory = _optimiser().update(jax.grad(loss)(weights, batch), memory)
        weights = jax.tree.map(lambda x, change: x + rate * change, weights, changes)
        average = jax.tree.map(lambda a, x: x + _AVERAGING * (a - x), average, weights)
        return (weights, average, memory), None

    return jax.lax.scan(update, state, batches)[0]


@jit
def _scores(weights: Weights, points: Any, features: Any) -> tuple[Any, Any]:
    """Return each simulation's log density under the flow, and the base noise that it maps to."""
    noise, log_density = jax.vmap(to_noise, (None, 0, 0))(weights, points, features)
    return log_density, noise


class NeuralEstimation:
    """Simulates, then trains the flow until the held-out log density stops improving."""

    def __init__(self, problem: Problem, total: int, seed: int) -> None:
        self.simulations, self.seed = Simulations(problem, total, seed, ()), seed
        sizes = self.simulations.coordinates.dimension, self.simulations.present.sum()
        if sizes[0] > _MOST_LATENTS or sizes[1] > _MOST_FEATURES:
            raise StructureError(
                f"NPE takes up to {_MOST_LATENTS} latent and {_MOST_FEATURES:,} observed numbers, "
                f"but the model has {sizes[0]:,} and {sizes[1]:,}. Draw the latents that are of no "
                "interest inside the simulator, and observe summaries of the data."
            )
        self._batches: list[Batch] = []
        self._estimator: Any = None  # with the best weights so far
        self._training: Any = None
        self.history: list[float] = []  # the held-out log density after each round
        self._stalled = self._halvings = 0
        self._coverage = np.nan

    @property
    def step(self) -> int:
        return self.simulations.done + len(self.history)

    @property
    def total(self) -> int | None:
        return self.simulations.total if self._estimator is None else None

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
            if self._estimator is None:
                self._set_up()
            else:
                self._train()
            self._judge()

    def _set_up(self) -> None:
        self.simulations.require_successes()
        self._batches = [joined(self._batches)]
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
        self._held, self._rows = [x[:held] for x in rows], [x[held:] for x in rows]
        weights = identity_weights(len(discrete), data.shape[1], rng)
        examples = examples_of(features)
        present = self.simulations.present
        self._estimator = Estimator(*scalings, slopes, factor, present, examples, weights)
        memory = jax.eval_shape(_optimiser().init, weights)
        self._training = (
            weights,
            weights,
            jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), memory),
        )

    def _train(self) -> None:
        rng = np.random.default_rng([self.seed, 2, len(self.history)])
        picks = rng.integers(len(self._rows[0]), size=(_UPDATES, _BATCH))
        rate = np.float32(_RATE / 2**self._halvings)
        self._training = _round(self._training, [x[picks] for x in self._rows], rate)

    def _judge(self) -> None:
        average = self._training[1]
        densities, noise = map(np.asarray, _scores(average, *self._held))
        score = float(np.nan_to_num(densities.mean(dtype=float), nan=-np.inf))
        best = max(self.history, default=-np.inf)
        if score > best:
            self._estimator = self._estimator._replace(weights=jax.device_get(average))
            radius = chdtri(self.simulations.coordinates.dimension, 1 - _LEVEL)
            self._coverage = float(((noise**2).sum(1) < radius).mean())
        self._stalled = 0 if score > best + _LEAST_GAIN else self._stalled + 1
        # More simulations take more rounds to go through.
        if self._stalled >= _PATIENCE * np.sqrt(max(len(self._rows[0]) / 10_000, 1)):
            self._stalled, self._halvings = 0, self._halvings + 1
        self.history.append(score)

    def posterior(self) -> Simulated | None:
        if self._estimator is None:
            return None

        def reference() -> Any:
            return posterior.sample(4 * REFERENCE_DRAWS, self.seed)

        problem, observation = self.simulations.problem, self.simulations.observation
        posterior = Simulated(reference, observation, self._estimator, problem)
        return posterior

    def diagnostics(self) -> dict[str, Any]:
        updates = _UPDATES * (len(self.history) - 1)
        return {"coverage": self._coverage, "gradient_evaluations": updates}

    def flaw(self, has_passed_check: bool) -> str | None:
        """Why the result should not be trusted, if there is a reason.

        A fit that `has_passed_check` against a density needs no other sign of its accuracy.
        """
        if self._estimator.is_extrapolating(self.simulations.observation):
            return UNLIKE
        if has_passed_check:
            return None
        error = np.sqrt(_LEVEL * (1 - _LEVEL) / len(self._held[0]))
        if not self._coverage > _LEVEL - 0.05 - 3 * error:
            return (
                f"The flow is overconfident: its {_LEVEL:.0%} regions hold the latents of "
                f"{self._coverage:.0%} of held-out simulations. Use more simulations, or fewer "
                "and better summaries of the data."
            )
        if self._halvings <= _HALVINGS:
            return f"The flow was still improving after {_MOST_ROUNDS:,} rounds of training."
        return self._miscalibration(self._held) or self._miscalibration(self._rows)

    def _miscalibration(self, rows: list[np.ndarray]) -> str | None:
        """Test the flow's calibration on the simulations that are nearest to the observation.

        A correct flow maps their latents to standard normal noise (Zhao, Dalmasso, Izbicki and Lee,
        2021). Held-out rows reveal overfitting, while the more numerous training rows lie nearer to
        the observation.
        """
        estimator, count = self._estimator, min(_NEIGHBOURS, len(self._held[0]))
        offsets = rows[1] - estimator.features(self.simulations.observation)
        nearest = np.argsort(np.linalg.norm(offsets, axis=1))[:count]
        with jax.enable_x64(False):
            noise = np.asarray(_scores(estimator.weights, *(x[nearest] for x in rows))[1], float)
        zeros, ones = np.zeros(noise.shape[1]), np.ones(noise.shape[1])
        found = Moments(
            noise.mean(0), noise.std(0), noise.std(0) / count**0.5, ones / (2 * count) ** 0.5
        )
        errors = compare(Moments.exact(zeros, ones), found)
        if not (faulty := errors.far_off | errors.likely_wrong).any():
            return None
        spans = [x for x in self.simulations.coordinates.slices.values() if faulty[:, x].any()]
        return (
            "On the simulations that are most like the observation, "
            f"{describe(errors, faulty, spans, self.simulations.label)} Use more simulations, "
            "narrower priors, or fewer and better summaries of the data."
        )

    def state(self) -> dict[str, Any]:
        trained = self._estimator and [self._estimator.weights, jax.tree.leaves(self._training)]
        return {
            "batches": [batch._asdict() for batch in self._batches],
            "trained": jax.device_get(trained),
            "rest": [self.history, self._stalled, self._halvings, self._coverage],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._batches = [Batch(**batch) for batch in state["batches"]]
        self.history, self._stalled, self._halvings, self._coverage = state["rest"]
        if state["trained"]:
            with jax.enable_x64(False):
                self._set_up()
            self._estimator = self._estimator._replace(weights=state["trained"][0])
            self._training = jax.tree.unflatten(
                jax.tree.structure(self._training), state["trained"][1]
            )
