"""Gibbs sweeps of many chains on a factor graph, in NumPy.

Variables that share no factor are updated at once (Gonzalez, Low, Gretton and Guestrin, 2011).
"""

import itertools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ppl.structure.graphs.graph import FactorGraph

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_PENALTY = -1e4  # replaces log(0), so that a chain can leave an impossible state


class _Port(NamedTuple):
    """A batch of factors, arranged to give the conditional of one of their variables."""

    tables: np.ndarray  # (states of that variable, rows × joint states of the others)
    offsets: np.ndarray  # of each factor's row
    others: np.ndarray  # (factors, other variables)
    strides: np.ndarray
    adder: "csr_array"  # adds each factor to its variable


class Gibbs:
    """A Gibbs sampler. Its `states` have a row for each variable and a column for each chain."""

    def __init__(self, graph: FactorGraph, rng: np.random.Generator) -> None:
        self._graph, self._rng = graph, rng
        self._width = int(graph.cardinalities.max())
        self._classes = [(ids, self._ports(ids)) for ids in _independent_sets(graph, rng)]

    def start(self, probs: np.ndarray, chains: int) -> np.ndarray:
        """Independent draws from marginals (variables, states)."""
        return self._draw(np.broadcast_to(probs.T[..., None], (*probs.T.shape, chains)))

    def sweep(self, states: np.ndarray, totals: np.ndarray | None = None) -> None:
        """Update `states`, and add the conditionals to `totals` (states, variables, chains)."""
        for ids, ports in self._classes:
            exists = np.arange(self._width)[:, None] < self._graph.cardinalities[ids]
            logits = np.where(exists, 0, -np.inf).astype(np.float32)
            logits = np.repeat(logits[..., None], states.shape[1], -1)
            for port in ports:
                entries = port.offsets[:, None]
                for column, stride in zip(port.others.T, port.strides.tolist(), strict=True):
                    entries = entries + stride * states[column]
                for state, table in enumerate(port.tables):
                    logits[state] += port.adder @ table.take(entries)
            probs = np.exp(logits - logits.max(0))
            probs /= probs.sum(0)
            states[ids] = self._draw(probs)
            if totals is not None:
                totals[:, ids] += probs

    def are_possible(self, states: np.ndarray) -> np.ndarray:
        """Whether each chain's joint state has a positive probability."""
        possible = np.ones(states.shape[1], bool)
        for batch in self._graph.batches:
            if (is_zero := np.asarray(batch.log_tables) == -np.inf).any():
                rows = np.arange(len(batch))[:, None] % len(is_zero)
                possible &= ~is_zero[(rows, *states[batch.variables.T])].any(0)
        return possible

    def _draw(self, probs: np.ndarray) -> np.ndarray:
        cumulative = list(itertools.accumulate(probs))
        threshold = self._rng.random(probs.shape[1:], np.float32) * cumulative[-1]
        return sum((x <= threshold for x in cumulative[:-1]), np.zeros(probs.shape[1:], np.int32))

    def _ports(self, ids: np.ndarray) -> list[_Port]:
        from scipy.sparse import csr_array

        place = np.full(self._graph.size, -1)
        place[ids] = np.arange(len(ids))
        ports = []
        for batch in self._graph.batches:
            for column, targets in enumerate(place[batch.variables].T):
                rows = np.flatnonzero(targets >= 0)
                if not len(rows):
                    continue
                is_shared = len(batch.log_tables) == 1
                tables = batch.log_tables if is_shared else batch.log_tables[rows]
                tables = np.moveaxis(np.asarray(tables, float), 1 + column, 0)
                sizes = tables.shape[2:]
                maxima = tables.max((0, *range(2, tables.ndim)), keepdims=True)
                tables = np.maximum(tables - np.where(np.isfinite(maxima), maxima, 0), _PENALTY)
                steps = np.cumprod([1, *sizes[::-1]])[::-1]
                entries = np.ones(len(rows), np.float32), (targets[rows], np.arange(len(rows)))
                port = _Port(
                    tables.reshape(len(tables), -1).astype(np.float32),
                    np.arange(len(rows)) * (0 if is_shared else steps[0]),
                    np.delete(batch.variables[rows], column, 1),
                    steps[1:],
                    csr_array(entries, shape=(len(ids), len(rows))),
                )
                ports.append(port)
        return ports


def _independent_sets(graph: FactorGraph, rng: np.random.Generator) -> list[np.ndarray]:
    """Partition the variables into independent sets, by Luby's (1986) algorithm."""
    pairs = [
        batch.variables[:, list(columns)]
        for batch in graph.batches
        for columns in itertools.combinations(range(batch.arity), 2)
    ]
    edges, rank = np.concatenate([np.zeros((0, 2), int), *pairs]), rng.permutation(graph.size)
    low, high = np.take_along_axis(edges, rank[edges].argsort(1), 1).T
    waiting, sets = np.ones(graph.size, bool), []
    while waiting.any():
        chosen, free = np.zeros(graph.size, bool), waiting.copy()
        while free.any():
            wins = free.copy()
            wins[low[free[high]]] = False
            chosen |= wins
            free &= ~wins
            free[low[wins[high]]] = False
        sets.append(np.flatnonzero(chosen))
        waiting &= ~chosen
        low, high = (ends[waiting[low] & waiting[high]] for ends in (low, high))
    return sets
