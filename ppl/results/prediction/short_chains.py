"""A conditional with no closed form, drawn by one short Hamiltonian chain for each posterior draw.

Two chains that share their random numbers draw together as they forget their starts (Heng & Jacob,
2019). A few such pairs show how long the chains must be.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl.errors import InferenceError, StructureError
from ppl.results.posteriors.kinds import Arrays
from ppl.runtime.batching import map_rows, map_rows_on_host
from ppl.runtime.compilation import jit
from ppl.runtime.precision import float_type
from ppl.runtime.program import Program, stage
from ppl.structure.elimination import Elimination
from ppl.structure.recovery import draw_missing
from ppl.tracing.problem import Problem
from ppl.tracing.unconstrained import Space

_CLIMBS, _PAIRS = 10, 32
_LENGTHS = (16, 32, 64, 128, 256)  # transitions
_MET = 0.02  # the distance between a pair, in posterior sds, at which the start is forgotten
_MOST_DENSE = 1500  # coordinates
_MEND = "Fit the model with these rows among the data: ppl.fit then imputes them."


def draw_by_chains(
    problem: Problem, given: Arrays, starts: Arrays, sites: Sequence[str], seed: int
) -> dict[str, np.ndarray]:
    """Draw the latents in `starts` for each draw of the `given` ones. Errors name the `sites`."""
    try:
        conditional = _Conditional(problem, given, starts)
        points = conditional.sample(np.random.default_rng([seed, 3]))
    except (StructureError, InferenceError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise type(error)(
            f"The missing entries of these rows depend on {', '.join(map(repr, sites))}, which "
            f"could not be inferred from the observed entries. {cause}. {_MEND}"
        ) from None

    def values(x: Any, others: Arrays) -> dict[str, Any]:
        found = conditional.space.constrain(x, others)
        return {name: found[name] for name in conditional.space.shapes}

    drawn = map_rows_on_host(values, points, conditional.others)
    return drawn | draw_missing(problem, {**given, **drawn}, None, seed)


@dataclass(frozen=True)
class _Whitening:
    """A normal approximation at one posterior draw, which preconditions the chains of all."""

    centre: np.ndarray
    factor: np.ndarray  # a matrix, or the diagonal of one

    def point(self, z: Any) -> Any:
        return self.centre + (self.factor @ z if self.factor.ndim == 2 else self.factor * z)

    def distance(self, x: np.ndarray) -> float:
        offset = x - self.centre
        z = np.linalg.solve(self.factor, offset) if self.factor.ndim == 2 else offset / self.factor
        return float(np.abs(z).max())


@jit
def _call(program: Program, *arguments: Any) -> Any:
    return program(*arguments)


class _Conditional:
    def __init__(self, problem: Problem, given: Arrays, starts: Arrays) -> None:
        discrete = [name for name in starts if problem.sites[name].discrete]
        self.hidden = Elimination(problem, discrete) if discrete else None
        self.space, self.starts = Space(problem, starts.keys() - discrete), starts
        if not self.space.dimension:
            raise StructureError("They are too closely linked to be summed out.")
        self.others = {**given, **{name: starts[name] for name in discrete}}
        self.count = len(next(iter(starts.values())))

    def log_density(self, x: Any, others: Arrays) -> Any:
        if self.hidden is None:
            return self.space.log_density(x, others)
        return self.hidden.log_joint(others, unconstrained=self.space.split(x), jacobian=True)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        whitening = self._whitening(rng)
        keys = rng.integers(2**32, size=(self.count + _PAIRS, 2), dtype=np.uint32)
        some = jax.tree.map(lambda x: x[np.arange(_PAIRS) * self.count // _PAIRS], self.others)
        for length in _LENGTHS:
            pairs = self._chains(whitening, keys[-_PAIRS:], some, length, 2)
            distances = np.sqrt(((pairs[:, 0] - pairs[:, 1]) ** 2).mean(-1))
            if np.quantile(distances, 0.95) < _MET:
                ends = self._chains(whitening, keys[:-_PAIRS], self.others, length, 1)[:, 0]
                return np.stack([whitening.point(z) for z in ends]).astype(float_type())
        raise InferenceError(f"Chains had not forgotten their starts after {length} transitions.")

    def _chains(
        self, whitening: _Whitening, keys: np.ndarray, others: Arrays, length: int, copies: int
    ) -> np.ndarray:
        def run(key: Any, others: Arrays, length: Any) -> Any:
            density = jax.value_and_grad(lambda z: self.log_density(whitening.point(z), others))
            return _coupled_chains(jax.vmap(density), key, (copies, self.space.dimension), length)

        # Every row has the same length, so it stays out of the compiled code's batch.
        rows = keys, others, np.broadcast_to(length, len(keys))
        return map_rows(stage(run, *jax.tree.map(operator.itemgetter(0), rows)), *rows)

    def _whitening(self, rng: np.random.Generator) -> _Whitening:
        """Climb from several draws of the prior. Chains would not cross between separate modes."""
        from scipy.optimize import minimize

        first = jax.tree.map(operator.itemgetter(0), self.others)
        origin = np.zeros(self.space.dimension, float_type())
        descent = jax.value_and_grad(lambda x: -self.log_density(x, first))
        program = stage(descent, origin)

        def objective(x: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = _call(program, x.astype(origin.dtype))
            is_finite = np.isfinite(value) and np.isfinite(gradient).all()
            return (float(value), np.asarray(gradient, float)) if is_finite else (1e300, 0 * x)

        options = {"maxiter": 5000, "maxfun": 10_000, "ftol": 1e-14, "gtol": 1e-8}
        starts = self._free_starts(first)
        climbs = [
            minimize(objective, x, jac=True, method="L-BFGS-B", options=options) for x in starts
        ]
        best = min(climbs, key=lambda climb: climb.fun)
        whitening = _curvature(lambda x: descent(x)[1], best.x.astype(origin.dtype), rng)
        plausible = best.fun + 10 + self.space.dimension
        if any(x.fun < plausible and whitening.distance(x.x) > 2 for x in climbs):
            raise InferenceError("Their distribution has several modes.")
        return whitening

    def _free_starts(self, others: Arrays) -> np.ndarray:
        def free(values: Arrays) -> Any:
            parts = self.space.inverted(np.zeros(self.space.dimension), values, others)
            return jnp.concatenate([parts[name].ravel() for name in self.space.shapes])

        values = {name: self.starts[name][:_CLIMBS] for name in self.space.shapes}
        return np.nan_to_num(map_rows_on_host(free, values), posinf=0, neginf=0)


def _curvature(
    gradient: Callable[[Any], Any], mode: np.ndarray, rng: np.random.Generator
) -> _Whitening:
    """From the Hessian; or, in many dimensions, from its diagonal (Bekas et al., 2007)."""
    is_dense = len(mode) <= _MOST_DENSE
    probes = np.eye(len(mode)) if is_dense else rng.choice([-1.0, 1.0], (64, len(mode)))
    probes = probes.astype(mode.dtype)
    products = map_rows(stage(lambda v: jax.jvp(gradient, (mode,), (v,))[1], probes[0]), probes)
    if not np.isfinite(products).all():
        raise InferenceError("Their density is not finite at its mode.")
    sizes, axes = np.linalg.eigh(products) if is_dense else ((probes * products).mean(0), 1.0)
    if not (sizes > 0).all():
        raise InferenceError("Their density has no smooth peak.")
    return _Whitening(mode, (axes / np.sqrt(sizes)).astype(mode.dtype))


def _coupled_chains(
    density: Callable[[Any], Any], key: Any, shape: tuple[int, int], length: Any
) -> Any:
    """The ends of chains, from dispersed starts, that share their momenta and their step size.

    A trajectory is about a quarter of a normal's orbit. The step size adapts in the first half.
    """
    longest = min(0.4, shape[1] ** -0.25)
    leapfrogs = math.ceil(1.5 / longest)

    def transition(number: Any, state: Any) -> Any:
        z, value, gradient, size = state
        keys = jax.random.split(jax.random.fold_in(key, number + 1), 3)
        step = size * jax.random.uniform(keys[0], minval=0.6)
        momentum = jnp.broadcast_to(jax.random.normal(keys[1], shape[1:]), shape)

        def leapfrog(_: Any, point: Any) -> Any:
            halfway = point[3] + step / 2 * point[2]
            z = point[0] + step * halfway
            value, gradient = density(z)
            return z, value, gradient, halfway + step / 2 * gradient

        *end, last = jax.lax.fori_loop(0, leapfrogs, leapfrog, (z, value, gradient, momentum))
        gain = end[1] - value + (momentum**2 - last**2).sum(-1) / 2
        chance = jnp.where(jnp.isfinite(end[1] + end[2].sum(-1)), jnp.exp(jnp.minimum(gain, 0)), 0)
        moves = jax.random.uniform(keys[2]) < chance
        size *= jnp.exp((number < length // 2) * (chance.min() - 0.85))
        z, gradient = (
            jnp.where(moves[:, None], *pair) for pair in ((end[0], z), (end[2], gradient))
        )
        return z, jnp.where(moves, end[1], value), gradient, jnp.minimum(size, longest)

    z = 1.5 * jax.random.normal(key, shape)
    value, gradient = density(z)
    start = z, jnp.nan_to_num(value, nan=-jnp.inf), jnp.nan_to_num(gradient), jnp.asarray(longest)
    return jax.lax.fori_loop(0, length, transition, start)[0]
