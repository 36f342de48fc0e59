"""Shrinking a factor graph before solving it, by fixing evidence and dropping barren variables."""

from collections.abc import Iterable, Mapping

import numpy as np

from ppl.structure.graphs.graph import FactorBatch, FactorGraph, SiteLayout
from ppl.structure.solve.layers import reachable

_ALL = slice(None)


def clamp(graph: FactorGraph, evidence: Mapping[int, int]) -> FactorGraph:
    """Fix variables at the given states and take them out, with the sites that they belong to.

    It goes row by row, which suits a network of separate NumPy tables.

    >>> both = FactorBatch(np.array([[0, 1]]), np.array([[[1.0, 2.0], [3.0, 4.0]]]))
    >>> clamp(FactorGraph(np.array([2, 2]), (both,)), {0: 1}).tables
    (array([[3., 4.]]),)
    """
    if not evidence:
        return graph
    kept = np.ones(graph.size, bool)
    kept[list(evidence)] = False
    number = (np.cumsum(kept) - 1).tolist()
    batches, log_constant = [], graph.log_constant
    for batch in graph.batches:
        for row, scope in enumerate(batch.variables.tolist()):
            row = row if len(batch.log_tables) > 1 else 0
            table = batch.log_tables[(row, *[evidence.get(v, _ALL) for v in scope])]
            free = [v for v in scope if v not in evidence]
            if not free:
                log_constant = log_constant + table
                continue
            child = None
            if batch.child is not None and scope[batch.child] not in evidence:
                child = free.index(scope[batch.child])
            ids = np.array([[number[v] for v in free]])
            batches.append(FactorBatch(ids, table[None], batch.site, child))
    sites = _kept_sites(graph.sites, kept)
    return FactorGraph(graph.cardinalities[kept], tuple(batches), log_constant, sites)


def prune(graph: FactorGraph, sites: Iterable[str]) -> FactorGraph:
    """Drop barren variables: those that are not ancestors of the evidence or of `sites`.

    Their conditionals sum to one, so the partition function and the rest's distribution stay the
    same (Shachter 1986).
    """
    needed = np.ones(graph.size, bool)
    children, parents = [np.zeros(0, int)], [np.zeros(0, int)]
    for batch in graph.batches:
        if batch.child is not None:
            needed[batch.variables[:, batch.child]] = False
            children.append(batch.variables[:, batch.child].repeat(batch.arity))
            parents.append(batch.variables.ravel())
    for batch in graph.batches:
        if batch.child is None:
            needed[batch.variables] = True
    for name in sites:
        needed[graph.sites[name].ids] = True
    for site in graph.sites.values():  # A site is kept or dropped as a whole.
        if site.size > 1:
            children.append(site.ids.ravel())
            parents.append(np.roll(site.ids.ravel(), 1))
    kept = reachable(needed, np.concatenate(children), np.concatenate(parents))
    if kept.all():
        return graph

    number = np.cumsum(kept) - 1
    batches = []
    for batch in graph.batches:
        rows = kept[batch.variables[:, batch.child or 0]]
        if rows.any():
            tables = batch.log_tables if len(batch.log_tables) == 1 else batch.log_tables[rows]
            ids = number[batch.variables[rows]]
            batches.append(FactorBatch(ids, tables, batch.site, batch.child))
    layouts = _kept_sites(graph.sites, kept)
    return FactorGraph(graph.cardinalities[kept], tuple(batches), graph.log_constant, layouts)


def _kept_sites(sites: Mapping[str, SiteLayout], kept: np.ndarray) -> dict[str, SiteLayout]:
    """The new layout of each site that is kept whole."""
    before = np.concatenate([[0], np.cumsum(kept)]).tolist()
    return {
        name: SiteLayout(before[site.start], site.shape, site.lowest)
        for name, site in sites.items()
        if before[site.start + (size := site.size)] - before[site.start] == size
    }
