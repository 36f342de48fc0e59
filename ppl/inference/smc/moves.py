"""Compiled moves of all the particles, each of which leaves the tempered density invariant."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl.inference.mcmc.kernels.hmc import hmc_transition
from ppl.inference.mcmc.kernels.transition import SEED_COLUMNS, Noise, Point
from ppl.inference.mode_search.ellipse import Ellipses
from ppl.inference.smc.mixture import Normals
from ppl.numerics.metrics import LowRankMetric, Whitening
from ppl.runtime import devices, hosts
from ppl.runtime.batching import rows_at_once
from ppl.runtime.compilation import jit
from ppl.runtime.placing import place
from ppl.runtime.precision import float_type
from ppl.runtime.program import Program


class Particles(NamedTuple):
    """Arrays with a row for each particle, at some inverse temperature (`heat`)."""

    x: np.ndarray
    value: np.ndarray
    gradient: np.ndarray
    likelihood: np.ndarray

    def take(self, rows: np.ndarray) -> "Particles":
        return Particles(*(array[rows] for array in self))

    def replaced(self, which: np.ndarray, others: "Particles") -> "Particles":
        return Particles(*(np.where(which, b.T, a.T).T for a, b in zip(self, others, strict=True)))


def _evaluate(evaluate: Callable[..., Any], heat: Any, x: Any) -> Any:
    return evaluate(x, heat)


def _glide(evaluate: Callable[..., Any], settings: Any, particle: Any) -> Any:
    """One transition of HMC. Returns the new position and the acceptance probability."""
    (heat, metric, count), (x, value, gradient, step, normals) = settings, particle
    whitening = Whitening(x, metric)

    def density(z: Any) -> Point:
        value, gradient, _ = evaluate(whitening.position(z), heat)
        return Point(z, value, whitening.gradient(gradient))

    start = Point(jnp.zeros_like(x), value, whitening.gradient(gradient))
    end, report = hmc_transition(density, start, step, Noise.from_normals(normals), count)
    return whitening.position(end.position), report.acceptance


@functools.cache
def _for_all(function: Callable[..., Any], mesh: Any, at_once: int) -> Callable[..., Any]:
    def part(shared: Any, rows: Any) -> Any:
        each = functools.partial(function, shared[0].unpacked(), shared[1])
        count = len(jax.tree.leaves(rows)[0])
        if count <= at_once:
            return jax.vmap(each)(rows)
        # The batches have equal size, since a remainder would need its own compilation.
        batches = -(-count // at_once)
        index = np.arange(batches * -(-count // batches)).reshape(batches, -1).clip(max=count - 1)
        results = jax.lax.map(jax.vmap(each), jax.tree.map(lambda array: array[index], rows))
        return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:count], results)

    return jit(functools.partial(devices.in_parts, part, mesh), joint=True)


class Mover:
    """Evaluates and moves all particles at once. `program` is the traced `Path.evaluate`."""

    def __init__(self, program: Program) -> None:
        self._at_once = hosts.agreed(rows_at_once(program, devices.is_vectorised()))
        self._program = place(program)
        self.evaluations = 0

    def _call(self, function: Callable[..., Any], settings: Any, rows: Any) -> Any:
        compiled = _for_all(function, devices.parting_mesh(), self._at_once)
        rows = jax.tree.map(lambda array: array.astype(float_type()), rows)
        return jax.device_get(compiled((self._program, settings), rows))

    def at(self, x: np.ndarray, heat: float) -> Particles:
        """Particles at these points. Where anything is not finite, both densities are -inf."""
        value, gradient, likelihood = self._call(_evaluate, np.asarray(heat, float_type()), x)
        self.evaluations += len(x)
        is_sound = np.isfinite(likelihood) & np.isfinite(value) & np.isfinite(gradient).all(1)
        value, likelihood = (
            np.where(is_sound, y, -np.inf).astype(float) for y in (value, likelihood)
        )
        return Particles(x.astype(float), value, gradient.astype(float), likelihood)

    def glide(
        self,
        particles: Particles,
        heat: float,
        metric: LowRankMetric,
        steps: np.ndarray,
        count: int,
        rng: Any,
    ) -> tuple[Particles, float]:
        """One HMC move of `count` steps, at each particle's own step size in `steps`.

        Returns the particles and the mean acceptance probability.
        """
        size, dimension = particles.x.shape
        normals = rng.standard_normal((size, dimension + SEED_COLUMNS), float_type())
        settings = (
            np.asarray(heat, float_type()),
            metric.packed().astype(float_type()),
            np.int32(count),
        )
        x, acceptance = self._call(_glide, settings, (*particles[:3], steps, normals))
        self.evaluations += size * count
        moved = self.at(x, heat)
        return particles.replaced(moved.value > -np.inf, moved), float(acceptance.mean())

    def jump(
        self, particles: Particles, heat: float, proposals: Sequence[Normals | Ellipses], rng: Any
    ) -> Particles:
        """An independence Metropolis-Hastings move. Each equal group has its own proposal."""
        parts = list(zip(proposals, np.array_split(particles.x, len(proposals)), strict=True))
        draws = [normals.sample(len(x), rng) for normals, x in parts]
        offered = self.at(np.concatenate(draws), heat)
        pairs = zip(parts, draws, strict=True)
        odds = np.concatenate([q.log_density(x) - q.log_density(new) for (q, x), new in pairs])
        is_taken = -rng.standard_exponential(len(odds)) < offered.value - particles.value + odds
        return particles.replaced(is_taken, offered)
