"""Deciding whether a loop over a program can be a fused loop: a single native function.

Otherwise XLA on CPU dispatches each operation of a loop separately, which for a small model costs
several times as much as the arithmetic. But a fused function cannot use threads or call libraries,
so some operations fail to compile in it, and large matrix products become very slow.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from ppl.runtime.devices import is_vectorised
from ppl.runtime.internals import Aval
from ppl.runtime.jaxpr.blocks import Operation
from ppl.runtime.jaxpr.numpy_rules import RULES, has_unknown_parameter
from ppl.runtime.jaxpr.stand_ins import with_stand_in
from ppl.runtime.program import Program

_NEED_LIBRARIES = {"cholesky", "triangular_solve"}
_FUSABLE = (set(RULES) - _NEED_LIBRARIES) | {"digamma", "stand_in"}
_LARGEST_ARRAY = 2**17
_LARGEST_PRODUCT = 2**12  # multiplications, in a product of two matrices


def for_fused_loop(program: Program) -> Program | None:
    """Return a version of the program that can be fused, or None if fusing does not suit it."""
    code = program.code
    block = code.block.mapped(lambda operation: with_stand_in(operation, code.types))
    if is_vectorised() or not all(
        _is_fusable(operation, code.types) for operation in block.operations()
    ):
        return None
    return replace(program, code=replace(code, block=block, key=(*code.key, "fused")))


def _is_fusable(operation: Operation, types: Sequence[Aval]) -> bool:
    shapes = [types[slot].shape for slot in operation.inputs + operation.outputs]
    sizes = [math.prod(shape) for shape in shapes]
    if operation.name not in _FUSABLE or max(sizes) > _LARGEST_ARRAY:
        return False
    if has_unknown_parameter(operation.name, operation.params):
        return False
    if operation.name == "dot_general" and min(map(len, shapes)) > 1:
        return math.sqrt(math.prod(sizes)) <= _LARGEST_PRODUCT
    return True
