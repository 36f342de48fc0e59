"""Limits of censoring that were taken from the observed values, and so bind no prediction.

`Censored(d, high=np.where(ended, np.inf, time))` says how the rows were recorded. A new row could
not be given such a limit without its outcome, so it is drawn from `d`. A fixed limit still clips.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions import Censored, Distribution, Truncated
from ppl.distributions.arrays import as_float
from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.errors import Error
from ppl.runtime.program import stage
from ppl.tracing.data.arrays import as_data_array
from ppl.tracing.problem import Problem

Sides = Mapping[str, frozenset[str]]  # for each site, which of "low" and "high"
_ENDS = {"low": -np.inf, "high": np.inf}


def outcome_limits(problem: Problem) -> Sides:
    """The limits of the observed `Censored` sites that their own values decide."""
    names = [name for name, x in problem.of_kind("observe").items() if x.is_censored and x.has_data]
    if not names:
        return {}
    found, sides = _limits(problem, names), {}
    for name, own in found.items():
        shifted = _with_shifted_outcome(problem, name, own["value"])
        counted = ~np.isnan(own["value"])
        sides[name] = frozenset(
            side
            for side in _ENDS
            if _is_only_where_met(own[side][counted], own["value"][counted])
            or (shifted and not np.array_equal(shifted[side][counted], own[side][counted]))
        )
    return {name: own for name, own in sides.items() if own}


def _is_only_where_met(limits: np.ndarray, values: np.ndarray) -> bool:
    is_met = limits == values
    return bool(is_met.any() and (is_met | np.isinf(limits)).all() and (limits != limits[0]).any())


def _with_shifted_outcome(problem: Problem, name: str, value: np.ndarray) -> Any:
    """The site's limits if the argument that holds its values were larger; None if that fails."""

    def shifted(argument: Any) -> Any:
        if not isinstance(argument, np.ndarray) or argument.dtype.kind not in "if":
            return argument
        return as_data_array(argument + 1) if np.array_equal(argument, value, True) else argument

    arguments = jax.tree.map(shifted, dict(problem.data.arguments))
    other = replace(problem, data=replace(problem.data, arguments=arguments))
    try:
        return _limits(other, [name])[name]
    except Error:
        return None


def _limits(problem: Problem, names: list[str]) -> dict[str, dict[str, np.ndarray]]:
    def notes(values: Any) -> dict[str, Any]:
        run = problem.trace(values, handler=_NoteLimits)
        return {name: dict(run[name].notes) for name in names}

    values = problem.probe_values()
    return stage(notes, values).on_host(values)


def _limit(censored: Censored, side: str) -> Any:
    limit = getattr(censored, side)
    return jnp.broadcast_to(as_float(_ENDS[side] if limit is None else limit), censored.shape())


class _NoteLimits(Handler):
    def handle(self, request: Site, forward: Forward) -> Site:
        if isinstance(request.distribution, Censored) and request.value is not None:
            notes = {side: _limit(request.distribution, side) for side in _ENDS}
            request = request.replace(notes={**notes, "value": as_float(request.value)})
        return forward(request)


class Uncensored(Handler):
    """Lifts the limits on some sides. A site with data notes in `censored` what was lifted."""

    def __init__(self, model: Callable[..., Any], sides: Sides) -> None:
        super().__init__(model)
        self.sides = sides

    def handle(self, request: Site, forward: Forward) -> Site:
        censored = request.distribution
        if request.name not in self.sides or not isinstance(censored, Censored) or request.fixed:
            return forward(request)
        kept = {side: getattr(censored, side) for side in _ENDS.keys() - self.sides[request.name]}
        kept = {side: limit for side, limit in kept.items() if limit is not None}
        lifted: Distribution = Censored(censored.base, **kept) if kept else censored.base
        request = request.replace(distribution=lifted.expand(censored.batch_shape))
        if request.value is not None:
            request = request.replace(censored=(censored, self.sides[request.name]))
        return forward(request)


def beyond_limits(request: Site, key: Any, value: Any) -> Any:
    """Replace each value that stands at a lifted limit by a draw from beyond that limit."""
    if request.censored is None:
        return value
    censored, sides = request.censored
    at = {side: side in sides and request.value == _limit(censored, side) for side in _ENDS}
    # A value at the upper limit is a lower bound on the true one, and the reverse.
    low = jnp.where(at["high"], _limit(censored, "high"), -np.inf)
    high = jnp.where(at["low"], _limit(censored, "low"), np.inf)
    beyond = Truncated(censored.base.expand(censored.batch_shape), low, high).sample(key)
    return jnp.where(jnp.logical_or(at["low"], at["high"]), beyond, value)
