"""Assembling a field's precision matrix from its quadratic terms and its predictors."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from ppl.numerics.sparse.columns import PER_LISTED_OPERATION, plan_columns
from ppl.structure.fields.forms import ONE, Coefficients, Form, NoField

_MOST_MULTIPLICATIONS = 10**9  # in a sum over the rows, which is done a few dozen times
_MOST_TERMS = 10**7  # These take some seconds and a gigabyte to derive.


class Precision:
    """The quadratic -yᵀ P y / 2 + hᵀ y in a field's variables y.

    It is the sum of the exact quadratic terms, and of `slope * η - curvature * η² / 2` for each
    entry η of the predictors. Every entry of P and h is a weighted sum of a few coefficients. The
    weights hold all the sums over rows, and only they change with the slopes and curvatures.

    Attributes:
        plan: How P is factorised.
        places: Where each term is added, in a vector that holds P as the plan stores it, and then
            h in the order of elimination.
        coefficients: The coefficient of each term.
        largest_block: The most entries of one array that depend on each other, given the rest.
        work: The estimated cost of assembling and factorising it.
    """

    def __init__(
        self,
        products: Sequence[tuple[Form, Form]],
        predictors: Form,
        sources: np.ndarray,
        table: Coefficients,
        most_work: float,
    ) -> None:
        """The exact terms are the inner products of the pairs in `products`.

        `sources` gives each variable a number that it shares with the other entries of its array.
        """
        most_terms = min(2 * most_work / PER_LISTED_OPERATION, _MOST_TERMS)
        # The column of ones makes the slopes' terms a part of the same product.
        self._design, ones = predictors.numbers, Form.of(len(predictors))
        pairs = [*products, (predictors, predictors), (predictors, ones)]
        _require_affordable(pairs, most_terms)
        sums = [sparse.coo_array(left.numbers.T @ right.numbers) for left, right in products]
        self._pattern = sparse.coo_array(abs(self._design).T @ abs(self._design))
        sums += [self._pattern, sparse.coo_array(np.ones((self._design.shape[1], 1)))]
        if sum(x.nnz for x in sums) > most_terms:
            raise NoField
        columns = [_columns_of(x, *pair, table) for x, pair in zip(sums, pairs, strict=True)]
        first, second, coefficients = map(np.concatenate, zip(*columns, strict=True))
        in_matrix = (first != ONE) & (second != ONE)
        entries = first[in_matrix] - 1, second[in_matrix] - 1
        if (plan := plan_columns(*entries, len(sources), most_work)) is None:
            raise NoField
        self.largest_block = _largest_block(*entries, sources)
        stored = plan.columns.stored
        places = stored + plan.positions[np.maximum(first, second) - 1]
        places[in_matrix] = plan.locate(*entries)
        # Terms that read no variable are constant, and get a weight of zero.
        self._signs = np.where(in_matrix, -1.0 - (first == second), (first != second) * 1.0)
        keys = coefficients * (self._signs != 0) * (stored + len(sources)) + places
        keys, self._merged = np.unique(keys, return_inverse=True)
        self.coefficients, self.places = np.divmod(keys, stored + len(sources))
        self._exact = [x.data for x in sums[: len(products)]]
        self.plan, self.work = plan, plan.work + PER_LISTED_OPERATION * len(keys)
        if self.work > most_work:
            raise NoField

    def weights(self, slopes: np.ndarray, curvatures: np.ndarray) -> np.ndarray:
        """The weight of each term, given a quadratic in each entry of the predictors."""
        design, pattern = self._design, self._pattern
        squares = sparse.csr_array(design.T @ (design * (-curvatures[:, None] / 2)))
        squares.sort_indices()
        inner = squares[pattern.row, pattern.col] if pattern.nnz else np.zeros(0)
        numbers = np.concatenate([*self._exact, inner, design.T @ slopes])
        return np.bincount(self._merged, np.where(self._signs == 0, 0, self._signs * numbers))


def _largest_block(rows: np.ndarray, columns: np.ndarray, sources: np.ndarray) -> int:
    is_within, size = sources[rows] == sources[columns], len(sources)
    edges = np.ones(is_within.sum()), (rows[is_within], columns[is_within])
    blocks = csgraph.connected_components(sparse.csr_array(edges, (size, size)), directed=False)[1]
    return np.bincount(blocks).max()


def _require_affordable(pairs: Sequence[tuple[Form, Form]], most_terms: float) -> None:
    for left, right in pairs:
        counts = right.term_counts().astype(float)
        by_column = np.bincount(left.numbers.indices, np.repeat(counts, left.term_counts()))
        terms = by_column.clip(max=len(right.variables)).sum()
        # Rows that share variables also share terms, so the bound on the terms is a loose one.
        if by_column.sum() > _MOST_MULTIPLICATIONS or terms > 4 * most_terms:
            raise NoField


def _columns_of(
    sums: sparse.coo_array, left: Form, right: Form, table: Coefficients
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The two variables and the coefficient of each term of an inner product."""
    if not len(right.variables):
        return np.zeros(0, int), np.zeros(0, int), np.zeros(0, int)
    coefficients = table.product(left.coefficients[sums.row], right.coefficients[sums.col])
    return left.variables[sums.row], right.variables[sums.col], coefficients
