"""Where the entries of a result come from, for operations that only move entries about."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl.runtime.blocks import Operation
from ppl.runtime.numpy_rules import apply_rule

# Operations that only move entries, and which of their operands hold those entries.
MOVES = {
    **dict.fromkeys(["gather", "dynamic_slice"], slice(1)),
    "dynamic_update_slice": slice(2),
    "select_n": slice(1, None),
    **dict.fromkeys(["broadcast_in_dim", "reshape", "squeeze", "transpose", "rev"], slice(None)),
    **dict.fromkeys(["slice", "split", "unstack", "concatenate", "stack", "pad"], slice(None)),
    **dict.fromkeys(["copy", "convert_element_type"], slice(None)),
}


class Move(NamedTuple):
    """Each entry of a result, as a position in the `operands` laid end to end."""

    operands: tuple[int, ...]
    positions: np.ndarray


def find_move(
    operation: Operation, slot: int, types: Sequence[Any], known: Callable[[int], np.ndarray | None]
) -> Move | None:
    """How a result is picked out of the operands, if the slots that decide that are `known`."""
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
