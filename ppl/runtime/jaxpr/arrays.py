"""Looking up the arrays of a traced function: their shapes, origins and known values."""

from dataclasses import replace

import numpy as np

from ppl.runtime.jaxpr import blocks
from ppl.runtime.jaxpr.blocks import Operation, Traced
from ppl.runtime.jaxpr.evaluation import run_on_host
from ppl.runtime.jaxpr.moves import Move, find_move


class TracedArrays:
    """The arrays of a traced function, by slot number.

    Attributes:
        varying: The slots that depend on the function's inputs. All others are data.
        producers: The operation that makes each slot, outside loops.
    """

    def __init__(self, traced: Traced) -> None:
        self.block, self.types, self.constants = traced.block, traced.types, traced.constants
        self.size = traced.size
        self.varying = blocks.dependents(self.block, self.block.inputs)
        operations = (step for step in self.block.steps if isinstance(step, Operation))
        self.producers = {slot: step for step in operations for slot in step.outputs}
        self._data: dict[int, np.ndarray] = {}

    def shape(self, slot: int) -> tuple[int, ...]:
        return self.types[slot].shape

    def largest_data(self) -> int:
        return max(map(self.size, self.constants), default=0)

    def data(self, slot: int) -> np.ndarray:
        """The value of a slot that no input affects."""
        if slot not in self._data:
            block = blocks.prune(replace(self.block, inputs=(), outputs=(slot,)))
            (self._data[slot],) = run_on_host(block, self.types, self.constants, ())
        return self._data[slot]

    def move(self, slot: int) -> Move | None:
        """Return the index map of a slot that only rearranges others using constant indices."""
        if self.types[slot].dtype.kind != "f":
            return None

        def known(source: int) -> np.ndarray | None:
            return None if source in self.varying else self.data(source)

        return find_move(self.producers[slot], slot, self.types, known)
