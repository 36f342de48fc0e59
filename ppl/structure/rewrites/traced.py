"""A model traced to array operations, which the rewrites analyse and partly evaluate."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from ppl.distributions.arrays import as_float
from ppl.distributions.subclasses import family_of
from ppl.effects import Site
from ppl.runtime.jaxpr import blocks
from ppl.runtime.jaxpr.arrays import TracedArrays
from ppl.runtime.jaxpr.blocks import Operation
from ppl.runtime.jaxpr.evaluation import SlotValues, run_in_jax
from ppl.runtime.types import PyTree
from ppl.structure.graphs.models import placeholders
from ppl.structure.rewrites import recentring
from ppl.tracing.problem import Problem, Values


class Rows(NamedTuple):
    """The slots of an observed site whose entries are independent."""

    value: int
    weight: int  # of each entry's term; 0 where it is masked or missing
    parameters: list[int]


class TracedModel(TracedArrays):
    """A model's terms, traced as functions of its unconstrained latents and of `given`.

    Its arrays are identified by slot numbers, as in `runtime.jaxpr.blocks`.
    """

    def __init__(self, problem: Problem, given: Values) -> None:
        self.problem = problem
        self.families: dict[str, type] = {}  # inside any `.independent(n)`
        # Each rebuilds an observed site's distribution from its leaves.
        self.layouts: dict[str, PyTreeDef] = {}
        latents = problem.latents
        shapes = {k: site.unconstrained_shape for k, site in latents.items() if not site.discrete}
        free = {name: np.zeros(shape or ()) for name, shape in shapes.items()}
        self._states = placeholders(problem, [name for name in latents if name not in free])
        examples = free, {**given, **self._states}
        traced, layout = blocks.trace_block(self._run, *examples, differentiable=True)
        super().__init__(traced)
        block = self.block
        self.free, given_slots = jax.tree.unflatten(jax.tree.structure(examples), block.inputs)
        self.totals, self.rows, self.spreads, self.maps = layout.unflatten(block.outputs)
        from_states = blocks.dependents(block, [given_slots[name] for name in self._states])
        # Do not recentre a site whose prior depends on a discrete latent. Every term that reads the
        # site would then depend on that latent too.
        self.spreads = {k: s for k, s in self.spreads.items() if self.totals[k] not in from_states}

    def _run(self, free: Values, given: Values) -> PyTree:
        run = self.problem.trace(given, unconstrained=free)
        totals = {name: jnp.sum(terms) for name, terms in run.log_terms().items()}
        for name in free:
            if not self.problem.sites[name].is_real:
                totals[name] += run[name].notes["log_jacobian"]
        rows = {name: self._rows(site) for name, site in run.items() if self._has_rows(site)}
        spreads = {name: recentring.spreads_of(run[name]) for name in free if free[name].size}
        for name in [*rows, *free]:
            self.families[name] = family_of(recentring.elementwise(run[name].distribution))
        maps = {k: run[key].value for k in free if (key := recentring.map_name(k)) in run}
        return totals, rows, {name: found for name, found in spreads.items() if found}, maps

    def _has_rows(self, site: Site) -> bool:
        if site.kind != "observe" or site.stacked_log_prob is not None:
            return False
        is_scalar = not recentring.elementwise(site.distribution).event_shape
        return is_scalar and not self.problem.sites[site.name].support_varies

    def _rows(self, site: Site) -> Rows:
        distribution = recentring.elementwise(site.distribution)
        parameters, self.layouts[site.name] = jax.tree.flatten(distribution)
        weight = as_float(1.0 if site.scale is None else site.scale)
        weight = weight.reshape(weight.shape + (1,) * site.distribution.event_dim)
        used: Any = weight if site.present is None else weight * site.present
        # Tracing replaces these arrays with their slots.
        return Rows(site.filled_value(), used, parameters)

    def observed(self, name: str) -> tuple[np.ndarray, np.ndarray] | None:
        """The values and the weights of an observed site's entries, if no latent affects them."""
        value, weight, _ = self.rows[name]
        if value in self.varying or weight in self.varying:
            return None
        return self.data(value), np.broadcast_to(self.data(weight), self.shape(value))

    def evaluate(self, slots: PyTree, free: Values, given: Values) -> SlotValues:
        """Compute a pytree of slots in JAX, running only the operations that they need."""
        wanted = tuple(jax.tree.leaves(slots))
        block = blocks.leading_to(self.block, wanted)
        inputs = jax.tree.leaves((dict(free), {**given, **self._states}))
        return dict(zip(wanted, run_in_jax(block, self.constants, inputs), strict=True))


def align_product(
    operation: Operation, side: int, array: np.ndarray, ranks: list[int]
) -> np.ndarray:
    """Lay out one operand of a `dot_general` as (batch, left, right, summed, any further axes)."""
    summed, batch = operation.params["dimension_numbers"]
    own = [axis for axis in range(ranks[side]) if axis not in (*summed[side], *batch[side])]
    array = array.transpose(*batch[side], *own, *summed[side], *range(ranks[side], array.ndim))
    others = ranks[1 - side] - len(summed[side]) - len(batch[side])
    first = len(batch[side]) + (len(own) if side == 0 else 0)
    return np.expand_dims(array, tuple(range(first, first + others)))
