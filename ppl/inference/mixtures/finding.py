"""Finding a model's mixtures in its traced log density.

A mixture is a choice among components. The choice is made either by a finite latent, or by a
log-sum-exp term in the log density, as `dist.Mixture` and a hand-written `logsumexp` produce. A
component's parameters are whatever that choice selects, whether along an axis or among separate
sites.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from ppl.inference.mixtures.axes import LinkedAxes, Node
from ppl.inference.mixtures.components import Components, state_count
from ppl.runtime.jaxpr.blocks import Operation, prune, trace_block
from ppl.structure.graphs.models import placeholders
from ppl.tracing.problem import Problem

_MOST_COMPONENTS = 1000
_COPYING_NAMES = """
    broadcast_in_dim concatenate convert_element_type copy dynamic_slice gather reshape slice
    squeeze stack transpose unstack
"""
_COPYING = frozenset(_COPYING_NAMES.split())

Branches = Sequence[int]  # for each component, the slot of the array that is chosen for it


def find_mixtures(problem: Problem) -> list[Components]:
    """Each mixture whose components have latents of their own.

    Its `shares` lists every site that may be a weight. Whether the components are exchangeable is
    left to the caller.
    """
    program = _Program(problem)
    choices = [*program.finite_choices(), *program.summed_choices()]
    branchings = program.branchings_of(choices)
    roots = dict.fromkeys(program.axes.root(node) for node, _ in choices)
    found = [program.components(root, branchings) for root in roots]
    return [x for x in found if (x.axes or x.rows) and 1 < x.count <= _MOST_COMPONENTS]


class _Program:
    def __init__(self, problem: Problem) -> None:
        self.latents = problem.latents
        names = list(self.latents)
        values = placeholders(problem, names)
        values |= {k: x.astype(int) for k, x in values.items() if self.latents[k].discrete}
        traced, structure = trace_block(
            lambda *x: problem.trace(dict(zip(names, x, strict=True))).log_terms(), *values.values()
        )
        traced.block = prune(traced.block)
        self.traced, self.terms = traced, structure.unflatten(traced.block.outputs)
        self.sites = dict(zip(traced.block.inputs, names, strict=True))
        self.finite = {k: state_count(site) for k, site in self.latents.items() if site.finite}
        inputs = {slot: (k, self.finite[k]) for slot, k in self.sites.items() if k in self.finite}
        self.axes = LinkedAxes(traced, inputs)

    def finite_choices(self) -> Iterator[tuple[Node, Branches]]:
        """Each finite latent, and for those of two states the pairs that they choose between."""
        yield from ((name, ()) for name in self.finite)
        for op in self.traced.block.operations():
            for index, pair in self._chosen_pairs(op):
                yield from ((k, pair) for k in self.axes.labels[index] if self.finite[k] == 2)

    def _chosen_pairs(self, op: Operation) -> Iterator[tuple[int, Branches]]:
        if op.name == "select_n" and op.inputs[0] in self.axes.labels and len(op.inputs) == 3:
            yield op.inputs[0], op.inputs[1:]
        elif product := self._times_label(op):  # a + z * (b - a)
            if difference := self._producer(product[1], "sub"):
                yield product[0], difference.inputs
        elif op.name == "add":  # (1 - z) * a + z * b
            first, second = (self._times_label(self._producer(x, "mul")) for x in op.inputs)
            if first and second:
                yield first[0], (first[1], second[1])

    def _times_label(self, op: Operation | None) -> tuple[int, int] | None:
        """The label and the other factor, if `op` multiplies by a label."""
        pairs = (op.inputs, op.inputs[::-1]) if op and op.name == "mul" else ()
        return next(((x, y) for x, y in pairs if x in self.axes.labels), None)

    def summed_choices(self) -> Iterator[tuple[Node, Branches]]:
        """The sums of exponentials whose logs are added to the log density."""
        for slot in self._upstream(self.terms.values(), self._summands):
            if log := self._producer(slot, "log"):
                total = self._producer(log.inputs[0], "abs")  # `logsumexp` allows signed terms
                yield from self._sum_of_exponentials((total or log).inputs[0])
            elif total := self._producer(slot, "add"):
                # `logaddexp` is max(a, b) + log(1 + exp(-|a - b|)).
                larger = self._producer(total.inputs[0], "max")
                rest = self._upstream(total.inputs[1:], _values_read) if larger else ()
                if larger and any(self._producer(x, "exp", "neg", "abs") for x in rest):
                    yield from self._among(larger.inputs)

    def _sum_of_exponentials(self, slot: int) -> Iterator[tuple[Node, Branches]]:
        if total := self._producer(slot, "reduce_sum"):
            if self._is_exponential(total.inputs[0]):
                yield from (((total.inputs[0], axis), ()) for axis in total.params["axes"])
        elif total := self._producer(slot, "dot_general"):
            for operand, axes in zip(
                total.inputs, total.params["dimension_numbers"][0], strict=True
            ):
                if self._is_exponential(operand):
                    yield from (((operand, axis), ()) for axis in axes)
        else:
            parts = self._upstream([slot], lambda op: op.inputs if op.name == "add" else ())
            terms = [x for x in parts if not self._producer(x, "add")]
            if all(map(self._is_exponential, terms)):
                yield from self._among(terms)

    def _among(self, branches: Branches) -> Iterator[tuple[Node, Branches]]:
        if len(branches) > 1 and self.axes.varying.issuperset(branches):
            yield self.axes.new_node(len(branches)), branches

    def _is_exponential(self, slot: int) -> bool:
        def factors(op: Operation) -> Sequence[int]:
            is_product = op.name in _COPYING or op.name in ("mul", "select_n")
            return op.inputs if is_product else op.inputs[:1] if op.name == "div" else ()

        return any(self._producer(x, "exp") for x in self._upstream([slot], factors))

    def _summands(self, op: Operation) -> Sequence[int]:
        is_scaled = op.name == "mul" and not self.axes.varying.issuperset(op.inputs)
        if is_scaled or op.name in _COPYING or op.name in ("add", "reduce_sum", "select_n"):
            return op.inputs
        return op.inputs[:1] if op.name == "sub" else ()

    def _producer(self, slot: int, *names: str) -> Operation | None:
        """Match the operations `names` backward from `slot`, and return the last one or None."""
        op = None
        for name in names:
            op = self.axes.producers.get(slot)
            while op and op.name in ("broadcast_in_dim", "convert_element_type"):
                op = self.axes.producers.get(op.inputs[0])
            if op is None or op.name != name:
                return None
            slot = op.inputs[0]
        return op

    def _upstream(
        self, slots: Iterable[int], operands: Callable[[Operation], Sequence[int]]
    ) -> dict[int, None]:
        """The varying slots that are reached by following `operands`, depth first."""
        found: dict[int, None] = {}
        waiting = list(slots)[::-1]
        while waiting:
            if (slot := waiting.pop()) not in found and slot in self.axes.varying:
                found[slot], op = None, self.axes.producers.get(slot)
                waiting.extend(reversed(operands(op) if op else self.axes.copies.get(slot, [])))
        return found

    def _own(self, branches: Branches) -> list[list[int]]:
        """For each branch, the slots that no other branch reads."""
        reads = [self._upstream([slot], _values_read) for slot in branches]
        readers = Counter(slot for slots in reads for slot in slots)
        return [[slot for slot in slots if readers[slot] == 1] for slots in reads]

    def branchings_of(
        self, choices: Sequence[tuple[Node, Branches]]
    ) -> list[tuple[Node, Branches]]:
        """Trace the components back through arrays that are stacked or taken apart.

        Returns every place at which they are separate arrays.
        """
        stacks: list[tuple[Node, Branches]] = [
            ((op.outputs[0], op.params["axis" if op.name == "stack" else "dimension"]), op.inputs)
            for op in self.traced.block.operations()
            if op.name in ("stack", "concatenate") and op.outputs[0] in self.axes.varying
        ]
        found: list[tuple[Node, Branches]] = []
        new = [choice for choice in choices if choice[1]]
        while True:
            for node, branches in new:
                self._link_pieces(node, branches)
            found += new
            roots = {self.axes.root(node) for node, _ in choices}
            new = [x for x in stacks if self.axes.root(x[0]) in roots and x not in found]
            new = [(node, pieces) for node, pieces in new if self.axes.size(node) == len(pieces)]
            if not new:
                return found

    def _link_pieces(self, node: Node, branches: Branches) -> None:
        """Link the axes from which several branches take an element each, as `mean[0]` does."""
        pieces = [{x for slot in own for x in self._cut_axes(slot)} for own in self._own(branches)]
        for axis, count in Counter(axis for axes in pieces for axis in axes).items():
            if count > 1:
                self.axes.link(node, axis)

    def _cut_axes(self, slot: int) -> Iterator[Node]:
        op = self.axes.producers.get(slot)
        if op and op.name == "unstack":
            yield op.inputs[0], op.params["axis"]
        elif op and op.name in ("slice", "dynamic_slice", "split"):
            sizes = zip(self.axes.shape(op.inputs[0]), self.axes.shape(slot), strict=True)
            yield from ((op.inputs[0], i) for i, (old, new) in enumerate(sizes) if new == 1 < old)

    def components(self, root: Node, branchings: Sequence[tuple[Node, Branches]]) -> Components:
        def belongs(node: Node) -> bool:
            return self.axes.root(node) == root

        axes = {
            name: tuple(i for i in range(len(self.axes.shape(slot))) if belongs((slot, i)))
            for slot, name in self.sites.items()
        }
        labels = {k: int(self.latents[k].bounds[0]) for k in self.finite if belongs(k)}
        own = [branches for node, branches in branchings if belongs(node)]
        rows: list[tuple[str | None, ...]] = []
        for row in (row for branches in own for row in self._rows(branches)):
            if set(filter(None, row)).isdisjoint(name for other in rows for name in other):
                rows.append(row)
        count = self.axes.size(root)
        weights = [*(x for branches in own for x in branches), *(self.terms[k] for k in labels)]
        shares = self._probabilities(weights) if count == 2 else ()
        return Components(count, {k: x for k, x in axes.items() if x}, tuple(rows), labels, shares)

    def _rows(self, branches: Branches) -> list[tuple[str | None, ...]]:
        """Match up the sites of different branches by shape, support and the order of their use."""
        rows: dict[object, list[str | None]] = defaultdict(lambda: [None] * len(branches))
        for component, slots in enumerate(self._own(branches)):
            seen: Counter[object] = Counter()
            for site in (self.latents[self.sites[x]] for x in slots if x in self.sites):
                kind = site.shape, site.support
                seen[kind] += 1
                rows[kind, seen[kind]][component] = site.name
        return [tuple(row) for row in rows.values() if sum(map(bool, row)) > 1]

    def _probabilities(self, slots: Sequence[int]) -> tuple[str, ...]:
        """The latents between 0 and 1 from which these slots are computed."""
        read = [self.sites[x] for x in self._upstream(slots, _values_read) if x in self.sites]
        sites = [self.latents[name] for name in read]
        return tuple(
            x.name for x in sites if x.bounds == (0, 1) and not (x.discrete or x.event_dim)
        )


def _values_read(op: Operation) -> Sequence[int]:
    """The operands that an operation's value is made of, leaving out guards against overflow."""
    if op.name == "stop_gradient":
        return ()
    return op.inputs[1:] if op.name == "select_n" else op.inputs
