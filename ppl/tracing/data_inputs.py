"""Finding the values that a model computes from its data alone.

Each such value is taken at the point where it is combined with a latent or is passed to a site.
Predictions compare them between data sets, to detect a statistic, such as a column's mean, that
would change with the new rows.
"""

import collections
import functools
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ppl.effects import Handler, Site, Trace, trace
from ppl.effects.stack import Forward, isolated
from ppl.runtime.jaxpr import blocks
from ppl.runtime.jaxpr.blocks import Block, Loop, Operation
from ppl.runtime.jaxpr.evaluation import run_on_host
from ppl.runtime.types import AnyArray, Model
from ppl.runtime.user_code.source import Line
from ppl.tracing.data.binding import Data
from ppl.tracing.unknowns import UnknownParams

# Identifies one use of a value by three things: the name of the operation that reads it, which
# operand it is, and how many such uses came earlier. Unlike a slot number, this stays the same when
# the model is traced on a different number of rows.
Place = tuple[str, int, int]
_RESHAPING = ("broadcast_in_dim", "reshape", "convert_element_type")


class Average(NamedTuple):
    """A mean in the traced program: how many `terms` are summed, and the `division` after."""

    terms: int
    division: Operation


class _Placeholders(Handler):
    """Gives each site that has no value a placeholder, which depends on `scalar`."""

    def __init__(self, model: Model, scalar: ArrayLike) -> None:
        super().__init__(model)
        self.scalar = scalar

    def handle(self, request: Site, forward: Forward) -> Site:
        if (distribution := request.distribution) is not None and request.value is None:
            kind = int if distribution.support.is_discrete else float
            request = request.replace(value=jnp.full(distribution.shape(), self.scalar, kind))
        return forward(request)


def run_blank(model: Model, data: Data, like: Model, scalar: ArrayLike) -> Trace:
    """Run a model with all its latents and params computed from one scalar."""
    with isolated():
        return data.call(trace(UnknownParams(_Placeholders(model, scalar), scalar)), like)


class DataInputs:
    """One trace of a model on some data, from which the data-only values can be read.

    The arrays in `sites` are expired tracers, and must not be used.
    """

    def __init__(self, model: Model, data: Data, like: Model) -> None:
        self.sites: dict[str, Site] = {}

        def arrays(scalar: ArrayLike) -> dict[str, list[AnyArray]]:
            run = run_blank(model, data, like, scalar)
            self.sites = {name: site for name, site in run.items() if site.kind != "param"}
            return {
                name: jax.tree.leaves([site.distribution, site.value, site.mask])
                for name, site in self.sites.items()
            }

        self._traced, layout = blocks.trace_block(arrays, 0.0)
        self._outputs = layout.unflatten(self._traced.block.outputs)
        self.shapes = {name: np.shape(site.value) for name, site in self.sites.items()}
        self._lines: dict[Place, Callable[[], Line]] = {}

    def of(self, names: Collection[str]) -> dict[Place, np.ndarray]:
        """Return the values that the named sites are computed from and that no latent affects."""
        traced = self._traced
        block = self._needed_by(names)
        loops = list(_loops(block))
        of_steps = [slot for loop in loops for slot in (*loop.body.inputs, *loop.outputs)]
        dependent = blocks.dependents(block, [*block.inputs, *of_steps])
        fixed = tuple(op for op in block.operations() if dependent.isdisjoint(op.outputs))
        slots: dict[Place, int] = {}
        counts: collections.Counter[tuple[str, int]] = collections.Counter()

        def note(reader: str, operands: Collection[int], line: Callable[[], Line]) -> None:
            for number, slot in enumerate(operands):
                if slot not in dependent and slot not in traced.literals:
                    place = reader, number, counts[reader, number]
                    counts[reader, number] += 1
                    slots[place], self._lines[place] = slot, line

        for operation in block.operations():
            if not dependent.isdisjoint(operation.outputs):
                note(operation.name, operation.inputs, functools.partial(_line, [operation]))
        for loop in loops:
            line = functools.partial(_line, list(loop.body.operations()))
            note("scan", (*loop.inputs, *loop.body.outputs), line)
        for name in names:
            note(f"site {name}", self._outputs[name], functools.partial(self._site_line, name))
        work = blocks.prune(Block((), fixed, tuple(slots.values())))
        values = zip(slots, run_on_host(work, traced.types, traced.constants, ()), strict=True)
        return {place: x for place, x in values if isinstance(x, np.ndarray)}

    def line(self, place: Place) -> Line:
        """Return the line of the user's code that reads the value at a place returned by `of`."""
        return self._lines[place]()

    def averages(self, names: Collection[str]) -> list[Average]:
        """List the means, of data or of latents, that the named sites use outside any loop."""
        steps = [step for step in self._needed_by(names).steps if isinstance(step, Operation)]
        counts, found = {}, []
        for step in steps:
            source, result = step.inputs[:1], step.outputs[0]
            if step.name == "reduce_sum":
                counts[result] = self._traced.size(source[0]) // max(self._traced.size(result), 1)
            elif source and source[0] in counts and step.name in _RESHAPING:
                counts[result] = counts[source[0]]
            elif step.name == "div" and source[0] in counts:
                found.append(Average(counts[source[0]], step))
        return found

    def result(self, operation: Operation) -> np.ndarray:
        """Evaluate an operation that is outside any loop, at an arbitrary value of the latents."""
        traced = self._traced
        work = blocks.leading_to(traced.block, operation.outputs)
        scalar = np.asarray(0.7, traced.types[work.inputs[0]].dtype)
        return run_on_host(work, traced.types, traced.constants, [scalar])[0]

    def _needed_by(self, names: Collection[str]) -> Block:
        """Return the part of the program that the named sites depend on."""
        outputs = tuple(slot for name in names for slot in self._outputs[name])
        return blocks.leading_to(self._traced.block, outputs)

    def _site_line(self, name: str) -> Line:
        return self.sites[name].line


def _line(operations: Collection[Operation]) -> Line:
    return next(filter(None, (operation.line for operation in operations)), None)


def _loops(block: Block) -> Iterator[Loop]:
    for step in block.steps:
        if isinstance(step, Loop):
            yield step
            yield from _loops(step.body)
