"""Pointwise log likelihoods."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions.arrays import append_axes, last_axes
from ppl.distributions.conditionals import row_log_densities
from ppl.distributions.markov import MarkovChain
from ppl.distributions.nesting import parts_of, unwrapped
from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.errors import StructureError
from ppl.results.posteriors.kinds import Arrays
from ppl.results.prediction.gaussian_processes import Carried, Predictive
from ppl.results.prediction.matching import observations_differ
from ppl.results.prediction.predictive import latents_for_likelihood
from ppl.results.prediction.sampling import flat_chains, observed_problem
from ppl.results.record import FitRecord
from ppl.runtime.batching import map_rows, map_rows_on_host
from ppl.runtime.limits import require_memory
from ppl.runtime.precision import precision
from ppl.runtime.program import stage
from ppl.runtime.randomness import resolve_seed
from ppl.structure import recovery
from ppl.tracing.missing.gaps import Gaps
from ppl.tracing.problem import Problem


@dataclass(frozen=True)
class Pointwise:
    """A traceable `function` from one of the `draws` to the terms of each observed site."""

    function: Callable[..., dict[str, Any]]
    draws: tuple[Any, ...]  # its arguments, each with a leading axis of draws
    is_light: bool  # whether NumPy runs it about as fast as compiled code

    @property
    def width(self) -> int:
        """How many numbers one draw holds."""
        return sum(x[0].size for x in jax.tree.leaves(self.draws))

    def at(self, index: Any) -> tuple[Any, ...]:
        return jax.tree.map(lambda x: x[index], self.draws)

    def table(self) -> Arrays:
        """The terms at all the draws."""
        if self.is_light:
            return map_rows_on_host(self.function, *self.draws)
        return map_rows(stage(self.function, *self.at(0)), *self.draws)


def log_likelihood(
    fit: FitRecord, data: Any, seed: int | None, *, by_row: bool = False
) -> dict[str, np.ndarray]:
    """With `by_row`, rows that share one event each get their term given the others."""
    seed = resolve_seed(fit.seed if seed is None else seed)
    with precision(fit.dtype):
        problem = fit._origin.problem if data is None else observed_problem(fit, data)
        leading = next((x.shape[:2] for x in fit._posterior.chains.values()), (1, 1))
        observed = problem.of_kind("observe")
        size = sum(np.prod(s.shape[: len(s.shape) - s.event_dim]) for s in observed.values())
        mend = "Pass the rows as `data` some at a time, or use to_arviz(log_likelihood=False)."
        require_memory(8.0 * leading[0] * leading[1] * size, mend)
        terms = pointwise(fit, None if data is None else problem, seed, by_row=by_row).table()
    return {name: terms[name].reshape(leading + terms[name].shape[1:]) for name in observed}


def pointwise(fit: FitRecord, new: Problem | None, seed: int, *, by_row: bool) -> Pointwise:
    """The terms of `new`, or of the fitted rows, at the fit's own draws."""
    fitted = fit._origin.problem
    problem = fitted if new is None else new
    leading, posterior = flat_chains(fit, seed)
    count = leading[0] * leading[1]
    is_held_out = new is not None and observations_differ(fitted, problem)
    carried = Carried(fit, problem, posterior, observed=is_held_out)
    if new is None and posterior.keys() >= fitted.latents.keys():
        draws = {name: posterior[name] for name in fitted.latents}
    else:
        draws = latents_for_likelihood(fit, problem, posterior, carried, count, seed)
    return pointwise_on(fit, problem, draws, count, carried, by_row=by_row)


def pointwise_on(
    fit: FitRecord,
    problem: Problem,
    draws: Arrays,
    count: int,
    carried: Carried | None = None,
    *,
    by_row: bool = False,
) -> Pointwise:
    """Each row's own finite latents are summed out: given them, leaving the row out is unstable.

    So are any latents that `draws` lacks.
    """
    problem, params = replace(problem, model=Predictive(problem.model)), fit.params
    observed = problem.of_kind("observe")
    rows = {site.shape[: len(site.shape) - site.event_dim] for site in observed.values()} - {()}
    own = {name for name, site in problem.latents.items() if site.finite and site.shape in rows}
    gaps = {name: gap for name, gap in problem.gaps.items() if gap.imputed.any()}
    longest = max(rows, key=math.prod, default=())  # a smaller site is shared, as by a group
    of_rows = [gap.latent for name, gap in gaps.items() if observed[name].shape == longest]
    own |= {name for name in of_rows if problem.sites[name].finite}
    lacking = problem.latents.keys() - draws
    is_carried = carried is not None and not carried.names.isdisjoint(observed)
    if (own or lacking) and not is_carried and not any(observed[x].event_dim for x in gaps):
        # If the rows are tied, they keep their draws.
        with contextlib.nullcontext() if lacking else contextlib.suppress(StructureError):
            shared = {name: x for name, x in draws.items() if name not in own}
            summed = _without_gaps(recovery.left_out_terms(problem, shared, params), gaps)
            found = Pointwise(lambda draw, _: summed(draw), (shared, np.arange(count)), False)
            jax.eval_shape(found.function, *found.at(0))
            return found

    def terms(values: Arrays, fitted: Arrays, _: Any) -> dict[str, Any]:
        def handler(model: Callable[..., Any]) -> Callable[..., Any]:
            model = carried.around(model, fitted) if carried else model
            model = _SeenEntries(model, gaps, by_row)
            return _NoteRowTerms(model) if by_row else model

        run = problem.trace({**params, **values}, handler=handler)
        return {name: _terms_of(run[name]) for name in observed}

    return Pointwise(terms, (dict(draws), carried.draws if carried else {}, np.arange(count)), True)


def _without_gaps(terms: Callable[[Arrays], Any], gaps: Gaps) -> Callable[[Arrays], Any]:
    def seen(draw: Arrays) -> dict[str, Any]:
        found = terms(draw)
        return found | {name: jnp.where(gap.missing, 0, found[name]) for name, gap in gaps.items()}

    return seen


class _SeenEntries(Handler):
    """Leaves out the terms of imputed entries, which are no observations."""

    def __init__(self, model: Callable[..., Any], gaps: Gaps, by_row: bool) -> None:
        super().__init__(model)
        self.gaps, self.by_row = gaps, by_row

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.name not in self.gaps or request.kind != "observe":
            return forward(request)
        gap, base = self.gaps[request.name], unwrapped(request.distribution)
        seen = ~request.part_of(gap.missing) & (True if request.mask is None else request.mask)
        request = request.replace(mask=seen)
        if isinstance(base, MarkovChain):  # a step is scored given the imputed one before it
            terms = _counted(request, base.step_log_densities(request.value))
            shape = request.distribution.batch_shape
            if not (self.by_row and math.prod(shape) == 1 and not request.loops):
                terms = terms.sum(last_axes(terms.ndim - len(shape)))
            return forward(request.replace(notes={**request.notes, "rows": terms}))
        axes = last_axes(base.event_dim)
        is_partial = (gap.imputed.any(axes) & ~gap.missing.all(axes)).any()
        if is_partial and (parts_of(base, MarkovChain) or not base.allows_partial):
            raise request.error(
                "the entries that were seen have no density without those that were imputed, so "
                "there is no pointwise likelihood. Use to_arviz(log_likelihood=False).",
                StructureError,
            )
        return forward(request)


class _NoteRowTerms(Handler):
    """Notes the terms of the rows inside an event. The steps of a loop are rows already."""

    def handle(self, request: Site, forward: Forward) -> Site:
        has_rows = request.kind == "observe" and request.distribution.event_shape
        if has_rows and not request.loops and "rows" not in request.notes:
            present = request.present
            terms = row_log_densities(request.distribution, request.filled_value(), present)
            if terms is not None:
                request = request.replace(notes={**request.notes, "rows": _counted(request, terms)})
        return forward(request)


def _counted(site: Site, terms: Any) -> Any:
    """The terms of rows, scaled and masked as the site's own are."""
    if site.scale is not None:
        terms = terms * append_axes(jnp.asarray(site.scale), terms.ndim - np.ndim(site.scale))
    if (present := site.present) is None:
        return terms
    return jnp.where(present.any(last_axes(present.ndim - terms.ndim)), terms, 0)


def _terms_of(site: Site) -> Any:
    terms = site.notes.get("rows")
    return site.log_prob if terms is None else terms


def counted(observed: np.ndarray, rank: int) -> np.ndarray:
    """Which of a site's terms, of so many axes, are there. Its values have NaN in the gaps."""
    return ~np.isnan(observed).all(tuple(range(rank, observed.ndim)))
