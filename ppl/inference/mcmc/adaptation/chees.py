"""Choosing a trajectory length by the ChEES criterion (Hoffman, Radul & Sountsov, 2021).

ChEES is the mean squared change of |z - mean|², in whitened coordinates. The paper maximises it by
stochastic gradients. Here the trajectories of a window have all lengths up to some maximum, so they
estimate the criterion for every shorter maximum too, and the best one is chosen.
"""

from collections.abc import Sequence

import numpy as np

from ppl.inference.mcmc.chains import Chain, Rows

BEST_FOR_A_NORMAL = 2.25  # the T that maximises the mean of sin²(t) over [0, T]
EXPLORATION = 1.5  # warm-up tries trajectories up to this multiple of the best length so far
# The criterion is flat near its maximum, so the shortest length with this share of it is chosen.
_NEAR_BEST = 0.97
_SHORTEST = 0.25  # the shortest share of the trajectories, which are too few to judge by


def best_length(rows: Rows, chains: Sequence[Chain], tried: float) -> float:
    """The best maximum integration time, from a window whose maximum was `tried`."""
    offsets = rows.positions - rows.positions.mean((0, 1))
    pairs = zip(chains, offsets, strict=True)
    radii = np.stack([(chain.metric.whiten(x) ** 2).sum(-1) for chain, x in pairs])
    lengths = (rows.stat("n_steps")[:, 1:] * np.exp(rows.stat("log_step")[:, :-1])).ravel()
    order = np.argsort(lengths)
    criterion = np.cumsum(np.diff(radii).ravel()[order] ** 2) / np.arange(1, len(order) + 1)
    first = int(_SHORTEST * len(order))
    if not 0 < criterion[first:].max(initial=0) < np.inf:
        return tried / EXPLORATION
    best = first + np.argmax(criterion[first:] >= _NEAR_BEST * criterion[first:].max())
    return float(np.clip(lengths[order][best], _SHORTEST * tried, tried))
