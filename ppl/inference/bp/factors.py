"""Lay out a factor graph for message passing."""

from collections import defaultdict

import numpy as np

from ppl.errors import ModelError
from ppl.inference.bp.layout import Group, Layout
from ppl.structure.graphs.graph import FactorGraph

Factors = tuple[np.ndarray, np.ndarray]  # variables (n, arity) and log tables (n or 1, K, ...)

MOST_COPIED = 100_000  # the most entries to which a shared table is expanded for batching


def factor_layout(graph: FactorGraph) -> tuple[Layout, float]:
    """Return the layout, with each log table's maximum shifted to 0, and the constant removed.

    A factor of one variable is added to that variable's prior. Factors over the same variables are
    added together, since they would otherwise form a loop.
    """
    sizes = np.asarray(graph.cardinalities, int)
    without_factors = Layout((), sizes, np.zeros(sizes.sum()))
    constant = float(graph.log_constant)
    if not constant < np.inf:
        raise ModelError(
            f"The terms that no latent affects add up to {constant}. Make them finite."
        )
    by_shape: dict[tuple[int, ...], list[Factors]] = defaultdict(list)
    for batch in graph.batches:
        if not len(batch):
            continue
        tables = np.asarray(batch.log_tables, float)
        maxima = tables.max(axis=tuple(range(1, tables.ndim)), keepdims=True)
        if not (defined := maxima.ravel() < np.inf).all():
            row = defined.argmin()
            raise ModelError(
                f"Site {batch.site!r}: its log density is {maxima.flat[row]} for some state of "
                f"{', '.join(map(graph.describe, batch.variables[row]))}. Give it valid "
                "parameters in every state of the latents."
            )
        maxima[np.isneginf(maxima)] = 0
        constant += float(maxima.sum()) * len(batch) / len(tables)
        if batch.arity == 1:
            slots = without_factors.slots(batch.variables[:, 0])
            np.add.at(
                without_factors.prior, slots, np.broadcast_to((tables - maxima).T, slots.shape)
            )
        else:
            axes = np.argsort(tables.shape[1:], kind="stable")
            tables = (tables - maxima).transpose(0, *(axes + 1))
            by_shape[tables.shape[1:]].append((batch.variables[:, axes], tables))
    groups = [Group.of_factors(*each) for parts in by_shape.values() for each in _pooled(parts)]
    return Layout(tuple(groups), sizes, without_factors.prior), constant


def _pooled(parts: list[Factors]) -> list[Factors]:
    """Merge factors of one shape into a few groups, without expanding large shared tables."""
    scopes = np.sort(np.concatenate([variables for variables, _ in parts]), axis=1)
    order = np.lexsort(scopes.T)
    is_new = np.r_[True, (np.diff(scopes[order], axis=0) != 0).any(axis=1)]
    if not is_new.all():
        variables, tables = _in_variable_order(*_joined(parts))
        firsts = np.flatnonzero(is_new)
        return [(variables[order[firsts]], np.add.reduceat(tables[order], firsts))]
    separate: list[Factors] = []
    together: list[Factors] = []
    for variables, tables in parts:
        is_large = len(tables) == 1 and len(variables) * tables.size > MOST_COPIED
        (separate if is_large else together).append((variables, tables))
    return [*separate, *([_joined(together)] if len(together) > 1 else together)]


def _joined(parts: list[Factors]) -> Factors:
    tables = [np.broadcast_to(each, (len(ids), *each.shape[1:])) for ids, each in parts]
    return np.concatenate([variables for variables, _ in parts]), np.concatenate(tables)


def _in_variable_order(variables: np.ndarray, tables: np.ndarray) -> Factors:
    """Sort each factor's axes of equal size by variable, so that equal scopes line up."""
    sizes = np.broadcast_to(tables.shape[1:], variables.shape)
    orders = np.lexsort((variables, sizes), axis=1)
    distinct, which = np.unique(orders, axis=0, return_inverse=True)
    for index, axes in enumerate(distinct):
        rows = which.ravel() == index
        tables[rows] = tables[rows].transpose(0, *(axes + 1))
    return np.take_along_axis(variables, orders, axis=1), tables
