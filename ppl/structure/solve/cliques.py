"""One step of a junction tree: eliminating a variable from each of many cliques of one shape.

Inside the solver a batch of tables has shape (K1, ..., Kr, rows). The rows come last so that
operations on them vectorise, and a last axis of length 1 is shared by all rows. A *source* is such
a batch. The graph's own batches are numbered first, followed by the message of each step.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Protocol

import numpy as np

from ppl.numerics.backend import put
from ppl.runtime.types import AnyArray
from ppl.structure.graphs.graph import Numbers
from ppl.structure.solve.arrays import Rows, choose, eliminate, scatter_add, sum_down

Uniform = Callable[[tuple[int, ...]], AnyArray | None]  # draws uniforms, or gives None to maximise
Memo = tuple[Numbers, ...]  # what a step keeps from the upward pass for the downward pass


class Input:
    """Adds `rows` of a source into the cliques `targets`; None means one row to each, in order.

    Axis `i` of the source's tables lands on axis `axes[i]` of cliques of the given `shape`.
    """

    def __init__(
        self,
        source: int,
        rows: Rows,
        targets: Rows | None,
        axes: Sequence[int],
        shape: tuple[int, ...],
    ) -> None:
        self.source, self.rows, self.targets = source, rows, targets
        self.count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        ascending = sorted(axes)
        self.forward = (*map(axes.index, ascending), len(axes))
        self.backward = (*map(ascending.index, axes), len(axes))
        self.shape = tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
        self.unused = tuple(axis for axis in range(len(shape)) if axis not in axes)

    def read(self, xp: ModuleType, sources: Sequence[AnyArray], cliques: int) -> AnyArray:
        """Return this input's share of the cliques' log tables, ready to broadcast."""
        table = sources[self.source]
        if table.shape[-1] > 1:
            table = table[..., self.rows]
        if self.targets is not None:
            table = xp.broadcast_to(table, (*table.shape[:-1], self.count))
            table = scatter_add(xp, table, self.targets, cliques)
        return table.transpose(self.forward).reshape((*self.shape, -1))

    def marginal(self, xp: ModuleType, belief: AnyArray, source_rows: int) -> AnyArray:
        """Return the probabilities that the cliques' `belief` gives to the source's rows."""
        belief = sum_down(xp, belief, self.shape).squeeze(self.unused)
        if belief.shape[-1] > 1 and self.targets is not None:
            belief = belief[..., self.targets]
        if belief.shape[-1] != self.count:
            belief = xp.broadcast_to(belief, (*belief.shape[:-1], self.count))
        return scatter_add(xp, belief.transpose(self.backward), self.rows, source_rows)


def assemble(
    xp: ModuleType,
    inputs: Sequence[Input],
    sources: Sequence[AnyArray],
    shape: tuple[int, ...],
    cliques: int,
    dtype: np.dtype,
) -> AnyArray:
    """Add up the inputs into log tables of shape (*shape, cliques or 1)."""
    if not inputs:
        return xp.zeros((*shape, 1), dtype)
    table = inputs[0].read(xp, sources, cliques)
    for term in inputs[1:]:
        table = table + term.read(xp, sources, cliques)
    if table.shape[:-1] != shape:
        table = xp.broadcast_to(table, (*shape, table.shape[-1]))
    return table


class Step(Protocol):
    """One elimination step of a plan.

    `collect` is the upward pass. Its `memo` holds what `distribute` and `decode` need for the
    downward pass.
    """

    rows: int  # of its message
    is_root: bool  # its message holds no variables, and so is a term of the log partition
    is_product: bool  # it is `Cliques` whose tables are a plain product of the inputs
    entries: int  # numbers that it keeps in memory
    width: int  # the variables in its largest clique, less one
    blocks: list[tuple[np.ndarray, int]]  # the ids and states of each block of its marginals

    def collect(
        self, xp: ModuleType, sources: Sequence[AnyArray], dtype: np.dtype, maximise: bool
    ) -> tuple[AnyArray, Memo]:
        """Return the message and the memo."""

    def distribute(
        self, xp: ModuleType, memo: Memo, separator: AnyArray | float, first_message: int
    ) -> tuple[list[AnyArray], list[tuple[Input, AnyArray]]]:
        """Run the downward pass, given the probabilities of the message's variables.

        Returns the marginals of the eliminated variables as (states, rows) blocks. Also returns
        each input that is a message, paired with the belief of the cliques that received it.
        """

    def decode(self, xp: ModuleType, memo: Memo, states: AnyArray, uniform: Uniform) -> AnyArray:
        """Fill in the eliminated variables of `states`, which has shape (variables + 1, draws)."""

    def impossible_variable(self, message: np.ndarray, memo: Memo) -> int:
        """Given a NumPy message with an all -inf row, return the variable that caused it."""


def impossible_rows(message: np.ndarray) -> np.ndarray:
    """Flag the rows of a batch of log tables in which every entry is -inf."""
    return np.isneginf(message.reshape(-1, message.shape[-1]).max(0))


class Cliques:
    """Eliminates `variables[0]` from cliques whose variables are the columns of `variables`."""

    def __init__(self, variables: np.ndarray, shape: tuple[int, ...], inputs: list[Input]) -> None:
        self.variables, self.shape = variables, shape
        # Small inputs first, so that few additions run over the whole clique.
        self.inputs = sorted(inputs, key=lambda term: math.prod(term.shape))
        self.rows = variables.shape[1]
        self.is_root = len(shape) == 1
        self.is_product = bool(inputs) and all(term.targets is None for term in inputs)
        self.blocks = [(variables[0], shape[0])]
        self.width = len(shape) - 1
        self.entries = self.rows * (shape[0] + 2) * math.prod(shape[1:])

    def collect(
        self, xp: ModuleType, sources: Sequence[AnyArray], dtype: np.dtype, maximise: bool
    ) -> tuple[AnyArray, Memo]:
        table = assemble(xp, self.inputs, sources, self.shape, self.rows, dtype)
        message, weights, total = eliminate(xp, table, maximise)
        return message, (weights, total)

    def multiply(self, sources: Sequence[np.ndarray]) -> tuple[Numbers, Memo]:
        """Like `collect`, but on probabilities instead of logs. Inputs must have no `targets`."""
        table = functools.reduce(np.multiply, [term.read(np, sources, 1) for term in self.inputs])
        message = table.sum(0)
        return message, (table, message + (message == 0))

    def distribute(
        self, xp: ModuleType, memo: Memo, separator: AnyArray | float, first_message: int
    ) -> tuple[list[AnyArray], list[tuple[Input, AnyArray]]]:
        weights, total = memo
        belief = weights * (separator / total)
        smallest, beliefs = belief, []
        for term in reversed(self.inputs):
            if term.source >= first_message:  # Reuse the last sum if it has these axes.
                is_within = all(map(operator.le, term.shape, smallest.shape))
                smallest = sum_down(xp, smallest if is_within else belief, term.shape)
                beliefs.append((term, smallest))
        marginal = smallest.reshape(self.shape[0], -1, belief.shape[-1]).sum(1)
        if marginal.shape[1] != self.rows:
            marginal = xp.broadcast_to(marginal, (self.shape[0], self.rows))
        return [marginal], beliefs

    def decode(self, xp: ModuleType, memo: Memo, states: AnyArray, uniform: Uniform) -> AnyArray:
        weights = xp.broadcast_to(memo[0], (*self.shape, self.rows))
        given = tuple(states[ids] for ids in self.variables[1:])
        weights = weights[(slice(None), *given, np.arange(self.rows)[:, None])]
        picked = choose(xp, weights, uniform((self.rows, states.shape[1])))
        return put(states, self.variables[0], picked)

    def impossible_variable(self, message: np.ndarray, memo: Memo) -> int:
        return int(self.variables[0, impossible_rows(message).argmax()])
