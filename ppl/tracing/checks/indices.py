"""Finding indices that are out of range, which JAX would silently wrap or clamp."""

import functools
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
from jax import lax

from ppl.errors import DataError, ModelError
from ppl.runtime import internals
from ppl.runtime.jaxpr import blocks
from ppl.runtime.jaxpr.blocks import Block, Loop, Operation, Slots
from ppl.runtime.user_code.source import at

Axes = tuple[int, ...]

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
# The operations that pass an index on to the array without changing its values.
_VALUE_PRESERVING = {
    "convert_element_type",
    "broadcast_in_dim",
    "reshape",
    "concatenate",
    "squeeze",
    "stack",
}
# Parts of the names of operations that may not end, or may fail, on a branch that is not taken.
_UNSAFE_TO_RUN = ("while", "cond", "call")
_GET_ADVICE = "write index % size or x.at[index].get(mode='clip')"
_DROP_ADVICE = "give such rows the index -1, which leaves them out"


@dataclass(frozen=True)
class _Use:
    """One use of an index along one axis of an array."""

    slot: int  # holds the index as the user computed it
    size: int  # the length of the axis
    operation: Operation
    from_latents: bool = False
    wraps: bool = True  # whether JAX counts a negative index from the end; if not, it is legal
    column: int | None = None  # which column to check, if the slot has one per indexed axis
    advice: str = _GET_ADVICE  # what to write if an index is out of range on purpose


class IndexWatch:
    """Finds the indices in a traced model, so that their values can be checked.

    Attributes:
        uses: Each use of an index.
        block: The model's program, extended to return the value of each index after its own
            outputs.
    """

    def __init__(self, traced: blocks.Traced) -> None:
        self._traced = traced
        self._producers: dict[int, Operation] = {}
        self._found: list[tuple[_Use, int]] = []  # each with the slot that is to be checked
        self._unsafe: list[int] = []  # slots that must not be computed if their branch is skipped
        block = self._search(traced.block, None)
        dependent = blocks.dependents(block, block.inputs)
        unsafe = blocks.dependents(block, self._unsafe) if self._unsafe else set()
        self.uses = [
            replace(use, slot=slot, from_latents=use.slot in dependent)
            for use, slot in self._found
            if slot not in unsafe
        ]
        block, holders = blocks.expose(traced, block, {use.slot for use in self.uses})
        watched = tuple(holders[use.slot] for use in self.uses)
        self.block = blocks.leading_to(block, block.outputs + watched)

    def _search(self, block: Block, is_run: int | None) -> Block:
        """Find the indices in a block, and return it with the steps that are needed to check them.

        Inside a branch, `is_run` is the slot that says whether the branch is taken. Where it is
        not, its indices are replaced by 0, because the condition may be there to protect them.
        """
        steps: list[Operation | Loop] = []
        for step in block.steps:
            if isinstance(step, Loop):
                steps.append(replace(step, body=self._search(step.body, is_run)))
                continue
            steps.append(step)
            self._producers.update(dict.fromkeys(step.outputs, step))
            for use in self._uses_by(step):
                if is_run is None:
                    self._found.append((use, use.slot))
                else:
                    self._found.append((use, self._apply(_zero_unless, (is_run, use.slot), steps)))
            if is_run is not None and any(word in step.name for word in _UNSAFE_TO_RUN):
                self._unsafe += step.outputs
            if step.name in ("cond", "while") and _may_hold_users_index(step):
                self._search_branches(step, is_run, steps)
        return replace(block, steps=tuple(steps))

    def _search_branches(
        self, operation: Operation, is_run: int | None, steps: list[Operation | Loop]
    ) -> None:
        """Search the branches of a `cond`, or the first iteration of a `while`."""
        params, inputs = operation.params, operation.inputs

        def search(jaxpr: object, operands: Slots, condition: int | None) -> Slots:
            if is_run is not None and condition is not None and condition != is_run:
                condition = self._apply(lax.bitwise_and, (is_run, condition), steps)
            inner: list[Operation | Loop] = []
            results = blocks.inline(self._traced, jaxpr, operands, inner, operation.sources[:-1])
            steps.extend(self._search(Block((), tuple(inner), ()), condition).steps)
            return results

        if operation.name == "cond":
            for number, branch in enumerate(params["branches"]):
                is_taken = self._apply(functools.partial(operator.eq, number), inputs[:1], steps)
                search(branch, inputs[1:], is_taken)
            return
        split, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        (goes_on,) = search(params["cond_jaxpr"], inputs[:split] + inputs[start:], is_run)
        if not self._traced.types[goes_on].shape:  # under `vmap`, each row has its own condition
            search(params["body_jaxpr"], inputs[split:], goes_on)

    def _apply(
        self, function: Callable[..., jax.Array], operands: Slots, steps: list[Operation | Loop]
    ) -> int:
        """Append the steps that apply a function to some slots, and return its result's slot."""
        types = (self._traced.types[slot] for slot in operands)
        jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types))
        return blocks.inline(self._traced, jaxpr, operands, steps, ())[0]

    def _uses_by(self, operation: Operation) -> Iterator[_Use]:
        if operation.name == "eq":
            yield from self._uses_by_one_hot(operation)
        elif operation.name == "clamp" and _is_part_of(operation, "switch"):
            last = self._traced.constants.get(operation.inputs[2])
            if isinstance(last, np.ndarray) and last.ndim == 0:
                advice = f"write jnp.minimum(index, {last})"
                yield _Use(
                    operation.inputs[1], int(last) + 1, operation, wraps=False, advice=advice
                )
        for slot, axes in _index_operands(operation):
            wrapped = [_Use(*pair, operation) for pair in self._raw_indices(slot)]
            yield from wrapped
            if len(wrapped) < len(axes):
                yield from self._unwrapped_uses(operation, slot, axes)

    def _unwrapped_uses(self, operation: Operation, slot: int, axes: Axes) -> Iterator[_Use]:
        """Yield the indices that JAX does not wrap: unsigned ones, and those of `segment_sum`."""
        shape = self._traced.types[operation.inputs[0]].shape
        is_signed = self._traced.types[slot].dtype.kind == "i"
        is_segments = is_signed and _is_part_of(operation, "_segment_update")
        advice = _DROP_ADVICE if is_segments else _GET_ADVICE
        for position, axis in enumerate(axes):
            column = None if operation.name.startswith("dynamic") else position
            if shape[axis]:
                yield _Use(slot, shape[axis], operation, False, False, column, advice)

    def _uses_by_one_hot(self, operation: Operation) -> Iterator[_Use]:
        """Yield the index of `jax.nn.one_hot`, which is traced as a comparison with 0, 1, 2...

        The same comparison in the user's own code is not checked, as it may omit a level on
        purpose.
        """
        index, counter = operation.inputs
        while (producer := self._producers.get(counter)) and producer.name in _VALUE_PRESERVING:
            counter = producer.inputs[0]
        if producer and producer.name == "iota" and _is_part_of(operation, "one_hot"):
            size = producer.params["shape"][producer.params["dimension"]]
            while (producer := self._producers.get(index)) and producer.name == "broadcast_in_dim":
                index = producer.inputs[0]
            yield _Use(index, size, operation, wraps=False, advice=_DROP_ADVICE)

    def _raw_indices(self, slot: int) -> Iterator[tuple[int, int]]:
        """Yield the user's own index and the axis's length, for an index that JAX has wrapped.

        They are found by walking back to JAX's `where(index < 0, index + size, index)`.
        """
        producer = self._producers.get(slot)
        if producer is None:
            return
        if producer.name in _VALUE_PRESERVING:
            for operand in producer.inputs:
                yield from self._raw_indices(operand)
        elif producer.name == "select_n" and len(producer.inputs) == 3:
            test, index, wrapped = producer.inputs
            tester, adder = self._producers.get(test), self._producers.get(wrapped)
            if adder and adder.name == "add" and (tester is None or tester.name == "lt"):
                size = self._traced.constants.get(adder.inputs[1])
                if isinstance(size, np.ndarray) and size.ndim == 0:
                    yield index, int(size)

    def check(self, values: Sequence[np.ndarray]) -> None:
        """Raise if an index is out of range. `values` holds the value of each of the `uses`."""
        for use, index in zip(self.uses, values, strict=True):
            index = index if use.column is None else index[..., use.column]
            outside = index >= use.size
            if use.wraps:
                # A negative index is an error only in an array of data. A scalar may be a literal
                # x[-1], and x[z - 1] with a latent z may be meant to wrap.
                outside |= index < (-use.size if use.from_latents or index.ndim == 0 else 0)
            if outside.any() and not has_chosen_mode(use.operation):
                raise _error(use, index, outside)


def _zero_unless(condition: jax.Array, index: jax.Array) -> jax.Array:
    return lax.select(condition, index, lax.full_like(index, 0))


def _may_hold_users_index(operation: Operation) -> bool:
    """Whether a `cond` or `while` indexes an array, and is not part of ppl's own code."""
    inner = internals.inner_primitives(operation.params)
    has_index = any(name.startswith(("gather", "scatter", "dynamic_")) for name in inner)
    return has_index and not internals.is_traced_by_ppl(operation.sources[-1])


def has_chosen_mode(operation: Operation) -> bool:
    """Whether the user passed `mode=` to tell JAX what to do with indices that are out of range.

    `x.at[i].add(y)` is traced identically with and without mode="drop", so this looks at the
    keywords in the user's call.
    """
    mode = operation.params.get("mode")
    if mode is not None and mode.name == "PROMISE_IN_BOUNDS":
        return False
    return any("mode" in internals.keywords_of_call(source) for source in operation.sources)


def _is_part_of(operation: Operation, function: str) -> bool:
    """Whether the operation was traced inside JAX's own function of this name."""
    tracebacks = (source.traceback for source in operation.sources if source.traceback)
    return any(
        frame.function_name == function and frame.file_name.startswith(_JAX_FOLDER)
        for traceback in tracebacks
        for frame in traceback.frames
    )


def _index_operands(operation: Operation) -> list[tuple[int, Axes]]:
    """List the operands that hold indices, each with the axes of the array that it indexes."""
    name = operation.name
    if name == "gather" or name.startswith("scatter"):
        numbers = operation.params["dimension_numbers"]
        # The user asked for clipping, unless this is what `vmap` makes of a plain x[i].
        drops_axes = getattr(numbers, "collapsed_slice_dims", True)
        if operation.params["mode"].name == "CLIP" and drops_axes:
            return []
        axes = numbers.start_index_map if name == "gather" else numbers.scatter_dims_to_operand_dims
        return [(operation.inputs[1], axes)]
    first = {"dynamic_slice": 1, "dynamic_update_slice": 2}.get(name, len(operation.inputs))
    return [(slot, (axis,)) for axis, slot in enumerate(operation.inputs[first:])]


def _error(use: _Use, index: np.ndarray, outside: np.ndarray) -> Exception:
    position = tuple(np.argwhere(outside)[0])
    value, row = index[position], f" in row {position[0]}" if position else ""
    if use.from_latents:
        kind: type[Exception] = ModelError
        row, hint = "", "It depends on a latent: give the array an entry for each of its states."
    elif value < 0:
        kind, hint = DataError, "If it marks a missing group, drop or recode such rows."
    elif index.ndim and index.min() >= 1 and index.max() == use.size:
        kind, hint = DataError, "The codes look 1-based: subtract 1, or use ppl.Groups."
    else:
        kind, hint = DataError, "Make the axis long enough, or recode the IDs with ppl.Groups."
    return kind(
        f"An index is {value}{row}, but its axis has size {use.size}, so it must be from 0 to "
        f"{use.size - 1}. {hint} If it is meant, {use.advice}.{at(use.operation.line)}"
    )
