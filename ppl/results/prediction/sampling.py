"""Draws from a posterior, for the fitted rows or for new ones."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ppl.errors import DataError, StructureError
from ppl.results.origin import element_name
from ppl.results.posteriors.kinds import Arrays
from ppl.results.posteriors.marginals import FiniteMarginals
from ppl.results.posteriors.simulated import Simulated
from ppl.results.prediction.amortisation import answer
from ppl.results.prediction.matching import match_latents, observations_differ
from ppl.results.prediction.rebinding import new_arguments, new_problem
from ppl.results.prediction.series import Series
from ppl.results.record import FitRecord
from ppl.runtime.batching import map_rows_on_host
from ppl.runtime.limits import require_count, require_memory
from ppl.runtime.precision import precision
from ppl.runtime.randomness import resolve_seed
from ppl.structure.recovery import draw_missing
from ppl.tracing.observations import observations
from ppl.tracing.problem import Problem
from ppl.tracing.survey import SiteInfo


def require_room(sites: Mapping[str, SiteInfo], draws: int) -> None:
    require_memory(8 * draws * sum(site.size for site in sites.values()), "Ask for fewer draws.")


def sample(fit: FitRecord, n: int, data: Any, seed: int | None) -> dict[str, np.ndarray]:
    n, seed, origin = require_count("n", n), resolve_seed(seed), fit._origin
    sites = {name: s for name, s in origin.sites.items() if s.kind in ("sample", "deterministic")}
    require_room(sites, n)
    with precision(fit.dtype):
        if data is not None:
            return _for_new_rows(fit, n, data, seed)
        draws = latent_draws(fit, n, seed)
        lacking = {site.kind for name, site in sites.items() if name not in draws}
        if origin.has_model and lacking == {"deterministic"}:
            draws = with_deterministics(origin.problem, draws, fit.params, n)
    return {name: np.require(draws[name], requirements="W") for name in sites if name in draws}


def latent_draws(fit: FitRecord, n: int, seed: int) -> Arrays:
    return _with_all_latents(fit, fit._posterior.sample(n, seed), seed)


def paired_draws(fit: FitRecord, names: Collection[str], n: int) -> Arrays:
    """The `n` draws that every prediction uses, so that two predictions can be compared by row.

    Others than `names` may be left out: the fitted rows can be many.
    """
    draws = fit._posterior.evenly_spaced(names, n) if names else {}
    return draws if set(names) <= set(draws) else _with_all_latents(fit, draws, 0)


def flat_chains(fit: FitRecord, seed: int) -> tuple[tuple[int, ...], Arrays]:
    """The number of chains and of draws in each, and all those draws in order."""
    chains = fit._posterior.chains
    count, length = next((x.shape[:2] for x in chains.values()), (1, 1))
    flat = {name: x.reshape(count * length, *x.shape[2:]) for name, x in chains.items()}
    return (count, length), _with_all_latents(fit, flat, seed)


def _with_all_latents(fit: FitRecord, draws: Arrays, seed: int) -> Arrays:
    """Add draws of any latents that the engine integrated out and did not keep."""
    origin = fit._origin
    lacks = any(s.kind == "sample" and name not in draws for name, s in origin.sites.items())
    # An exact fit leaves out only latents that no evidence bears on, which can be drawn forwards.
    if not (lacks and origin.has_model) or isinstance(fit._posterior, FiniteMarginals):
        return draws
    latents = {name: x for name, x in draws.items() if name in origin.problem.latents}
    return {**draws, **draw_missing(origin.problem, latents, fit.params, seed)}


def with_deterministics(problem: Problem, draws: Arrays, params: Any, n: int) -> dict[str, Any]:
    latents = {name: draws[name] for name in problem.latents}

    def recorded(values: Arrays, _: Any) -> dict[str, Any]:
        run = problem.trace({**params, **values})
        return {name: run[name].value for name in problem.of_kind("deterministic")}

    values = latents | map_rows_on_host(recorded, latents, np.arange(n))
    return {name: values[name] for name in problem.sites if name in values}


def observed_problem(fit: FitRecord, data: Any) -> Problem:
    """The fitted model on new rows, which must come with their observations."""
    fitted = fit._origin.problem
    problem = new_problem(fit, fitted.written, new_arguments(fitted, data))
    for name, site in problem.of_kind("observe").items():
        if not site.has_data:
            raise DataError(
                f"The new data hold no value for the observed site {name!r}. Pass it, with NaN "
                "where it is missing; or to simulate it, use fit.predict."
            )
    return problem


def _for_new_rows(fit: FitRecord, n: int, data: Any, seed: int) -> dict[str, np.ndarray]:
    problem = observed_problem(fit, data)
    require_room(problem.of_kind("sample", "deterministic"), n)
    if isinstance(fit._posterior, Simulated):
        return answer(fit._posterior, fit._origin.problem, problem, n, seed)
    draws = kept_draws(fit, problem, n, seed)
    if len(draws) < len(problem.latents):
        draws = {**_infer_rows(fit, problem, draws, n, seed), **draws}
    return with_deterministics(problem, draws, fit.params, n)


def kept_draws(fit: FitRecord, problem: Problem, n: int, seed: int) -> dict[str, np.ndarray]:
    """Draws of the latents that keep their posterior on new rows."""
    fitted = fit._origin.problem
    matches = match_latents(
        fitted, problem, fitted.latents.keys() - _of_new_series(fitted, problem)
    )
    posterior = _draws_of(fit, matches, n, seed)
    matches = {name: match for name, match in matches.items() if name in posterior}
    for name, match in matches.items():
        if not match.seen.all():
            element = element_name(problem.sites[name], problem.plates, int(match.seen.argmin()))
            raise DataError(
                f"{element} was not in the fit, so it has no posterior. To learn it from the new "
                "rows, fit all the rows together; to draw it from the hierarchy, use fit.predict."
            )
    return {name: match.take(posterior[name]) for name, match in matches.items()}


def _of_new_series(fitted: Problem, new: Problem) -> set[str]:
    """The latents of series that must be inferred, since these are not just the fitted ones."""
    if new is fitted or not observations_differ(fitted, new):
        return set()
    return Series(fitted, new, observations(new)).latents


def _draws_of(fit: FitRecord, names: Collection[str], n: int, seed: int) -> Arrays:
    draws = fit._posterior.sample_of(names, n, seed) if names else {}
    return draws if set(names) <= set(draws) else _with_all_latents(fit, draws, seed)


def _infer_rows(fit: FitRecord, problem: Problem, kept: Arrays, n: int, seed: int) -> Arrays:
    if fit._posterior.row_sampler:
        return fit._posterior.row_sampler(problem, kept, n, seed)
    try:
        return draw_missing(problem, kept, fit.params, seed, n)
    except StructureError as error:
        raise StructureError(
            f"The latents of the new rows cannot be inferred exactly. {error}\nFit all the rows "
            "together, or use svi.fit with a guide that computes them from the data; a saved fit "
            "gets its guide back from svi.load(path, model, guide)."
        ) from None
