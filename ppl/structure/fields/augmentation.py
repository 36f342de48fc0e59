"""Adding latents to a model, so that a prior with a dense precision becomes a sparse field.

A `BYM2` effect is normal about a multiple of an `ICAR` one. The two together have a sparse
precision (Riebler et al., 2016), and the model's own latents keep their posterior.
"""

from collections.abc import Collection
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions import BYM2, ICAR, Independent, Normal
from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.runtime.types import Model
from ppl.tracing.problem import Problem, Values


def augmented(problem: Problem) -> Problem:
    """The problem with a spatial part for each `BYM2` site. These come after its own latents."""
    ranks = _ranks_of_maps(problem)
    if not ranks:
        return problem
    parts = {
        _part_name(name): replace(
            problem.sites[name], name=_part_name(name), unconstrained_shape=(rank,), is_real=False
        )
        for name, rank in ranks.items()
    }
    return replace(
        problem, model=_WithParts(problem.model, ranks), sites={**problem.sites, **parts}
    )


def _part_name(name: str) -> str:
    return f"the spatial part of {name}"


def _ranks_of_maps(problem: Problem) -> dict[str, int]:
    """The dimension of the spatial part of each `BYM2` site that stands alone."""
    # The family's name only spares other models a trace.
    sites = problem.latents
    names = [k for k, x in sites.items() if x.family == BYM2.__name__ and len(x.shape) == 1]
    ranks: dict[str, int] = {}

    def record(free: Values) -> None:
        for site in map(problem.trace(unconstrained=free).__getitem__, names):
            if type(site.distribution) is BYM2 and site.mask is None and site.scale is None:
                ranks[site.name] = site.distribution.graph.rank

    if names:
        jax.eval_shape(record, {k: np.zeros(x.unconstrained_shape or ()) for k, x in sites.items()})
    return {name: rank for name, rank in ranks.items() if rank and _part_name(name) not in sites}


class _WithParts(Handler):
    """Samples the spatial part of each of some `BYM2` sites, and then the site given that."""

    def __init__(self, function: Model, names: Collection[str]) -> None:
        super().__init__(function)
        self.names = names

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind != "sample" or request.name not in self.names:
            return forward(request)
        prior = request.distribution
        spatial = ICAR(prior.graph.ends.T, prior.graph.size, 1.0)
        part = forward(request.replace(name=_part_name(request.name), distribution=spatial)).value
        scale, share = prior.scale, prior.spatial_share
        about = Normal(scale * jnp.sqrt(share) * part, scale * jnp.sqrt(1 - share))
        return forward(request.replace(distribution=Independent(about, 1)))
