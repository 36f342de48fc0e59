"""Checking that a model gives the start of new data the same density as the fitted data.

The observations may be the same while an input that drives the hidden states is different. The
fitted states then do not apply, and the new data do not continue the fitted series.
"""

from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions import MarkovChain
from ppl.distributions.arrays import append_axes, broadcast
from ppl.distributions.nesting import unwrapped
from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.results.origin import Origin
from ppl.results.posteriors.base import Arrays
from ppl.results.prediction.matching import Match
from ppl.runtime.program import stage
from ppl.runtime.types import Model
from ppl.tracing.missing.gaps import with_fillers
from ppl.tracing.problem import Problem
from ppl.tracing.stand_ins import InputStandIn


def prefix_terms_agree(origin: Origin, new: Problem, matches: Mapping[str, Match]) -> bool:
    """Return whether the matched sites have the same log density terms in both problems.

    The terms are evaluated at the fitted observations and at arbitrary values of the latents. A
    latent whose axes are all labelled is skipped, since it keeps its posterior in any case.
    """
    fitted = origin.problem
    sites = {name: site for name, site in fitted.sites.items() if not site.is_gap}
    values = {**fitted.probe_values(), **origin.observations}
    old = {name: np.asarray(values[name], float) for name in matches}
    now = {name: match.align(old[name]) for name, match in matches.items()}
    before = _terms_at(replace(new, data=fitted.data, sites=sites), old)
    for name, terms in _terms_at(new, now).items():
        match, site = matches[name], fitted.sites[name]
        is_labelled = [bool(axis and fitted.plates[axis].labels) for axis in site.axes]
        if site.kind == "sample" and is_labelled == [True] * len(site.shape):
            continue
        if site.shape[terms.ndim :] != new.sites[name].shape[terms.ndim :]:
            continue  # the densities of events of different sizes cannot be compared
        aligned = append_axes(before[name], len(site.shape) - terms.ndim)
        aligned = match.take(np.broadcast_to(aligned, site.shape)[None])[0]
        terms = append_axes(terms, len(site.shape) - terms.ndim)
        tolerance = np.finfo(terms.dtype).eps ** 0.6
        if not np.isclose(aligned, terms, tolerance, tolerance, equal_nan=True)[match.seen].all():
            return False
    return True


def _terms_at(problem: Problem, values: Arrays) -> dict[str, np.ndarray]:
    def terms(_: jax.Array) -> dict[str, jax.Array]:
        run = problem.trace(handler=lambda model: _NoteStepTerms(InputStandIn(model), values))
        return {name: run[name].notes["terms"] for name in values}

    return stage(terms, 0.0).on_host(0.0)


class _NoteStepTerms(Handler):
    """Sets sites to the given values, and records their terms, with one for each step of a chain.

    An entry that is NaN or has no given value is set to an arbitrary point of the support.
    """

    def __init__(self, model: Model, values: Arrays) -> None:
        super().__init__(model)
        self.values = values

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.distribution is None:
            return forward(request)
        given = np.full(request.distribution.shape(), np.nan)
        if request.name in self.values:
            given = request.part_of(self.values[request.name])
        value = jnp.asarray(with_fillers(request.replace(value=given), jnp.isnan(given)))
        base = unwrapped(request.distribution)
        if isinstance(base, MarkovChain):
            terms = base.step_log_densities(value)
        else:
            terms = broadcast(base.log_prob(value), base.batch_shape)
        return forward(request.replace(value=value, mask=None, notes={"terms": terms}))
