"""Tracing a model with its latents and params unknown, so that the result holds for any values."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jax.typing import ArrayLike

from ppl.distributions.bijectors import biject_to
from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.runtime.jaxpr.digests import program_digests
from ppl.runtime.program import stage
from ppl.runtime.types import Model, PyTree
from ppl.tracing.problem import Problem, Values
from ppl.tracing.stand_ins import DrawStandIn
from ppl.tracing.survey import is_trainable


class UnknownParams(Handler):
    """Replaces each estimated array of a param by a function of one traced `scalar`.

    An analysis of the traced program then cannot mistake a param's initial value for a constant.
    """

    def __init__(self, model: Model, scalar: ArrayLike) -> None:
        super().__init__(model)
        self.scalar = scalar
        self.numbers: dict[tuple[str, KeyPath], int] = {}

    def handle(self, request: Site, forward: Forward) -> Site:
        site = forward(request)
        if site.kind != "param":
            return site
        bijector = biject_to(site.constraint)

        def unknown(path: KeyPath, leaf: PyTree) -> PyTree:
            if not is_trainable(leaf):
                return leaf
            number = self.numbers.setdefault((site.name, path), len(self.numbers))
            free = jnp.full(bijector.inverse_shape(leaf.shape), self.scalar + number)
            return bijector(free).astype(leaf.dtype)

        return site.replace(value=jax.tree.map_with_path(unknown, site.value))


def blank_latents(problem: Problem) -> Values:
    """Return zeros with the shape and type of each latent, as example arguments for tracing."""
    latents = problem.latents.items()
    return {name: np.zeros(site.shape, int if site.discrete else float) for name, site in latents}


def site_digests(problem: Problem, names: Collection[str] | None = None) -> dict[str, str]:
    """Hash, for each site, the program and the constants that compute its terms or its value.

    For a simulator, the hash covers the program that draws from it.
    """

    def outcomes(latents: Values, scalar: ArrayLike) -> Values:
        run = problem.trace(
            latents,
            in_support=False,
            handler=lambda model: UnknownParams(DrawStandIn(model), scalar),
        )
        found = {name: run[name].value for name in problem.of_kind("deterministic", "constant")}
        found |= run.log_terms()
        return {name: x for name, x in found.items() if names is None or name in names}

    return program_digests(stage(outcomes, blank_latents(problem), 0.0))
