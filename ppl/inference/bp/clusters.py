"""Turn a factor graph into a cluster graph with the running intersection property.

That property asks that, for each variable, the clusters and sepsets that hold it form one tree.
We grow a spanning tree per variable, largest overlaps first, after Streicher and du Preez (2017),
"Graph coloring: comparing cluster graphs to factor graphs".
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from ppl.inference.bp.layout import Group, Layout, Ports

Scope = tuple[int, ...]  # variables in increasing order
Join = tuple[int, Scope]  # a cluster, and the variables of one of its ports

# A cluster is compared with this many of the others that share a pair of its variables, which
# keeps the work linear when a great many do.
MOST_COMPARED = 64


def cluster_layout(factors: Layout) -> Layout:
    """Absorb factors into larger ones, and let neighbours share all the variables they can."""
    if all(len(group.ports) <= 2 for group in factors.groups):
        return factors  # two different pairs share at most one variable
    clusters = _maximal_clusters(factors)
    scopes = list(clusters)
    sizes = factors.sizes.tolist()
    joined: list[dict[Scope, int]] = [{} for _ in scopes]
    for variables, members in _sepsets(scopes):
        if len(variables) > 1:
            sizes.append(math.prod(sizes[variable] for variable in variables))
        for cluster in members:
            joined[cluster][variables] = len(sizes) - 1 if len(variables) > 1 else variables[0]

    by_shape: dict[tuple[tuple[int, ...], Ports], list[tuple[Scope, np.ndarray, list[int]]]] = (
        defaultdict(list)
    )
    for (scope, table), sepsets in zip(clusters.items(), joined, strict=True):
        shared = sorted(sepsets)
        ports = tuple(tuple(map(scope.index, variables)) for variables in shared)
        by_shape[table.shape, ports].append((scope, table, [sepsets[each] for each in shared]))
    groups = []
    for (_, ports), rows in by_shape.items():
        ids, tables, sepset_ids = map(np.array, zip(*rows, strict=True))
        groups.append(Group(ids, tables, ports, sepset_ids))
    prior = np.pad(factors.prior, (0, sum(sizes) - len(factors.prior)))
    return Layout(tuple(groups), np.array(sizes), prior)


def _maximal_clusters(factors: Layout) -> dict[Scope, np.ndarray]:
    """Add each factor's log table to a cluster that covers it, or make it a cluster."""
    clusters: dict[Scope, np.ndarray] = {}
    holding: dict[int, list[Scope]] = defaultdict(list)
    for group in sorted(factors.groups, key=lambda group: -len(group.ports)):
        tables = np.broadcast_to(group.tables, (len(group), *group.tables.shape[1:]))
        larger = {variable: len(scopes) for variable, scopes in holding.items()}
        for variables, table in zip(group.variables, tables, strict=True):
            scope, table = tuple(sorted(variables.tolist())), table.transpose(variables.argsort())
            rarest = min(scope, key=lambda variable: larger.get(variable, 0))
            candidates = holding[rarest][: larger.get(rarest, 0)]
            cover = next((each for each in candidates if set(scope) <= set(each)), None)
            if cover is None:
                clusters[scope] = table
                for variable in scope:
                    holding[variable].append(scope)
            else:
                absent = [axis for axis, variable in enumerate(cover) if variable not in scope]
                clusters[cover] = clusters[cover] + np.expand_dims(table, absent)
    return clusters


def _overlaps(scopes: list[Scope]) -> list[tuple[int, int, Scope]]:
    """Pairs of clusters with two or more variables in common, largest overlaps first."""
    holding: dict[Scope, list[int]] = defaultdict(list)
    pairs: set[tuple[int, int]] = set()
    for cluster, scope in enumerate(scopes):
        for variables in itertools.combinations(scope, 2):
            pairs.update((other, cluster) for other in holding[variables][-MOST_COMPARED:])
            holding[variables].append(cluster)
    overlaps = [(i, j, tuple(v for v in scopes[i] if v in scopes[j])) for i, j in sorted(pairs)]
    return sorted(overlaps, key=lambda overlap: -len(overlap[2]))


def _sepsets(scopes: list[Scope]) -> Iterable[tuple[Scope, list[int]]]:
    """Yield the variables and the clusters of each sepset."""
    from scipy.cluster.hierarchy import DisjointSet

    # Kruskal's algorithm for all variables at once: an edge carries a variable only if its
    # ends are not yet connected through that variable.
    trees = DisjointSet((i, variable) for i, scope in enumerate(scopes) for variable in scope)
    joins = DisjointSet()
    for i, j, overlap in _overlaps(scopes):
        carried = tuple(v for v in overlap if not trees.connected((i, v), (j, v)))
        if len(carried) < 2:
            continue
        for variable in carried:
            trees.merge((i, variable), (j, variable))
        joins.add((i, carried))
        joins.add((j, carried))
        joins.merge((i, carried), (j, carried))
    for subset in joins.subsets():
        members: list[Join] = sorted(subset)
        yield members[0][1], [cluster for cluster, _ in members]
    # Each remaining piece of a variable's tree is joined once to the variable's own sepset.
    for subset in trees.subsets():
        cluster, variable = min(subset)
        yield (variable,), [cluster]
