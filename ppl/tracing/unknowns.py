"""A model traced with all its latents and params unknown, so that it holds for any values."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions.bijectors import biject_to
from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.runtime.jaxpr.digests import program_digests
from ppl.runtime.program import stage
from ppl.tracing.problem import Problem, Values
from ppl.tracing.stand_ins import OnDraws
from ppl.tracing.survey import is_learnt


class UnknownParams(Handler):
    """Computes each learnt array from one traced `scalar`, so that no initial value is read."""

    def __init__(self, model: Callable[..., Any], scalar: Any) -> None:
        super().__init__(model)
        self.scalar = scalar
        self.numbers: dict[tuple[str, Any], int] = {}

    def handle(self, request: Site, forward: Forward) -> Site:
        site = forward(request)
        if site.kind != "param":
            return site
        bijector = biject_to(site.constraint)

        def unknown(path: Any, leaf: Any) -> Any:
            if not is_learnt(leaf):
                return leaf
            number = self.numbers.setdefault((site.name, path), len(self.numbers))
            free = jnp.full(bijector.inverse_shape(leaf.shape), self.scalar + number)
            return bijector(free).astype(leaf.dtype)

        return site.replace(value=jax.tree.map_with_path(unknown, site.value))


def blank_latents(problem: Problem) -> Values:
    """An example of each latent, to trace on."""
    latents = problem.latents.items()
    return {name: np.zeros(site.shape, int if site.discrete else float) for name, site in latents}


def site_digests(problem: Problem, names: Collection[str] | None = None) -> dict[str, str]:
    """For each site, a hash of the traced program and the constants behind its terms or its value.

    A simulator counts with the program of its draw.
    """

    def outcomes(latents: Values, scalar: Any) -> dict[str, Any]:
        run = problem.trace(
            latents,
            in_support=False,
            handler=lambda model: UnknownParams(OnDraws(model), scalar),
        )
        found = {name: run[name].value for name in problem.of_kind("deterministic", "constant")}
        found |= run.log_terms()
        return {name: x for name, x in found.items() if names is None or name in names}

    return program_digests(stage(outcomes, blank_latents(problem), 0.0))
