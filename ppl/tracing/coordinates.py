"""All of a model's latents as one vector, for engines that use no density."""

import jax
import jax.numpy as jnp
import numpy as np

from ppl.runtime.batching import map_rows_on_host
from ppl.runtime.types import AnyArray
from ppl.tracing.problem import Problem


class Coordinates:
    """Maps between a flat vector and all the latents, discrete ones included.

    A continuous latent is stored on its unconstrained scale, and a discrete one as it is.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.dimension = problem, 0
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.slices: dict[str, slice] = {}
        for name, site in problem.latents.items():
            free = site.unconstrained_shape
            self.shapes[name] = site.shape if free is None else free
            end = self.dimension + int(np.prod(self.shapes[name]))
            self.slices[name], self.dimension = slice(self.dimension, end), end
        self.discrete = self.owned_by([name for name, s in problem.latents.items() if s.discrete])

    def owned_by(self, names: list[str]) -> np.ndarray:
        """Return a mask of the coordinates that belong to these sites."""
        owned = np.zeros(self.dimension, bool)
        for name in names:
            owned[self.slices[name]] = True
        return owned

    def split(self, x: AnyArray) -> dict[str, AnyArray]:
        return {name: x[part].reshape(self.shapes[name]) for name, part in self.slices.items()}

    def values(self, points: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Return the latents and deterministic sites at each point, and which points are possible.

        The coordinates of discrete latents are rounded, which may put them outside their supports.
        """
        sites = self.problem.of_kind("sample", "deterministic")

        def at(x: AnyArray) -> tuple[dict[str, jax.Array], jax.Array]:
            parts = self.split(x)
            whole = {
                k: jnp.round(parts.pop(k)).astype(int) for k in self.shapes if sites[k].discrete
            }
            run = self.problem.trace(whole, unconstrained=parts, in_support=False)
            possible = [jnp.all(run[name].log_prob > -jnp.inf) for name in whole]
            return {name: run[name].value for name in sites}, jnp.all(jnp.array([True, *possible]))

        return map_rows_on_host(at, points)
