"""The graph that messages travel on: clusters that hold tables, joined through sepsets.

A sepset is a set of variables on which all the clusters joined to it must agree. In a factor
graph each sepset is one variable; a cluster graph has larger ones too. The first sepsets are
always the variables themselves, in order, so their beliefs are the marginals.
"""

import functools
from dataclasses import dataclass

import numpy as np

Ports = tuple[tuple[int, ...], ...]


@dataclass(frozen=True, eq=False)
class Group:
    """A batch of clusters of one shape, one in each row, that are updated together.

    `tables` has a row for each cluster, or a single row that they all share. A port is a set of
    axes of the table through which the cluster connects to a sepset, and `sepsets[i, p]` is the
    sepset joined to port `p` of cluster `i`.
    """

    variables: np.ndarray
    tables: np.ndarray
    ports: Ports
    sepsets: np.ndarray

    def __len__(self) -> int:
        return len(self.variables)

    @classmethod
    def of_factors(cls, variables: np.ndarray, tables: np.ndarray) -> "Group":
        """Join each factor to each of its variables."""
        ports = tuple((axis,) for axis in range(variables.shape[1]))
        return cls(variables, tables, ports, variables)


@dataclass(frozen=True, eq=False)
class Layout:
    """Clusters and sepsets. The beliefs of all sepsets lie end to end in one vector of slots.

    Sepset `s` has `sizes[s]` slots. `prior` is the belief before any message has arrived.
    """

    groups: tuple[Group, ...]
    sizes: np.ndarray
    prior: np.ndarray

    @functools.cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    @functools.cached_property
    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        """The cluster and the sepset of each edge. Clusters are numbered group after group."""
        clusters, sepsets, first = [np.zeros(0, int)], [np.zeros(0, int)], 0
        for group in self.groups:
            clusters.append(np.repeat(first + np.arange(len(group)), len(group.ports)))
            sepsets.append(group.sepsets.ravel())
            first += len(group)
        return np.concatenate(clusters), np.concatenate(sepsets)

    @functools.cached_property
    def degrees(self) -> np.ndarray:
        """The number of clusters joined to each sepset."""
        return np.bincount(self.edges[1], minlength=len(self.sizes))

    @property
    def cluster_count(self) -> int:
        return sum(map(len, self.groups))

    def slots(self, sepsets: np.ndarray) -> np.ndarray:
        """The slots of sepsets of one size, with shape (size, sepsets)."""
        return self.starts[sepsets] + np.arange(self.sizes[sepsets[0]])[:, None]

    @property
    def is_tree(self) -> bool:
        """Whether the graph has no loop. It may have many components."""
        return self._search[0]

    @property
    def outward_order(self) -> np.ndarray:
        """All clusters, breadth first from one root in each component."""
        return self._search[1]

    @functools.cached_property
    def _search(self) -> tuple[bool, np.ndarray]:
        from scipy.sparse import coo_array, csgraph

        clusters, sepsets = self.edges
        nodes = self.cluster_count + len(self.sizes)

        def adjacency(first: np.ndarray, second: np.ndarray, size: int) -> coo_array:
            ends = first.astype(np.int32), second.astype(np.int32)
            return coo_array((np.ones(len(first)), ends), shape=(size, size)).tocsr()

        sepsets = sepsets + self.cluster_count
        count, labels = csgraph.connected_components(
            adjacency(clusters, sepsets, nodes), directed=False
        )
        # One extra node above all the roots lets a single search cover every component.
        roots = np.unique(labels, return_index=True)[1]
        rooted = adjacency(np.r_[clusters, np.full(count, nodes)], np.r_[sepsets, roots], nodes + 1)
        order = csgraph.breadth_first_order(
            rooted, nodes, directed=False, return_predecessors=False
        )
        return bool(len(clusters) == nodes - count), order[order < self.cluster_count]
