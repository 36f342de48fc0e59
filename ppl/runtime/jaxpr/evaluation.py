"""Running a block: through JAX, to be compiled, or on the host in NumPy, with no compilation."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from ppl.runtime import callbacks, internals
from ppl.runtime.compilation import jit
from ppl.runtime.internals import Aval, Bindable, Params
from ppl.runtime.jaxpr.blocks import Block, Loop, Operation
from ppl.runtime.jaxpr.numpy_rules import apply_rule, has_rule
from ppl.runtime.types import AnyArray

# A loop with more operations than this, over all its steps, is quicker compiled than interpreted.
_MOST_INTERPRETED = 40_000

SlotValues = dict[int, Any]  # the NumPy or JAX array in each slot


def run_in_jax(block: Block, values: SlotValues, arguments: Sequence[ArrayLike]) -> list[AnyArray]:
    """Run a block, given the `values` of the slots that it reads from outside."""
    values = values | dict(zip(block.inputs, arguments, strict=True))
    for step in block.steps:
        operands = [values[slot] for slot in step.inputs]
        if isinstance(step, Loop):
            results = _scan(step, values, operands)
        else:
            results = internals.bind(step.primitive, operands, step.params)
        values.update(zip(step.outputs, results, strict=True))
    return [values[slot] for slot in block.outputs]


def _scan(loop: Loop, values: SlotValues, operands: list[AnyArray]) -> list[AnyArray]:
    def step(
        carry: list[AnyArray], sliced: list[AnyArray]
    ) -> tuple[list[AnyArray], list[AnyArray]]:
        results = run_in_jax(loop.body, values, carry + sliced)
        return results[: loop.carried], results[loop.carried :]

    start, sliced = operands[: loop.carried], operands[loop.carried :]
    carry, stacked = jax.lax.scan(step, start, sliced, loop.length, loop.reverse, loop.unroll)
    return carry + stacked


def apply_on_host(
    primitive: Bindable, operands: Sequence[AnyArray], params: Params, dtypes: Sequence[np.dtype]
) -> list[AnyArray]:
    """Apply a primitive in NumPy, or in JAX if no NumPy rule applies.

    `dtypes` lists the types of the results.
    """
    result = NotImplemented
    if all(isinstance(x, np.ndarray) for x in operands):
        result = apply_rule(primitive.name, operands, params)
    if result is NotImplemented:
        with jax.ensure_compile_time_eval():  # Evaluate now, even inside another trace.
            return [_to_host(value) for value in callbacks.bind_now(primitive, operands, params)]
    results = result if primitive.multiple_results else [result]
    return [np.asarray(value, dtype) for value, dtype in zip(results, dtypes, strict=True)]


def _to_host(value: AnyArray) -> AnyArray:
    is_plain = isinstance(value.dtype, np.dtype) and not internals.is_traced(value)
    return np.asarray(value) if is_plain else value


def run_on_host(
    block: Block, types: Sequence[Aval], values: SlotValues, arguments: Sequence[ArrayLike]
) -> list[Any]:
    """Like `run_in_jax`, but in NumPy. `types` gives the type of each slot."""
    values = values | dict(zip(block.inputs, arguments, strict=True))
    last_reads = _last_reads(block)
    with np.errstate(all="ignore"), jax.ensure_compile_time_eval():
        for step, finished in zip(block.steps, last_reads, strict=True):
            _run_step(step, types, values)
            for slot in finished:
                del values[slot]
    return [values[slot] for slot in block.outputs]


def _last_reads(block: Block) -> list[set[int]]:
    """For each step, the slots that nothing reads after it."""
    later, finished = set(block.outputs), []
    for step in reversed(block.steps):
        finished.append(set(step.inputs) - later)
        later.update(step.inputs, step.body.reads() if isinstance(step, Loop) else ())
        finished[-1] -= step.body.reads() if isinstance(step, Loop) else set()
    return finished[::-1]


def _run_step(step: Operation | Loop, types: Sequence[Aval], values: SlotValues) -> None:
    operands = [values[slot] for slot in step.inputs]
    if isinstance(step, Operation):
        dtypes = [types[slot].dtype for slot in step.outputs]
        results = apply_on_host(step.primitive, operands, step.params, dtypes)
    elif 0 < _cost(step) <= _MOST_INTERPRETED and _has_rules(step.body):
        results = _interpret_loop(step, types, values, operands)
    else:
        outside = {slot: values[slot] for slot in step.body.reads() if slot in values}
        results = jit(lambda *given: _scan(step, *given))(outside, operands)
        results = [_to_host(value) for value in results]
    values.update(zip(step.outputs, results, strict=True))


def _interpret_loop(
    loop: Loop, types: Sequence[Aval], values: SlotValues, operands: list[AnyArray]
) -> list[AnyArray]:
    carry, rows = operands[: loop.carried], []
    order = slice(None, None, -1 if loop.reverse else 1)
    for position in range(loop.length)[order]:
        sliced = [operand[position, ...] for operand in operands[loop.carried :]]
        values.update(zip(loop.body.inputs, carry + sliced, strict=True))
        for step in loop.body.steps:
            _run_step(step, types, values)
        results = [values[slot] for slot in loop.body.outputs]
        carry = results[: loop.carried]
        rows.append(results[loop.carried :])
    return carry + [np.stack(column) for column in zip(*rows[order], strict=True)]


def _cost(step: Operation | Loop) -> int:
    if isinstance(step, Operation):
        return 1
    return step.length * (1 + sum(map(_cost, step.body.steps)))


def _has_rules(block: Block) -> bool:
    return all(has_rule(operation.name, operation.params) for operation in block.operations())
