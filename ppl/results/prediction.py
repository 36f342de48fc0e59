"""Running the model forwards from its posterior."""

import hashlib
import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions.arrays import append_axes, is_concrete, last_axes
from ppl.distributions.simulator import is_simulated
from ppl.effects import Handler, Site, do
from ppl.effects.stack import Forward
from ppl.errors import DataError, Error, ModelError, StructureError
from ppl.results.fit import Fit
from ppl.results.interventions import interventions
from ppl.results.matching import Match, downstream, match_latents, row_plates
from ppl.results.posteriors import Arrays
from ppl.results.processes import Carried
from ppl.results.rebinding import (
    AsFitted,
    Model,
    new_arguments,
    new_problem,
    with_blank_outcomes,
)
from ppl.results.sampling import draws_of, flat_chains, observed_problem, require_room
from ppl.runtime.batching import map_rows
from ppl.runtime.limits import require_count
from ppl.runtime.precision import precision
from ppl.runtime.program import stage
from ppl.runtime.randomness import resolve_seed
from ppl.runtime.source import at
from ppl.tracing.binding import Data
from ppl.tracing.problem import Problem
from ppl.tracing.simulation import Validated, refuse_invalid_draws


def predict(
    fit: Fit, data: Any, draws: int, seed: int | None, model: Model | None, keep_observed: bool
) -> dict[str, np.ndarray]:
    draws, seed = require_count("draws", draws), resolve_seed(seed)
    with precision(fit.dtype):
        fitted = fit._origin.problem
        base, settings = interventions(fit, model)

        def intervened(inner: Model) -> Model:
            for values in settings:
                inner = do(inner, values)
            return inner

        checked = _checked(fit, intervened(base), new_arguments(fitted, data))
        as_fitted: Any = checked.model.function  # type: ignore[attr-defined]
        problem = replace(checked, model=as_fitted)
        require_room(problem.sites, draws)
        names = [name for values in settings for name in values]
        moved = downstream(problem, names, lambda mark: as_fitted.around(intervened(mark(base))))
        moved |= _raw_forms(problem, moved)
        wanted: Collection[str] = fitted.latents
        if not any(site.has_process for site in fitted.sites.values()):
            wanted = [name for name in wanted if _may_be_kept(fitted, problem, name)]
        posterior = draws_of(fit, wanted, draws, seed)
        observed = problem.data is not fitted.data or not keep_observed
        carried = Carried(fit, problem, posterior, observed=observed, moved=moved)
        matches = match_latents(fitted, problem, set(posterior) - moved - carried.names)
        shown = problem.of_kind("sample", "observe", "deterministic")
        return forward(
            problem, matches, carried, posterior, shown, draws, seed, keep_observed, moved
        )


def _may_be_kept(fitted: Problem, new: Problem, name: str) -> bool:
    return new.data is fitted.data or row_plates(fitted).isdisjoint(fitted.sites[name].axes)


def reconstruct(fit: Fit, data: Any, draws: int, seed: int | None) -> dict[str, np.ndarray]:
    draws, seed = require_count("draws", draws), resolve_seed(seed)
    latents = fit.sample(draws, data, seed=seed)
    with precision(fit.dtype):
        fitted = fit._origin.problem
        problem = replace(fitted, model=AsFitted(fitted.model, fit))
        problem = problem if data is None else observed_problem(fit, data)
        require_room(problem.sites, draws)
        matches = {name: Match(s.shape, {}) for name, s in problem.latents.items()}
        carried = Carried(fit, problem, latents, observed=False, moved=problem.sites)
        shown = problem.of_kind("sample", "observe", "deterministic")
        return forward(problem, matches, carried, latents, shown, draws, seed)


def _checked(fit: Fit, model: Model, data: Data) -> Problem:
    """Check the model on the data. If it uses an absent outcome, as in len(y), give it NaN."""
    fitted = fit._origin.problem
    try:
        return new_problem(fit, model, data, _Placeholders)
    except (Error, TypeError, AttributeError) as error:
        if "NoneType" not in str(error) or data is fitted.data:
            raise
    blank = with_blank_outcomes(fitted, data.arguments, fitted.data.arguments)
    try:
        return new_problem(fit, model, Data(blank, data.unused_columns), _Placeholders)
    except (TypeError, AttributeError) as error:
        absent = [name for name in fitted.data.arguments if blank.get(name) is None]
        raise DataError(
            f"The model needs an argument that the new data lack, among {absent}: {error}. "
            "Pass it; for an outcome, a NaN in each row will do."
        ) from None


def replicate(fit: Fit) -> dict[str, np.ndarray]:
    """Fresh observations at each of the fit's own draws: `{name: (chain, draw, ...)}`."""
    with precision(fit.dtype):
        fitted, seed = fit._origin.problem, resolve_seed(fit.seed)
        problem = replace(fitted, model=AsFitted(fitted.model, fit))
        leading, posterior = flat_chains(fit, seed)
        count, names = math.prod(leading), problem.of_kind("observe")
        require_room(problem.sites, count)
        matches = match_latents(fitted, problem, posterior)
        carried = Carried(fit, problem, posterior, observed=True)
        values = forward(problem, matches, carried, posterior, names, count, seed)
    return {name: x.reshape(leading + x.shape[1:]) for name, x in values.items()}


def _raw_forms(problem: Problem, moved: Collection[str]) -> set[str]:
    """The latents that `noncentre` has put in the place of moved ones."""
    pairs = ((problem.sites[name], problem.latents.get(f"{name}_raw")) for name in moved)
    return {raw.name for site, raw in pairs if raw and raw.line == site.line and not site.fixed}


def forward(
    problem: Problem,
    matches: Mapping[str, Match],
    carried: Carried,
    posterior: Arrays,
    names: Collection[str],
    draws: int,
    seed: int,
    keep_observed: bool = False,
    moved: Collection[str] = (),
) -> dict[str, np.ndarray]:
    """Draws of the named sites: of matched latents from `posterior`, and of the rest afresh.

    The data of the `moved` sites are ignored, as an intervention has made them obsolete.
    """
    seen = {name: match.seen for name, match in matches.items()}
    fresh = [name for name in problem.latents if name not in seen or not seen[name].all()]
    _refuse_factors(problem, fresh)
    kept = {name: match.take(posterior[name]) for name, match in matches.items()}
    rules: dict[str, list[str]] = {}

    # A carried process has taken in the fitted data already.
    ignored = {*moved, *(() if keep_observed else carried.names)}

    def draw(values: Arrays, fitted: Arrays, key: Any) -> Any:
        def handler(model: Model) -> Model:
            latents = _Latents(carried.around(Validated(model, rules), fitted), values, seen, key)
            return _Observations(latents, keep_observed, ignored, key)

        run = problem.trace(key=key, handler=handler)
        drawn = [*fresh, *problem.of_kind("observe")]
        notes = {name: run[name].notes for name in drawn}
        return {name: run[name].value for name in names}, notes

    keys = np.random.default_rng([seed, 2]).integers(2**32, size=(draws, 2), dtype=np.uint32)
    rows = kept, carried.draws, keys
    values, notes = map_rows(stage(draw, *jax.tree.map(lambda x: x[0], rows)), *rows)
    valid = {name: note["valid"] for name, note in notes.items() if "undefined" not in note}
    refuse_invalid_draws(problem, {name: rules[name] for name in valid}, valid)
    for name in filter(values.__contains__, notes):
        if np.any(undefined := notes[name].get("undefined", False)):
            undefined = append_axes(undefined, values[name].ndim - undefined.ndim)
            values[name] = np.where(undefined, np.nan, values[name])
    return {name: values[name] for name in names}


def _refuse_factors(problem: Problem, fresh: Collection[str]) -> None:
    factors = problem.of_kind("factor")
    moved = downstream(problem, fresh, lambda mark: mark(problem.model)) if factors else set()
    for name in filter(moved.__contains__, factors):
        raise StructureError(
            f"The factor {name!r} depends on latents that must be drawn afresh here "
            f"({', '.join(map(repr, fresh))}), and a forward draw would ignore it. Fit the model "
            f"with the new rows included and their outcomes set to NaN.{at(factors[name].line)}"
        )


class _Placeholders(Handler):
    """Shows the checks harmless observations, with the same rows left out as the real ones."""

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind == "observe" and not request.fixed:
            distribution = request.distribution
            value = request.value
            is_blank = value is None or (is_concrete(value) and np.isnan(value).all())
            mask = request.mask if is_blank else request.present
            if mask is not None and mask.ndim > len(distribution.batch_shape):
                mask = mask.any(last_axes(mask.ndim - len(distribution.batch_shape)))
            filler = distribution.support.feasible_like(np.zeros(distribution.shape(), int))
            request = request.replace(value=filler, mask=mask)
        return forward(request)


def _own_key(key: Any, request: Site, purpose: str) -> Any:
    """The draw's key is random already, so an XOR will do: it is far quicker to compile."""
    digest = hashlib.blake2b(f"{purpose} {request.name}".encode(), digest_size=8).digest()
    key = key ^ np.frombuffer(digest, "<u4")
    for loop in request.loops:
        key = jax.random.fold_in(key, loop.position)
    return key


def draw_afresh(request: Site, key: Any) -> Any:
    try:
        return request.distribution.sample(_own_key(key, request, "fresh"))
    except ModelError as error:
        raise request.error(f"it must be drawn afresh here, but: {error}") from None


class _Latents(Handler):
    """Gives the seen elements of latents their values, and draws the rest from the hierarchy."""

    def __init__(self, model: Model, values: Arrays, seen: Arrays, key: Any) -> None:
        super().__init__(model)
        self.values, self.seen, self.key = values, seen, key

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind != "sample":
            return forward(request)
        if request.name not in self.values:
            return forward(request.replace(value=draw_afresh(request, self.key)))
        value, seen = request.part_of(self.values[request.name]), self.seen[request.name]
        if not seen.all():
            value = jnp.where(request.part_of(seen), value, draw_afresh(request, self.key))
        return forward(request.replace(value=value))


class _Observations(Handler):
    """Draws observed sites afresh. A missing entry is drawn given the rest of its own event."""

    def __init__(self, model: Model, keep: bool, moved: Collection[str], key: Any) -> None:
        super().__init__(model)
        self.keep, self.moved, self.key = keep, moved, key

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind != "observe":
            return forward(request)
        distribution = request.distribution
        has_data = request.value is not None and (request.fixed or request.name not in self.moved)
        is_kept = has_data and (self.keep or request.fixed)
        present = None if request.value is None else request.present
        value = request.value if is_kept else draw_afresh(request, self.key)
        is_partial = distribution.event_shape and distribution.allows_partial
        if has_data and present is not None and (is_kept or is_partial):
            key = _own_key(self.key, request, "missing")
            filled = distribution.complete(key, request.filled_value(), present)
            value = filled if is_kept else jnp.where(present, value, filled)
        notes = dict(request.notes)
        if (present is not None or request.mask is not None) and not is_simulated(distribution):
            # A row that is left out may have gaps in its covariates, and then has no prediction.
            notes["undefined"] = ~(distribution.log_prob(value) > -jnp.inf)
        return forward(request.replace(value=value, mask=None, notes=notes))
