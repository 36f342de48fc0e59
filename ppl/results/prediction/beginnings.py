"""Whether a model gives the beginning of new data the terms that it gave the fitted data.

If not, as under other values of an input that drives the states, the fitted states do not apply.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from ppl.distributions import MarkovChain
from ppl.distributions.arrays import append_axes, broadcast
from ppl.distributions.nesting import unwrapped
from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.results.posteriors.kinds import Arrays
from ppl.results.prediction.matching import Match
from ppl.runtime.program import stage
from ppl.tracing.missing.gaps import with_fillers
from ppl.tracing.problem import Problem
from ppl.tracing.stand_ins import OnInputs


def has_same_beginning(
    fitted: Problem, observed: Arrays, new: Problem, matches: Mapping[str, Match]
) -> bool:
    """Compare the terms of the matched sites, at the fit's `observed` values and arbitrary latents.

    Only the sites with an unlabelled axis count. The others keep their posterior in any case.
    """
    sites = {name: site for name, site in fitted.sites.items() if not site.is_gap}
    values = {**fitted.probe_values(), **observed}
    old = {name: np.asarray(values[name], float) for name in matches}
    now = {k: np.where(m.seen, m.take(old[k][None])[0], np.nan) for k, m in matches.items()}
    before = _terms(replace(new, data=fitted.data, sites=sites), old)
    for name, terms in _terms(new, now).items():
        match, site = matches[name], fitted.sites[name]
        is_labelled = [bool(axis and fitted.plates[axis].labels) for axis in site.axes]
        if site.kind == "sample" and is_labelled == [True] * len(site.shape):
            continue
        if site.shape[terms.ndim :] != new.sites[name].shape[terms.ndim :]:
            continue  # a larger event has another density
        aligned = append_axes(before[name], len(site.shape) - terms.ndim)
        aligned = match.take(np.broadcast_to(aligned, site.shape)[None])[0]
        terms = append_axes(terms, len(site.shape) - terms.ndim)
        tolerance = np.finfo(terms.dtype).eps ** 0.6
        if not np.isclose(aligned, terms, tolerance, tolerance, equal_nan=True)[match.seen].all():
            return False
    return True


def _terms(problem: Problem, values: Arrays) -> dict[str, np.ndarray]:
    def terms(_: Any) -> dict[str, Any]:
        run = problem.trace(handler=lambda model: _FinestTerms(OnInputs(model), values))
        return {name: run[name].notes["terms"] for name in values}

    return stage(terms, 0.0).on_host(0.0)


class _FinestTerms(Handler):
    """Gives the sites these values, with fillers for NaN, and notes a term for each step."""

    def __init__(self, model: Callable[..., Any], values: Arrays) -> None:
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
