"""Belief propagation on finite variables, with its marginals, evidence and best state."""

import copy
from collections.abc import Iterator, Mapping

import numpy as np

from ppl.errors import DataError, InferenceError
from ppl.inference.bp.clusters import cluster_layout
from ppl.inference.bp.factors import factor_layout
from ppl.inference.bp.layout import Group, Layout
from ppl.inference.bp.messages import Discrete, divide
from ppl.inference.bp.propagation import Options, Propagation
from ppl.inference.bp.sweeps import State
from ppl.structure.graphs.graph import FactorGraph

INITIAL_BIAS = 5.0  # how far, in nats, the first messages favour an initial state
TIE = 1e-4  # max-marginals closer than this, in nats, may be equal
ENTRIES_AT_ONCE = 1_000_000  # of cluster beliefs, since all of them may not fit in memory


class DiscreteBP:
    """Sum-product or max-product on `graph`. `initial` maps variables to states to start near."""

    def __init__(
        self,
        graph: FactorGraph,
        options: Options,
        initial: Mapping[int, float] | None = None,
        maximise: bool = False,
    ) -> None:
        self.graph = graph
        self.layout, self.log_constant = factor_layout(graph)
        if options.graph == "cluster":
            self.layout = cluster_layout(self.layout)
        if self.log_constant == -np.inf:
            raise impossible("the observed values alone rule it out")
        given = np.array(list((initial or {}).items()), int).reshape(-1, 2)
        self.propagation = Propagation(
            self.layout,
            Discrete(maximise),
            options,
            self._bias(*given.T),
            _message_floor(self.layout),
        )

    def _bias(self, variables: np.ndarray, states: np.ndarray) -> np.ndarray:
        is_given = np.zeros(len(self.layout.sizes), bool)
        is_given[variables] = True
        bias = np.repeat(is_given, self.layout.sizes) * -INITIAL_BIAS
        bias[self.layout.starts[variables] + states] = 0
        return bias

    def run_from(self, states: np.ndarray, tolerance: float, most: int) -> State | None:
        """Return the fixed point reached from a joint state within `most` sweeps, or None."""
        propagation = copy.copy(self.propagation)
        propagation.tolerance = max(tolerance, propagation.tolerance)
        start = propagation.initial_state(self._bias(np.arange(len(states)), states))
        state, _ = propagation.advance(start, most)
        return state if state.residual <= propagation.tolerance else None

    def marginals(self, state: State) -> np.ndarray:
        """Each variable's probabilities, padded with zeros to the largest number of states."""
        sizes = self.layout.sizes[: self.graph.size]
        probs = np.zeros((len(sizes), sizes.max(initial=1)))
        probs[np.arange(probs.shape[1]) < sizes[:, None]] = np.exp(
            self._log_beliefs(state)[: sizes.sum()]
        )
        return probs

    def log_evidence(self, state: State) -> float:
        """The Bethe approximation (Yedidia, Freeman and Weiss 2005), which is exact on a tree."""
        layout, log_beliefs = self.layout, self._log_beliefs(state)
        overcounts = np.repeat(layout.degrees - 1, layout.sizes)
        total = _expected(log_beliefs, layout.prior) + _expected(
            log_beliefs, log_beliefs, overcounts
        )
        for tables, beliefs in self._cluster_beliefs(state):
            flat = beliefs.reshape(-1, beliefs.shape[-1])
            beliefs = beliefs - np.log(np.exp(flat).sum(axis=0))
            total += _expected(beliefs, tables) - _expected(beliefs, beliefs)
        return self.log_constant + total

    def most_probable(self, state: State) -> np.ndarray:
        """Read the best joint state from max-product beliefs."""
        probs = self.marginals(state)
        states = probs.argmax(axis=1)
        is_best = probs >= probs.max(axis=1, keepdims=True) * (1 - TIE)
        if is_best.sum() > len(states) or not self._is_possible(states):
            states = self._backtrack(state, states)
        if not self._is_possible(states):
            raise InferenceError(
                "Max-product found no joint state of positive probability. The evidence may be "
                "impossible, or the loops too tight: try graph='cluster' or exact.most_probable."
            )
        return states

    def _log_beliefs(self, state: State) -> np.ndarray:
        """The normalised beliefs of all sepsets, end to end."""
        layout, beliefs = self.layout, np.asarray(state.beliefs, float)[:-1]
        maxima = np.maximum.reduceat(beliefs, layout.starts)
        if np.isneginf(maxima).any():
            # A message is zero only where the tables imply it, so this conclusion is valid on a
            # graph with loops too.
            variable = self.graph.describe(int(np.isneginf(maxima).argmax()))
            raise impossible(f"it leaves no possible state for {variable}")
        beliefs = beliefs - np.repeat(maxima, layout.sizes)
        totals = np.add.reduceat(np.exp(beliefs), layout.starts)
        return beliefs - np.repeat(np.log(totals), layout.sizes)

    def _cluster_beliefs(self, state: State) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield log tables and log beliefs (maximum 0) for chunks of clusters, on the last axis."""
        family, beliefs = Discrete(), np.asarray(state.beliefs, float)
        for index, group in enumerate(self.layout.groups):
            own = np.moveaxis(_all_tables(group), 0, -1)
            edges, held = self.propagation.cluster_state(state, index)
            width = max(1, ENTRIES_AT_ONCE // group.tables[0].size)
            for first in range(0, len(group), width):
                rows = slice(first, first + width)
                with np.errstate(invalid="ignore"):
                    incoming = [
                        divide(beliefs[self.layout.slots(sepsets)], edge[:, rows])
                        for sepsets, edge in zip(group.sepsets[rows].T, edges, strict=True)
                    ]
                table = (own if held is None else held)[..., rows]
                belief = family.rescale(family.absorb(group.ports, table, incoming))
                is_impossible = np.isneginf(belief.reshape(-1, belief.shape[-1])).all(axis=0)
                if is_impossible.any():
                    names = map(self.graph.describe, group.variables[rows][is_impossible.argmax()])
                    raise impossible(f"it leaves no possible joint state for {', '.join(names)}")
                yield own[..., rows], np.asarray(belief)

    def _backtrack(self, state: State, guesses: np.ndarray) -> np.ndarray:
        """Let each cluster in turn choose its best states, given those already chosen.

        If variables broke ties separately, they could choose states that are incompatible.
        """
        beliefs = [
            row for _, run in self._cluster_beliefs(state) for row in np.moveaxis(run, -1, 0)
        ]
        scopes = [row for group in self.layout.groups for row in group.variables.tolist()]
        chosen: dict[int, int] = {}
        for cluster in self.layout.outward_order:
            if free := [variable for variable in scopes[cluster] if variable not in chosen]:
                rest = beliefs[cluster][tuple(chosen.get(v, slice(None)) for v in scopes[cluster])]
                chosen.update(zip(free, np.unravel_index(rest.argmax(), rest.shape), strict=True))
        return np.array([chosen.get(variable, guess) for variable, guess in enumerate(guesses)])

    def _is_possible(self, states: np.ndarray) -> bool:
        terms = [self.layout.prior[self.layout.starts[: len(states)] + states]]
        for group in self.layout.groups:
            terms.append(_all_tables(group)[np.arange(len(group)), *states[group.variables].T])
        return not any(np.isneginf(each).any() for each in terms)


def _all_tables(group: Group) -> np.ndarray:
    return np.broadcast_to(group.tables, (len(group), *group.tables.shape[1:]))


def _expected(log_probs: np.ndarray, values: np.ndarray, weights: np.ndarray | int = 1) -> float:
    """The weighted sum of probability times value, to which impossible states add nothing."""
    with np.errstate(invalid="ignore"):
        return float(np.sum(np.exp(log_probs) * values * weights, where=log_probs > -np.inf))


def _message_floor(layout: Layout) -> float:
    """Return a lower bound on the log ratio of two possible states in any message on a tree.

    Around a loop of hard constraints, log messages can diverge, and would then overflow into false
    zeros. Clipping them at this bound prevents that, and changes nothing on a tree.
    """

    def magnitude(values: np.ndarray) -> float:
        return float(np.abs(values).sum(where=np.isfinite(values)))

    bound = magnitude(layout.prior) + float(np.log(layout.sizes).sum())
    bound += sum(
        magnitude(group.tables) * len(group) / len(group.tables) for group in layout.groups
    )
    return -2 * bound - 50


def impossible(reason: str) -> DataError:
    return DataError(
        f"The evidence has probability zero: {reason}. Check the observed and conditioned "
        "values against the zeros in the model's tables."
    )
