"""The degree of each array of a program, as a polynomial in some of its inputs."""

from collections.abc import Iterable, Sequence

from ppl.runtime.internals import Aval
from ppl.runtime.jaxpr.blocks import Block, Loop, Operation
from ppl.runtime.jaxpr.moves import MOVES

CONSTANT, LINEAR, QUADRATIC, NONLINEAR = range(4)
Degrees = dict[int, int]  # by slot; a slot that is left out is constant

SUMS = frozenset(["add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "scatter-add", "scatter"])
PRODUCTS = frozenset(["mul", "dot_general", "conv_general_dilated"])
# For each of these, the operand that must be constant.
SCALINGS = {"div": 1, "triangular_solve": 0, "scatter-mul": 2}


def find_degrees(block: Block, types: Sequence[Aval], variables: Iterable[int]) -> Degrees:
    """Return the degrees of the slots that depend on the slots `variables`, inside loops too."""
    degrees = dict.fromkeys(variables, LINEAR)
    _propagate(block, types, degrees)
    return degrees


def is_square(operation: Operation) -> bool:
    is_power = operation.name == "integer_pow" and operation.params["y"] == 2
    return is_power or operation.name == "square"


def _propagate(block: Block, types: Sequence[Aval], degrees: Degrees) -> None:
    for step in block.steps:
        if isinstance(step, Loop):
            _propagate_loop(step, types, degrees)
        elif any(slot in degrees for slot in step.inputs):
            degree = _degree_of(step, [degrees.get(slot, CONSTANT) for slot in step.inputs])
            for slot in step.outputs:
                is_real = getattr(types[slot].dtype, "kind", "") == "f"
                degrees[slot] = min(degree, NONLINEAR) if is_real else NONLINEAR


def _degree_of(operation: Operation, operands: list[int]) -> int:
    # An index or a condition is never real, so if it varies it is nonlinear already.
    if operation.name in SUMS or operation.name in MOVES:
        return max(operands)
    if operation.name in PRODUCTS:
        return sum(operands)
    if is_square(operation):
        return 2 * operands[0]
    if operation.name in SCALINGS and operands[SCALINGS[operation.name]] == CONSTANT:
        return max(operands)
    return NONLINEAR


def _propagate_loop(loop: Loop, types: Sequence[Aval], degrees: Degrees) -> None:
    body = loop.body
    links = [*zip(loop.inputs, body.inputs, strict=True)]
    links += zip(body.outputs[: loop.carried], body.inputs, strict=False)
    links += zip(body.outputs, loop.outputs, strict=True)
    while True:
        _propagate(body, types, degrees)
        raised = [(a, b) for a, b in links if degrees.get(a, CONSTANT) > degrees.get(b, CONSTANT)]
        if not raised:
            return
        degrees.update((target, degrees[source]) for source, target in raised)
