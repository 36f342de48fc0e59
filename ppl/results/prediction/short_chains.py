"""Sampling a conditional that has no closed form, with one short HMC chain per posterior draw.

Each posterior draw gives a slightly different conditional, and only the last state of its chain is
kept. To choose the chains' length, some are run in pairs that start apart but share their random
numbers. Such a pair converges as it forgets its starts (Heng & Jacob, 2019).
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl.errors import InferenceError, StructureError
from ppl.results.posteriors.base import Arrays
from ppl.runtime.batching import map_rows, map_rows_on_host
from ppl.runtime.compilation import jit
from ppl.runtime.precision import float_type
from ppl.runtime.program import Program, stage
from ppl.runtime.types import AnyArray, PyTree
from ppl.structure.elimination import Elimination
from ppl.structure.recovery import draw_missing
from ppl.tracing.problem import Problem
from ppl.tracing.unconstrained import Space

_STARTS = 10  # of the search for the mode
_PAIRS = 32
_TARGET_ACCEPTANCE = 0.85
_LENGTHS = (16, 32, 64, 128, 256)  # the numbers of transitions that are tried
_CONVERGED_DISTANCE = 0.02  # A pair has converged once it is within this many posterior sds.
_MOST_DENSE = 1500  # With more coordinates than this, only the Hessian's diagonal is used.
_HINT = "Fit the model with these rows among the data: ppl.fit then imputes them."


def draw_by_chains(
    problem: Problem, given: Arrays, starts: Arrays, sites: Sequence[str], seed: int
) -> dict[str, np.ndarray]:
    """Draw some latents from their conditional distribution, once for each draw of the others.

    Args:
        problem: The model on the new rows.
        given: Draws of the latents that are held fixed, as `{name: (draws, ...)}`.
        starts: Prior draws of the latents to sample, from which the search for the mode starts.
        sites: The names by which the user knows those latents, for error messages.
        seed: The seed.

    Raises:
        StructureError: If the discrete latents cannot be summed out.
        InferenceError: If the conditional has several modes, or the chains do not converge.
    """
    try:
        conditional = _Conditional(problem, given, starts)
        points = conditional.sample(np.random.default_rng([seed, 3]))
    except (StructureError, InferenceError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise type(error)(
            f"The missing entries of these rows depend on {', '.join(map(repr, sites))}, which "
            f"could not be inferred from the observed entries. {cause}. {_HINT}"
        ) from None

    def values(x: jax.Array, others: Arrays) -> dict[str, jax.Array]:
        found = conditional.space.constrain(x, others)
        return {name: found[name] for name in conditional.space.shapes}

    drawn = map_rows_on_host(values, points, conditional.others)
    return drawn | draw_missing(problem, {**given, **drawn}, None, seed)


@dataclass(frozen=True)
class _Whitening:
    """A normal approximation at the first posterior draw, which preconditions every chain."""

    centre: np.ndarray
    factor: np.ndarray  # a matrix, or the diagonal of one

    def point(self, z: AnyArray) -> AnyArray:
        """Map whitened coordinates to unconstrained ones."""
        return self.centre + (self.factor @ z if self.factor.ndim == 2 else self.factor * z)

    def distance(self, x: np.ndarray) -> float:
        """Return the largest whitened coordinate of a point, in absolute value."""
        offset = x - self.centre
        z = np.linalg.solve(self.factor, offset) if self.factor.ndim == 2 else offset / self.factor
        return float(np.abs(z).max())


@jit
def _call(program: Program, *arguments: PyTree) -> PyTree:
    return program(*arguments)


class _Conditional:
    """The density of the continuous latents in `starts`, with the discrete ones summed out."""

    def __init__(self, problem: Problem, given: Arrays, starts: Arrays) -> None:
        discrete = [name for name in starts if problem.sites[name].discrete]
        self.elimination = Elimination(problem, discrete) if discrete else None
        self.space, self.starts = Space(problem, starts.keys() - discrete), starts
        if not self.space.dimension:
            raise StructureError("They are too closely linked to be summed out.")
        self.others = {**given, **{name: starts[name] for name in discrete}}
        self.count = len(next(iter(starts.values())))

    def log_density(self, x: AnyArray, others: Arrays) -> AnyArray:
        if self.elimination is None:
            return self.space.log_density(x, others)
        return self.elimination.log_joint(others, unconstrained=self.space.split(x), jacobian=True)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """Return an unconstrained point for each posterior draw, from chains just long enough."""
        whitening = self._whitening(rng)
        keys = rng.integers(2**32, size=(self.count + _PAIRS, 2), dtype=np.uint32)
        some = jax.tree.map(lambda x: x[np.arange(_PAIRS) * self.count // _PAIRS], self.others)
        for length in _LENGTHS:
            pairs = self._chains(whitening, keys[-_PAIRS:], some, length, 2)
            distances = np.sqrt(((pairs[:, 0] - pairs[:, 1]) ** 2).mean(-1))
            if np.quantile(distances, 0.95) < _CONVERGED_DISTANCE:
                ends = self._chains(whitening, keys[:-_PAIRS], self.others, length, 1)[:, 0]
                return np.stack([whitening.point(z) for z in ends]).astype(float_type())
        raise InferenceError(f"Chains had not forgotten their starts after {length} transitions.")

    def _chains(
        self, whitening: _Whitening, keys: np.ndarray, others: Arrays, length: int, copies: int
    ) -> np.ndarray:
        """Return the last whitened states of `copies` coupled chains for each key and draw."""

        def run(key: jax.Array, others: Arrays, length: jax.Array) -> jax.Array:
            density = jax.value_and_grad(lambda z: self.log_density(whitening.point(z), others))
            return _coupled_chains(jax.vmap(density), key, (copies, self.space.dimension), length)

        # `map_rows` does not batch a broadcast argument, so all the chains share one loop counter.
        rows = keys, others, np.broadcast_to(length, len(keys))
        return map_rows(stage(run, *jax.tree.map(operator.itemgetter(0), rows)), *rows)

    def _whitening(self, rng: np.random.Generator) -> _Whitening:
        """Find the mode from several prior draws, and approximate the density there by a normal.

        It raises if they reach separate, plausible modes, since short chains would not cross over.
        """
        from scipy.optimize import minimize

        first = jax.tree.map(operator.itemgetter(0), self.others)
        origin = np.zeros(self.space.dimension, float_type())
        loss_and_gradient = jax.value_and_grad(lambda x: -self.log_density(x, first))
        program = stage(loss_and_gradient, origin)

        def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = _call(program, x.astype(origin.dtype))
            is_finite = np.isfinite(value) and np.isfinite(gradient).all()
            return (float(value), np.asarray(gradient, float)) if is_finite else (1e300, 0 * x)

        options = {"maxiter": 5000, "maxfun": 10_000, "ftol": 1e-14, "gtol": 1e-8}
        starts = self._unconstrained_starts(first)
        optima = [
            minimize(objective, x, jac=True, method="L-BFGS-B", options=options) for x in starts
        ]
        best = min(optima, key=lambda optimum: optimum.fun)
        whitening = _whitening_at(
            lambda x: loss_and_gradient(x)[1], best.x.astype(origin.dtype), rng
        )
        plausible = best.fun + 10 + self.space.dimension
        if any(x.fun < plausible and whitening.distance(x.x) > 2 for x in optima):
            raise InferenceError("Their distribution has several modes.")
        return whitening

    def _unconstrained_starts(self, others: Arrays) -> np.ndarray:
        def unconstrained(values: Arrays) -> jax.Array:
            parts = self.space.inverted(np.zeros(self.space.dimension), values, others)
            return jnp.concatenate([parts[name].ravel() for name in self.space.shapes])

        values = {name: self.starts[name][:_STARTS] for name in self.space.shapes}
        return np.nan_to_num(map_rows_on_host(unconstrained, values), posinf=0, neginf=0)


def _whitening_at(
    gradient: Callable[[AnyArray], jax.Array], mode: np.ndarray, rng: np.random.Generator
) -> _Whitening:
    """Whiten by the Hessian at the mode, or by an estimate of its diagonal (Bekas et al., 2007)."""
    is_dense = len(mode) <= _MOST_DENSE
    probes = np.eye(len(mode)) if is_dense else rng.choice([-1.0, 1.0], (64, len(mode)))
    probes = probes.astype(mode.dtype)
    products = map_rows(stage(lambda v: jax.jvp(gradient, (mode,), (v,))[1], probes[0]), probes)
    if not np.isfinite(products).all():
        raise InferenceError("Their density is not finite at its mode.")
    curvatures, axes = np.linalg.eigh(products) if is_dense else ((probes * products).mean(0), 1.0)
    if not (curvatures > 0).all():
        raise InferenceError("Their density has no smooth mode.")
    return _Whitening(mode, (axes / np.sqrt(curvatures)).astype(mode.dtype))


class _Points(NamedTuple):
    """The positions of some chains, with the log density and its gradient at each."""

    position: jax.Array
    log_density: jax.Array
    gradient: jax.Array


def _coupled_chains(
    density: Callable[[jax.Array], tuple[jax.Array, jax.Array]],
    key: jax.Array,
    shape: tuple[int, int],
    length: jax.Array,
) -> jax.Array:
    """Run HMC chains from dispersed starts with shared random numbers, and return their ends.

    A trajectory is about a quarter of an orbit under a standard normal, which brings coupled
    chains together most quickly. They share one step size, which adapts during the first half.

    Args:
        density: Gives the log density and its gradient for each row of whitened positions.
        key: The random key.
        shape: The number of chains, and of coordinates.
        length: The number of transitions.
    """
    largest_step = min(0.4, shape[1] ** -0.25)
    leapfrogs = math.ceil(1.5 / largest_step)

    def transition(
        number: jax.Array, state: tuple[_Points, jax.Array]
    ) -> tuple[_Points, jax.Array]:
        start, step_size = state
        keys = jax.random.split(jax.random.fold_in(key, number + 1), 3)
        step = step_size * jax.random.uniform(keys[0], minval=0.6)
        momentum = jnp.broadcast_to(jax.random.normal(keys[1], shape[1:]), shape)

        def leapfrog(_: jax.Array, carry: tuple[_Points, jax.Array]) -> tuple[_Points, jax.Array]:
            points, halfway = carry[0], carry[1] + step / 2 * carry[0].gradient
            position = points.position + step * halfway
            points = _Points(position, *density(position))
            return points, halfway + step / 2 * points.gradient

        end, end_momentum = jax.lax.fori_loop(0, leapfrogs, leapfrog, (start, momentum))
        log_ratio = (
            end.log_density - start.log_density + (momentum**2 - end_momentum**2).sum(-1) / 2
        )
        is_finite = jnp.isfinite(end.log_density + end.gradient.sum(-1))
        acceptance = jnp.where(is_finite, jnp.exp(jnp.minimum(log_ratio, 0)), 0)
        accepted = jax.random.uniform(keys[2]) < acceptance
        step_size *= jnp.exp((number < length // 2) * (acceptance.min() - _TARGET_ACCEPTANCE))
        points = _Points(
            jnp.where(accepted[:, None], end.position, start.position),
            jnp.where(accepted, end.log_density, start.log_density),
            jnp.where(accepted[:, None], end.gradient, start.gradient),
        )
        return points, jnp.minimum(step_size, largest_step)

    position = 1.5 * jax.random.normal(key, shape)
    value, gradient = density(position)
    first = _Points(position, jnp.nan_to_num(value, nan=-jnp.inf), jnp.nan_to_num(gradient))
    last, _ = jax.lax.fori_loop(0, length, transition, (first, jnp.asarray(largest_step)))
    return last.position
