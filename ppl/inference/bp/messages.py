"""The messages from a block of clusters to their sepsets. The same code runs on NumPy and JAX.

Everything is in log space, with the clusters along the last axis. There are two ways to do the
bookkeeping (Koller and Friedman 2009, chapters 10 and 11). Shafer-Shenoy stores each cluster's own
table, and on each edge the last message sent. Lauritzen-Spiegelhalter belief update stores each
cluster's belief, and on each edge the belief that its two ends last agreed on.

In both, a cluster's incoming message is the sepset's belief divided by what the edge stores. The
cluster absorbs its incoming messages, and proposes a change to each sepset's belief.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ppl.inference.bp.layout import Ports

Array = Any  # NumPy or JAX

MOST_UNROLLED = 8  # XLA reduces a short axis faster slice by slice


class Memory(NamedTuple):
    """What clusters keep between sweeps: an array per port, and their belief or None."""

    edges: tuple[Array, ...]
    belief: Array | None


@dataclass(frozen=True)
class Discrete:
    """Sum-product, or max-product. A sepset has a slot for each of its joint states."""

    maximise: bool = False
    empty = -np.inf  # the belief of the slot that padding points to

    def initial_belief(self, tables: np.ndarray, blocks: int, width: int) -> np.ndarray:
        return np.broadcast_to(tables, (blocks, *tables.shape[1:-1], width))

    def absorb(self, ports: Ports, table: Array, incoming: Sequence[Array]) -> Array:
        sizes = table.shape[:-1]
        for port, message in zip(ports, incoming, strict=True):
            shape = [size if axis in port else 1 for axis, size in enumerate(sizes)]
            table = table + message.reshape(*shape, -1)
        return table

    def send(self, ports: Ports, table: Array, incoming: Sequence[Array]) -> list[Array]:
        """Return the message for each port, which excludes what came in through that port."""
        width = incoming[0].shape[-1]
        messages = []
        for index, port in enumerate(ports):
            others = (*ports[:index], *ports[index + 1 :])
            product = self.absorb(others, table, [*incoming[:index], *incoming[index + 1 :]])
            message = self._project(product, port)
            messages.append(_xp(message).broadcast_to(message, (len(message), width)))
        return messages

    def marginals(self, ports: Ports, table: Array, belief: Array) -> list[Array]:
        return [self._project(belief, port) for port in ports]

    def rescale(self, values: Array, floor: Array = -np.inf) -> Array:
        """Shift the largest entry to 0, and lift possible states to at least `floor`."""
        xp = _xp(values)
        shifted = values - _peak(values.reshape(-1, values.shape[-1]))
        return xp.where(shifted == -np.inf, shifted, xp.maximum(shifted, floor))

    def _project(self, table: Array, port: tuple[int, ...]) -> Array:
        xp, width = _xp(table), table.shape[-1]
        rest = [axis for axis in range(table.ndim - 1) if axis not in port]
        kept = int(np.prod([table.shape[axis] for axis in port]))
        table = table.transpose(*rest, *port, table.ndim - 1).reshape(-1, kept, width)
        if self.maximise:
            return _reduce(xp.maximum, xp.max, table)
        peak = _peak(table)
        return peak + xp.log(_reduce(xp.add, xp.sum, xp.exp(table - peak)))


@dataclass(frozen=True)
class Gaussian:
    """Gaussian BP in information form (Weiss and Freeman 2001).

    A cluster is a pair of variables, and its table the entry of the precision matrix that couples
    them. A sepset is one variable, with two slots: a precision, and precision times mean.
    """

    empty = 1.0

    def initial_belief(self, tables: np.ndarray, blocks: int, width: int) -> np.ndarray:
        return np.zeros((blocks, 2, 2, width), tables.dtype)

    def absorb(self, ports: Ports, table: Array, incoming: Sequence[Array]) -> Array:
        return table + _xp(incoming[0]).stack(incoming)

    def send(self, ports: Ports, table: Array, incoming: Sequence[Array]) -> list[Array]:
        stack = _xp(incoming[0]).stack
        return [
            stack([-table * table / other[0], -table * other[1] / other[0]])
            for other in (incoming[1], incoming[0])
        ]

    def marginals(self, ports: Ports, table: Array, belief: Array) -> list[Array]:
        messages = self.send(ports, table, belief)
        return [belief[0] + messages[0], belief[1] + messages[1]]

    def rescale(self, values: Array, floor: Array = -np.inf) -> Array:
        return values  # the information form has no free constant


Family = Discrete | Gaussian


def update(
    family: Family,
    ports: Ports,
    table: Array,
    memory: Memory,
    beliefs: Sequence[Array],
    damping: Array,
    floor: Array,
) -> tuple[Memory, list[Array], Array]:
    """Return the new memory, what to add to each sepset's belief, and the largest change."""
    xp = _xp(beliefs[0])
    incoming = [divide(*pair) for pair in zip(beliefs, memory.edges, strict=True)]
    belief: Array | None = None
    if memory.belief is None:
        proposed = family.send(ports, table, incoming)
        current = bases = list(memory.edges)
    else:
        belief = family.rescale(family.absorb(ports, memory.belief, incoming))
        proposed = family.marginals(ports, table, belief)
        current, bases = [family.rescale(each, floor) for each in beliefs], list(beliefs)

    changes, sizes = [], []
    for new, old in zip(proposed, current, strict=True):
        new = family.rescale(new, floor)
        change = xp.where(old == -np.inf, 0, new - old)  # a state ruled out stays ruled out
        sizes.append(xp.where(new == -np.inf, change != 0, abs(change) / (1 + abs(new))).max())
        changes.append((1 - damping) * change)
    edges = tuple(base + change for base, change in zip(bases, changes, strict=True))
    return Memory(edges, belief), changes, functools.reduce(xp.maximum, sizes)


def divide(numerator: Array, denominator: Array) -> Array:
    """Divide in log space, with 0 / 0 = 0."""
    return _xp(numerator).where(numerator == -np.inf, numerator, numerator - denominator)


def _peak(values: Array) -> Array:
    """The maximum along the first axis, or 0 where every entry is impossible."""
    xp = _xp(values)
    peak = _reduce(xp.maximum, xp.max, values)
    return xp.where(peak == -np.inf, 0, peak)


def _reduce(pairwise: Any, whole: Any, values: Array) -> Array:
    if isinstance(values, np.ndarray) or len(values) > MOST_UNROLLED:
        return whole(values, axis=0)
    return functools.reduce(pairwise, [values[index] for index in range(len(values))])


def _xp(array: Array) -> Any:
    return array.__array_namespace__()
