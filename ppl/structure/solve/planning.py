"""Planning the elimination steps for a factor graph, from its variable ids.

Repeated structure is eliminated first and in whole batches, so that neither the planning nor the
compiled program grows with the data: plates, then chains, then the leaves of trees. The rest is
eliminated one variable at a time, in the best order found.
"""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ppl.errors import StructureError
from ppl.numerics.unique_rows import label_rows
from ppl.runtime.types import Shape
from ppl.structure.graphs.graph import FactorGraph
from ppl.structure.solve.arrays import Rows, as_rows
from ppl.structure.solve.chains import Chains
from ppl.structure.solve.cliques import Cliques, Input, Step
from ppl.structure.solve.layers import (
    Adjacency,
    Stack,
    breadth_first,
    find_layers,
    link,
    stack_parts,
)
from ppl.structure.solve.limits import BYTES_PER_ENTRY, gigabytes
from ppl.structure.solve.ordering import Order, find_order, quick_order

_MANY = 4  # rows that make a batch worth a step of its own
_SHORTEST_CHAIN = 6
_SHORTEST_COUPLED_CHAIN = 24
_MOST_COUPLED_STATES = 128
_COSTLY = 10**6  # entries
_FEW_VARIABLES = 5000
_MANY_EDGES = 4000  # above this, look for a quick refusal before ordering the whole graph


class _Factors:
    """Rows of a source that no step has used yet. `variables` has shape (arity, rows)."""

    def __init__(self, source: int, rows: np.ndarray, variables: np.ndarray) -> None:
        self.source, self.rows, self.variables = source, rows, variables
        self._ranges: list[tuple[int, int]] = []

    def select(self, chosen: np.ndarray) -> "_Factors":
        if chosen.all():
            return self
        return _Factors(self.source, self.rows[chosen], self.variables.compress(chosen, axis=1))

    def columns_within(self, low: int, high: int) -> list[int]:
        """The columns that may hold an id from `low` to `high`."""
        self._ranges = self._ranges or [(int(ids.min()), int(ids.max())) for ids in self.variables]
        return [i for i, (first, last) in enumerate(self._ranges) if first <= high and low <= last]

    def into(self, targets: np.ndarray, cliques: int, axes: list[int], shape: Shape) -> Input:
        """Make the `Input` that adds these rows to `targets`, in a batch of `cliques` cliques."""
        where = as_rows(targets)
        aligned = isinstance(where, slice) and len(targets) == cliques
        return Input(self.source, as_rows(self.rows), None if aligned else where, axes, shape)


def make_steps(graph: FactorGraph, memory: float) -> list[Step]:
    """Return steps that eliminate every variable, or refuse if they need over `memory` bytes."""
    planner = _Planner(graph, memory)
    if any(len(batch) >= _MANY for batch in graph.batches):
        planner.eliminate_plates()
        planner.eliminate_chains()
        if planner.eliminate_leaves():
            planner.eliminate_chains()
    is_wide = any(step.width > 3 for step in planner.steps) and planner.peak_entries() > _COSTLY
    # Eliminating plates first may have been a poor order.
    if is_wide and graph.size <= _FEW_VARIABLES:
        plain = _Planner(graph, min(memory, BYTES_PER_ENTRY * planner.peak_entries() / 4))
        with contextlib.suppress(StructureError):
            plain.eliminate_rest()
            return plain.steps
    planner.eliminate_rest()
    return planner.steps


class _Planner:
    def __init__(self, graph: FactorGraph, memory: float) -> None:
        self.graph, self.memory = graph, memory
        self.states = np.asarray(graph.cardinalities)
        self.limit = memory / BYTES_PER_ENTRY
        self.remaining = np.ones(graph.size, bool)
        self.owner = np.full(graph.size, -1)  # scratch: the clique that eliminates a variable
        self.steps: list[Step] = []
        self.pending = [
            _Factors(source, np.arange(len(batch)), np.array(batch.variables.T, int, order="C"))
            for source, batch in enumerate(graph.batches)
            if len(batch)
        ]

    def eliminate_plates(self) -> None:
        """Treat each column of ids as one variable, and eliminate those, inner plates first."""
        columns: dict[tuple, np.ndarray] = {}
        scopes = []
        for factors in self.pending:
            distinct = [_distinct(ids) for ids in factors.variables]
            scopes.append([(len(ids), ids[0], ids[-1], ids.sum()) for ids in distinct])
            columns.update(zip(scopes[-1], distinct, strict=True))
        for size in sorted({key[0] for key in columns if key[0] >= _MANY}, reverse=True):
            keys = [key for key in columns if key[0] == size]
            number = {key: i for i, key in enumerate(keys)}
            states = {i: int(self.states[key[1]]) for key, i in number.items()}
            inside = ({number[key] for key in scope if key in number} for scope in scopes)
            edges = [edge for scope in inside for edge in itertools.combinations(scope, 2)]
            for i, _ in find_order(states, edges, self.limit, size).cliques:
                ids = columns[keys[i]]
                self._eliminate_together(ids[self.remaining[ids]])

    def eliminate_leaves(self) -> bool:
        """Eliminate variables in at most one shared factor, while enough remain to batch."""
        before = len(self.steps)
        while self.remaining.any():
            start = len(self.steps)
            shared = [f.variables for f in self.pending if len(f.variables) > 1]
            uses = np.bincount(_join(ids.ravel() for ids in shared), minlength=self.graph.size)
            for ids in (
                ids for variables in shared if variables.shape[1] >= _MANY for ids in variables
            ):
                self._eliminate_together(ids[(uses[ids] == 1) & self.remaining[ids]])
            alone = np.flatnonzero(self.remaining & (uses == 0))
            for count in np.unique(self.states[alone]):
                self._eliminate_together(alone[self.states[alone] == count])
            if len(self.steps) == start:
                break
        return len(self.steps) > before

    def eliminate_chains(self) -> None:
        """Eliminate the connected parts that are long and thin."""
        if not any(len(f.variables) > 1 and len(f.rows) >= _MANY for f in self.pending):
            return
        layers = find_layers(self._adjacency())
        long = np.flatnonzero(layers.lengths[layers.part] >= _SHORTEST_CHAIN)
        for stack in stack_parts(layers, long, self.states) if len(long) else ():
            states = math.prod(stack.kinds)
            if len(stack.kinds) == 1 or (
                stack.length >= _SHORTEST_COUPLED_CHAIN
                and states <= _MOST_COUPLED_STATES
                and 4 * stack.copies * stack.length * states**2 <= self.limit
            ):
                self._eliminate_stack(stack)

    def eliminate_rest(self) -> None:
        """Eliminate the remaining variables one at a time, by bucket elimination."""
        self._refuse_early()
        variables = np.flatnonzero(self.remaining)
        states = dict(zip(variables.tolist(), self.states[variables].tolist(), strict=True))
        factors = [found for group in self.pending for found in _by_scope(group)]
        edges = [edge for *_, scope in factors for edge in itertools.combinations(scope, 2)]
        order = find_order(states, edges, self.limit)
        if not order.complete or order.entries > self.limit:
            raise self._too_wide(order, at_least=not order.complete)
        rank = {variable: i for i, (variable, _) in enumerate(order.cliques)}.__getitem__
        buckets = defaultdict(list)
        for factor in factors:
            buckets[min(factor[-1], key=rank)].append(factor)
        for variable, around in order.cliques:
            clique = [variable, *sorted(around, key=rank)]
            shape = tuple(states[v] for v in clique)
            inputs = [
                Input(source, rows, targets, [clique.index(v) for v in scope], shape)
                for source, rows, targets, scope in buckets.pop(variable, ())
            ]
            source = self._add(Cliques(np.array(clique)[:, None], shape, inputs))
            if around:
                buckets[clique[1]].append((source, slice(0, 1), None, clique[1:]))
        if self.peak_entries() > self.limit:
            raise self._too_wide(order, at_least=False)

    def _add(self, step: Step) -> int:
        """Append a step, and return the source that its message will be."""
        self.steps.append(step)
        return len(self.graph.batches) + len(self.steps) - 1

    def peak_entries(self) -> int:
        """Estimate peak memory in entries: what all steps keep, plus the largest's workspace."""
        entries = [step.entries for step in self.steps]
        return sum(entries) + max(entries, default=0)

    def _eliminate_together(self, ids: np.ndarray) -> None:
        """Eliminate `ids` in one step, if no two share a factor and their cliques match."""
        if len(ids) < _MANY:
            return
        self.owner[ids] = np.arange(len(ids))
        split = self._split(int(ids.min()), int(ids.max()))
        self.owner[ids] = -1
        if split is None:
            return
        taken, left = split
        taken.sort(key=lambda found: -len(found[1]))  # partial inputs reuse the others' axes
        clique, placed = [ids], []
        for factors, targets in taken:
            placed.append([_find_axis(clique, targets, column) for column in factors.variables])
            if -1 in placed[-1]:
                return
        shape = tuple(int(self.states[column[0]]) for column in clique)
        inputs = [
            factors.into(targets, len(ids), axes, shape)
            for (factors, targets), axes in zip(taken, placed, strict=True)
        ]
        variables = np.stack(clique)
        source = self._add(Cliques(variables, shape, inputs))
        if len(clique) > 1:
            left.append(_Factors(source, np.arange(len(ids)), variables[1:]))
        self.pending = left
        self.remaining[ids] = False

    def _split(
        self, low: int, high: int
    ) -> tuple[list[tuple[_Factors, np.ndarray]], list[_Factors]] | None:
        """Separate the factors that hold a variable being eliminated from the rest.

        Returns None if a factor holds two such variables.
        """
        taken, left = [], []
        for factors in self.pending:
            owned = None
            for column in factors.columns_within(low, high):
                owners = self.owner[factors.variables[column]]
                hit = owners >= 0
                if hit.any():
                    if owned is not None and (owned & hit).any():
                        return None
                    owned = hit if owned is None else owned | hit
                    taken.append((factors.select(hit), owners[hit]))
            if owned is None:
                left.append(factors)
            elif not owned.all():
                left.append(factors.select(~owned))
        return taken, left

    def _eliminate_stack(self, stack: Stack) -> None:
        member = np.full(self.graph.size, -1)
        member[stack.members] = np.arange(len(stack.members))
        inputs: tuple[list[Input], list[Input]] = ([], [])  # within layers, and between them
        left = []
        for factors in self.pending:
            inside = member[factors.variables[0]] >= 0
            if not inside.all():
                left.append(factors.select(~inside))
            if inside.any():
                for spans, term in _chain_inputs(factors.select(inside), member, stack):
                    inputs[spans].append(term)
        self._add(Chains(stack.ids(), stack.kinds, *inputs))
        self.pending = left
        self.remaining[stack.members] = False

    def _adjacency(self) -> Adjacency:
        pairs = [pair for f in self.pending for pair in itertools.combinations(f.variables, 2)]
        return link(self.graph.size, _join(a for a, _ in pairs), _join(b for _, b in pairs))

    def _refuse_early(self) -> None:
        """Order growing subgraphs of a large graph, and raise as soon as one is too wide."""
        if sum(len(f.rows) * math.comb(len(f.variables), 2) for f in self.pending) < _MANY_EDGES:
            return
        adjacency = self._adjacency()
        visited = breadth_first(adjacency)
        visited = visited[self.remaining[visited]]
        size = 100
        while 2 * size < len(visited):
            piece = visited[:size]
            first, second = adjacency[piece][:, piece].nonzero()
            states = dict(zip(piece.tolist(), self.states[piece].tolist(), strict=True))
            edges = list(zip(piece[first].tolist(), piece[second].tolist(), strict=True))
            order = quick_order(states, edges, 100 * self.limit)
            if not order.complete:
                raise self._too_wide(order, at_least=True)
            size *= 3

    def _too_wide(self, order: Order, at_least: bool) -> StructureError:
        widths = [(len(around), variable) for variable, around in order.cliques]
        for step in self.steps:
            widths.append((step.width, int(step.blocks[0][0].max())))
        width, variable = max(widths)
        size = max(order.entries, self.peak_entries()) * BYTES_PER_ENTRY
        more = " or more" if at_least else ""
        return StructureError(
            f"The best junction tree found has width {width}{more} (at "
            f"{self.graph.describe(variable)}) and needs {gigabytes(size)}{more}, over the limit "
            f"of {gigabytes(self.memory)}. Ask exact.fit for a few sites with sites=[...], which "
            "drops what they do not depend on; raise its limit with memory=; or approximate with "
            "bp.fit or mcmc.fit."
        )


def _join(arrays: Iterator[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.zeros(0, int), *arrays])


def _distinct(ids: np.ndarray) -> np.ndarray:
    if (ids[1:] > ids[:-1]).all():
        return ids
    ids = np.sort(ids)
    return ids[np.diff(ids, prepend=-1) > 0]


def _find_axis(clique: list[np.ndarray], targets: np.ndarray, ids: np.ndarray) -> int:
    """Return the axis on which cliques `targets` hold `ids`, adding one if need be, or else -1."""
    for axis, column in enumerate(clique):
        if column[targets[0]] == ids[0] and np.array_equal(column[targets], ids):
            return axis
    new = np.full(len(clique[0]), -1)
    new[targets] = ids
    one_each = new.min() >= 0 and np.array_equal(new[targets], ids)
    if not one_each or any((new == column).any() for column in clique):
        return -1
    clique.append(new)
    return len(clique) - 1


def _chain_inputs(
    factors: _Factors, member: np.ndarray, stack: Stack
) -> Iterator[tuple[int, Input]]:
    """Yield an input for each pattern of slots, with 1 if it spans two layers and otherwise 0."""
    members = member[factors.variables]
    layer = stack.layer[members].min(0)
    axes = stack.slot[members] + len(stack.kinds) * (stack.layer[members] - layer)
    pattern = label_rows(axes.T)
    for label in range(pattern.max() + 1):
        chosen = pattern == label
        placed = axes[:, chosen.argmax()].tolist()
        spans = int(max(placed) >= len(stack.kinds))
        length = stack.length - spans
        targets = stack.copy[members[0, chosen]] * length + layer[chosen]
        shape = stack.kinds * (1 + spans)
        yield spans, factors.select(chosen).into(targets, stack.copies * length, placed, shape)


def _by_scope(factors: _Factors) -> Iterator[tuple[int, Rows, np.ndarray | None, Sequence[int]]]:
    """Yield the source, rows, targets and scope of each set of rows that share their variables."""
    rows = defaultdict(list)
    for row, scope in zip(factors.rows.tolist(), factors.variables.T.tolist(), strict=True):
        rows[tuple(scope)].append(row)
    for scope, found in rows.items():
        if len(found) == 1:
            yield factors.source, slice(found[0], found[0] + 1), None, scope
        else:
            yield factors.source, as_rows(np.array(found)), np.zeros(len(found), int), scope
