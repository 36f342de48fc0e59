"""Quick clustering of rows, for initial values: greedy k-means++ (Arthur & Vassilvitskii, 2007)."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MOST_ROWS = 4096  # on which the centres are found
_TRIES, _LLOYD_STEPS = 4, 10
_CHUNK = 2**15


def cluster(
    rows: np.ndarray, count: int, rng: np.random.Generator, *, scaled: bool, quick: bool
) -> np.ndarray:
    """Return a cluster label for each row. The rows may have missing values.

    With `scaled`, the columns are standardised. Unless `quick`, the result is the best of a few
    tries, with clusters numbered in ascending order of the first column.
    """
    most = max(_MOST_ROWS, 4 * count)
    subset = rows if len(rows) <= most else rows[rng.choice(len(rows), most, replace=False)]
    present = np.isfinite(subset)
    sizes = np.maximum(present.sum(0), 1)
    mean = np.where(present, subset, 0).sum(0, dtype=float) / sizes
    sd = np.sqrt((np.where(present, subset - mean, 0) ** 2).sum(0) / sizes)
    unit = np.where(sd > 0, sd if scaled else sd.max(), 1)

    def standardised(part: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(part), (part - mean) / unit, 0)

    points = standardised(subset)
    tries = [
        _lloyd(points, _initial_centres(points, count, rng)) for _ in range(1 if quick else _TRIES)
    ]
    centres = min(tries, key=lambda x: _squared_distances(points, x).min(1).sum())
    centres = centres if quick else centres[np.argsort(centres[:, 0])]
    parts = (standardised(rows[i : i + _CHUNK]) for i in range(0, len(rows), _CHUNK))
    return np.concatenate([_squared_distances(part, centres).argmin(1) for part in parts])


def cluster_counts(counts: "csr_array", count: int, rng: np.random.Generator) -> np.ndarray:
    """Cluster the rows of a sparse count table by spherical k-means (Dhillon & Modha, 2001).

    Square roots and a mild weighting keep the most frequent columns from dominating.
    """
    points = (counts.sqrt() * (1 + counts.sum(0)) ** -0.25).tocsr()
    size = points.shape[0]
    members = np.zeros((size, count))
    members[rng.choice(size, count, replace=False), np.arange(count)] = 1
    for _ in range(_LLOYD_STEPS):
        centres = points.T @ members
        lengths = np.linalg.norm(centres, axis=0)
        members = np.eye(count)[(points @ centres / np.where(lengths > 0, lengths, 1)).argmax(1)]
    return members.argmax(1)


def _squared_distances(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    squares = np.einsum("ij,ij->i", points, points)[:, None] + (centres**2).sum(1)
    return np.maximum(squares - 2 * points @ centres.T, 0)


def _initial_centres(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Choose the initial centres. Each is the best of a few candidates drawn by k-means++."""
    picks = [int(rng.integers(len(points)))]
    nearest = _squared_distances(points, points[picks])[:, 0]
    for _ in range(count - 1):
        probs = nearest / nearest.sum() if nearest.any() else None
        candidates = rng.choice(len(points), 2 + int(np.log(count)), p=probs)
        outcomes = np.minimum(nearest[:, None], _squared_distances(points, points[candidates]))
        best = outcomes.sum(0).argmin()
        picks.append(candidates[best])
        nearest = outcomes[:, best]
    return points[picks]


def _lloyd(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    for _ in range(_LLOYD_STEPS):
        members = np.eye(len(centres))[_squared_distances(points, centres).argmin(1)]
        sizes = members.sum(0)[:, None]
        centres = np.where(sizes > 0, members.T @ points / np.maximum(sizes, 1), centres)
    return centres
