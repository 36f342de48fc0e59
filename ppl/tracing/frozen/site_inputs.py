"""A quick test of whether a model is still the same program, within one release of ppl.

ppl's own densities cannot change while it runs, so it is enough to hash what the model passes to
them. That avoids tracing the densities.
"""

from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from ppl.distributions.pytree import Pytree
from ppl.effects import Handler, Site
from ppl.runtime.host_calls import HOST_CALL
from ppl.runtime.jaxpr.blocks import Traced, trace_block
from ppl.runtime.jaxpr.digests import digest, traced_digests
from ppl.runtime.types import PyTree
from ppl.runtime.user_code.introspection import package_of
from ppl.tracing.problem import Problem, Values
from ppl.tracing.stand_ins import DrawStandIn, InputStandIn
from ppl.tracing.unknowns import UnknownParams, blank_latents


def input_digests(
    problem: Problem, *, python_calls: bool = True, simulates: bool = True
) -> dict[str, str]:
    """Hash, for each site except the params, the program and constants that compute its inputs.

    Args:
        problem: The model and its data.
        python_calls: Passed on to `traced_digests`.
        simulates: Whether to call simulators. If not, only their inputs are hashed.
    """
    traced, structure, forms = _traced_inputs(problem, DrawStandIn if simulates else InputStandIn)
    hashes = structure.unflatten(traced_digests(traced, python_calls))
    return {name: digest([repr(form), *hashes[name]]) for name, form in forms.items()}


def simulates_in_numpy(problem: Problem) -> bool:
    """Whether the model has a simulator that cannot be traced."""
    if not problem.simulators:
        return False
    block = _traced_inputs(problem, DrawStandIn)[0].block
    return any(operation.primitive is HOST_CALL for operation in block.operations())


def _traced_inputs(
    problem: Problem, stand_in: type[Handler]
) -> tuple[Traced, Any, dict[str, object]]:
    """Trace the arrays that the model passes to each site.

    Returns:
        The traced program, the tree structure of its result, and each site's `_site_form`.
    """
    forms: dict[str, object] = {}

    def inputs(latents: Values, scalar: jax.Array) -> dict[str, list[ArrayLike]]:
        run = problem.trace(
            latents, in_support=False, handler=lambda model: UnknownParams(stand_in(model), scalar)
        )
        arrays: dict[str, list[ArrayLike]] = {name: [] for name in run if run[name].kind != "param"}
        forms.update({name: _site_form(run[name], arrays[name]) for name in arrays})
        return arrays

    return *trace_block(inputs, blank_latents(problem), 0.0), forms


class _HoldsUserCode(Exception):
    """A distribution holds the user's own function or class, so its density must be traced."""


def _site_form(site: Site, arrays: list[ArrayLike]) -> object:
    """Describe everything about a site except its arrays, which are appended to `arrays`."""
    form = _form([site.kind, site.value, site.mask, site.scale, site.stacked_log_prob], arrays)
    try:
        return form, _form(site.distribution, arrays)
    except _HoldsUserCode:
        return form, _form(site.log_prob, arrays)


def _form(value: PyTree, arrays: list[ArrayLike]) -> object:
    if value is None or isinstance(value, bool | int | float | str | np.generic):
        return value
    if isinstance(value, jax.Array) or np.dtype(getattr(value, "dtype", object)).kind in "biufc":
        arrays.append(value)
        return "array"
    if isinstance(value, list | tuple):
        return [_form(part, arrays) for part in value]
    if isinstance(value, Pytree) and package_of(type(value).__module__) == "ppl":
        return type(value).__name__, _form(sorted(vars(value).items()), arrays)
    raise _HoldsUserCode
