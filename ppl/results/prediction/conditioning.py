"""Inferring what lies behind the missing entries of new rows, given their observed entries."""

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
from ppl.results.posteriors.kinds import Arrays
from ppl.results.prediction.forward import Known
from ppl.results.prediction.short_chains import draw_by_chains
from ppl.structure.recovery import draw_missing
from ppl.tracing.missing.gaps import Gap, Imputing, conditional_name
from ppl.tracing.missing.reading import Flags, Reading
from ppl.tracing.preparation import prepare
from ppl.tracing.problem import Problem
from ppl.tracing.simulation import Unobserved


def with_sites_as_latents(problem: Problem, names: Collection[str]) -> Problem:
    """The problem in which some observed sites are latents, so that each draw can give them."""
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
    """The entries that the `given` values bear on, if any missing value depends on one of those.

    `unknown` flags the entries of latents that may be inferred. An empty result means that a
    forward run draws the missing values rightly.
    """
    missing = {name: np.isnan(x) for name, x in given.items() if np.isnan(x).any()}
    reading = Reading(problem, {**missing, **unknown})
    present = {name: ~flags for name, flags in missing.items()}
    informed = reading.ancestors(present, given.keys() - missing)
    behind = reading.ancestors(missing) | missing
    if not any((informed[name] & behind[name]).any() for name in informed):
        return {}
    return {name: reading.gap(name, flags) for name, flags in informed.items()}


def draw_informed(problem: Problem, gaps: Mapping[str, Gap], forward: Arrays, seed: int) -> Known:
    """Draw the imputed entries of the `gaps`, once for each draw of a `forward` run.

    That run gives the values of all other entries of the latents.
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
    return Known(values, entries)


def _conditional_problem(problem: Problem, gaps: Mapping[str, Gap]) -> Problem:
    """The model in which only the gaps' latents have a density, and only through their readers."""
    model = _WithoutPriors(Imputing(problem.model, gaps))
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        found = prepare(model, problem.data, fitting=False, imputes=False, like=problem.like)
    sites = dict(found.sites)
    for name in gaps:  # their values move, but stay within the support
        scored = conditional_name(name) if name in problem.latents else name
        sites[scored] = replace(sites[scored], support_moves=problem.sites[name].support_moves)
    return replace(found, sites=sites, shielded=True)


class _WithoutPriors(Handler):
    def handle(self, request: Site, forward: Forward) -> Site:
        prior = request.distribution
        if request.kind == "sample" and not isinstance(prior, Missing):
            request = request.replace(distribution=Flat(prior.support, prior.shape()))
        return forward(request)
