"""Running the model forwards from its posterior.

A prediction has up to two runs. One replicates the observed entries, and reads none of them. The
other fills the missing entries given all that was seen. Keeping them apart is what stops a test
set's response from leaking into its own prediction.
"""

import functools
import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np

from ppl.distributions.arrays import append_axes, is_concrete, last_axes
from ppl.effects import Handler, Site, do
from ppl.effects.stack import Forward
from ppl.errors import DataError, DataWarning, Error
from ppl.results.posteriors.kinds import Arrays
from ppl.results.prediction.conditioning import draw_informed, informed_gaps, with_sites_as_latents
from ppl.results.prediction.forward import Known, Runs
from ppl.results.prediction.gaussian_processes import Carried
from ppl.results.prediction.interventions import interventions
from ppl.results.prediction.matching import downstream
from ppl.results.prediction.rebinding import (
    AsFitted,
    Model,
    new_arguments,
    new_problem,
    with_blank_outcomes,
)
from ppl.results.prediction.reuse import Reuse, latents_to_draw
from ppl.results.prediction.sampling import (
    flat_chains,
    observed_problem,
    paired_draws,
    require_room,
    sample,
)
from ppl.results.prediction.series import Series
from ppl.results.record import FitRecord
from ppl.runtime.limits import require_count
from ppl.runtime.precision import precision
from ppl.runtime.randomness import resolve_seed
from ppl.runtime.user_code.source import warn
from ppl.tracing.data.binding import Data
from ppl.tracing.missing.censoring import Uncensored, outcome_limits
from ppl.tracing.observations import given_values
from ppl.tracing.problem import Problem
from ppl.tracing.survey import SiteInfo

_SHOWN = ("sample", "observe", "deterministic")


def predict(
    fit: FitRecord,
    data: Any,
    draws: int,
    seed: int | None,
    model: Model | None,
    keep_observed: bool,
) -> dict[str, np.ndarray]:
    draws, seed = require_count("draws", draws), resolve_seed(seed)
    with precision(fit.dtype):
        fitted = fit._origin.problem
        problem, moved = _problem_to_predict(fit, data, model)
        require_room(problem.sites, draws)
        series = Series(fitted, problem, given_values(problem))
        posterior = paired_draws(fit, latents_to_draw(series), draws)
        return _predicted(fit, series, posterior, moved, draws, seed, keep_observed)


def replicate(fit: FitRecord) -> dict[str, np.ndarray]:
    """Fresh observations at each of the fit's own draws: `{name: (chain, draw, ...)}`."""
    with precision(fit.dtype):
        problem, seed = _as_written(fit, fit._origin.problem), resolve_seed(fit.seed)
        leading, posterior = flat_chains(fit, seed)
        count = math.prod(leading)
        require_room(problem.sites, count)
        series = Series(fit._origin.problem, problem, given_values(problem))
        values = _predicted(fit, series, posterior, (), count, seed, False)
    observed = problem.of_kind("observe")
    return {name: values[name].reshape(leading + site.shape) for name, site in observed.items()}


def reconstruct(fit: FitRecord, data: Any, draws: int, seed: int | None) -> dict[str, np.ndarray]:
    draws, seed = require_count("draws", draws), resolve_seed(seed)
    latents = sample(fit, draws, data, seed)
    with precision(fit.dtype):
        rows = fit._origin.problem if data is None else observed_problem(fit, data)
        problem = _as_written(fit, rows)
        require_room(problem.sites, draws)
        carried = Carried(fit, problem, latents, observed=False, moved=problem.sites)
        known = Known.whole({name: latents[name] for name in problem.latents})
        return Runs(problem, carried, draws, seed).run(problem.of_kind(*_SHOWN), known)


def latents_for_likelihood(
    fit: FitRecord, problem: Problem, posterior: Arrays, carried: Carried, draws: int, seed: int
) -> dict[str, np.ndarray]:
    """The latents of held-out rows. Those that the fit has not seen come from their priors."""
    written = _as_written(fit, problem)
    series = Series(fit._origin.problem, written, given_values(written))
    known = Reuse(series, posterior, carried.names).for_likelihood()
    if all(map(known.has_all, problem.latents)):
        return {name: known.values[name] for name in problem.latents}
    names = written.of_kind("sample", "observe")
    values = Runs(written, carried, draws, seed).run(names, known, written.of_kind("observe"))
    for name, gap in problem.gaps.items():
        values[gap.latent] = values[name] if gap.in_place else values[name][:, gap.events]
    return {name: values[name] for name in problem.latents}


def _as_written(fit: FitRecord, problem: Problem) -> Problem:
    """The problem with what the fit has learnt, and without latents for its missing values."""
    fitted = fit._origin.problem
    model = AsFitted(fitted.written, fit) if problem is fitted else problem.written
    sites = {name: site for name, site in problem.sites.items() if not site.is_gap}
    return replace(problem, model=Uncensored(model, outcome_limits(fitted)), sites=sites, gaps={})


def _problem_to_predict(fit: FitRecord, data: Any, model: Model | None) -> tuple[Problem, set[str]]:
    """The model on the data under any interventions, and the sites downstream of those."""
    fitted = fit._origin.problem
    base, settings = interventions(fit, model)
    base = Uncensored(base, outcome_limits(fitted))

    def intervened(inner: Model) -> Model:
        for values in settings:
            inner = do(inner, values)
        return inner

    checked = _checked(fit, intervened(base), new_arguments(fitted, data))
    as_fitted: Any = checked.model.function  # type: ignore[attr-defined]
    problem = replace(checked, model=as_fitted)
    names = [name for values in settings for name in values]
    moved = downstream(problem, names, lambda mark: as_fitted.around(intervened(mark(base))))
    return problem, moved | _raw_forms(problem, moved)


def _predicted(
    fit: FitRecord,
    series: Series,
    posterior: Arrays,
    moved: Collection[str],
    draws: int,
    seed: int,
    keep_observed: bool,
) -> dict[str, np.ndarray]:
    fitted, problem = series.fitted, series.new
    is_new = problem.data is not fitted.data
    carried = Carried(fit, problem, posterior, observed=is_new or not keep_observed, moved=moved)
    # An intervention makes data obsolete, and a carried process has taken in the fitted ones.
    ignored = {*moved, *(() if keep_observed else carried.names)}
    ignored -= {name for name, site in problem.sites.items() if site.fixed}
    given = {k: np.full(x.shape, np.nan) if k in ignored else x for k, x in series.given.items()}
    reuse = Reuse(series, posterior, {*moved, *carried.names})
    runs, shown = Runs(problem, carried, draws, seed), problem.of_kind(*_SHOWN)
    missing = {name: np.isnan(x) for name, x in given.items()}
    free = [flags for name, flags in missing.items() if not problem.sites[name].fixed]
    replicated = functools.cache(lambda: _replicated(runs, reuse))
    if is_new and series.beginnings and not series.has_values:
        return replicated()
    if not keep_observed:
        _warn_of_redrawn_covariates(fitted, problem, missing)
        if not any(flags.any() for flags in free):
            return replicated()
    known = reuse.for_filling()
    if any(flags.any() for flags in missing.values()) and reuse.has_news:
        known = _informed(runs, reuse, given, replicated) or known
    filled = runs.run(shown, known, given.keys() - ignored, uncensored=keep_observed)
    if keep_observed or all(flags.all() for flags in free):
        return filled
    return _merged(runs, filled, replicated(), missing)


def _informed(
    runs: Runs, reuse: Reuse, given: Arrays, replicated: Callable[[], Arrays]
) -> Known | None:
    """What the new values say of the entries behind the missing ones; None if it is nothing."""
    shared = reuse.group_covariates()
    problem = with_sites_as_latents(runs.problem, shared)
    own = {name: x for name, x in given.items() if name not in shared}
    if not (gaps := informed_gaps(problem, own, reuse.inferable())):
        return None
    names = problem.of_kind("sample", "observe")
    forward = runs.run(names, reuse.for_filling(), shared) if shared else replicated()
    others = Known.whole({name: forward[name] for name in problem.latents if name not in gaps})
    return others | draw_informed(problem, gaps, forward, runs.seed)


def _replicated(runs: Runs, reuse: Reuse) -> dict[str, np.ndarray]:
    """Fresh draws of all sites. Values appended to a series go on from its fitted end."""
    shown = runs.problem.of_kind(*_SHOWN)
    replicated = runs.run(shown, reuse.for_replicates())
    if (appended := reuse.appended) is None:
        return replicated
    return _merged(runs, runs.run(shown, reuse.for_appended(runs.draws)), replicated, appended)


def _merged(
    runs: Runs, filled: Arrays, replicated: Arrays, missing: Arrays
) -> dict[str, np.ndarray]:
    """Each site as filled where it stands for a missing entry, and as replicated elsewhere."""
    sites, merged, summaries = runs.problem.sites, {}, []
    for name in filled:
        flags = missing[name] if name in missing else _leads_to_gaps(sites, name, missing)
        if flags is None and sites[name].kind == "deterministic":
            summaries.append(name)
        merged[name] = (
            filled[name] if flags is None else np.where(flags, filled[name], replicated[name])
        )
    if summaries:  # such as a total over the rows, which must be that of the values returned
        random = {name: merged[name] for name in runs.problem.of_kind("sample", "observe")}
        merged |= runs.run(summaries, Known.whole(random))
    return merged


def _leads_to_gaps(sites: Any, name: str, missing: Arrays) -> np.ndarray | None:
    """Where a later observed site is missing in the site's own row; None if it has no rows."""
    order = list(sites)
    alike = {x: rank for x in missing if (rank := _common_axes(sites[name], sites[x]))}
    later = [x for x in alike if order.index(x) > order.index(name)] or list(alike)[-1:]
    flags = None
    for other in later:
        rows = missing[other].any(last_axes(missing[other].ndim - alike[other]))
        rows = append_axes(rows, len(sites[name].shape) - alike[other])
        flags = rows if flags is None else flags | rows
    return flags


def _common_axes(one: SiteInfo, other: SiteInfo) -> int:
    """How many leading axes two sites share: of one size, and not of different plates."""
    for axis, (size, other_size) in enumerate(zip(one.shape, other.shape, strict=False)):
        plates = {x.axes[axis] for x in (one, other) if axis < len(x.axes)} - {None}
        if size != other_size or len(plates) > 1:
            return axis
    return min(len(one.shape), len(other.shape))


def _warn_of_redrawn_covariates(fitted: Problem, problem: Problem, missing: Arrays) -> None:
    """A response that is passed is replicated with its imputed covariates, not given them."""
    if problem.data is fitted.data:
        return
    passed = {x for x, flags in missing.items() if not (flags.all() or problem.sites[x].fixed)}
    for name in [x for x in fitted.gaps if x in passed and len(passed) > 1]:
        readers = downstream(problem, [name], lambda mark: mark(problem.model)) & passed - {name}
        if readers:
            response = next(x for x in problem.sites if x in readers)
            warn(
                f"The new data hold both {name!r} and {response!r}, so both are drawn afresh, and "
                f"{response!r} does not follow the given {name!r}. To predict it from those "
                f"values, leave {response!r} out of the data or set it to NaN.",
                DataWarning,
            )
            return


def _checked(fit: FitRecord, model: Model, data: Data) -> Problem:
    """Check the model on the data. If it uses an absent outcome, as in len(y), give it NaN."""
    fitted = fit._origin.problem
    try:
        return new_problem(fit, model, data, _Placeholders)
    except (Error, TypeError, AttributeError) as error:
        if "NoneType" not in str(error) or data is fitted.data:
            raise
    blank = with_blank_outcomes(fitted, data.arguments, fitted.data.arguments)
    try:
        return new_problem(fit, model, replace(data, arguments=blank), _Placeholders)
    except (TypeError, AttributeError) as error:
        absent = [name for name in fitted.data.arguments if blank.get(name) is None]
        raise DataError(
            f"The model needs an argument that the new data lack, among {absent}: {error}. "
            "Pass it; for an outcome, a NaN in each row will do."
        ) from None


def _raw_forms(problem: Problem, moved: Collection[str]) -> set[str]:
    """The latents that `noncentre` has put in the place of moved ones."""
    pairs = ((problem.sites[name], problem.latents.get(f"{name}_raw")) for name in moved)
    return {raw.name for site, raw in pairs if raw and raw.line == site.line and not site.fixed}


class _Placeholders(Handler):
    """Shows the checks harmless observations, with the same rows left out as the real ones."""

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind != "observe" or (request.fixed and request.present is None):
            return forward(request)
        distribution, value = request.distribution, request.value
        is_blank = value is None or (is_concrete(value) and np.isnan(value).all())
        mask = request.mask if is_blank else request.present
        if mask is not None and mask.ndim > len(distribution.batch_shape):
            mask = mask.any(last_axes(mask.ndim - len(distribution.batch_shape)))
        filler = distribution.support.feasible_like(np.zeros(distribution.shape(), int))
        return forward(request.replace(value=filler, mask=mask))
