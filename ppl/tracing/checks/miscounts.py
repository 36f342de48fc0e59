"""Checks that each row's terms are counted exactly once, as plates repeat and rescale them."""

import functools
import operator
from collections.abc import Iterator

import jax
import numpy as np

from ppl.effects import Site
from ppl.errors import Error, ModelError
from ppl.runtime.jaxpr import blocks
from ppl.runtime.jaxpr.blocks import Block, Loop, Operation, Traced
from ppl.runtime.user_code.source import at
from ppl.tracing.problem import Problem, Values
from ppl.tracing.survey import Survey
from ppl.tracing.unknowns import UnknownParams, blank_latents


def check_minibatch_stays_inside(problem: Problem, plate: str) -> None:
    """Refuse a site that reads a plate's minibatch but is outside that plate.

    Its terms would not be scaled up to stand for all the rows.
    """
    sites = problem.of_kind("sample", "observe", "factor")
    outside = [name for name, site in sites.items() if plate not in site.axes]

    def terms(latents: Values, scalar: jax.Array, index: jax.Array) -> Values:
        handler = functools.partial(UnknownParams, scalar=scalar)
        run = problem.trace(latents, batches={plate: index}, handler=handler)
        return {name: run[name].log_prob for name in outside if not run[name].has_own_scale}

    size, batch_size = problem.plates[plate].size, problem.plates[plate].batch_size or 1
    try:
        traced, names = blocks.trace_block(
            terms, blank_latents(problem), 0.0, np.arange(batch_size)
        )
    except (Error, TypeError, ValueError):  # the engine's own run will report the error
        return
    reached = blocks.dependents(traced.block, traced.block.inputs[-1:])
    for name, slot in names.unflatten(traced.block.outputs).items():
        if slot in reached:
            raise ModelError(
                f"Site {name!r} reads the minibatch of plate {plate!r} outside that plate, so it "
                f"would count only {batch_size:,} of the {size:,} rows. Move it inside the plate, "
                f"with a term for each row, or remove the batch_size.{at(sites[name].line)}"
            )


def check_factors(problem: Problem, found: Survey) -> None:
    """Refuse a factor that sums over the rows of its own plate, which repeats it for every row."""
    repeated = [
        (name, plate)
        for name, site in found.sites.items()
        if site.kind == "factor" and found.depends[name]["value"]
        for plate in _repeating_plates(site)
    ]
    if not repeated:
        return

    def values(latents: Values, scalar: jax.Array) -> Values:
        run = problem.trace(latents, handler=functools.partial(UnknownParams, scalar=scalar))
        return {name: run[name].value for name, _ in repeated}

    latents = blank_latents(problem)
    traced, names = blocks.trace_block(values, latents, 0.0)
    inputs = dict(zip(sorted(latents), traced.block.inputs, strict=False))
    for name, plate in repeated:
        size = problem.plates[plate].size
        own = {slot for key, slot in inputs.items() if plate in problem.sites[key].axes}
        sums = _RowSums(traced, size, own | _per_row_constants(problem, traced, size)).within(
            traced.block
        )
        if names.unflatten(traced.block.outputs)[name] in blocks.dependents(traced.block, sums):
            raise found.sites[name].error(
                f"its log weight is already summed over the rows of plate {plate!r}, and inside "
                f"that plate would count {size:,} times. Leave out the sum, or move the factor out "
                f"of the plate. If that many times is meant, multiply it by {size} there."
            )


def _repeating_plates(factor: Site) -> list[str]:
    """List the plates that repeat a factor because its log weight has no axis for them."""
    plates = [plate for plate in factor.plates if plate.name is not None]
    shape = (factor.written[0] or (1,) * len(plates)) if factor.written else ()
    return [str(x.name) for x, length in zip(plates, shape, strict=False) if length == 1 < x.size]


def _per_row_constants(problem: Problem, traced: Traced, size: int) -> set[int]:
    """Return the slots of the constants that may have one entry for each row of the plate.

    These are the plate's index, and any array of that length that may come from the data.
    """
    has_rows = any(size in array.shape for _, array in problem.data.arrays())
    return {
        slot
        for slot, x in traced.constants.items()
        if isinstance(x, np.ndarray) and size in x.shape
        if (has_rows and (x != x.flat[0]).any()) or np.array_equal(x, np.arange(size))
    }


class _RowSums:
    """Finds where a traced program sums, over the rows, values that depend on the latents.

    It starts from the `sources`, which have an axis of the rows, and follows that axis forwards.
    """

    def __init__(self, traced: Traced, size: int, sources: set[int]) -> None:
        self.traced, self.size, self.of_rows = traced, size, sources
        self.dependent = blocks.dependents(traced.block, traced.block.inputs)
        # A mean over the rows is correct: repeated for each row, it adds up to the sum.
        self.averaged = {
            op.inputs[0] for op in traced.block.operations() if self._divides_by_row_count(op)
        }
        # For values that are computed from single rows, a bit for each of those rows.
        self.single_rows: dict[int, int] = {}

    def within(self, block: Block) -> Iterator[int]:
        """Yield the slots in a block that hold such sums."""
        for step in block.steps:
            if isinstance(step, Loop):
                yield from self._of_loop(step)
            elif not self.of_rows.isdisjoint(step.inputs):
                if any(map(self._is_rows, self._summed_lengths(step))):
                    yield from self.dependent.intersection(step.outputs) - self.averaged
                self._follow(step)
                self._note_single_rows(step)
            elif self._adds_last_row(step):
                yield from self.dependent.intersection(step.outputs) - self.averaged

    def _note_single_rows(self, operation: Operation) -> None:
        """Record which row an operation takes out, as iterating over an array does."""
        name, source, result = operation.name, operation.inputs[0], operation.outputs[0]
        shape = self._shape(source)
        if shape[:1] != (self.size,):
            return
        if name == "unstack" and operation.params["axis"] == 0:
            self.single_rows.update((slot, 1 << row) for row, slot in enumerate(operation.outputs))
        elif name == "slice" and self._shape(result)[0] == 1:
            self.single_rows[result] = 1 << int(operation.params["start_indices"][0])
        elif name == "dynamic_slice" and self._shape(result)[0] == 1:
            row = self.traced.constants.get(operation.inputs[1])
            if isinstance(row, np.ndarray):
                self.single_rows[result] = 1 << int(row) % self.size

    def _adds_last_row(self, operation: Operation) -> bool:
        """Follow single rows, and say whether this addition completes a sum over all of them.

        Python's `sum` leaves such a chain of additions in the traced program.
        """
        parts = [self.single_rows[x] for x in operation.inputs if x in self.single_rows]
        if not parts:
            return False
        rows = functools.reduce(operator.or_, parts)
        self.single_rows.update(dict.fromkeys(operation.outputs, rows))
        return operation.name == "add" and rows.bit_count() == self.size and rows not in parts

    def _of_loop(self, loop: Loop) -> Iterator[int]:
        pairs = zip(loop.inputs, loop.body.inputs, strict=True)
        self.of_rows.update([inner for outer, inner in pairs if outer in self.of_rows])
        yield from self.within(loop.body)
        if not self.of_rows.isdisjoint(loop.body.reads()):
            if loop.length == self.size:
                yield from self.dependent.intersection(loop.outputs[: loop.carried]) - self.averaged
            self._follow(loop)

    def _follow(self, step: Operation | Loop) -> None:
        """Mark those results of a step that still have an axis of the rows."""
        self.of_rows.update(x for x in step.outputs if any(map(self._is_rows, self._shape(x))))

    def _summed_lengths(self, operation: Operation) -> list[int]:
        """Return the lengths of the axes that an operation sums or multiplies over."""
        if operation.name in ("reduce_sum", "reduce_prod"):
            axes = operation.params["axes"]
        elif operation.name == "dot_general":
            axes = operation.params["dimension_numbers"][0][0]
        elif operation.name == "cumsum":
            axes = [operation.params["axis"]]
        else:
            return []
        return [self._shape(operation.inputs[0])[axis] for axis in axes]

    def _divides_by_row_count(self, operation: Operation) -> bool:
        count = self.traced.constants.get(operation.inputs[1]) if operation.name == "div" else None
        return isinstance(count, np.ndarray) and count.ndim == 0 and bool(count == self.size)

    def _is_rows(self, length: int) -> bool:
        """Whether an axis may hold the rows, which a reshape may have merged with other axes."""
        return length > 0 and length % self.size == 0

    def _shape(self, slot: int) -> tuple[int, ...]:
        return getattr(self.traced.types[slot], "shape", ())
