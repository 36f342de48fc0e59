"""Finding the operations of a traced program through which one row can affect another.

The program is traced on a number of rows that divides no other axis's length, so the shapes alone
show which axis holds the rows. No values of the latents are used, so the answer holds for all of
them.
"""

import math
from collections.abc import Iterator

import numpy as np

from ppl.runtime.jaxpr import blocks
from ppl.runtime.jaxpr.blocks import POINTWISE, Block, Loop, Operation, Traced
from ppl.runtime.jaxpr.evaluation import run_on_host

# These operations can mix rows only by removing or repeating the rows' axis, which shows in the
# shapes of their results.
_SHOWN_BY_SHAPES = POINTWISE | {
    *("broadcast_in_dim", "squeeze", "transpose", "stack", "unstack", "dot_general", "reshape"),
    *("argmax", "argmin", "bitcast_convert_type", "real", "imag", "complex", "conj", "is_finite"),
    *(f"reduce_{name}" for name in ("sum", "prod", "max", "min", "and", "or", "xor", "precision")),
}
_ALONG_ONE_AXIS = {
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "split"], "axis"),
    **dict.fromkeys(["sort", "concatenate"], "dimension"),
}
_RESIZING = {"slice", "dynamic_slice", "dynamic_update_slice", "tile", "top_k"}
_ON_MATRICES = {"cholesky", "lu", "eigh", "qr", "svd", "lu_pivots_to_permutation"}
_WITH_BODIES = {"while", "cond", "custom_linear_solve", "remat2", "checkpoint"}


def tied_outputs(traced: Traced, rows: int) -> list[int]:
    """Return the positions of the outputs in which one of the `rows` rows may affect another."""
    block = blocks.prune(traced.block)
    finder = _RowMixing(traced, block, rows)
    mixed = [slot for step in block.steps if finder.mixes_rows(step) for slot in step.outputs]
    reached = blocks.dependents(block, mixed)
    return [position for position, slot in enumerate(block.outputs) if slot in reached]


class _RowMixing:
    """Decides whether each step of a program mixes rows. It must be given the steps in order."""

    def __init__(self, traced: Traced, block: Block, rows: int) -> None:
        self.traced, self.rows = traced, rows
        self.flat = Block((), tuple(block.operations()), ())
        self.producers = {slot: op for op in block.operations() for slot in op.outputs}
        # For each slot in which a reshape has merged the rows with other axes, the number of
        # consecutive entries that belong to the same row.
        self.runs: dict[int, float] = {}

    def shape(self, slot: int) -> tuple[int, ...]:
        return self.traced.types[slot].shape

    def row_axes(self, slot: int) -> list[int]:
        return [axis for axis, size in enumerate(self.shape(slot)) if size and not size % self.rows]

    def mixes_rows(self, step: Operation | Loop) -> bool:
        """Whether a step may let one row affect another."""
        if isinstance(step, Loop):
            is_over_rows = step.length % self.rows == 0
            return (is_over_rows and step.carried > 0) or any(map(self.mixes_rows, step.body.steps))
        if not any(map(self.row_axes, step.inputs)):
            return False
        if step.name in _WITH_BODIES:
            return any(self.mixes_rows(inner) for inner in self._inner_steps(step))
        if any(len(self.row_axes(slot)) != 1 for slot in step.outputs):
            return True
        if any(len(self.row_axes(slot)) > 1 for slot in step.inputs):
            return True
        return self._regroups(step) or self._moves_along_rows(step)

    def _inner_steps(self, operation: Operation) -> Iterator[Operation | Loop]:
        # A `while` loop's condition may read all the rows harmlessly: the incomplete beta function,
        # for example, iterates until every row has converged.
        params = {name: x for name, x in operation.params.items() if name != "cond_jaxpr"}
        for body in blocks.bodies(self.traced, params):
            yield from body.steps

    def _regroups(self, operation: Operation) -> bool:
        """Whether reshapes have put entries of different rows where those of one row should be."""
        sources = [slot for slot in operation.inputs if self.row_axes(slot)]
        runs = {self.runs[slot] for slot in sources if slot in self.runs}
        if operation.name != "reshape":
            self.runs.update((slot, run) for slot in operation.outputs for run in runs)
            return len(runs) > 1
        (before,), (after,) = sources, operation.outputs
        (old,), (new,) = self.row_axes(before), self.row_axes(after)
        if not runs and self.shape(before)[old] != self.rows:
            return False  # NumPy merged these axes, so their order is not known
        run = max(runs, default=1) * math.prod(self.shape(before)[old + 1 :])
        run /= math.prod(self.shape(after)[new + 1 :])
        if self.shape(after)[new] != self.rows:
            self.runs[after] = run
        is_transposed = operation.params.get("dimensions") is not None
        return is_transposed or bool(run % 1 or self.shape(after)[new] // self.rows % run)

    def _moves_along_rows(self, operation: Operation) -> bool:
        """Whether an operation that keeps the rows' axis moves or combines values along it.

        An operation that is not recognised is assumed to do so.
        """
        name, params, first = operation.name, operation.params, operation.inputs[0]
        if name in _SHOWN_BY_SHAPES:
            return False
        if name == "gather" or name.startswith("scatter"):
            return self._indexes_other_rows(operation)
        (axis,), result = self.row_axes(operation.outputs[0]), self.shape(operation.outputs[0])
        if name in _ALONG_ONE_AXIS:
            return axis == params[_ALONG_ONE_AXIS[name]]
        if name in _RESIZING:
            is_cut = any(
                self.shape(x)[axis] != result[axis] for x in operation.inputs if self.shape(x)
            )
            return is_cut or (name == "top_k" and axis == params.get("axis", len(result) - 1))
        if name in _ON_MATRICES:
            return axis >= len(self.shape(first)) - 2 + (name == "lu_pivots_to_permutation")
        match name:
            case "triangular_solve":
                return axis == len(result) - (2 if params["left_side"] else 1)
            case "rev":
                return axis in params["dimensions"]
            case "pad":
                return any(params["padding_config"][axis])
            case "fft":
                return axis >= len(result) - len(params["fft_lengths"])
            case "conv_general_dilated":
                return axis not in params["dimension_numbers"].out_spec[:2]
        if name.startswith("reduce_window"):
            return params["window_dimensions"][axis] != 1 or any(params["padding"][axis])
        return True

    def _indexes_other_rows(self, operation: Operation) -> bool:
        """Whether a gather or scatter indexes the rows by anything but their own numbers."""
        array, index = operation.inputs[:2]
        numbers = operation.params["dimension_numbers"]
        is_gather = operation.name == "gather"
        indexed = numbers.start_index_map if is_gather else numbers.scatter_dims_to_operand_dims
        columns = [indexed.index(axis) for axis in self.row_axes(array) if axis in indexed]
        return not all(self._is_row_number(index, column) for column in columns)

    def _is_row_number(self, index: int, column: int) -> bool:
        """Whether a column of an index is 0, 1, 2... along the rows, as a plate's index is."""
        producer = self.producers.get(index)
        if (
            producer
            and producer.name == "concatenate"
            and len(producer.inputs) == self.shape(index)[-1]
        ):
            index, column = producer.inputs[column], 0
        work = blocks.prune(Block((), self.flat.steps, (index,)))
        made = {slot for step in work.steps for slot in step.outputs}
        if not self.row_axes(index) or work.reads() - made - set(self.traced.constants):
            return False
        (values,) = run_on_host(work, self.traced.types, self.traced.constants, ())
        along_rows = np.moveaxis(values[..., column], self.row_axes(index)[0], -1)
        return along_rows.shape[-1] == self.rows and bool(
            (along_rows == np.arange(self.rows)).all()
        )
