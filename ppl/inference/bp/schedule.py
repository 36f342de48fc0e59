"""The order of the updates, as blocks of clusters that are updated at once."""

import numpy as np

from ppl.inference.bp.layout import Layout

NO_CLUSTER = -1  # pads a block


def parallel(layout: Layout, shares: int = 1) -> list[np.ndarray]:
    """For each group, one block of all its rows, padded so that it splits into equal shares."""
    return [
        np.r_[np.arange(len(group)), np.full(-len(group) % shares, NO_CLUSTER)][None]
        for group in layout.groups
    ]


def sequential(layout: Layout) -> list[np.ndarray]:
    """For each group, its rows from the leaves inward, with shape (blocks, width).

    The clusters of a block share no sepset, so updating them at once gives the same result as
    updating them one by one.
    """
    inward = layout.outward_order[::-1]
    position = np.argsort(inward)
    blocks, first = [], 0
    for group in layout.groups:
        rows = np.argsort(position[first : first + len(group)])
        blocks.append(_blocks(rows, _waves(group.sepsets[rows])))
        first += len(group)
    return blocks


def _waves(sepsets: np.ndarray) -> np.ndarray:
    """Assign each cluster to the first wave after all earlier clusters that share a sepset."""
    next_free: dict[int, int] = {}
    waves = []
    for joined in zip(*sepsets.T.tolist(), strict=True):
        wave = max([next_free.get(sepset, 0) for sepset in joined])
        waves.append(wave)
        for sepset in joined:
            next_free[sepset] = wave + 1
    return np.array(waves)


def _blocks(rows: np.ndarray, waves: np.ndarray) -> np.ndarray:
    """Cut the waves into blocks of their mean size, so that padding at most doubles the work."""
    counts = np.bincount(waves)
    width = -(-len(rows) // len(counts))
    padded = -(-counts // width) * width
    shift = np.cumsum(padded - counts) - (padded - counts)
    blocks = np.full(padded.sum(), NO_CLUSTER)
    blocks[np.arange(len(rows)) + np.repeat(shift, counts)] = rows[np.argsort(waves, kind="stable")]
    return blocks.reshape(-1, width)
