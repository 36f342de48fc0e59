"""Fitting `guides.Flow` (Rezende and Mohamed, 2015).

The flow bends standard normal noise, and a normal guide then moves and scales the result. The
flow starts as the identity, and the normal where `FullRank` would, so the model's units do not
matter.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.lax import stop_gradient

from ppl.inference.accuracy.candidates import Candidate, Gradients, misplaced_mass_of
from ppl.inference.covariances import Dense, Diagonal, frozen
from ppl.inference.curvature import Metric
from ppl.inference.density import Density
from ppl.inference.gaussians import image_posterior, paired_normals
from ppl.inference.parameters import Layout
from ppl.inference.svi.bounds import NormalBound, Result
from ppl.inference.svi.couplings import Layers, Weights, layers_of
from ppl.inference.svi.descent import NormalDescent
from ppl.inference.svi.natural import NormalStepper
from ppl.inference.svi.newton import PARTICLES
from ppl.inference.svi.noise import Minibatches, Noise, Purpose, Rows, generator
from ppl.inference.svi.objectives import IWAE
from ppl.inference.svi.schedule import Measure, Schedule
from ppl.inference.verdict import judge, normals
from ppl.runtime.compilation import jit
from ppl.runtime.precision import float_type

_PARTICLES = 32  # unless the user says
_MOST_DENSE = 256  # coordinates; with more, the normal is diagonal
_RATE, _LONGEST_GRADIENT = 4e-3, 10.0
_WINDOW, _FEWEST_WINDOWS = 250, 12  # steps; and windows in a run of a given length
_LEAST_GAIN = 2e-3  # nats, from one window to the next
_LAST_RATE = 2.0**-4  # as a share of the first
_CHUNK = 512


def _bend(layers: Layers, weights: Weights, noise: Any) -> Any:
    return jax.vmap(layers.from_noise, (None, 0))(weights, noise)


_compiled_bend = jit(_bend, static_argnums=0)


class FlowBound(NormalBound):
    """The params, too, are unitless shifts from a first guess, as they share the flow's steps."""

    def __init__(
        self, density: Density, point: np.ndarray, covariance: Any, metric: Metric, seed: int
    ) -> None:
        super().__init__(density, point, covariance, metric)
        self.layers, self._origin = layers_of(density.latent_size), self.start["params"]
        self._units = density.split(metric.scale)[1]
        self.start |= {
            "flow": self.layers.identity(generator(seed, Purpose.START, 1)),
            "params": jax.tree.map(np.zeros_like, self._origin),
        }
        self.layout = Layout(self.start)

    def _params(self, free: Any) -> Any:
        parts = self._origin, self._units, free["params"]
        return jax.tree.map(lambda origin, unit, shift: origin + unit * shift, *parts)

    def _covariance(self, free: Any) -> Any:
        return self.covariance and self.covariance.moved(free["scale"])

    def elbo(self, free: Any, noise: Noise, rows: Rows) -> Any:
        loc, covariance = self._loc(free), self._covariance(free)
        offset = covariance.offsets(self.layers.from_noise(free["flow"], noise[0])[None])
        # The guide's parameters are held still in log q (Roeder, Wu and Duvenaud, 2017).
        still = frozen(covariance)
        white, log_det = still.whitened(offset + (loc - stop_gradient(loc)))
        log_q = self.layers.log_density(stop_gradient(free["flow"]), white[0]) + log_det
        return self.density.log_density(loc + offset[0], self._params(free), rows) - log_q

    def _points(self, free: Any, noise: np.ndarray) -> np.ndarray:
        """The draws that rows of noise give, a fixed number at a time so as to compile once."""
        padded = np.pad(noise, [(0, -len(noise) % _CHUNK), (0, 0)]).astype(float_type())
        weights = jax.tree.map(lambda x: x.astype(float_type()), free["flow"])
        chunks = padded.reshape(-1, _CHUNK, noise.shape[1])
        bent = np.concatenate([_compiled_bend(self.layers, weights, x) for x in chunks])
        return self._loc(free) + self._covariance(free).offsets(bent[: len(noise)])

    def fault(self, free: Any, noise: Noise, rows: Rows) -> str | None:
        params = self.density.parameters.values(self._params(free))
        return self.density.target.fault_at(self._points(free, noise[0][None])[0], params)

    def result(self, free: Any, seed: int) -> Result:
        target, params = self.density.target, self.density.parameters.values(self._params(free))
        points = functools.partial(self._points, free)

        def log_weight(noise: Any) -> Any:
            return self.elbo(jax.tree.map(jnp.asarray, free), (noise, None), {})

        posterior = image_posterior(target, points, target.dimension, params, seed, log_weight)
        posterior.verdict = judge(
            target.problem, log_weight, normals(target.dimension), seed, cost=self.layout.size // 16
        )

        def draw(rng: np.random.Generator, count: int) -> np.ndarray:
            return points(paired_normals(rng, count, target.dimension))

        def candidate() -> Candidate:
            gradients = Gradients.of_density(self.density, self._point(free, self._params(free)))
            distance = misplaced_mass_of(posterior)
            return Candidate(target, params, draw, gradients=gradients, misplaced_mass=distance)

        return Result(posterior, params, candidate)


@dataclass
class Plateaus(Schedule):
    """Halves the rate whenever the ELBO stops rising, and settles after a few halvings.

    The scatter of a network's weights says little, as many of them give the same guide.
    """

    size: int = 1  # the number of latent coordinates
    elbos: float = 0.0  # their sum over the open window
    last: float = -np.inf  # their mean over the window before

    def close_window(self, point: np.ndarray, measure: Measure) -> bool:
        mean = self.elbos / self.filled
        gain, self.last, self.elbos = mean - self.last, mean, 0.0
        self.earlier = self.origin + self.total / self.filled  # which `average` returns
        self.origin, self.total, self.filled = point.copy(), np.zeros_like(point), 0
        # A guide that is off by δ sds in every coordinate loses δ²/2 nats for each.
        self.error, self.drifting = np.sqrt(2 * abs(gain) / self.size), gain > _LEAST_GAIN
        if self.adapts and not self.drifting:
            self.settled = self.rate <= _LAST_RATE
            self.rate = max(self.rate / 2, _LAST_RATE)
        return False


class FlowDescent(NormalDescent):
    """Clipped steps of Adam, unless the user gives an optimiser."""

    most_steps = 50_000

    def __init__(self, starter: NormalStepper, optimizer: Any, particles: int, **options: Any):
        self._has_own_rate = optimizer is not None
        if optimizer is None:
            clip = optax.clip_by_global_norm(_LONGEST_GRADIENT)
            optimizer = optax.chain(clip, optax.adam(_RATE, b2=0.99))
        super().__init__(starter, optimizer, particles, **options)

    def _bound_at(self, centre: np.ndarray) -> FlowBound:
        return FlowBound(self.density, centre, *self._spread(), self._starter.seed)

    def schedule(self, steps: int | None) -> Schedule:
        one_pass = self.minibatches.steps_per_pass  # over whole passes, their noise cancels
        window = one_pass * -(-_WINDOW // one_pass)
        if steps is not None:
            window = min(window, -(-steps // _FEWEST_WINDOWS))
        adapts, size = steps is None or not self._has_own_rate, self.density.latent_size
        origin, total = self.point.copy(), np.zeros_like(self.point)
        return Plateaus(window, window, origin, total, adapts, size=size)

    def take(self, step: int, count: int, schedule: Any) -> np.ndarray:
        history = super().take(step, count, schedule)
        for elbo in history.tolist():  # one by one, so that chunks do not change the rounding
            schedule.elbos += elbo
        return history


def flow_descent(
    density: Density, minibatches: Minibatches, optimizer: Any, objective: Any, seed: int
) -> FlowDescent:
    family = Dense if density.latent_size <= _MOST_DENSE else Diagonal
    starter = NormalStepper(density, family.matching, minibatches, PARTICLES, seed)
    if isinstance(objective, IWAE):
        return FlowDescent(starter, optimizer, 1, weighted=objective.particles)
    return FlowDescent(starter, optimizer, objective.particles if objective else _PARTICLES)
