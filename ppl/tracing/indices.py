"""Finding indices that leave their axis. JAX would wrap or clamp them without a word."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ppl.errors import DataError, ModelError
from ppl.runtime import blocks, internals
from ppl.runtime.blocks import Operation
from ppl.runtime.source import at

# The operations that only move an index on its way to the array.
_PASSING = {
    "convert_element_type",
    "broadcast_in_dim",
    "reshape",
    "concatenate",
    "squeeze",
    "stack",
}


@dataclass(frozen=True)
class _Use:
    slot: int  # of the index as the user computed it
    size: int  # of the axis
    operation: Operation
    from_latents: bool


class IndexWatch:
    """Finds the indices in a traced model. `block` also returns their values, after its own."""

    def __init__(self, traced: blocks.Traced) -> None:
        block = traced.block
        self._traced = traced
        self._makers = {slot: op for op in block.operations() for slot in op.outputs}
        moving = blocks.dependents(block, block.inputs)
        self.uses = [
            _Use(slot, size, operation, slot in moving)
            for operation in block.operations()
            for operand in _index_operands(operation)
            for slot, size in self._raw_indices(operand)
        ]
        block, holders = blocks.expose(traced, block, {use.slot for use in self.uses})
        watched = tuple(holders[use.slot] for use in self.uses)
        self.block = blocks.prune(replace(block, outputs=block.outputs + watched))

    def _raw_indices(self, slot: int) -> Iterator[tuple[int, int]]:
        """Walk back to JAX's `where(index < 0, index + size, index)`, and yield index and size."""
        maker = self._makers.get(slot)
        if maker is None:
            return
        if maker.name in _PASSING:
            for operand in maker.inputs:
                yield from self._raw_indices(operand)
        elif maker.name == "select_n" and len(maker.inputs) == 3:
            test, index, wrapped = maker.inputs
            tester, adder = self._makers.get(test), self._makers.get(wrapped)
            if adder and adder.name == "add" and (tester is None or tester.name == "lt"):
                size = self._traced.constants.get(adder.inputs[1])
                if isinstance(size, np.ndarray) and size.ndim == 0:
                    yield index, int(size)

    def check(self, values: Sequence[np.ndarray]) -> None:
        for use, index in zip(self.uses, values, strict=True):
            # A lone number may be a literal x[-1], and x[z - 1] may be meant to wrap.
            may_wrap = use.from_latents or index.ndim == 0
            outside = (index >= use.size) | (index < (-use.size if may_wrap else 0))
            if outside.any() and not _has_chosen_mode(use.operation):
                raise _error(use, index, outside)


def _has_chosen_mode(operation: Operation) -> bool:
    """Whether the user told JAX what to do with indices out of range.

    The traced operation is the same for x.at[i].add(y) as with mode="drop", so the call decides.
    """
    mode = operation.params.get("mode")
    if mode is not None and mode.name == "PROMISE_IN_BOUNDS":
        return False
    return any("mode" in internals.keywords_of_call(source) for source in operation.sources)


def _index_operands(operation: Operation) -> tuple[int, ...]:
    name = operation.name
    if name == "gather" or name.startswith("scatter"):
        # Clipping was asked for, unless this is what `vmap` makes of a plain x[i].
        drops_axes = getattr(operation.params["dimension_numbers"], "collapsed_slice_dims", True)
        return (
            () if operation.params["mode"].name == "CLIP" and drops_axes else operation.inputs[1:2]
        )
    return {
        "dynamic_slice": operation.inputs[1:],
        "dynamic_update_slice": operation.inputs[2:],
    }.get(name, ())


def _error(use: _Use, index: np.ndarray, outside: np.ndarray) -> Exception:
    position = tuple(np.argwhere(outside)[0])
    value, row = index[position], f" in row {position[0]}" if position else ""
    if use.from_latents:
        kind: type[Exception] = ModelError
        row, mend = "", "It depends on a latent: give the array an entry for each of its states."
    elif value < 0:
        kind, mend = DataError, "If it marks a missing group, drop or recode such rows."
    elif index.ndim and index.min() >= 1 and index.max() == use.size:
        kind, mend = DataError, "The codes look 1-based: subtract 1, or use ppl.Groups."
    else:
        kind, mend = DataError, "Make the axis long enough, or recode the IDs with ppl.Groups."
    return kind(
        f"An index is {value}{row}, but its axis has size {use.size}, so it must be from 0 to "
        f"{use.size - 1}. {mend} If it is meant, write index % size or "
        f"x.at[index].get(mode='clip').{at(use.operation.line)}"
    )
