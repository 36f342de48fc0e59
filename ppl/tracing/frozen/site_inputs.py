"""A quick way to tell whether a model is still the same program, in this release of ppl.

ppl's own densities do not change, so it is enough to hash what the model hands to them.
"""

from typing import Any

import jax
import numpy as np

from ppl.distributions.pytree import Pytree
from ppl.effects import Handler, Site
from ppl.runtime.host_calls import HOST_CALL
from ppl.runtime.jaxpr.blocks import Traced, trace_block
from ppl.runtime.jaxpr.digests import digest, traced_digests
from ppl.runtime.user_code.introspection import package_of
from ppl.tracing.problem import Problem, Values
from ppl.tracing.stand_ins import OnDraws, OnInputs
from ppl.tracing.unknowns import UnknownParams, blank_latents


def input_digests(
    problem: Problem, *, python_calls: bool = True, simulates: bool = True
) -> dict[str, str]:
    """For each site but the params, a hash of the traced program and the constants behind it.

    For `python_calls`, see `traced_digests`. Unless it `simulates`, a simulator is not called, and
    counts only with its inputs.
    """
    traced, structure, forms = _traced_inputs(problem, OnDraws if simulates else OnInputs)
    hashes = structure.unflatten(traced_digests(traced, python_calls))
    return {name: digest([repr(form), *hashes[name]]) for name, form in forms.items()}


def simulates_in_numpy(problem: Problem) -> bool:
    """Whether the model has a simulator that cannot be traced."""
    if not problem.simulators:
        return False
    block = _traced_inputs(problem, OnDraws)[0].block
    return any(operation.primitive is HOST_CALL for operation in block.operations())


def _traced_inputs(problem: Problem, stand_in: type[Handler]) -> tuple[Traced, Any, dict[str, Any]]:
    """The program of each site's arrays, the structure of its result, and the sites' forms."""
    forms: dict[str, Any] = {}

    def inputs(latents: Values, scalar: Any) -> dict[str, list[Any]]:
        run = problem.trace(
            latents, in_support=False, handler=lambda model: UnknownParams(stand_in(model), scalar)
        )
        arrays: dict[str, list[Any]] = {name: [] for name in run if run[name].kind != "param"}
        forms.update({name: _site_form(run[name], arrays[name]) for name in arrays})
        return arrays

    return *trace_block(inputs, blank_latents(problem), 0.0), forms


class _UsersCode(Exception):
    """A distribution holds a function or a class of the user's, which only tracing can read."""


def _site_form(site: Site, arrays: list[Any]) -> Any:
    """What the site is made of apart from arrays, which are added to `arrays`."""
    form = _form([site.kind, site.value, site.mask, site.scale, site.stacked_log_prob], arrays)
    try:
        return form, _form(site.distribution, arrays)
    except _UsersCode:
        return form, _form(site.log_prob, arrays)


def _form(value: Any, arrays: list[Any]) -> Any:
    if value is None or isinstance(value, bool | int | float | str | np.generic):
        return value
    if isinstance(value, jax.Array) or np.dtype(getattr(value, "dtype", object)).kind in "biufc":
        arrays.append(value)
        return "array"
    if isinstance(value, list | tuple):
        return [_form(part, arrays) for part in value]
    if isinstance(value, Pytree) and package_of(type(value).__module__) == "ppl":
        return type(value).__name__, _form(sorted(vars(value).items()), arrays)
    raise _UsersCode
