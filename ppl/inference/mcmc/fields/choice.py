"""Deciding whether a model has a latent Gaussian field that will be quicker to sample than NUTS."""

from typing import TYPE_CHECKING

import numpy as np

from ppl.inference.core.reuse import once
from ppl.inference.core.target import Target
from ppl.runtime import devices, hosts
from ppl.runtime.jaxpr.work import work_of
from ppl.runtime.precision import float_type
from ppl.runtime.program import stage
from ppl.structure.fields import membership
from ppl.structure.rewrites.traced import TracedModel
from ppl.tracing.problem import Problem

if TYPE_CHECKING:
    from ppl.inference.mcmc.fields.posterior import FieldPosterior

# A field takes longer to compile and to tune, which a site with fewer entries would not repay.
_FEWEST_ENTRIES = 24
# Proposals are accepted less often in more dimensions. NUTS is slowest on a dependent field.
_MOST_HYPERPARAMETERS, _MOST_IF_DEPENDENT = 12, 32
# The rest are in the units of `runtime.jaxpr.work`. A factorisation may cost as much as this many
# evaluations of the log density, since NUTS would need far more of those than it needs of these.
_MOST_EVALUATIONS, _MOST_EVALUATIONS_IF_DEPENDENT = 100, 600
_CHEAP = 200_000  # Even 20,000 factorisations of this cost take only a few seconds.
_DEAR = 10**9
_SMALL_MODEL = 15_000  # NUTS samples independent effects in a density this cheap within a second.


def choose_field(problem: Problem) -> "FieldPosterior | None":
    """The posterior in the terms of a field, if the model has one that pays."""
    latents = problem.latents.values()
    if problem.shielded or any(site.discrete for site in latents):
        return None
    if max((site.size for site in latents), default=0) < _FEWEST_ENTRIES:
        return None
    # The factorisation needs float64, and its scalar loops suit only a CPU.
    if float_type() != np.float64 or devices.is_vectorised() or hosts.count() > 1:
        return None
    return once(problem, _find_field)


def _find_field(problem: Problem) -> "FieldPosterior | None":
    with np.errstate(all="ignore"):
        model = TracedModel(problem, {})
        sites = _field_sites(model)
        return _if_it_pays(once(problem, Target), model, sites) if sites else None


def _field_sites(model: TracedModel) -> list[str]:
    """The sites of a field that is worth deriving, if any."""
    sites = membership.choose_sites(model)
    if max((model.size(model.free[name]) for name in sites), default=0) < _FEWEST_ENTRIES:
        return []
    if not 0 < _count_of_others(model, sites) <= _MOST_IF_DEPENDENT:
        return []
    # With no hyperparameter to change its shape, a fixed metric suits the field.
    is_scaled = membership.is_centred(model, sites) or membership.is_noncentred(model, sites)
    return sites if is_scaled else []


def _count_of_others(model: TracedModel, sites: list[str]) -> int:
    return sum(model.size(slot) for name, slot in model.free.items() if name not in sites)


def _if_it_pays(plain: Target, model: TracedModel, sites: list[str]) -> "FieldPosterior | None":
    # These load SciPy's sparse matrices, which most fits do not need.
    from ppl.inference.mcmc.fields.posterior import FieldPosterior
    from ppl.structure.fields.derivation import derive_field

    log_joint = stage(plain.log_density, np.zeros(plain.dimension))
    work = work_of(log_joint)
    field = derive_field(model, sites, min(_CHEAP + _MOST_EVALUATIONS_IF_DEPENDENT * work, _DEAR))
    if field is None:
        return None
    # If the entries of a site depend on each other, no centring of single entries can suit them.
    if field.precision.largest_block < _FEWEST_ENTRIES:
        is_affordable = field.precision.work < _CHEAP + _MOST_EVALUATIONS * work
        are_few = _count_of_others(model, sites) <= _MOST_HYPERPARAMETERS
        if not (is_affordable and are_few and work > _SMALL_MODEL):
            return None
    return FieldPosterior(plain, field, log_joint)
