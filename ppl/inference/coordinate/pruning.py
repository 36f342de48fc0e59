"""Removing barren entries of latents from a fit, and drawing them afterwards.

A site that is entirely barren is removed from the model. A partly barren site keeps its shape, and
its barren entries get a fixed distribution that `q` can match exactly, so that they add nothing to
the ELBO.
"""

import dataclasses
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from ppl import distributions as dist
from ppl.distributions import bijectors, constraints
from ppl.distributions.arrays import append_axes, sum_last
from ppl.distributions.base import Wrapper
from ppl.distributions.nesting import unwrapped
from ppl.distributions.normal import NORMAL_ENTROPY
from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.inference.coordinate.barren import finest_terms
from ppl.runtime.types import AnyArray, Model, Shape
from ppl.tracing.problem import Problem, Values
from ppl.tracing.simulation import Completed
from ppl.tracing.survey import SiteInfo

Informed = Mapping[str, np.ndarray]  # see `Barren`


def pruned(problem: Problem, informed: Informed) -> Problem:
    """A problem with the same evidence, and the same posterior for all that is not barren."""
    if not informed:
        return problem
    sites = {x: site for x, site in problem.sites.items() if x not in informed or informed[x].any()}
    model = _Prune(problem.model, informed, problem.sites)
    own_rows = problem.own_rows.intersection(sites)
    return dataclasses.replace(problem, model=model, sites=sites, own_rows=own_rows)


def redrawn(problem: Problem, informed: Informed, values: Values, key: jax.Array) -> Values:
    """Complete a draw of the pruned problem: draw each barren entry given its parents."""
    given = {name: x for name, x in values.items() if name not in informed}
    run = problem.trace(given, key=key, handler=lambda model: _Redraw(model, informed, values))
    return {name: run[name].value for name in informed if name in problem.sites}


class _Prune(Handler):
    def __init__(self, model: Model, informed: Informed, sites: Mapping[str, SiteInfo]) -> None:
        super().__init__(model)
        self.informed, self.sites = informed, sites

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind != "sample" or request.name not in self.informed:
            return forward(request)
        informed, site = self.informed[request.name], self.sites[request.name]
        original = request.distribution
        if not informed.any():  # only terms that are left out will read this value
            empty = np.zeros(original.shape(), int if site.discrete else float)
            return request.replace(value=jnp.asarray(original.support.feasible_like(empty)))
        states = int(site.bounds[1] - site.bounds[0]) + 1 if site.finite else 1
        distribution = _WithPlaceholders(
            original, request.part_of(informed), bool(request.loops), states
        )
        return forward(request.replace(distribution=distribution))


class _WithPlaceholders(Wrapper):
    """`base` in the `informed` entries, and a fixed placeholder distribution in the others."""

    def __init__(
        self, base: dist.Distribution, informed: AnyArray, in_loop: bool, states: int
    ) -> None:
        self.base, self.informed, self.in_loop, self.state_count = base, informed, in_loop, states
        super().__init__(base.batch_shape, base.event_shape)

    def log_density(self, value: AnyArray) -> jax.Array:
        base, rank = self.base, np.ndim(self.informed)
        own = base.log_density(value) if self.in_loop else finest_terms(base, value, True)
        terms = jnp.where(
            self.informed, own, self._placeholder_log_density(value, len(self.shape()) - rank)
        )
        return sum_last(terms, rank - len(self.batch_shape))

    def draw(self, key: jax.Array, shape: Shape) -> jax.Array:
        """Draw from `base`. These draws are only starting points, so they need not be exact."""
        return self.base.expand(shape).sample(key)

    def _placeholder_log_density(self, value: AnyArray, event_dim: int) -> jax.Array | float:
        """Return the placeholder's log density, in a family that keeps the site conjugate."""
        base = unwrapped(self.base)
        if base.support.is_discrete:
            entries = math.prod(np.shape(value)[np.ndim(value) - event_dim :])
            return -entries * math.log(self.state_count)
        if isinstance(base, dist.Gamma | dist.Exponential):
            terms = jnp.negative(value)
        elif isinstance(base, dist.InverseGamma):
            terms = dist.InverseGamma(5.0, 5.0).log_density(value)
        elif isinstance(base, dist.Beta):
            terms = dist.Beta(2.0, 2.0).log_density(value)
        elif isinstance(base, dist.Dirichlet):
            terms = dist.Dirichlet(np.full(base.event_shape, 2.0)).log_density(value)
        elif isinstance(base, dist.Wishart | dist.InverseWishart):
            family = dist.Wishart if isinstance(base, dist.Wishart) else dist.InverseWishart
            size = base.event_shape[-1]
            terms = family(size + 5.0, np.eye(size)).log_density(value)
        else:
            terms = _free_normal_terms(constraints.elementwise(base.support), value)
        return sum_last(terms, np.ndim(terms) - (np.ndim(value) - event_dim))


def _free_normal_terms(support: constraints.Constraint, value: AnyArray) -> jax.Array:
    """The log density of a standard normal in unconstrained coordinates."""
    bijector = bijectors.biject_to(support)
    free = bijector.inverse(value)
    terms = sum_last(0.5 - NORMAL_ENTROPY - free**2 / 2, bijector.domain.event_dim)
    return terms - bijector.log_det_jacobian(free)


class _Redraw(Handler):
    def __init__(self, model: Model, informed: Informed, values: Values) -> None:
        super().__init__(model)
        self.informed, self.values = informed, values

    def handle(self, request: Site, forward: Forward) -> Site:
        name = request.name
        if request.kind == "sample" and name in self.informed and self.informed[name].any():
            known = request.part_of(self.values[name]), request.part_of(self.informed[name])
            request = request.replace(distribution=_BarrenRedrawn(request.distribution, *known))
        return forward(request)


class _BarrenRedrawn(Completed):
    """As `Completed`, where `present` marks the events or steps that are not barren."""

    def draw(self, key: jax.Array, shape: Shape) -> jax.Array:
        present = append_axes(self.present, len(self.shape()) - np.ndim(self.present))
        if isinstance(unwrapped(self.base), dist.MarkovChain):
            return self.base.complete(key, self.value, present)
        # Any other event is barren as a whole, so a family's own conditioning would be wasted.
        return dist.Distribution.complete(self.base, key, self.value, present)
