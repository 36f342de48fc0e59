"""Greedy elimination orders, by the heuristics in Koller and Friedman (2009), section 9.4.3."""

import heapq
import math
import random
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ppl.structure.solve.layers import breadth_first, link

Edges = Collection[tuple[int, int]]

_ENTRIES_PER_UPDATE = 100  # table entries that NumPy handles while the search makes one update
_MOST_UPDATES = 2_000_000  # about two seconds of search
_MOST_TRIES = 40
_STOP_MULTIPLE = 1000  # Stop trying if the best order is this many times over the limit.
_ABANDON_MULTIPLE = (
    2.0**20
)  # Follow an order up to this multiple of the limit, to report its width.


@dataclass(frozen=True)
class Order:
    """Each variable with its neighbours when it is eliminated; together they form a clique."""

    cliques: list[tuple[int, set[int]]]
    entries: int  # in all the cliques' tables
    complete: bool  # false if it was given up as too large
    updates: int  # the work it took to find


def find_order(states: Mapping[int, int], edges: Edges, limit: float, copies: int = 1) -> Order:
    """Return the order with the smallest tables, for variables with these numbers of `states`.

    The search continues while it is cheap compared with processing `copies` of the best order's
    tables. It is deterministic. An order far beyond `limit` entries is returned incomplete.
    """
    best = _Elimination(states, edges, weighted=True).run(_least_fill, limit * _ABANDON_MULTIPLE)
    updates = best.updates
    for tries, (weighted, score) in enumerate(_other_heuristics(states, edges), 1):
        if updates >= min(_MOST_UPDATES, best.entries * copies / _ENTRIES_PER_UPDATE):
            break
        order = _Elimination(states, edges, weighted).run(score, best.entries)
        updates += order.updates
        if order.complete and (order.entries < best.entries or not best.complete):
            best = order
        if tries >= 2 and best.entries > _STOP_MULTIPLE * limit:
            break
    return best


def quick_order(states: Mapping[int, int], edges: Edges, limit: float) -> Order:
    """Try a greedy order and then a breadth-first one, abandoning each at `limit` entries."""
    greedy = _Elimination(states, edges, weighted=True).run(_least_fill, limit)
    if greedy.complete:
        return greedy
    sweep = _Elimination(states, edges, weighted=False).run(_sweep(states, edges), limit)
    return sweep if sweep.complete else greedy


Score = Callable[["_Elimination", int], tuple]


def _least_fill(graph: "_Elimination", variable: int) -> tuple:
    return graph.fill[variable], graph.log_size[variable]


def _least_size(graph: "_Elimination", variable: int) -> tuple:
    return graph.log_size[variable], graph.fill[variable]


def _sweep(states: Mapping[int, int], edges: Edges) -> Score:
    """Score variables by breadth-first rank, which on grids beats the greedy heuristics."""
    variables = np.array(sorted(states))
    pairs = np.searchsorted(variables, np.array(list(edges), int).reshape(-1, 2))
    visited = variables[breadth_first(link(len(variables), *pairs.T))]
    rank = {variable: position for position, variable in enumerate(visited.tolist())}
    return lambda graph, variable: (rank[variable],)


def _jittered(states: Mapping[int, int], seed: int) -> Score:
    generator = random.Random(seed)
    noise = {variable: 1 + generator.random() * (seed % 3 + 0.01) / 2 for variable in states}
    return lambda graph, variable: (graph.fill[variable] * noise[variable],)


def _other_heuristics(states: Mapping[int, int], edges: Edges) -> Iterator[tuple[bool, Score]]:
    yield False, _least_size
    yield False, _sweep(states, edges)
    yield False, _least_fill
    for seed in range(_MOST_TRIES):
        yield seed % 2 == 0, _jittered(states, seed)


class _Elimination:
    """A graph that keeps each variable's fill and clique size current as others are removed.

    The fill of a variable is the summed weight of the edges missing between its neighbours. An
    edge weighs the product of its ends' numbers of states, or 1 if not `weighted`.
    """

    def __init__(self, states: Mapping[int, int], edges: Edges, weighted: bool) -> None:
        self.states = states
        self.weight = states if weighted else dict.fromkeys(states, 1)
        # Integers make adding and then removing a neighbour exact.
        self.log_states = {v: round(1000 * math.log2(count)) for v, count in states.items()}
        self.log_size = dict(self.log_states)
        self.neighbours: dict[int, set[int]] = {variable: set() for variable in states}
        self.neighbour_weight = dict.fromkeys(states, 0)
        self.fill = dict.fromkeys(states, 0)
        self.updates = 0
        for a, b in edges:
            if b not in self.neighbours[a]:
                self._connect(a, b)

    def run(self, score: Score, limit: float) -> Order:
        """Remove the variable of lowest score until none is left, or `limit` entries are passed."""
        current = {variable: score(self, variable) for variable in self.states}
        heap = [(value, variable) for variable, value in current.items()]
        heapq.heapify(heap)
        cliques, entries = [], 0
        while heap and entries <= limit:
            value, variable = heapq.heappop(heap)
            if current.get(variable) != value:
                continue  # superseded by a later score
            around = self.neighbours[variable]
            cliques.append((variable, around))
            entries += self.states[variable] * math.prod(self.states[v] for v in around)
            del current[variable]
            for changed in self._remove(variable):
                current[changed] = score(self, changed)
                heapq.heappush(heap, (current[changed], changed))
        return Order(cliques, entries, not current, self.updates)

    def _connect(self, a: int, b: int) -> set[int]:
        """Add an edge, and return the variables whose fill it lowers."""
        weight = self.weight
        common = self.neighbours[a] & self.neighbours[b]
        common_weight = 0
        for variable in common:
            self.fill[variable] -= weight[a] * weight[b]
            common_weight += weight[variable]
        for end, other in (a, b), (b, a):
            self.fill[end] += weight[other] * (self.neighbour_weight[end] - common_weight)
            self.neighbour_weight[end] += weight[other]
            self.log_size[end] += self.log_states[other]
            self.neighbours[end].add(other)
        self.updates += 3 + len(common) // 4
        return common

    def _remove(self, variable: int) -> set[int]:
        """Join a variable's neighbours and remove it. Return those whose score may change."""
        around, weight = self.neighbours[variable], self.weight
        changed = set(around)
        if self.fill[variable]:
            for a in around:
                for b in around - self.neighbours[a] - {a}:
                    changed |= self._connect(a, b)
        for a in around:
            self.neighbours[a].remove(variable)
            self.neighbour_weight[a] -= weight[variable]
            self.log_size[a] -= self.log_states[variable]
            outside = self.neighbour_weight[a] - (self.neighbour_weight[variable] - weight[a])
            self.fill[a] -= weight[variable] * outside
        changed.discard(variable)
        self.updates += 3 + 2 * len(changed)
        return changed
