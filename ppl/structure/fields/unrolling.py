"""Rewriting a traced model so that no loop depends on its field.

Each state that a scan carries becomes a new input, with a row for every step. All the steps then
run side by side, and a residual says how far each state is from what its step computes. The model
is recovered by setting the residuals to zero.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from ppl.runtime.jaxpr import blocks
from ppl.runtime.jaxpr.blocks import Block, Loop, Operation
from ppl.runtime.jaxpr.evaluation import SlotValues, run_in_jax
from ppl.runtime.types import AnyArray
from ppl.structure.fields.degrees import LINEAR, Degrees
from ppl.structure.rewrites.traced import TracedModel


class Unrolled:
    """A model's terms as a function of its latents and of the states of its scans."""

    def __init__(self, model: TracedModel, degrees: Degrees) -> None:
        self._model, self._degrees = model, degrees
        self._block = blocks.leading_to(model.block, model.totals.values())
        # Zeros for each state, under the slot that holds it at the start of a step.
        self.states = {
            slot: np.zeros((step.length, *model.shape(slot)), model.types[slot].dtype)
            for step in self._block.steps
            if isinstance(step, Loop)
            for slot in step.body.inputs[: step.carried]
            if slot in degrees
        }

    def run(
        self, free: SlotValues, states: SlotValues
    ) -> tuple[list[AnyArray], dict[int, AnyArray]]:
        """Return each site's log density, and each state's residual. Inputs are given by slot."""
        values = self._model.constants | free
        residuals: SlotValues = {}
        for step in self._block.steps:
            if isinstance(step, Loop) and not self._degrees.keys().isdisjoint(step.outputs):
                results = self._side_by_side(step, values, states, residuals)
                values.update(zip(step.outputs, results, strict=True))
            else:
                self._run_step(step, values)
        return [values[slot] for slot in self._block.outputs], residuals

    def _run_step(self, step: Operation | Loop, values: SlotValues) -> None:
        is_linear = any(self._degrees.get(slot) == LINEAR for slot in step.outputs)
        if isinstance(step, Operation) and step.name == "triangular_solve" and is_linear:
            results = [_solve_by_inverse(step, *(values[slot] for slot in step.inputs))]
        else:
            results = run_in_jax(Block((), (step,), step.outputs), values, ())
        values.update(zip(step.outputs, results, strict=True))

    def _side_by_side(
        self, loop: Loop, values: SlotValues, states: SlotValues, residuals: SlotValues
    ) -> list[AnyArray]:
        body, carried = loop.body, loop.body.inputs[: loop.carried]
        starts = [values[slot] for slot in loop.inputs[: loop.carried]]
        after = states | self._other_carries(loop, values)
        before = [_shifted(x, after[slot], loop.reverse) for x, slot in zip(starts, carried)]  # noqa: B905

        def one_step(*inputs: AnyArray) -> list[AnyArray]:
            inner = values | dict(zip(body.inputs, inputs, strict=True))
            for step in body.steps:
                self._run_step(step, inner)
            return [inner[slot] for slot in body.outputs]

        sliced = [values[slot] for slot in loop.inputs[loop.carried :]]
        results = jax.vmap(one_step, axis_size=loop.length)(*before, *sliced)
        for slot, computed in zip(carried, results, strict=False):
            if slot in states:
                residuals[slot] = states[slot] - computed
        last = 0 if loop.reverse else -1
        ends = [after[slot][last] for slot in carried] if loop.length else starts
        return ends + results[loop.carried :]

    def _other_carries(self, loop: Loop, values: SlotValues) -> SlotValues:
        """The values after each step of what a loop carries that does not depend on the field."""
        body = loop.body
        inputs = [i for i, slot in enumerate(body.inputs) if slot not in self._degrees]
        carries = [i for i in inputs if i < loop.carried]
        if not carries:
            return {}
        kept = tuple(body.outputs[i] for i in carries)
        inner = blocks.prune(Block(blocks.pick(body.inputs, inputs), body.steps, kept + kept))
        results = tuple(range(-2 * len(kept), 0))  # negative, so as to differ from all other slots
        alone = replace(
            loop,
            body=inner,
            inputs=blocks.pick(loop.inputs, inputs),
            outputs=results,
            carried=len(kept),
        )
        stacked = run_in_jax(Block((), (alone,), results[len(kept) :]), values, ())
        return dict(zip(blocks.pick(body.inputs, carries), stacked, strict=True))


def _shifted(start: AnyArray, after: AnyArray, reverse: bool) -> AnyArray:
    """The values before each step, given those after each step."""
    first = jnp.asarray(start, after.dtype)[None]
    values = jnp.concatenate([after, first] if reverse else [first, after])
    return values[1:] if reverse else values[:-1]


def _solve_by_inverse(operation: Operation, matrix: AnyArray, columns: AnyArray) -> AnyArray:
    """A triangular solve as a matrix product, whose coefficients can be read off."""
    identity = jnp.broadcast_to(np.eye(matrix.shape[-1]), matrix.shape)
    solve = Block(operation.inputs, (operation,), operation.outputs)
    (inverse,) = run_in_jax(solve, {}, [matrix, identity])
    return inverse @ columns if operation.params["left_side"] else columns @ inverse
