"""A model traced to the terms of its log density, and the parameters of its normal sites."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl import distributions as dist
from ppl.distributions.arrays import as_float
from ppl.distributions.subclasses import family_of
from ppl.effects import Site
from ppl.runtime.jaxpr import blocks
from ppl.runtime.jaxpr.arrays import TracedArrays
from ppl.runtime.jaxpr.evaluation import SlotValues, run_in_jax
from ppl.runtime.types import PyTree
from ppl.structure.rewrites.recentring import elementwise
from ppl.tracing.problem import Problem, Values

_RESHAPES = frozenset(["reshape", "squeeze", "broadcast_in_dim", "copy"])


class Prior(NamedTuple):
    """The slots of a normal prior. Both are None for a flat one."""

    loc: int | None = None
    scale: int | None = None


class Response(NamedTuple):
    """The slots of an observed site that is normal, or Bernoulli given its logits."""

    value: int
    weight: int  # of each entry's term; 0 where it is masked or missing
    predictor: int  # in the shape of the value
    scale: int | None  # None for a Bernoulli site


class Terms(TracedArrays):
    """The terms of a model whose latents are all continuous, as slots of a traced function.

    Attributes:
        free: The unconstrained value of each latent.
        totals: The log density of each site, with the log Jacobian of a latent.
        priors: The latents that could be coefficients.
        responses: The observed sites that could be the response.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        free = {k: np.zeros(site.unconstrained_shape or ()) for k, site in problem.latents.items()}
        traced, layout = blocks.trace_block(self._run, free)
        super().__init__(traced)
        slots = jax.tree.unflatten(jax.tree.structure(free), self.block.inputs)
        self.free: dict[str, int] = {name: slots[name] for name in free}
        self.totals, self.priors, self.responses = layout.unflatten(self.block.outputs)

    def _run(self, free: Values) -> PyTree:
        run = self.problem.trace(unconstrained=free)
        totals = {name: jnp.sum(terms) for name, terms in run.log_terms().items()}
        priors = {}
        for name in free:
            if not self.problem.sites[name].is_real:
                totals[name] += run[name].notes["log_jacobian"]
            elif (prior := _prior(run[name])) is not None:
                priors[name] = prior
        responses = {name: _response(run[name]) for name in self.problem.of_kind("observe")}
        return totals, priors, {name: x for name, x in responses.items() if x is not None}

    def origin(self, slot: int) -> int:
        """The single number that an array repeats, or else the array itself."""
        source = slot
        while (operation := self.producers.get(source)) and operation.name in _RESHAPES:
            source = operation.inputs[0]
        return source if self.size(source) == 1 else slot

    def evaluate(self, slots: list[int], free: Values, known: SlotValues) -> SlotValues:
        """Compute some slots in JAX, with the `known` values in place of the model's own.

        The latents that `free` leaves out are 0.
        """
        block = blocks.prune(blocks.leading_to(self.block, slots), known)
        given = {k: free.get(k, np.zeros(self.shape(slot))) for k, slot in self.free.items()}
        results = run_in_jax(block, self.constants | known, jax.tree.leaves(given))
        return dict(zip(slots, results, strict=True))


def _prior(site: Site) -> PyTree:
    if site.stacked_log_prob is not None or site.scale is not None or site.mask is not None:
        return None
    prior = elementwise(site.distribution)
    if family_of(prior) is dist.Normal:
        return Prior(as_float(prior.loc), as_float(prior.scale))  # type: ignore[arg-type]
    return Prior() if family_of(prior) is dist.Flat else None


def _response(site: Site) -> PyTree:
    if site.stacked_log_prob is not None or site.value is None:
        return None
    law = elementwise(site.distribution)
    if family_of(law) is dist.Normal:
        predictor, scale = law.loc, as_float(law.scale)
    elif family_of(law) is dist.Bernoulli and "logits" in vars(law):
        predictor, scale = law.logits, None
    else:
        return None
    weight = as_float(1.0 if site.scale is None else site.scale)
    weight = weight.reshape(weight.shape + (1,) * site.distribution.event_dim)
    value = site.filled_value()
    if np.shape(value) != site.distribution.shape():
        return None
    predictor = jnp.broadcast_to(as_float(predictor), np.shape(value))
    # Tracing replaces these arrays with their slots.
    arrays = value, weight if site.present is None else weight * site.present, predictor, scale
    return Response._make(arrays)
