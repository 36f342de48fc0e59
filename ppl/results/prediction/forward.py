"""Running a model forwards, with some entries of its sites known at each draw."""

import hashlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions.arrays import append_axes, is_concrete
from ppl.distributions.simulator import is_simulated
from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.errors import ModelError, StructureError
from ppl.results.posteriors.kinds import Arrays
from ppl.results.prediction.gaussian_processes import Carried
from ppl.results.prediction.matching import Match, downstream
from ppl.runtime.batching import map_rows
from ppl.runtime.program import stage
from ppl.runtime.user_code.source import at
from ppl.tracing.missing.censoring import beyond_limits
from ppl.tracing.missing.gaps import with_fillers
from ppl.tracing.problem import Problem
from ppl.tracing.simulation import Validated, refuse_invalid_draws

Model = Callable[..., Any]


@dataclass(frozen=True)
class Known:
    """Draws of sites, `{name: (draws, ...)}`, that hold in the `entries` flagged for each site."""

    values: Arrays = field(default_factory=dict)
    entries: Arrays = field(default_factory=dict)

    @classmethod
    def matched(cls, matches: Mapping[str, Match], posterior: Arrays) -> "Known":
        values = {name: match.take(posterior[name]) for name, match in matches.items()}
        return cls(values, {name: match.seen for name, match in matches.items()})

    @classmethod
    def whole(cls, values: Arrays) -> "Known":
        return cls(values, {name: np.ones(x.shape[1:], bool) for name, x in values.items()})

    def __or__(self, other: "Known") -> "Known":
        return Known({**self.values, **other.values}, {**self.entries, **other.entries})

    def has_all(self, name: str) -> bool:
        return name in self.entries and bool(self.entries[name].all())


@dataclass(frozen=True)
class Runs:
    """Forward runs that share their random numbers, so a site differs only if its parents do."""

    problem: Problem
    carried: Carried
    draws: int
    seed: int

    def run(
        self,
        names: Collection[str],
        known: Known,
        kept: Collection[str] = (),
        uncensored: bool = False,
    ) -> dict[str, np.ndarray]:
        """Draws of the named sites, in which whatever is not `known` is drawn given its parents.

        The observed sites in `kept`, and those that `condition` fixed, also keep their data. If
        `uncensored`, their censored values are drawn from beyond their limits.
        """
        problem = self.problem
        fresh = [name for name in problem.latents if not known.has_all(name)]
        _refuse_factors(problem, fresh)
        rules: dict[str, list[str]] = {}

        def draw(values: Arrays, fitted: Arrays, key: Any) -> Any:
            def handler(model: Model) -> Model:
                model = self.carried.around(Validated(model, rules), fitted)
                return _Drawing(model, Known(values, known.entries), kept, uncensored, key)

            run = problem.trace(key=key, handler=handler)
            notes = {name: run[name].notes for name in [*fresh, *problem.of_kind("observe")]}
            return {name: run[name].value for name in names}, notes

        rng = np.random.default_rng([self.seed, 2])
        keys = rng.integers(2**32, size=(self.draws, 2), dtype=np.uint32)
        rows = dict(known.values), self.carried.draws, keys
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


class _Drawing(Handler):
    """Gives each random site its known entries, and draws the others given those."""

    def __init__(
        self, model: Model, known: Known, kept: Collection[str], uncensored: bool, key: Any
    ) -> None:
        super().__init__(model)
        self.known, self.kept, self.uncensored, self.key = known, kept, uncensored, key

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind == "sample":
            return forward(request.replace(value=self._completed(request, None, None)))
        if request.kind != "observe":
            return forward(request)
        distribution, notes = request.distribution, dict(request.notes)
        present = None if request.value is None else request.present
        if request.value is None or not (request.fixed or request.name in self.kept):
            value = self._completed(request, None, None)
        elif present is None:
            value = with_fillers(request, np.False_)
        else:
            value = self._completed(request, with_fillers(request, ~present), present)
        if self.uncensored and request.name in self.kept:
            value = beyond_limits(request, _own_key(self.key, request, "censored"), value)
        if (present is not None or request.mask is not None) and not is_simulated(distribution):
            # A row that is left out may have gaps in its covariates, and then has no prediction.
            notes["undefined"] = ~(distribution.log_prob(value) > -jnp.inf)
        return forward(request.replace(value=value, mask=None, notes=notes))

    def _completed(self, request: Site, value: Any, present: Any) -> Any:
        """Add the known entries to those `present` in `value`, and draw the rest."""
        name, distribution = request.name, request.distribution
        if name in self.known.values:
            own = request.part_of(self.known.values[name])
            if self.known.has_all(name):
                return (
                    own
                    if request.kind == "sample"
                    else with_fillers(request.replace(value=own), False)
                )
            entries = request.part_of(self.known.entries[name])
            own = with_fillers(request.replace(value=own), ~entries)
            value = own if value is None else jnp.where(present, value, own)
            present = entries if present is None else present | entries
        if value is None or (is_concrete(present) and not present.any()):
            return draw_afresh(request, self.key)
        # Single numbers get the draws that they would have if no value had been passed.
        key = _own_key(self.key, request, "missing" if distribution.event_shape else "fresh")
        try:
            return distribution.complete(key, value, present)
        except ModelError as error:
            raise request.error(f"it must be drawn afresh here, but: {error}") from None
