"""What a model computes from its data alone, taken where it meets a latent or enters a site."""

import collections
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl.effects import Handler, Site, Trace, trace
from ppl.effects.stack import Forward, isolated
from ppl.runtime.jaxpr import blocks
from ppl.runtime.jaxpr.blocks import Block, Loop, Operation
from ppl.runtime.jaxpr.evaluation import run_on_host
from ppl.runtime.user_code.source import Line
from ppl.tracing.data.binding import Data
from ppl.tracing.unknowns import UnknownParams

Model = Callable[..., Any]
# What reads a value, as which operand, and how many such readings came before. Unlike a slot, it
# is the same in a trace on another number of rows.
Place = tuple[str, int, int]
_RESHAPING = ("broadcast_in_dim", "reshape", "convert_element_type")


class Average(NamedTuple):
    """A sum of so many `terms`, and the `division` that makes a mean of it."""

    terms: int
    division: Operation


class _Blank(Handler):
    """Gives each site that has no value a blank one, which depends on `scalar`."""

    def __init__(self, model: Model, scalar: Any) -> None:
        super().__init__(model)
        self.scalar = scalar

    def handle(self, request: Site, forward: Forward) -> Site:
        if (distribution := request.distribution) is not None and request.value is None:
            kind = int if distribution.support.is_discrete else float
            request = request.replace(value=jnp.full(distribution.shape(), self.scalar, kind))
        return forward(request)


def run_blank(model: Model, data: Data, like: Model, scalar: Any) -> Trace:
    """Run a model with all its latents and params computed from one scalar."""
    with isolated():
        return data.call(trace(UnknownParams(_Blank(model, scalar), scalar)), like)


class DataInputs:
    """One trace of a model on some data. The arrays in its `sites` are stale tracers."""

    def __init__(self, model: Model, data: Data, like: Model) -> None:
        self.sites: dict[str, Site] = {}

        def arrays(scalar: Any) -> dict[str, Any]:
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
        """The values that the named sites are computed from, and that no latent affects."""
        traced = self._traced
        block = self._behind(names)
        loops = list(_loops(block))
        of_steps = [slot for loop in loops for slot in (*loop.body.inputs, *loop.outputs)]
        moving = blocks.dependents(block, [*block.inputs, *of_steps])
        fixed = tuple(op for op in block.operations() if moving.isdisjoint(op.outputs))
        slots: dict[Place, int] = {}
        counts: collections.Counter[tuple[str, int]] = collections.Counter()

        def note(reader: str, operands: Collection[int], line: Callable[[], Line]) -> None:
            for number, slot in enumerate(operands):
                if slot not in moving and slot not in traced.literals:
                    place = reader, number, counts[reader, number]
                    counts[reader, number] += 1
                    slots[place], self._lines[place] = slot, line

        for operation in block.operations():
            if not moving.isdisjoint(operation.outputs):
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
        """The user's line that reads the value at a place that `of` has returned."""
        return self._lines[place]()

    def averages(self, names: Collection[str]) -> list[Average]:
        """The means, of latents too, that the named sites are computed from outside any loop."""
        steps = [step for step in self._behind(names).steps if isinstance(step, Operation)]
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
        """The value of an operation outside any loop, with the scalar at an arbitrary point."""
        traced = self._traced
        work = blocks.prune(replace(traced.block, outputs=operation.outputs))
        scalar = np.asarray(0.7, traced.types[work.inputs[0]].dtype)
        return run_on_host(work, traced.types, traced.constants, [scalar])[0]

    def _behind(self, names: Collection[str]) -> Block:
        outputs = tuple(slot for name in names for slot in self._outputs[name])
        return blocks.prune(replace(self._traced.block, outputs=outputs))

    def _site_line(self, name: str) -> Line:
        return self.sites[name].line


def _line(operations: Collection[Operation]) -> Line:
    return next(filter(None, (operation.line for operation in operations)), None)


def _loops(block: Block) -> Iterator[Loop]:
    for step in block.steps:
        if isinstance(step, Loop):
            yield step
            yield from _loops(step.body)
