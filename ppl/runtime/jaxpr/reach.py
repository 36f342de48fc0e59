"""Finding which entries of a traced function's inputs can affect chosen entries of its results.

The analysis uses only the program and its constants, so it holds for all values of the inputs. It
is conservative: an operation that has no rule is assumed to read all of its operands.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ppl.runtime.jaxpr.blocks import (
    CUMULATIVE,
    POINTWISE,
    Block,
    Loop,
    Operation,
    Traced,
    dependents,
    expose,
    prune,
)
from ppl.runtime.jaxpr.evaluation import run_on_host
from ppl.runtime.jaxpr.moves import MOVES, find_move

Flags = dict[int, np.ndarray]  # for each slot, which of its entries are read
Known = Mapping[int, np.ndarray]


class Reach:
    """Traces dependencies backwards from results to `sources`, a subset of the block's inputs."""

    def __init__(self, traced: Traced, sources: Iterable[int]) -> None:
        self._traced, self._sources = traced, tuple(sources)
        self._affected = dependents(traced.block, self._sources)
        self._known = self._selectors()

    def of(self, wanted: Mapping[int, np.ndarray]) -> list[np.ndarray]:
        """For each source, the entries that can affect the `wanted` entries of some slots."""
        flags: Flags = {}
        for slot, entries in wanted.items():
            self._add(flags, slot, entries)
        self._walk(self._traced.block, flags, self._known)
        return [self._read(flags, slot) for slot in self._sources]

    def _selectors(self) -> Known:
        """Evaluate the masks and indices that depend only on constants, stacked over loop steps."""
        traced, block = self._traced, self._traced.block
        unknown, slots = dependents(block, block.inputs), set[int]()
        for operation in block.operations():
            if operation.name in MOVES and not self._affected.isdisjoint(operation.inputs):
                slots.update(set(operation.inputs) - set(operation.inputs[MOVES[operation.name]]))
        exposed, holders = expose(traced, block, slots - unknown)
        work = prune(replace(exposed, inputs=(), outputs=tuple(holders.values())))
        values = run_on_host(work, traced.types, traced.constants, ())
        return dict(zip(holders, map(np.asarray, values), strict=True))

    def _shape(self, slot: int) -> tuple[int, ...]:
        return self._traced.types[slot].shape

    def _read(self, flags: Flags, slot: int) -> np.ndarray:
        return flags[slot] if slot in flags else np.zeros(self._shape(slot), bool)

    def _add(self, flags: Flags, slot: int, entries: np.ndarray | np.bool_) -> None:
        if slot in self._affected and entries.any():
            entries = np.broadcast_to(entries, self._shape(slot))
            flags[slot] = flags[slot] | entries if slot in flags else entries

    def _walk(self, block: Block, flags: Flags, known: Known) -> None:
        for step in reversed(block.steps):
            if flags.keys().isdisjoint(step.outputs):
                continue
            if isinstance(step, Loop):
                self._through_loop(step, flags, known)
                continue
            for result in filter(flags.__contains__, step.outputs):
                for slot, entries in self._operands(step, result, flags.pop(result), known):
                    self._add(flags, slot, entries)

    def _operands(
        self, operation: Operation, result: int, wanted: np.ndarray, known: Known
    ) -> Iterable[tuple[int, np.ndarray]]:
        """Pair each operand with a mask of its entries that the `wanted` result entries read."""
        inputs, shapes = operation.inputs, [self._shape(slot) for slot in operation.inputs]
        is_entrywise = operation.name in POINTWISE and operation.name != "select_n"
        if not is_entrywise and (
            move := find_move(operation, result, self._traced.types, known.get)
        ):
            sizes = [self._traced.size(slot) for slot in move.operands]
            read = np.zeros(sum(sizes), bool)
            read[move.positions[wanted]] = True
            parts = zip(move.operands, np.split(read, np.cumsum(sizes)[:-1]), strict=True)
            return [(slot, part.reshape(self._shape(slot))) for slot, part in parts]
        return zip(inputs, _entries_read(operation, wanted, shapes), strict=True)

    def _through_loop(self, loop: Loop, flags: Flags, known: Known) -> None:
        """Propagate backwards through a loop. Steps with the same masks are analysed only once."""
        body, carried = loop.body, loop.carried
        results = [self._read(flags, slot) for slot in loop.outputs]
        carry, stacked = results[:carried], results[carried:]
        sliced = [np.zeros(self._shape(slot), bool) for slot in loop.inputs[carried:]]
        constant, varying = _split_known(loop, known)
        solved: dict[tuple[bytes, ...], list[np.ndarray]] = {}
        for step in range(loop.length)[:: 1 if loop.reverse else -1]:
            wanted = carry + [x[step] for x in stacked]
            current = {slot: x[step, ...] for slot, x in varying.items()}
            key = tuple(x.tobytes() for x in (*wanted, *current.values()))
            if key not in solved:
                inner: Flags = {}
                for slot, entries in zip(body.outputs, wanted, strict=True):
                    self._add(inner, slot, entries)
                self._walk(body, inner, {**constant, **current})
                solved[key] = [self._read(inner, slot) for slot in body.inputs]
                for slot in inner.keys() - set(body.inputs):  # these are made outside the loop
                    self._add(flags, slot, inner[slot])
            carry = solved[key][:carried]
            for whole, part in zip(sliced, solved[key][carried:], strict=True):
                whole[step] = part
        for slot, entries in zip(loop.inputs, carry + sliced, strict=True):
            self._add(flags, slot, entries)


def _split_known(loop: Loop, known: Known) -> tuple[Known, Known]:
    """Split the known masks and indices into those constant over steps, and masks that vary.

    Indices that vary are treated as unknown, since every step would then need its own analysis.
    """
    made = _slots_made(loop.body)
    constant, varying = {}, {}
    for slot, value in known.items():
        if slot not in made:
            constant[slot] = value
        elif len(value) and (value == value[0]).all():
            constant[slot] = value[0, ...]
        elif value.dtype == bool:
            varying[slot] = value
    return constant, varying


def _slots_made(block: Block) -> set[int]:
    slots = set(block.inputs)
    for step in block.steps:
        slots.update(step.outputs, _slots_made(step.body) if isinstance(step, Loop) else ())
    return slots


def _entries_read(
    operation: Operation, wanted: np.ndarray, shapes: Sequence[tuple[int, ...]]
) -> list[np.ndarray]:
    """Return a mask of the entries read from each operand, broadcastable to the operand's shape."""
    name, params = operation.name, operation.params
    if name in POINTWISE:
        return [_reduced_to(wanted, shape) for shape in shapes]
    if name in _REDUCTIONS:
        return [np.expand_dims(wanted, tuple(params["axes"]))]
    if name in CUMULATIVE:
        order = (*[slice(None)] * params["axis"], slice(None, None, 1 if params["reverse"] else -1))
        return [np.logical_or.accumulate(wanted[order], params["axis"])[order]]
    if name == "dot_general":
        return _through_product(wanted, shapes, *params["dimension_numbers"])
    if name == "gather":
        rows = np.asarray(wanted.any(tuple(params["dimension_numbers"].offset_dims)))
        return [np.asarray(True), rows[..., None]]
    return [np.asarray(True)] * len(shapes)


_REDUCTIONS = {f"reduce_{x}" for x in ("sum", "prod", "max", "min", "and", "or")}
_REDUCTIONS |= {"argmax", "argmin"}


def _reduced_to(wanted: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if not shape:
        return np.asarray(wanted.any())
    broadcast_axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
    return np.asarray(wanted.any(broadcast_axes, keepdims=True))


def _through_product(
    wanted: np.ndarray,
    shapes: Sequence[tuple[int, ...]],
    summed: Sequence[Sequence[int]],
    batch: Sequence[Sequence[int]],
) -> list[np.ndarray]:
    """Return a mask of the entries read from each operand of a `dot_general`.

    The result's axes are the batch axes, then the left operand's free axes, then the right's.
    """
    free = [
        [axis for axis in range(len(shape)) if axis not in (*summed[side], *batch[side])]
        for side, shape in enumerate(shapes)
    ]
    split = len(batch[0]) + len(free[0])
    others = range(split, wanted.ndim), range(len(batch[0]), split)
    reads = []
    for side in (0, 1):
        own = np.asarray(wanted.any(tuple(others[side])))[(..., *[None] * len(summed[side]))]
        order = np.argsort([*batch[side], *free[side], *summed[side]])
        reads.append(own.transpose(order.tolist()))
    return reads
