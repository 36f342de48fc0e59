"""Numbering the distinct rows of a table.

These functions work one column at a time, which is far quicker than `np.unique(table, axis=0)`.
"""

from collections.abc import Iterable

import numpy as np


def label_rows(matrix: np.ndarray) -> np.ndarray:
    """Number the distinct rows of a matrix of non-negative integers from 0, in sorted order.

    >>> label_rows(np.array([[1, 0], [0, 5], [1, 0]])).tolist()
    [1, 0, 1]
    """
    labels = np.zeros(len(matrix), np.int64)
    for column in matrix.T:
        if (column != column[:1]).any():
            labels = _refined(labels, column)
    return labels


def group_rows(columns: Iterable[np.ndarray], rows: int, most: int) -> np.ndarray | None:
    """Like `label_rows`, for columns of any numbers, each of length `rows`.

    Returns None, without reading further columns, once more than `most` rows are distinct.

    >>> group_rows([np.array([0.5, -1.0, 0.5])], 3, most=2).tolist()
    [1, 0, 1]
    """
    labels = np.zeros(rows, np.int64)
    for column in columns:
        if (column != column[:1]).any():
            levels, codes = np.unique(column, return_inverse=True)
            if len(levels) > most or (labels := _refined(labels, codes)).max() >= most:
                return None
    return labels


def _refined(labels: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Split each group of rows with the same label by their non-negative integer `codes`."""
    return np.unique(labels * (int(codes.max()) + 1) + codes, return_inverse=True)[1]
