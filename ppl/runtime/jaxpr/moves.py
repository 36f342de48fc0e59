"""Index maps for operations that only rearrange entries, such as slices and transposes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ppl.runtime.internals import Aval
from ppl.runtime.jaxpr.blocks import Operation
from ppl.runtime.jaxpr.numpy_rules import apply_rule

# Operations that only rearrange entries, and which of their operands supply those entries.
MOVES = {
    **dict.fromkeys(["gather", "dynamic_slice"], slice(1)),
    "dynamic_update_slice": slice(2),
    "select_n": slice(1, None),
    **dict.fromkeys(["broadcast_in_dim", "reshape", "squeeze", "transpose", "rev"], slice(None)),
    **dict.fromkeys(["slice", "split", "unstack", "concatenate", "stack", "pad"], slice(None)),
    **dict.fromkeys(["copy", "convert_element_type"], slice(None)),
}


class Move(NamedTuple):
    """The position of each entry of a result in the flattened and concatenated `operands`."""

    operands: tuple[int, ...]
    positions: np.ndarray


def find_move(
    operation: Operation,
    slot: int,
    types: Sequence[Aval],
    known: Callable[[int], np.ndarray | None],
) -> Move | None:
    """Find which operand entry each entry of the result `slot` is copied from.

    `known` returns the value of a slot, or None. The result is None if the operation does more than
    rearrange entries, or if its indices or masks are unknown or out of range.
    """
    is_cast = operation.name == "convert_element_type"
    if operation.name not in MOVES or (is_cast and types[slot].dtype.kind != "f"):
        return None
    moved, operands, start = range(len(operation.inputs))[MOVES[operation.name]], [], 0
    for number, source in enumerate(operation.inputs):
        if number in moved:
            end = start + math.prod(types[source].shape)
            operands.append(np.arange(start, end, dtype=float).reshape(types[source].shape))
            start = end
        elif (value := known(source)) is None:
            return None
        else:
            operands.append(value)
    gaps = {"fill_value": np.nan} if "fill_value" in operation.params else {}
    result = (
        operands[0] if is_cast else apply_rule(operation.name, operands, operation.params | gaps)
    )
    if result is NotImplemented:
        return None
    if operation.primitive.multiple_results:
        result = result[operation.outputs.index(slot)]
    if np.isnan(result).any():  # an index out of range
        return None
    positions = np.broadcast_to(result, types[slot].shape).astype(int)
    return Move(operation.inputs[MOVES[operation.name]], positions)
