"""One sweep of updates over a whole graph, on NumPy or on JAX arrays."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from ppl.inference.bp import schedule
from ppl.inference.bp.layout import Group, Layout, Ports
from ppl.inference.bp.messages import ClusterState, Family, update
from ppl.runtime.types import AnyArray, PyTree

_Carry = tuple[AnyArray, AnyArray]  # the beliefs, and the largest change so far


@dataclass(frozen=True)
class Rules:
    """All that the compiled code depends on, apart from the shapes of the arrays."""

    family: Family
    ports: tuple[Ports, ...]
    sequential: bool
    belief_update: bool


class Blocks(NamedTuple):
    """A group's arrays, each of shape (blocks, ..., width); a shared table is (1, ..., 1)."""

    tables: AnyArray
    slots: tuple[AnyArray, ...]


class Inputs(NamedTuple):
    """The arrays that are fixed during a run. `prior` has one extra slot, for padding."""

    prior: AnyArray
    groups: tuple[Blocks, ...]
    damping: AnyArray
    floor: AnyArray


class State(NamedTuple):
    """The sepsets' beliefs, each group's clusters, and the largest change in the last sweep."""

    beliefs: AnyArray
    clusters: tuple[ClusterState, ...]
    residual: AnyArray


def arrange(layout: Layout, group: Group, rows: np.ndarray, dtype: np.dtype) -> Blocks:
    """Put a group's tables and slots in the order in which a schedule reads them."""
    is_padding = rows == schedule.NO_CLUSTER
    tables = group.tables[rows] if len(group.tables) > 1 else group.tables[None]
    slots = []
    for sepsets in group.sepsets.T:
        port = np.where(is_padding, len(layout.prior), layout.slots(sepsets)[:, rows])
        slots.append(np.ascontiguousarray(port.swapaxes(0, 1), np.int32))
    if group.tables.ndim == 1:  # padding must not couple the spare slot to itself
        tables = np.where(is_padding, 0, tables)
    return Blocks(np.ascontiguousarray(np.moveaxis(tables, 1, -1), dtype), tuple(slots))


def start(rules: Rules, inputs: Inputs, first_messages: np.ndarray) -> State:
    """Return the state in which each cluster has sent `first_messages[slot]` to each slot."""
    clusters = []
    for tables, slots in inputs.groups:
        belief = None
        if rules.belief_update:
            count, _, width = slots[0].shape
            belief = rules.family.initial_belief(tables, count, width)
        clusters.append(ClusterState(tuple(first_messages[port] for port in slots), belief))
    beliefs = _collect(inputs, clusters)
    return State(beliefs, tuple(clusters), np.array(np.inf, beliefs.dtype))


def sweep(rules: Rules, inputs: Inputs, state: State) -> State:
    """Update every cluster: all at once, or one after another, inward and then back outward."""
    xp = state.beliefs.__array_namespace__()
    beliefs, clusters = state.beliefs.copy(), list(state.clusters)
    residual = xp.zeros((), beliefs.dtype)
    visits = [(index, False) for index in range(len(clusters))]
    if rules.sequential:
        visits += [(index, True) for index, _ in reversed(visits)]
    for index, backward in visits:
        tables, slots = inputs.groups[index]
        shared = tables[0] if len(tables) == 1 else None
        visit = functools.partial(_visit, rules, index, inputs, state.beliefs, shared)
        blocks = (tables if shared is None else None, slots, clusters[index])
        (beliefs, residual), clusters[index] = _scan(visit, (beliefs, residual), blocks, backward)
    if not rules.belief_update:
        # Recompute, so that rounding errors do not accumulate.
        beliefs = _collect(inputs, clusters)
    return State(beliefs, tuple(clusters), residual)


def _visit(
    rules: Rules,
    index: int,
    inputs: Inputs,
    before: AnyArray,
    shared: AnyArray | None,
    carry: _Carry,
    block: PyTree,
) -> tuple[_Carry, ClusterState]:
    """Update one block of group `index`. `shared` is its table if all its clusters have one."""
    (beliefs, residual), (table, slots, stored) = carry, block
    seen = beliefs if rules.sequential else before
    stored, changes, largest = update(
        rules.family,
        rules.ports[index],
        table if shared is None else shared,
        stored,
        [seen[port] for port in slots],
        inputs.damping,
        inputs.floor,
    )
    xp = beliefs.__array_namespace__()
    if rules.sequential or rules.belief_update:
        beliefs = _add_at(beliefs, xp.concatenate(slots), xp.concatenate(changes))
    return (beliefs, xp.maximum(residual, largest)), stored


def _collect(inputs: Inputs, clusters: list[ClusterState]) -> AnyArray:
    """Multiply each sepset's prior by the messages on its edges."""
    beliefs = inputs.prior.copy()
    for blocks, stored in zip(inputs.groups, clusters, strict=True):
        for slots, messages in zip(blocks.slots, stored.edges, strict=True):
            beliefs = _add_at(beliefs, slots, messages)
    return beliefs


def _add_at(totals: AnyArray, slots: AnyArray, values: AnyArray) -> AnyArray:
    if isinstance(totals, np.ndarray):
        np.add.at(totals, slots.ravel(), values.ravel())
        return totals
    return totals.at[slots.ravel()].add(values.ravel(), mode="promise_in_bounds")


def _scan(
    step: Callable[[_Carry, PyTree], tuple[_Carry, ClusterState]],
    carry: _Carry,
    blocks: PyTree,
    backward: bool,
) -> tuple[_Carry, ClusterState]:
    """`lax.scan`, or a plain loop for NumPy arrays and for a single block."""
    first = jax.tree.leaves(blocks)[0]
    if len(first) > 1 and not isinstance(first, np.ndarray):
        return jax.lax.scan(step, carry, blocks, reverse=backward)
    outputs: list[ClusterState | None] = [None] * len(first)
    for index in range(len(first))[:: -1 if backward else 1]:
        carry, outputs[index] = step(carry, jax.tree.map(lambda x, i=index: x[i], blocks))
    stack = first.__array_namespace__().stack
    return carry, jax.tree.map(lambda *parts: stack(parts), *outputs)
