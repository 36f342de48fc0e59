"""Recognising chains in a graph, by cutting each connected part into layers.

Layers are the levels of a breadth-first search, so every edge lies within one layer or joins two
successive layers. A Markov chain has one variable in each layer. A vector state, or several coupled
chains, has a few.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from ppl.numerics.unique_rows import label_rows

if TYPE_CHECKING:  # SciPy is slow to import.
    from scipy.sparse import csr_array

Adjacency: TypeAlias = "csr_array"  # symmetric
ABSENT = -1


def link(size: int, first: np.ndarray, second: np.ndarray) -> Adjacency:
    """Return the graph on `size` variables with an edge from each of `first` to its `second`."""
    from scipy import sparse

    apart = first != second
    ends = first[apart].astype(np.int32), second[apart].astype(np.int32)
    one_way = sparse.csr_array((np.ones(len(ends[0]), bool), ends), shape=(size, size))
    return one_way + one_way.T


def breadth_first(adjacency: Adjacency) -> np.ndarray:
    """Order the variables so that neighbours are close (the Cuthill-McKee ordering)."""
    from scipy.sparse import csgraph

    return csgraph.reverse_cuthill_mckee(adjacency, symmetric_mode=True)[::-1]


def reachable(starts: np.ndarray, tails: np.ndarray, heads: np.ndarray) -> np.ndarray:
    """Mark what can be reached from the marked `starts` along arrows from `tails` to `heads`."""
    from scipy import sparse

    size, begin = len(starts), np.flatnonzero(starts)
    ends = np.append(tails, np.full(len(begin), size)), np.append(heads, begin)
    arrows = sparse.csr_array((np.ones(len(ends[0])), ends), shape=(size + 1, size + 1))
    found = np.zeros(size + 1, bool)
    found[sparse.csgraph.breadth_first_order(arrows, size, return_predecessors=False)] = True
    return found[:size]


@dataclass(frozen=True)
class Layers:
    """The connected part of each variable, its layer there, and the length of each part."""

    part: np.ndarray
    layer: np.ndarray
    lengths: np.ndarray


def find_layers(adjacency: Adjacency, shortest: int = 1) -> Layers:
    """Cut a graph into layers. A part with fewer than `shortest` of them becomes one layer."""
    from scipy.sparse import csgraph

    count, part = csgraph.connected_components(adjacency, directed=False)

    def search(starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = csgraph.dijkstra(adjacency, indices=starts, unweighted=True, min_only=True)
        distance, farthest = found.astype(np.int64), np.zeros(count, np.int64)
        np.maximum.at(farthest, part, distance)
        return distance, farthest

    # Search again from all the farthest variables, so that layers cut straight across the chain.
    distance, farthest = search(np.unique(part, return_index=True)[1])
    distance, farthest = search(np.flatnonzero(distance == farthest[part]))
    long = farthest + 1 >= shortest
    return Layers(part, (farthest[part] - distance) * long[part], farthest * long + 1)


@dataclass(frozen=True)
class Stack:
    """Connected parts of similar length and width, padded to run as one batch.

    Each part is a "copy". A layer has one slot for each of `kinds`. The variables in `members` sit
    at the given `copy`, `layer` and `slot`.
    """

    copies: int
    length: int
    kinds: tuple[int, ...]
    members: np.ndarray
    copy: np.ndarray
    layer: np.ndarray
    slot: np.ndarray

    def ids(self) -> np.ndarray:
        """The variable at each copy, layer and slot, or `ABSENT`."""
        ids = np.full((self.copies, self.length, len(self.kinds)), ABSENT)
        ids[self.copy, self.layer, self.slot] = self.members
        return ids


def stack_parts(layers: Layers, variables: np.ndarray, kind: np.ndarray) -> list[Stack]:
    """Batch the parts that hold `variables`. A slot only ever holds variables of one `kind`."""
    kinds, kind = np.unique(kind[variables], return_inverse=True)
    parts, part = np.unique(layers.part[variables], return_inverse=True)
    layer, lengths = layers.layer[variables], layers.lengths[parts]
    rank = _rank_among_equals(((np.cumsum(lengths) - lengths)[part] + layer) * len(kinds) + kind)
    widths = np.zeros((len(parts), len(kinds)), np.int64)
    np.maximum.at(widths, (part, kind), rank + 1)

    # Sizes within a factor of two share a batch, which bounds both the padding and the batches.
    sizes = np.column_stack([lengths, widths])
    group = label_rows(np.frexp(sizes - 1)[1] + (sizes > 0))
    stacks = []
    for label in range(group.max(initial=-1) + 1):
        chosen = group == label
        inside = chosen[part]
        width = widths[chosen].max(0)
        stacks.append(
            Stack(
                copies=int(chosen.sum()),
                length=int(lengths[chosen].max()),
                kinds=tuple(np.repeat(kinds, width).tolist()),
                members=variables[inside],
                copy=(np.cumsum(chosen) - 1)[part[inside]],
                layer=layer[inside],
                slot=(np.cumsum(width) - width)[kind[inside]] + rank[inside],
            )
        )
    return stacks


def _rank_among_equals(keys: np.ndarray) -> np.ndarray:
    order = np.argsort(keys, kind="stable")
    position = np.arange(len(keys))
    first = np.maximum.accumulate(position * (np.diff(keys[order], prepend=-1) != 0))
    rank = np.empty_like(position)
    rank[order] = position - first
    return rank
