"""Inferring the latents behind the missing entries of new rows, from their observed entries.

A forward run draws a row's latents from their priors. That is wrong if the row's observed entries
say something about latents on which its missing entries depend.
"""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from ppl.distributions import Flat
from ppl.distributions.missing import Missing
from ppl.effects import Handler, Site
from ppl.effects.handlers import ByName
from ppl.effects.stack import Forward
from ppl.errors import DataWarning, StructureError
from ppl.results.posteriors.base import Arrays
from ppl.results.prediction.forward import KnownValues
from ppl.results.prediction.short_chains import draw_by_chains
from ppl.structure.recovery import draw_missing
from ppl.tracing.missing.gaps import Gap, Imputing, conditional_name
from ppl.tracing.missing.reading import Flags, Reading
from ppl.tracing.preparation import prepare
from ppl.tracing.problem import Problem
from ppl.tracing.simulation import Unobserved


def with_sites_as_latents(problem: Problem, names: Collection[str]) -> Problem:
    """Turn some observed sites into latents, so that they can have another value at each draw."""
    if not names:
        return problem
    model = _AsLatents(problem.model, names)
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        found = prepare(
            Unobserved(model), problem.data, fitting=False, imputes=False, like=problem.like
        )
    sites = {name: found.sites[name] if name in names else x for name, x in problem.sites.items()}
    return replace(problem, model=model, sites=sites)


class _AsLatents(ByName):
    kinds = ("observe",)

    def act(self, request: Site, forward: Forward) -> Site:
        return forward(request.replace(kind="sample", value=None, mask=None, fixed=False))


def informed_gaps(problem: Problem, given: Arrays, unknown: Flags) -> dict[str, Gap]:
    """Find the unknown entries that must be inferred from the given values.

    Args:
        problem: The model on the new data.
        given: The values of its observed sites, with NaN where they are missing.
        unknown: For each latent, True for the entries that may be inferred.

    Returns:
        For each site, the entries on which some given value depends. The result is empty if no
        missing value depends on any of them, since a forward run is then correct.
    """
    missing = {name: np.isnan(x) for name, x in given.items() if np.isnan(x).any()}
    reading = Reading(problem, {**missing, **unknown})
    present = {name: ~flags for name, flags in missing.items()}
    informed = reading.ancestors(present, given.keys() - missing)
    behind_missing = reading.ancestors(missing) | missing
    if not any((informed[name] & behind_missing[name]).any() for name in informed):
        return {}
    return {name: reading.gap(name, flags) for name, flags in informed.items()}


def draw_informed(
    problem: Problem, gaps: Mapping[str, Gap], forward: Arrays, seed: int
) -> KnownValues:
    """Draw the entries that `informed_gaps` found, given the observed values.

    There is one draw for each draw of the `forward` run, which supplies all the other entries of
    the latents. It is exact where the structure allows, and otherwise comes from a short chain.
    """
    conditional = _conditional_problem(problem, gaps)
    gaps = {name: gap for name, gap in gaps.items() if gap.imputed.any()}
    count = len(next(iter(forward.values())))
    others = {name: forward[name] for name in problem.latents}
    try:
        drawn = draw_missing(conditional, others, None, seed, count)
    except StructureError:
        starts = {gap.latent: forward[name][:, gap.events] for name, gap in gaps.items()}
        drawn = draw_by_chains(conditional, others, starts, list(gaps), seed)
    values, entries = {}, {}
    for name, gap in gaps.items():
        values[name] = np.where(gap.imputed, gap.spread(drawn[gap.latent]), forward[name])
        entries[name] = gap.imputed | (~gap.missing if name in others else False)
    return KnownValues(values, entries)


def _conditional_problem(problem: Problem, gaps: Mapping[str, Gap]) -> Problem:
    """Return a problem whose posterior is the conditional distribution of the gaps' entries.

    Each gap becomes a latent. The other latents get flat priors, because they are held fixed.
    """
    model = _FlatPriors(Imputing(problem.model, gaps))
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        found = prepare(model, problem.data, fitting=False, imputes=False, like=problem.like)
    sites = dict(found.sites)
    for name in gaps:  # their values depend on latents, but cannot leave the support
        scored = conditional_name(name) if name in problem.latents else name
        sites[scored] = replace(sites[scored], support_varies=problem.sites[name].support_varies)
    return replace(found, sites=sites, shielded=True)


class _FlatPriors(Handler):
    """Gives every latent a flat prior, except those that stand for missing entries."""

    def handle(self, request: Site, forward: Forward) -> Site:
        prior = request.distribution
        if request.kind == "sample" and not isinstance(prior, Missing):
            request = request.replace(distribution=Flat(prior.support, prior.shape()))
        return forward(request)
