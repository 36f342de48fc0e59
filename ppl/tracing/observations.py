"""The observed values of a problem."""

from dataclasses import replace

import numpy as np

from ppl.distributions.arrays import as_float
from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.runtime.jaxpr.blocks import dependents
from ppl.runtime.program import stage
from ppl.runtime.types import AnyArray
from ppl.tracing.missing.gaps import with_fillers
from ppl.tracing.problem import Problem, Values


def observations(problem: Problem) -> dict[str, np.ndarray]:
    """Return the value of each observed site, with NaN where it is missing or masked."""

    def values_of(values: Values) -> dict[str, tuple[AnyArray, AnyArray | None]]:
        run = problem.trace(values)
        return {name: (run[name].value, run[name].present) for name in problem.of_kind("observe")}

    values = problem.probe_values()
    found = stage(values_of, values).on_host(values)
    observed = {}
    for name in problem.of_kind("observe"):
        value, present = found[name]
        if name in problem.gaps:
            present = ~problem.gaps[name].missing & (True if present is None else present)
        observed[name] = np.asarray(value) if present is None else np.where(present, value, np.nan)
    return observed


def given_values(problem: Problem) -> dict[str, np.ndarray]:
    """Like `observations`, for a problem whose missing values have not been made latents.

    A site that has no data is NaN throughout.
    """
    observed = problem.of_kind("observe")

    def values_of(latents: Values) -> dict[str, Values]:
        run = problem.trace(latents, handler=_NoteValues)
        return {name: run[name].notes for name in observed}

    latents = replace(problem, model=_NoteValues(problem.model)).probe_values()
    program = stage(values_of, latents)
    code, found = program.code, program.on_host(latents)
    dependent = dependents(code.block, code.block.inputs)
    depends = code.result.unflatten([slot in dependent for slot in code.block.outputs])
    # If a mask depends on latents, any entry might count, so all of them are kept.
    return {
        name: np.where(x["present"] | depends[name]["present"], x["value"], np.nan)
        for name, x in ((name, found[name]) for name in observed)
    }


class _NoteValues(Handler):
    """Notes each observed site's data, and fills its missing entries for the model's use."""

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.kind != "observe":
            return forward(request)
        blank = np.full(request.distribution.shape(), np.nan)
        given = request.replace(value=blank) if request.value is None else request
        present = np.True_ if given.present is None else given.present
        notes = {"value": as_float(given.value), "present": present}
        value = with_fillers(given, ~present)
        return forward(request.replace(value=value, mask=None, notes=notes))
