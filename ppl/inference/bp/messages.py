"""The messages from a block of clusters to their sepsets. The same code runs on NumPy and JAX.

Everything is in log space, with the clusters along the last axis. There are two ways to do the
bookkeeping (Koller and Friedman 2009, chapters 10 and 11). Shafer-Shenoy stores each cluster's own
table, and on each edge the last message sent. Lauritzen-Spiegelhalter belief update stores each
cluster's belief, and on each edge the belief that its two ends last agreed on.

In both, a cluster's incoming message is the sepset's belief divided by what the edge stores. The
cluster absorbs its incoming messages, and proposes a change to each sepset's belief.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import numpy as np

from ppl.inference.bp.layout import Ports
from ppl.runtime.types import AnyArray

MOST_UNROLLED = 8  # XLA reduces a short axis faster slice by slice


class ClusterState(NamedTuple):
    """What clusters keep between sweeps: an array per port, and their belief or None."""

    edges: tuple[AnyArray, ...]
    belief: AnyArray | None


@dataclass(frozen=True)
class Discrete:
    """Sum-product, or max-product. A sepset has a slot for each of its joint states."""

    maximise: bool = False
    empty = -np.inf  # the belief of the slot that padding points to

    def initial_belief(self, tables: AnyArray, blocks: int, width: int) -> np.ndarray:
        return np.broadcast_to(tables, (blocks, *tables.shape[1:-1], width))

    def absorb(self, ports: Ports, table: AnyArray, incoming: Sequence[AnyArray]) -> AnyArray:
        sizes = table.shape[:-1]
        for port, message in zip(ports, incoming, strict=True):
            shape = [size if axis in port else 1 for axis, size in enumerate(sizes)]
            table = table + message.reshape(*shape, -1)
        return table

    def send(self, ports: Ports, table: AnyArray, incoming: Sequence[AnyArray]) -> list[AnyArray]:
        """Return the message for each port, which excludes what came in through that port."""
        width = incoming[0].shape[-1]
        messages = []
        for index, port in enumerate(ports):
            others = (*ports[:index], *ports[index + 1 :])
            product = self.absorb(others, table, [*incoming[:index], *incoming[index + 1 :]])
            message = self._project(product, port)
            messages.append(_namespace(message).broadcast_to(message, (len(message), width)))
        return messages

    def marginals(self, ports: Ports, table: AnyArray, belief: AnyArray) -> list[AnyArray]:
        return [self._project(belief, port) for port in ports]

    def rescale(self, values: AnyArray, floor: AnyArray | float = -np.inf) -> AnyArray:
        """Shift the largest entry to 0, and lift possible states to at least `floor`."""
        xp = _namespace(values)
        shifted = values - _finite_max(values.reshape(-1, values.shape[-1]))
        return xp.where(shifted == -np.inf, shifted, xp.maximum(shifted, floor))

    def _project(self, table: AnyArray, port: tuple[int, ...]) -> AnyArray:
        xp, width = _namespace(table), table.shape[-1]
        rest = [axis for axis in range(table.ndim - 1) if axis not in port]
        kept = int(np.prod([table.shape[axis] for axis in port]))
        table = table.transpose(*rest, *port, table.ndim - 1).reshape(-1, kept, width)
        if self.maximise:
            return _reduce(xp.maximum, xp.max, table)
        maximum = _finite_max(table)
        return maximum + xp.log(_reduce(xp.add, xp.sum, xp.exp(table - maximum)))


@dataclass(frozen=True)
class Gaussian:
    """Gaussian BP in information form (Weiss and Freeman 2001).

    A cluster is a pair of variables, and its table the entry of the precision matrix that couples
    them. A sepset is one variable, with two slots: a precision, and precision times mean.
    """

    empty = 1.0

    def initial_belief(self, tables: AnyArray, blocks: int, width: int) -> np.ndarray:
        return np.zeros((blocks, 2, 2, width), tables.dtype)

    def absorb(self, ports: Ports, table: AnyArray, incoming: Sequence[AnyArray]) -> AnyArray:
        return table + _namespace(incoming[0]).stack(incoming)

    def send(
        self, ports: Ports, table: AnyArray, incoming: Sequence[AnyArray] | AnyArray
    ) -> list[AnyArray]:
        stack = _namespace(incoming[0]).stack
        return [
            stack([-table * table / other[0], -table * other[1] / other[0]])
            for other in (incoming[1], incoming[0])
        ]

    def marginals(self, ports: Ports, table: AnyArray, belief: AnyArray) -> list[AnyArray]:
        messages = self.send(ports, table, belief)
        return [belief[0] + messages[0], belief[1] + messages[1]]

    def rescale(self, values: AnyArray, floor: AnyArray | float = -np.inf) -> AnyArray:
        return values  # the information form has no free constant


Family = Discrete | Gaussian


def update(
    family: Family,
    ports: Ports,
    table: AnyArray,
    stored: ClusterState,
    beliefs: Sequence[AnyArray],
    damping: AnyArray,
    floor: AnyArray,
) -> tuple[ClusterState, list[AnyArray], AnyArray]:
    """Return the clusters' new state, the change to each sepset's belief, and the largest one."""
    xp = _namespace(beliefs[0])
    incoming = [divide(*pair) for pair in zip(beliefs, stored.edges, strict=True)]
    belief: AnyArray | None = None
    if stored.belief is None:
        proposed = family.send(ports, table, incoming)
        current = bases = list(stored.edges)
    else:
        belief = family.rescale(family.absorb(ports, stored.belief, incoming))
        proposed = family.marginals(ports, table, belief)
        current, bases = [family.rescale(each, floor) for each in beliefs], list(beliefs)

    changes, sizes = [], []
    for new, old in zip(proposed, current, strict=True):
        new = family.rescale(new, floor)
        change = xp.where(old == -np.inf, 0, new - old)  # a state ruled out stays ruled out
        sizes.append(
            xp.where(new == -np.inf, change != 0, xp.abs(change) / (1 + xp.abs(new))).max()
        )
        changes.append((1 - damping) * change)
    edges = tuple(base + change for base, change in zip(bases, changes, strict=True))
    return ClusterState(edges, belief), changes, functools.reduce(xp.maximum, sizes)


def divide(numerator: AnyArray, denominator: AnyArray) -> AnyArray:
    """Divide in log space, with 0 / 0 = 0."""
    return _namespace(numerator).where(numerator == -np.inf, numerator, numerator - denominator)


def _finite_max(values: AnyArray) -> AnyArray:
    """The maximum along the first axis, or 0 where every entry is impossible."""
    xp = _namespace(values)
    maximum = _reduce(xp.maximum, xp.max, values)
    return xp.where(maximum == -np.inf, 0, maximum)


def _reduce(
    pairwise: Callable[..., AnyArray],
    whole: Callable[..., AnyArray],
    values: AnyArray,
) -> AnyArray:
    if isinstance(values, np.ndarray) or len(values) > MOST_UNROLLED:
        return whole(values, axis=0)
    slices: list[AnyArray] = [values[index] for index in range(len(values))]
    return functools.reduce(pairwise, slices)


def _namespace(array: AnyArray) -> ModuleType:
    """A quicker `backend.namespace` for one array, as small graphs call it for every message."""
    return array.__array_namespace__()
