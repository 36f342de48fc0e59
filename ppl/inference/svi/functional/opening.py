"""Making a validated problem usable with other values of some of its data arrays.

Such arrays are called open. `prepare` establishes facts about the example data, such as that no
value is missing. For open arrays, each fact is either no longer assumed, checked again on the
traced data, or a reason to refuse other data.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions.arrays import last_axes
from ppl.distributions.bijectors import biject_to
from ppl.effects import Handler, Site
from ppl.effects.layers import weight_flags
from ppl.effects.stack import Forward
from ppl.errors import ModelError, StructureError
from ppl.inference.guides.base import Params
from ppl.inference.svi.noise import Rows
from ppl.inference.svi.open_data import Arrays, OpenProblem, supplying
from ppl.runtime.internals import is_traced
from ppl.runtime.jaxpr import blocks
from ppl.runtime.jaxpr.evaluation import run_in_jax
from ppl.runtime.types import Model, PyTree
from ppl.runtime.user_code.source import at
from ppl.structure.graphs.models import placeholders
from ppl.tracing.checks.indices import IndexWatch, has_chosen_mode
from ppl.tracing.missing.reading import Reading
from ppl.tracing.problem import Problem, Values
from ppl.tracing.survey import parameter_notes
from ppl.tracing.unknowns import UnknownParams, blank_latents

_HINT = "Leave `data` out of init and step, or call svi.build for each data set."


@dataclass(frozen=True)
class Opening:
    """A model or a written guide, ready for other values of some data arrays.

    Attributes:
        problem: The problem, without the facts that hold for the example alone.
        dependent_supports: The latents whose supports depend on the open arrays.
        dependent_params: The params whose initial values do.
        latents: Valid values of the latents, at which to run it for those initial values.
    """

    problem: OpenProblem
    dependent_supports: frozenset[str]
    dependent_params: frozenset[str]
    latents: Values

    def initial_params(self) -> Params:
        """The unconstrained values of the params that are initialised from the supplied arrays."""
        if not self.dependent_params:
            return {}
        run = self.problem.trace(self.latents)
        return {name: _unconstrained_value(run[name]) for name in self.dependent_params}

    def accepts(self, rows: Rows) -> jax.Array:
        """Whether these rows of the supplied arrays pass the checks that do not need a latent."""
        problem = self.problem

        def conditions(latents: Values, scalar: jax.Array) -> list[jax.Array]:
            run = problem.trace(
                latents,
                batches=rows,
                handler=lambda model: UnknownParams(_RecordConditions(model, problem), scalar),
            )
            return [jnp.all(x) for site in run.values() for x in site.notes.get("conditions", ())]

        shapes = placeholders(problem, problem.latents, rows)
        latents = {k: shapes[k].astype(x.dtype) for k, x in blank_latents(problem).items()}
        traced, _ = blocks.trace_block(conditions, latents, 0.0)
        watch, count = IndexWatch(traced), len(traced.block.outputs)
        dependent = blocks.dependents(watch.block, watch.block.inputs)
        flags = [slot for slot in watch.block.outputs[:count] if slot not in dependent]
        uses = [
            (use, slot)
            for use, slot in zip(watch.uses, watch.block.outputs[count:], strict=True)
            if slot not in dependent and not has_chosen_mode(use.operation)
        ]
        outputs = (*flags, *(slot for _, slot in uses))
        block = blocks.leading_to(watch.block, outputs)
        results = run_in_jax(block, traced.constants, [*jax.tree.leaves(latents), 0.0])
        passed = results[: len(flags)]
        for (use, _), index in zip(uses, results[len(flags) :], strict=True):
            index = index if use.column is None else index[..., use.column]
            passed.append(jnp.all(index < use.size))
            if use.wraps:  # as in `IndexWatch.check`, only a lone number may count from the end
                passed.append(jnp.all(index >= (0 if jnp.ndim(index) else -use.size)))
        return jnp.all(jnp.array(passed, bool))


def open_arrays(problem: Problem, example: Arrays, also_checked: Collection[str] = ()) -> Opening:
    """Open the arrays named in `example`.

    The draws of the latents in `also_checked` are checked against their supports, as are those of
    the latents whose supports depend on the arrays.

    Raises:
        StructureError: If the latents or params themselves depend on the values of the data.
    """
    _refuse_derived_latents(problem)
    opened = OpenProblem(**vars(problem))
    dependent = _dependence(opened, example)
    for name in dependent["supports"]:
        if (site := problem.sites[name]).finite:
            raise StructureError(
                f"The states of the latent {name!r} depend on the data, so they cannot be listed "
                f"for other data. {_HINT}{at(site.line)}"
            )
    for name in dependent["settings"]:
        raise StructureError(
            f"The param {name!r} has a constraint, or a part that is not learnt, that depends on "
            f"the data. Learn a free or positive param, and shift or scale it. Or else: {_HINT}"
        )
    sites, observed = dict(problem.sites), dependent["observations"]
    # A missing value that something reads would be one more latent, so such a site must have none.
    everywhere = {name: np.ones(sites[name].shape, bool) for name in observed}
    for name in observed - (Reading(problem, everywhere).used if observed else set()):
        sites[name] = replace(sites[name], complete=False)
    checked = {*problem.of_kind("observe"), *dependent["supports"], *also_checked} & sites.keys()
    sites |= {name: replace(sites[name], support_varies=True) for name in checked}
    latents = problem.probe_values() if dependent["params"] else {}
    return Opening(
        replace(opened, sites=sites), dependent["supports"], dependent["params"], latents
    )


def _refuse_derived_latents(problem: Problem) -> None:
    for name in problem.gaps:
        raise StructureError(
            f"The missing values of {name!r} are read by the model, so the latents depend on which "
            f"values are missing, and other data cannot take their place. {_HINT}"
        )
    for name in problem.limits:
        raise StructureError(
            f"The observations limit the values of {name!r}, so its coordinates depend on them, "
            f"and other data cannot take their place. {_HINT}{at(problem.sites[name].line)}"
        )
    if problem.shielded:
        raise StructureError(
            "A covariate holds NaN or inf in rows that are left out, which is only known to be "
            f"safe for these data. Put any finite number there instead. Or else: {_HINT}"
        )


def _dependence(problem: OpenProblem, example: Arrays) -> dict[str, frozenset[str]]:
    """Find the sites whose supports, observations, params or settings depend on the open arrays."""

    def parts(arrays: Arrays, latents: Values) -> dict[str, dict[str, list[jax.Array]]]:
        with supplying(arrays):
            run = problem.trace(latents)
        params = {name: run[name] for name in problem.param_names}
        found = {
            "supports": {name: run[name].distribution.support for name in problem.latents},
            "observations": {name: run[name].value for name in problem.of_kind("observe")},
            "params": {name: site.value for name, site in params.items()},
            "settings": {
                name: (x.constraint, _fixed_leaves(x.value)) for name, x in params.items()
            },
        }
        return {
            kind: {name: list(filter(is_traced, jax.tree.leaves(x))) for name, x in each.items()}
            for kind, each in found.items()
        }

    try:
        traced, layout = blocks.trace_block(parts, example, blank_latents(problem))
    except ModelError as error:
        raise ModelError(
            f"The function cannot run with {' and '.join(map(repr, example))} traced. Use "
            "jax.numpy on these, or leave out of `data` the arguments that do not change. "
            f"{error}"
        ) from None
    dependent = blocks.dependents(traced.block, traced.block.inputs[: len(example)])
    return {
        kind: frozenset(name for name, slots in each.items() if dependent.intersection(slots))
        for kind, each in layout.unflatten(traced.block.outputs).items()
    }


def _fixed_leaves(value: PyTree) -> PyTree:
    return jax.tree.map(lambda x, is_weight: None if is_weight else x, value, weight_flags(value))


def _unconstrained_value(site: Site) -> PyTree:
    inverse = biject_to(site.constraint).inverse
    flags = weight_flags(site.value)
    return jax.tree.map(lambda x, is_weight: inverse(x) if is_weight else None, site.value, flags)


class _RecordConditions(Handler):
    """Records on each random site the Boolean arrays that must all be true for it to be valid."""

    def __init__(self, model: Model, problem: Problem) -> None:
        super().__init__(model)
        self.sites = problem.sites

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.distribution is None:
            return forward(request)
        conditions = list(parameter_notes(request.distribution)[1]["valid"])
        if request.kind == "observe":
            missing = jnp.isnan(request.value)
            events = last_axes(self.sites[request.name].event_dim)
            if self.sites[request.name].complete:
                conditions.append(~missing)
            elif not request.distribution.allows_partial:
                conditions.append(missing.all(events) | ~missing.any(events))
        return forward(request.replace(notes={"conditions": conditions}))
