"""The posterior that simulation-based inference gives."""

from collections.abc import Callable, Mapping

import numpy as np

from ppl.errors import InferenceError
from ppl.results.posteriors.base import Arrays, Posterior
from ppl.results.posteriors.estimator import Estimator
from ppl.results.posteriors.kinds import Approximation
from ppl.runtime.precision import float_type, precision
from ppl.runtime.types import PyTree
from ppl.tracing.coordinates import Coordinates
from ppl.tracing.problem import Problem

_ATTEMPTS = 50


class Simulated(Approximation):
    """A posterior from approximate Bayesian computation or neural posterior estimation (NPE).

    Args:
        reference: A fixed set of draws given the observation, or a function that makes them.
        observation: All the observed values, in one vector.
        estimator: After NPE, the trained flow, which can draw given any observation.
        problem: The model, which is needed to turn the estimator's unconstrained draws into values
            of the sites. Without it, draws are resampled from `reference`.
    """

    kind = "simulated"

    def __init__(
        self,
        reference: Arrays | Callable[[], Arrays],
        observation: np.ndarray,
        estimator: Estimator | None = None,
        problem: Problem | None = None,
    ) -> None:
        self.observation, self.estimator, dtype = observation, estimator, float_type()
        if estimator is None or problem is None:
            super().__init__(None, reference)
            return

        def sampler(n: int, seed: int) -> Arrays:
            with precision(dtype):
                return estimated_draws(estimator, problem, observation, n, seed)

        super().__init__(sampler, reference)

    def with_problem(self, problem: Problem) -> Posterior:
        return Simulated(self._reference, self.observation, self.estimator, problem)

    def state(self) -> dict[str, object]:
        return {
            "reference": {name: draws[0] for name, draws in self.chains.items()},
            "observation": self.observation,
            "estimator": self.estimator and self.estimator.state(),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, PyTree]) -> "Simulated":
        estimator = state["estimator"] and Estimator.from_state(state["estimator"])
        return cls(state["reference"], state["observation"], estimator)


def estimated_draws(
    estimator: Estimator, problem: Problem, observation: np.ndarray, n: int, seed: int
) -> dict[str, np.ndarray]:
    """Return `n` draws from the flow, rejecting those outside a discrete latent's support."""
    rng, coordinates = np.random.default_rng(seed), Coordinates(problem)
    parts, count = [], 0
    for attempt in range(_ATTEMPTS):
        points = estimator.points(observation, max(n, 100 * attempt), rng)
        values, possible = coordinates.values(points)
        possible &= np.isfinite(points).all(1)
        parts.append({name: x[possible] for name, x in values.items()})
        count += possible.sum()
        if count >= n:
            return {name: np.concatenate([part[name] for part in parts])[:n] for name in values}
    raise InferenceError(
        "Almost all of the flow's draws for this observation are outside the latents' support. "
        "Compare the data with ppl.simulate, or fit with more simulations."
    )
