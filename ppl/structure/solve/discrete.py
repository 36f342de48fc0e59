"""The junction tree algorithm on a planned factor graph.

Each clique eliminates one variable (bucket elimination, Dechter 1999). The upward pass gives the
log partition function, and each variable's distribution given its neighbours that are eliminated
later. The downward pass turns those into marginals, joint samples or the most probable state.
"""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from types import ModuleType
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from ppl.numerics.backend import namespace
from ppl.runtime.types import AnyArray
from ppl.structure.graphs.graph import FactorGraph, Numbers
from ppl.structure.solve.cliques import Cliques, Memo, Step, Uniform, impossible_rows
from ppl.structure.solve.limits import MEMORY_LIMIT, cached_plan
from ppl.structure.solve.planning import make_steps

_NUMBERS_AT_ONCE = 2**24  # bounds the working memory of many draws


def plan_discrete(graph: FactorGraph, *, memory: float = MEMORY_LIMIT) -> "DiscretePlan":
    """Plan exact inference from the graph's ids and cardinalities; its tables are not read.

    Recent plans are kept. A junction tree that needs over `memory` bytes is a `StructureError`.

    >>> from ppl.structure.graphs.graph import FactorBatch
    >>> agree = FactorBatch(np.array([[0, 1]]), np.log([[[3.0, 1.0], [1.0, 5.0]]]))
    >>> graph = FactorGraph(np.array([2, 2]), (agree,))
    >>> plan_discrete(graph).marginals(graph.tables)[0].round(3)
    array([0.4, 0.6])
    """
    ids = [graph.cardinalities, *(batch.variables for batch in graph.batches)]
    return cached_plan(lambda: DiscretePlan(graph, memory), ids, "discrete", memory)


class DiscretePlan:
    """Solves any graph with the planned ids. Each method takes the graph's `tables`.

    If the tables give every state probability zero, the log partition is -inf and the other
    results mean nothing.
    """

    def __init__(self, graph: FactorGraph, memory: float) -> None:
        self.cardinalities = np.asarray(graph.cardinalities, int)
        self.steps: list[Step] = make_steps(graph, memory)
        self._batches = len(graph.batches)

    @property
    def width(self) -> int:
        """The number of variables in the largest clique, less one."""
        return max((step.width for step in self.steps), default=0)

    def log_partition(self, tables: Sequence[AnyArray]) -> Numbers:
        """The log of the factors' product, summed over all states. Excludes `log_constant`."""
        return self._collect(namespace(*tables), tables)[0]

    def marginals(self, tables: Sequence[AnyArray]) -> Numbers:
        """Each variable's probabilities, padded with zeros to shape (variables, most states)."""
        return pad_states(self.solve(tables)[1], self.cardinalities)

    def solve(self, tables: Sequence[Numbers]) -> tuple[Numbers, Numbers]:
        """Return the log partition, and all the variables' probabilities laid end to end."""
        xp = namespace(*tables)
        if xp is np and all(step.is_product for step in self.steps):
            # Products are twice as fast as sums of logs, and as exact while they stay in range.
            with contextlib.suppress(FloatingPointError), np.errstate(all="raise"):
                log_partition, memos = self._multiply(tables)
                return log_partition, self._distribute(np, memos)
        log_partition, memos = self._collect(xp, tables)
        with np.errstate(all="ignore"):
            return log_partition, self._distribute(xp, memos)

    def sample(self, key: jax.Array, tables: Sequence[AnyArray]) -> jax.Array:
        """Draw one joint state, in JAX."""
        counter = itertools.count()
        dtype = _dtype(jnp, tables)

        def uniform(shape: tuple[int, ...]) -> jax.Array:
            return jax.random.uniform(jax.random.fold_in(key, next(counter)), shape, dtype)

        return self._decode(jnp, self._collect(jnp, tables)[1], 1, uniform)[0]

    def draw(self, rng: np.random.Generator, tables: Sequence[np.ndarray], n: int) -> np.ndarray:
        """Draw `n` joint states in NumPy, as an array of shape (n, variables)."""
        memos = self._collect(np, tables)[1]
        chunk = max(1, _NUMBERS_AT_ONCE // max(1, int(self.cardinalities.sum())))
        states = np.empty((n, len(self.cardinalities)), np.int32)
        for start in range(0, n, chunk):
            # Chunks are equal, so that a long chain compiles once.
            drawn = self._decode(np, memos, min(n, chunk), rng.random)
            states[start : start + chunk] = drawn[: n - start]
        return states

    def most_probable(self, tables: Sequence[AnyArray]) -> Numbers:
        """The joint state of highest probability."""
        return self.maximise(tables)[1]

    def maximise(self, tables: Sequence[AnyArray]) -> tuple[Numbers, Numbers]:
        """Return the highest sum of the log tables, and a joint state that reaches it."""
        xp = namespace(*tables)
        best, memos = self._collect(xp, tables, maximise=True)
        return best, self._decode(xp, memos, 1, lambda shape: None)[0]

    def first_impossible(self, tables: Sequence[np.ndarray]) -> int | None:
        """The first variable that elimination leaves with no possible state, if there is one."""
        for step, message, memo in self._messages(np, tables, maximise=True):
            if impossible_rows(message).any():
                return step.impossible_variable(message, memo)
        return None

    def _messages(
        self, xp: ModuleType, tables: Sequence[AnyArray], maximise: bool
    ) -> list[tuple[Step, Numbers, Memo]]:
        dtype = _dtype(xp, tables)
        sources, sent = [_rows_last(xp, table, dtype) for table in tables], []
        with np.errstate(all="ignore"):  # a NaN in a table shows in the total
            for step in self.steps:
                message, memo = step.collect(xp, sources, dtype, maximise)
                sources.append(message)
                sent.append((step, message, memo))
        return sent

    def _collect(
        self, xp: ModuleType, tables: Sequence[AnyArray], maximise: bool = False
    ) -> tuple[AnyArray, list[Memo]]:
        sent = self._messages(xp, tables, maximise)
        total = xp.zeros((), _dtype(xp, tables))
        for step, message, _ in sent:
            if step.is_root:
                total = total + message.sum() * (step.rows // len(message))
        return total, [memo for *_, memo in sent]

    def _multiply(self, tables: Sequence[np.ndarray]) -> tuple[AnyArray, list[Memo]]:
        dtype = _dtype(np, tables)
        sources = [np.exp(_rows_last(np, table, dtype)) for table in tables]
        total, memos = np.zeros((), dtype), []
        for step in cast(list[Cliques], self.steps):
            message, memo = step.multiply(sources)
            sources.append(message)
            memos.append(memo)
            if step.is_root:
                total = total + np.log(message).sum() * (step.rows // len(message))
        return total, memos

    def _distribute(self, xp: ModuleType, memos: list[Memo]) -> AnyArray:
        separators: dict[int, AnyArray] = {}
        blocks = []
        for index, step in reversed(list(enumerate(self.steps))):
            separator = 1.0 if step.is_root else separators.pop(index)
            marginals, beliefs = step.distribute(xp, memos.pop(), separator, self._batches)
            blocks += [block.ravel() for block in marginals]
            for term, belief in beliefs:
                sender = term.source - self._batches
                share = term.marginal(xp, belief, self.steps[sender].rows)
                separators[sender] = separators[sender] + share if sender in separators else share
        return xp.concatenate(blocks)[self._gather] if blocks else xp.zeros(0)

    def _decode(self, xp: ModuleType, memos: list[Memo], draws: int, uniform: Uniform) -> AnyArray:
        states = xp.zeros((len(self.cardinalities) + 1, draws), np.int32)
        with np.errstate(all="ignore"):
            for step, memo in zip(reversed(self.steps), reversed(memos), strict=True):
                states = step.decode(xp, memo, states, uniform)
        return states[:-1].T

    @functools.cached_property
    def _gather(self) -> np.ndarray:
        """The position of each probability in the blocks from the downward pass."""
        first = np.zeros(len(self.cardinalities) + 1, int)  # the spare place takes the padding
        stride = np.zeros_like(first)
        position = 0
        for step in reversed(self.steps):
            for ids, states in step.blocks:
                first[ids] = np.arange(position, position + len(ids))
                stride[ids] = len(ids)
                position += states * len(ids)
        variable = np.repeat(np.arange(len(self.cardinalities)), self.cardinalities)
        starts = np.cumsum(self.cardinalities) - self.cardinalities
        state = np.arange(len(variable)) - starts[variable]
        return first[variable] + state * stride[variable]


def pad_states(probabilities: AnyArray, cardinalities: np.ndarray) -> Numbers:
    """Turn probabilities laid end to end into one row for each variable, padded with zeros."""
    most = int(cardinalities.max(initial=1))
    if len(probabilities) == most * len(cardinalities):
        return probabilities.reshape(-1, most)
    exists = np.arange(most) < cardinalities[:, None]
    return probabilities[np.cumsum(exists).reshape(exists.shape) - 1] * exists


def _dtype(xp: ModuleType, tables: Sequence[AnyArray]) -> np.dtype:
    dtype = np.result_type(np.float32, *{table.dtype for table in tables} or {np.dtype(float)})
    return dtype if xp is np else jax.dtypes.canonicalize_dtype(dtype)


def _rows_last(xp: ModuleType, table: AnyArray, dtype: np.dtype) -> AnyArray:
    table = table.transpose((*range(1, table.ndim), 0))
    return np.ascontiguousarray(table, dtype) if xp is np else jnp.asarray(table, dtype)
