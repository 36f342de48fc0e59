"""The density on the latents' constrained values, and its starts, for a user's proposal."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.effects.recording import total
from ppl.errors import InferenceError
from ppl.inference.core.starts import Starts
from ppl.inference.core.target import Target
from ppl.inference.mode_search.copies import LabelCopies
from ppl.inference.mode_search.maxima import LocalMaximum
from ppl.numerics.evaluation import Objective
from ppl.runtime.batching import map_rows_on_host
from ppl.runtime.program import stage
from ppl.tracing.problem import Problem, Values
from ppl.tracing.unconstrained import Space, checked_init

_ATTEMPTS = 100


class ValueTarget:
    """The log joint on one flat vector of the latents' own values, discrete ones included."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.dimension = sum(site.size for site in problem.latents.values())

    def split(self, x: Array) -> dict[str, Array]:
        sites = self.problem.latents.values()
        parts = jnp.split(x, np.cumsum([site.size for site in sites])[:-1])
        return {
            site.name: part.reshape(site.shape).astype(int if site.discrete else float)
            for site, part in zip(sites, parts, strict=True)
        }

    def join(self, values: Values) -> Array:
        return jnp.concatenate([jnp.ravel(values[n]).astype(float) for n in self.problem.latents])

    def log_density(self, x: Array) -> Array:
        return total(self.problem.log_terms(self.split(x), in_support=False))

    def draws(self, points: np.ndarray, params: None, seed: int) -> dict[str, np.ndarray]:
        names = self.problem.of_kind("sample", "deterministic")

        def values(x: Array) -> dict[str, Array]:
            run = self.problem.trace(self.split(x))
            return {name: run[name].value for name in names}

        results = map_rows_on_host(values, points)
        return {name: results[name] for name in names}


class ValueStarts:
    """Initial points for a `ValueTarget`, with the interface of `Starts`."""

    def __init__(self, target: ValueTarget, init: Values | None) -> None:
        self.problem = problem = target.problem
        given = checked_init(problem.latents, init)
        continuous = [name for name, site in problem.latents.items() if not site.discrete]
        self.space = Space(problem, continuous)
        self.given, self.states = given, problem.probe_values()

        def point(x: Array, states: Values) -> Array:
            return target.join(self.space.constrain(x, {**states, **given}))

        self.states = {name: x for name, x in self.states.items() if name not in continuous}
        self.point = stage(point, np.zeros(self.space.dimension), self.states)
        # The mode search works on the constrained values, so it needs them all to be continuous and
        # of full dimension.
        is_continuous = self.space.dimension == target.dimension and not self.states
        self.slices, self.init = self.space.slices if is_continuous else None, given

    def disperse(self, count: int, rng: np.random.Generator, tied: bool) -> np.ndarray:
        def values(x: Array) -> Array:
            return ValueTarget(self.space.problem).join(self.space.constrain(x))

        return map_rows_on_host(values, self._starts.disperse(count, rng, tied))

    def is_copy(self, x: np.ndarray, mode: LocalMaximum) -> bool:
        return self._copies(x, mode)

    @functools.cached_property
    def _starts(self) -> Starts:
        return Starts(Target(self.space.problem))

    @functools.cached_property
    def _copies(self) -> LabelCopies:
        target, origin = ValueTarget(self.space.problem), np.zeros(self.space.dimension)

        def unconstrained(x: Array) -> Array:
            parts = self.space.inverted(origin, target.split(x)).values()
            return jnp.concatenate([part.ravel() for part in parts])

        return LabelCopies(self._starts.target, to_target=stage(unconstrained, origin).on_host)

    def draw(
        self, objective: Objective, rng: np.random.Generator
    ) -> tuple[np.ndarray, float, np.ndarray]:
        for attempt in range(_ATTEMPTS):
            free, states = rng.uniform(-2, 2, self.space.dimension), self._states(rng, attempt)
            x = self.point.on_host(free, states)
            value, gradient = objective(x)
            if value > -np.inf:
                return x, value, gradient
        raise InferenceError(
            "No starting point has a finite log density. Correct the model, or give a start with "
            f"init={{name: value}}. {self.space.explain_non_finite(free, {**states, **self.given})}"
        )

    def _states(self, rng: np.random.Generator, attempt: int) -> dict[str, np.ndarray]:
        """Random discrete values near feasible ones. Later attempts range more widely."""
        states = {}
        for name, value in self.states.items():
            reach = 2 + int(1.15**attempt) if attempt % 2 or attempt < 10 else 0
            moved = value + rng.integers(-reach, reach + 1, value.shape)
            states[name] = np.clip(moved, *self.space.problem.sites[name].bounds).astype(int)
        return states
