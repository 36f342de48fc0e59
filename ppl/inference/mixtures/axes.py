"""Finding which axes of a traced program's arrays index the same things.

Two axes are linked when an operation pairs their elements, as `mean + scale` does. An axis is
linked to a finite latent when that latent indexes it, as in `mean[z]`.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ppl.runtime.jaxpr.blocks import Block, Loop, Operation, Traced, dependents

Axis = tuple[int, int]  # a slot of the program, and an axis of its array
# A name stands for the states of a finite latent, and a number for the terms of a written-out sum.
Node = Axis | str | int
Pairs = Iterable[tuple[int, int]]


class LinkedAxes:
    """The classes of linked axes, among the arrays that depend on the program's inputs.

    `finite` gives the name and the number of states of each input slot that is a finite latent.
    """

    def __init__(self, traced: Traced, finite: Mapping[int, tuple[str, int]]) -> None:
        self._types = traced.types
        self._counts: dict[str | int, int] = dict(finite.values())
        self._parents: dict[Node, Node] = {}
        self.varying = dependents(traced.block, traced.block.inputs)
        self.producers = {slot: op for op in traced.block.operations() for slot in op.outputs}
        self.copies: dict[int, list[int]] = {}  # the slots that a loop's slot takes its values from
        # The finite latents whose states each array holds, if it is computed from them alone.
        self.labels = {slot: frozenset([name]) for slot, (name, _) in finite.items()}
        self._visit(traced.block)

    def shape(self, slot: int) -> tuple[int, ...]:
        return tuple(getattr(self._types[slot], "shape", ()))

    def size(self, node: Node) -> int:
        return self.shape(node[0])[node[1]] if isinstance(node, tuple) else self._counts[node]

    def new_node(self, size: int) -> Node:
        """A node for `size` things that lie along no axis."""
        node = len(self._counts)
        self._counts[node] = size
        return node

    def root(self, node: Node) -> Node:
        """The representative of the class of `node`, as in union-find."""
        while (parent := self._parents.get(node, node)) != node:
            self._parents[node] = self._parents.get(parent, parent)  # shorten the path
            node = parent
        return node

    def link(self, first: Node, second: Node) -> None:
        """Put two nodes in one class. Constants link nothing: one may serve unrelated axes."""
        varies = all(x[0] in self.varying for x in (first, second) if isinstance(x, tuple))
        if varies and self.size(first) == self.size(second) > 1:
            self._parents[self.root(first)] = self.root(second)

    def _link_axes(self, first: int, second: int, pairs: Pairs) -> None:
        for own, other in pairs:
            self.link((first, own), (second, other))

    def _visit(self, block: Block) -> None:
        for step in block.steps:
            if isinstance(step, Loop):
                self._visit_loop(step)
            elif not self.varying.isdisjoint(step.inputs):
                self._pass_labels(step)
                self._link_indices(step)
                for position, operand in enumerate(step.inputs):
                    for result in step.outputs:
                        pairs = _paired(step, position, self.shape(operand), self.shape(result))
                        self._link_axes(operand, result, pairs)
                self._link_operands(step)

    def _visit_loop(self, loop: Loop) -> None:
        body = loop.body
        for _ in range(2):  # the second pass sees the labels that are carried from step to step
            for source, target in zip(loop.inputs, body.inputs, strict=True):
                self._copy(source, target)
            self._visit(body)
            for source, target in zip(body.outputs[: loop.carried], body.inputs, strict=False):
                self._copy(source, target)
        for source, target in zip(body.outputs, loop.outputs, strict=True):
            self._copy(source, target)

    def _copy(self, source: int, target: int) -> None:
        """Link an array to its copy across a loop's boundary, which may add or drop a time axis."""
        self.copies.setdefault(target, []).append(source)
        axes = (reversed(range(len(self.shape(slot)))) for slot in (source, target))
        self._link_axes(source, target, zip(*axes, strict=False))
        if source in self.labels:
            self.labels[target] = self.labels.get(target, frozenset()) | self.labels[source]

    def _pass_labels(self, op: Operation) -> None:
        operands = op.inputs[:1] if op.name in ("gather", "dynamic_slice") else op.inputs
        varying = [slot for slot in operands if slot in self.varying]
        if varying and all(slot in self.labels for slot in varying):
            names = frozenset().union(*(self.labels[slot] for slot in varying))
            self.labels.update(dict.fromkeys(op.outputs, names))

    def _link_indices(self, op: Operation) -> None:
        for index, axis in self._indexed_axes(op):
            for name in self.labels.get(index, ()):
                self.link(name, axis)

    def _indexed_axes(self, op: Operation) -> Iterator[tuple[int, Axis]]:
        """Each index that `op` reads, with the axis that it points into."""
        if op.name == "dynamic_slice":
            yield from ((index, (op.inputs[0], axis)) for axis, index in enumerate(op.inputs[1:]))
        elif op.name == "gather":
            axes = op.params["dimension_numbers"].start_index_map
            columns = self._columns(op.inputs[1], len(axes))
            yield from ((x, (op.inputs[0], axis)) for x, axis in zip(columns, axes, strict=True))
        elif op.name == "eq":  # as in `one_hot`, which compares with 0, 1, ... along a new axis
            for index, other in (op.inputs, op.inputs[::-1]):
                if other not in self.varying and self.shape(other):
                    sizes = enumerate(self.shape(index) or [1] * len(self.shape(other)))
                    yield from ((index, (op.outputs[0], axis)) for axis, n in sizes if n == 1)

    def _columns(self, indices: int, count: int) -> Sequence[int]:
        """The arrays that were joined into a gather's table of indices."""
        op = self.producers.get(indices)
        if op and op.name == "convert_element_type":
            return self._columns(op.inputs[0], count)
        is_joined = op and op.name in ("concatenate", "stack") and len(op.inputs) == count
        return op.inputs if op and is_joined else [indices] * count

    def _link_operands(self, op: Operation) -> None:
        """Link the axes that operands share with each other."""
        if op.name == "dot_general":
            summed = op.params["dimension_numbers"][0]
            self._link_axes(op.inputs[0], op.inputs[1], zip(*summed, strict=True))


def _paired(
    op: Operation, position: int, operand: tuple[int, ...], result: tuple[int, ...]
) -> Pairs:
    """The axes of an operand that reappear in a result, each with its place there."""
    params, rank = op.params, len(operand)
    if op.name == "broadcast_in_dim":
        return enumerate(params["broadcast_dimensions"])
    if op.name == "transpose":
        return ((old, new) for new, old in enumerate(params["permutation"]))
    if op.name in ("reshape", "squeeze"):
        is_transposed = op.name == "reshape" and params["dimensions"] is not None
        order = list(params["dimensions"] if is_transposed else range(rank))
        sizes = [operand[old] for old in order]
        starts = {math.prod(result[:new]): new for new, size in enumerate(result) if size > 1}
        places = ((old, starts.get(math.prod(sizes[:i]))) for i, old in enumerate(order))
        return ((old, new) for old, new in places if new is not None)
    if op.name == "stack":
        return enumerate(_without(len(result), [params["axis"]]))
    if op.name == "unstack" or "axes" in params:
        dropped = params["axes"] if "axes" in params else [params["axis"]]
        return zip(_without(rank, dropped), range(len(result)), strict=False)
    if op.name == "dot_general":
        summed, batch = (axes[position] for axes in params["dimension_numbers"])
        free = _without(rank, [*summed, *batch])
        first = len(result) - len(free) if position else len(batch)
        new = [*range(len(batch)), *range(first, first + len(free))]
        return zip([*batch, *free], new, strict=True)
    if op.name == "gather":
        return _gathered(op, position, rank, len(result))
    # Elementwise operations keep every axis, and those on matrices keep the leading ones.
    return ((axis, axis) for axis in range(min(rank, len(result))))


def _gathered(op: Operation, position: int, rank: int, result_rank: int) -> Pairs:
    numbers = op.params["dimension_numbers"]
    rows = _without(result_rank, numbers.offset_dims)
    if position:
        return enumerate(rows)
    batch = numbers.operand_batching_dims
    kept = _without(rank, [*numbers.collapsed_slice_dims, *batch])
    batch_rows = [rows[axis] for axis in numbers.start_indices_batching_dims]
    return [*zip(kept, numbers.offset_dims, strict=True), *zip(batch, batch_rows, strict=True)]


def _without(rank: int, dropped: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in dropped]
