"""The layout in which a sparse symmetric matrix is stored and factorised."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ppl.numerics.sparse.dissection import dissect
from ppl.numerics.sparse.ordering import Round, choose_rounds

# Rounds are slow to compile, so a greedy order that has more of them must cost this much less.
_REQUIRED_SAVING = 2


@dataclass(frozen=True, eq=False)
class Stage:
    """The index arrays of one round of elimination.

    The round's entries are stored as an array of `shape`: for each group, a row for each of its
    variables, with columns for those variables and then for the group's neighbours.

    Attributes:
        shape: The number of groups, their size, and that size plus their number of neighbours.
        neighbours: The neighbours' positions among the variables of later rounds. There is a row
            for each group, or one row for all.
        targets: Where the upper triangle of each update goes among the entries of later rounds.
    """

    shape: tuple[int, int, int]
    neighbours: np.ndarray
    targets: np.ndarray


class Plan:
    """How to factorise the matrices that have one sparsity pattern.

    Variables are put in the order of their elimination, and small groups are padded with variables
    that stand alone. One spare variable and one spare entry, at the ends, absorb all other padding.

    Attributes:
        size: The number of rows.
        work: The estimated cost of a factorisation with its derivative.
        stages: The rounds of the elimination.
        positions: Each variable's position in the order.
        variables: The variable at each position, or `size` for padding.
        padding: The stored form of the zero matrix. It has ones on the padded diagonal.
    """

    def __init__(self, rounds: list[Round], size: int) -> None:
        self.size, self.work = size, sum(x.work for x in rounds)
        members = [_padded(x.members, size) for x in rounds]
        # JAX keeps an array at the precision of its first use, and only int32 suits both of them.
        self.variables = np.concatenate([*map(np.ravel, members), [size]], dtype=np.int32)
        self._spare = len(self.variables) - 1
        positions = np.full(size + 1, self._spare, np.int32)
        is_real = self.variables < size
        positions[self.variables[is_real]] = np.flatnonzero(is_real)
        self.positions = positions[:size]
        neighbours = [positions[_neighbours_of(x, size)] for x in rounds]
        ends = np.cumsum([x.size for x in members])
        own = [end - x.size + np.arange(x.size).reshape(x.shape) for end, x in zip(ends, members)]  # noqa: B905
        keys = [self._front_keys(*pair) for pair in zip(own, neighbours, strict=True)]
        flat = np.concatenate([x.ravel() for x in keys])
        self._order = np.argsort(flat)
        self._keys, self.padding = flat[self._order], np.zeros(len(flat) + 1)
        alone = np.flatnonzero(~is_real[:-1])
        self.padding[self._find(alone, alone)] = 1
        stops = np.cumsum([x.size for x in keys])
        self.stages = [
            Stage(
                front.shape, near - int(end), (self._update_targets(near) - stop).astype(np.int32)
            )
            for front, near, end, stop in zip(keys, neighbours, ends, stops, strict=True)
        ]

    def locate(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Where entries of the matrix are stored. An entry and its mirror image share a place."""
        return self._find(self.positions[rows], self.positions[columns])

    def _key(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return first.astype(np.int64) * (self._spare + 1) + second

    def _front_keys(self, own: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
        columns = np.hstack([own, np.broadcast_to(neighbours, (len(own), neighbours.shape[1]))])
        return self._key(own[:, :, None], columns[:, None])

    def _find(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The places of entries, given by position. One that is not stored gets the spare place."""
        keys = self._key(np.minimum(first, second), np.maximum(first, second))
        found = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        is_stored = (self._keys[found] == keys) & (np.maximum(first, second) < self._spare)
        return np.where(is_stored, self._order[found], len(self._keys))

    def _update_targets(self, neighbours: np.ndarray) -> np.ndarray:
        first, second = np.triu_indices(neighbours.shape[1])
        return self._find(neighbours[:, first], neighbours[:, second])


def _padded(marks: sparse.csr_array, filler: int) -> np.ndarray:
    """The marked columns of each row, as an array whose short rows end in `filler`."""
    counts = np.diff(marks.indptr)
    table = np.full((len(counts), counts.max()), filler)
    table[np.arange(table.shape[1]) < counts[:, None]] = marks.sorted_indices().indices
    return table


def _neighbours_of(round_: Round, filler: int) -> np.ndarray:
    if round_.is_pooled:
        return np.unique(round_.neighbours.indices)[None]
    return _padded(round_.neighbours, filler)


def plan_elimination(
    rows: np.ndarray, columns: np.ndarray, size: int, most_work: float = math.inf
) -> Plan | None:
    """Plan the factorisation of symmetric matrices that are zero outside some entries.

    Args:
        rows: The row of each entry that may be nonzero. Either triangle will do, and the diagonal
            need not be listed.
        columns: The column of each.
        size: The number of rows of the matrix.
        most_work: The highest acceptable cost, in the units of `runtime.jaxpr.work`.

    Returns:
        The plan, or None if the factorisation would cost more than that.
    """
    pattern = sparse.csr_array((np.ones(len(rows)), (rows, columns)), (size, size))
    dissected = dissect(pattern)
    work = sum(x.work for x in dissected)
    greedy = choose_rounds(pattern, min(work, most_work))
    if work > most_work:
        return None if greedy is None else Plan(greedy, size)
    if greedy and len(greedy) > len(dissected):
        greedy = greedy if _REQUIRED_SAVING * sum(x.work for x in greedy) < work else None
    return Plan(greedy or dissected, size)
