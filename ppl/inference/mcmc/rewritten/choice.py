"""Choosing the form of a model's density that will be quickest to sample."""

from collections.abc import Collection

import jax
import numpy as np

from ppl.inference.core.target import Target
from ppl.inference.mcmc.rewritten.base import RewrittenTarget
from ppl.inference.mcmc.rewritten.effects import EffectsTarget, find_rewrites
from ppl.runtime import devices
from ppl.runtime.jaxpr.work import work_of
from ppl.runtime.precision import float_type
from ppl.runtime.program import stage
from ppl.structure.fields import membership
from ppl.structure.rewrites.traced import TracedModel

# A field takes some seconds longer to compile, which a site with fewer entries would not repay.
_FEWEST_ENTRIES = 24
_MOST_HYPERPARAMETERS = 32  # With more, they and not the field are what makes sampling slow.
# The rest are in the units of `runtime.jaxpr.work`. With a field, a gradient costs more and far
# fewer are needed. These say how many of the ordinary gradients one of its own may cost, where
# the field is integrated out or has a funnel that nothing else removes, and elsewhere.
_MOST_IF_DECISIVE, _MOST_OTHERWISE = 30, 5
_CHEAP = 150_000  # Even 20,000 factorisations of this cost take only a few seconds.


def rewritten(plain: Target) -> Target | RewrittenTarget:
    """Return the target to sample, which is `plain` itself if no rewrite helps."""
    with np.errstate(all="ignore"):
        model = TracedModel(plain.problem, {})
        form = find_rewrites(plain, model)
        ordinary = plain if form is None else EffectsTarget(plain, form)
        return _with_field(plain, model, ordinary) or ordinary


def _with_field(
    plain: Target, model: TracedModel, ordinary: Target | EffectsTarget
) -> RewrittenTarget | None:
    """The target in the coordinates of a latent Gaussian field, if there is one that pays."""
    form = ordinary.form if isinstance(ordinary, EffectsTarget) else None
    sites = _field_sites(plain, model, form.space.shapes if form else plain.space.shapes)
    if not sites:
        return None
    # These load SciPy's sparse matrices, which most fits do not need.
    from ppl.inference.mcmc.rewritten.fields import FieldTarget
    from ppl.structure.fields.derivation import derive_field

    plain_work = work_of(stage(jax.value_and_grad(plain.log_density), np.zeros(plain.dimension)))
    work = work_of(ordinary.program) if isinstance(ordinary, EffectsTarget) else plain_work
    # The field's density reads all the rows, though the other rewrites may have compressed them.
    field = derive_field(model, sites, _CHEAP + _MOST_IF_DECISIVE * work - plain_work)
    if field is None:
        return None
    # If the entries of a site depend on each other, no centring of single entries can suit them.
    is_dependent = field.precision.largest_block >= _FEWEST_ENTRIES
    is_slow = work > _CHEAP and set(sites).isdisjoint(form.recentred if form else ())
    if field.is_exact or (is_dependent and membership.is_centred(model, sites)):
        pays = is_dependent or is_slow
    else:
        # In a small model, the innovations of a non-centred series are sampled as quickly.
        is_series = len(field.divisors) > 0
        is_affordable = plain_work + field.precision.work < _MOST_OTHERWISE * work
        pays = is_affordable and (is_slow or (is_dependent and not is_series))
    if pays and (target := FieldTarget(plain, field, ordinary)).may_have_one_mode():
        return target
    return None


def _field_sites(plain: Target, model: TracedModel, sampled: Collection[str]) -> list[str]:
    """The sites of a field that is worth deriving, if any. Other rewrites leave `sampled`."""
    large = {name for name in sampled if model.size(model.free[name]) >= _FEWEST_ENTRIES}
    if not large or plain.hidden or plain.problem.shielded:
        return []
    # The factorisation needs float64, and its costs have been measured only on a CPU.
    if float_type() != np.float64 or devices.is_vectorised():
        return []
    sites = membership.choose_sites(model)
    others = sum(model.size(slot) for name, slot in model.free.items() if name not in sites)
    if large.isdisjoint(sites) or not 0 < others <= _MOST_HYPERPARAMETERS:
        return []
    # With no hyperparameter to change its shape, a fixed metric suits the field.
    is_scaled = membership.is_centred(model, sites) or membership.is_noncentred(model, sites)
    return sites if is_scaled else []
