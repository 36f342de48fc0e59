"""Binding a written guide to the data, and checking that it matches the model."""

import inspect
from collections.abc import Mapping
from dataclasses import replace

import jax
import numpy as np

from ppl import distributions as dist
from ppl.distributions import constraints
from ppl.distributions.processes import Whitened
from ppl.distributions.restricted import Restricted
from ppl.effects import Site
from ppl.effects.loops import Stacked
from ppl.errors import ModelError, StructureError, suggest
from ppl.inference.guides.base import Guide, is_automatic
from ppl.inference.svi.checks import CALL_ORDER
from ppl.inference.svi.written.missing import WithMissingValues
from ppl.runtime.internals import is_traced
from ppl.runtime.types import Model
from ppl.runtime.user_code.source import at
from ppl.tracing.chunks import DataChunks
from ppl.tracing.preparation import prepare
from ppl.tracing.problem import Problem


def bind_guide(
    guide: Guide | Model, problem: Problem, chunks: DataChunks | None = None
) -> Guide | Problem:
    """A written guide bound to the problem's data, or an automatic guide as it is."""
    if is_automatic(guide):
        return guide
    assert callable(guide)
    if chunks := chunks or problem.chunks:
        guide = chunks.resized(guide, problem.plates[chunks.plate].size)
    return prepare_guide(guide, problem)


def prepare_guide(guide: Model, problem: Problem) -> Problem:
    """Bind a guide to the model's data, and add the continuous missing values that it lacks."""
    signature = inspect.signature(guide)
    try:
        problem.data.call(signature.bind, problem.like)
    except TypeError as error:
        raise ModelError(
            f"A guide takes the model's arguments, {inspect.signature(problem.like)}, but this "
            f"one takes {signature}: {error}."
        ) from None
    bound = prepare(guide, problem.data, fitting=False, like=problem.like)
    lacking = {
        name: gap
        for name, gap in problem.gaps.items()
        if gap.imputed.any() and not gap.prior.support.is_discrete and gap.latent not in bound.sites
    }
    if not lacking:
        return bound
    whole = prepare(
        WithMissingValues(bound.model, lacking), problem.data, fitting=False, like=problem.like
    )
    return replace(whole, written=bound.written)


def check_sites(problem: Problem, guide: Problem) -> None:
    """Refuse a guide whose sites are not the model's latents."""
    for name, site in guide.of_kind("observe", "factor").items():
        raise ModelError(
            f"The guide has the {site.kind} site {name!r}, but a guide only samples the model's "
            f"latents. Remove it. If model and guide are swapped: {CALL_ORDER}{at(site.line)}"
        )
    missing = [name for name in problem.latents if name not in guide.latents]
    for name, site in guide.latents.items():
        if name not in problem.latents:
            hint = suggest(name, missing) if missing else "Remove it, or make it a ppl.param."
            if name in problem.sites:
                hint = f"It is a {problem.sites[name].kind} site there: remove it from the guide."
            raise ModelError(
                f"The guide samples {name!r}, but the model has no such latent. {hint}"
                + at(site.line)
            )
        if site.discrete != problem.sites[name].discrete:
            kind = "continuous" if site.discrete else "discrete"
            raise ModelError(
                f"Site {name!r} is {kind} in the model, but the guide draws it from {site.family}. "
                f"Choose a {kind} family, such as {'Normal' if site.discrete else 'Categorical'}."
                + at(site.line)
            )
        if site.shape != problem.sites[name].shape:
            raise ModelError(
                f"Site {name!r} has shape {site.shape} in the guide, but "
                f"{problem.sites[name].shape} in the model. Put it in the same plates, or use "
                f".expand(shape).{at(site.line)}"
            )
    for name in missing:
        if not problem.sites[name].discrete:
            raise ModelError(
                f"The guide does not sample the model's latent {name!r}. Add ppl.sample({name!r}, "
                f"...) to it; dist.Delta gives a point estimate.{at(problem.sites[name].line)}"
            )
    for name, plate in guide.plates.items():
        other = problem.plates.get(name, plate)
        sizes = {plate.batch_size, other.batch_size} - {None}
        if plate.size != other.size or len(sizes) > 1:
            raise ModelError(
                f"Plate {name!r} has size {plate.size} and batch_size {plate.batch_size} in the "
                f"guide, but {other.size} and {other.batch_size} in the model. Make them agree."
            )


def unwrapped(distribution: dist.Distribution) -> dist.Distribution:
    """A distribution without the wrappers that only arrange its axes."""
    while isinstance(distribution, dist.Independent | Stacked):
        distribution = getattr(distribution, "steps", None) or distribution.base  # type: ignore[union-attr]
    return distribution


def check_gradient_flows(site: Site) -> None:
    """Refuse a continuous site of the guide whose draws cannot be differentiated."""
    if not (unwrapped(site.distribution).reparameterised or site.distribution.support.is_discrete):
        raise site.error(
            f"the guide draws it from {type(unwrapped(site.distribution)).__name__}, which is not "
            "reparameterised, so the gradient would be biased. Choose a family such as Normal, "
            "LogNormal, Gamma or Beta; on a class of your own whose `draw` can be differentiated, "
            "set `reparameterised = True`.",
            StructureError,
        )


def support_is_proven(name: str, sites: Mapping[str, Site], guided: Mapping[str, Site]) -> bool:
    """Whether the guide's draws must lie in the model's support. Raises on a mismatch.

    False means that it depends on values, so each draw has to be checked.
    """
    if isinstance(prior := sites[name].distribution, Restricted):
        # The observations restrict this support, and the guide need not know their limits.
        support_is_proven(name, {name: sites[name].replace(distribution=prior.base)}, guided)
        return False
    wanted = constraints.elementwise(prior.support)
    wanted = constraints.real if isinstance(wanted, Whitened) else wanted
    given = constraints.elementwise(guided[name].distribution.support)
    given = constraints.real if isinstance(given, Whitened) else given
    if isinstance(unwrapped(guided[name].distribution), dist.Delta):
        return wanted == constraints.real
    if isinstance(wanted, constraints.Interval):
        limits = wanted.bounds, given.bounds
        # A simplex has zero volume inside a box, so it does not fit, but ordered vectors do.
        fits = isinstance(given, constraints.Interval | constraints.OrderedVector)
        for sign, ours, theirs in zip((1, -1), *limits, strict=True):
            if is_traced(ours) or is_traced(theirs):
                fits &= is_traced(theirs) or bool(np.isfinite(theirs).all())
            else:
                fits &= bool(np.all(sign * np.asarray(theirs) >= sign * np.asarray(ours)))
        if fits:
            return not any(map(is_traced, jax.tree.leaves(limits)))
    elif given == wanted or (
        wanted == constraints.ordered_vector and given == constraints.positive_ordered_vector
    ):
        return True
    raise guided[name].error(
        f"the guide's {type(unwrapped(guided[name].distribution)).__name__} draws values that are "
        f"{given}, but in the model they must be {wanted}. Choose a family with the model's "
        "support, such as dist.Transformed(base, dist.bijectors.biject_to(support))."
    )
