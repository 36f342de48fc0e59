"""Choosing a trajectory length by the ChEES criterion (Hoffman, Radul & Sountsov, 2021).

ChEES is the mean squared change of |z - mean|², in whitened coordinates. The paper maximises it by
stochastic gradients. Here the trajectories of a window have all lengths up to some maximum, so they
estimate the criterion for every shorter maximum too, and the best one is chosen.
"""

from dataclasses import dataclass

import numpy as np

from ppl.inference.mcmc.adaptation.base import Decision, WindowAdaptation
from ppl.inference.mcmc.adaptation.window import Parameters, Window, map_chains
from ppl.numerics.backend import namespace
from ppl.numerics.metrics import LowRankMetric
from ppl.runtime.types import AnyArray

BEST_FOR_A_NORMAL = 2.25  # the T that maximises the mean of sin²(t) over [0, T]
_EXPLORATION = 1.5  # warm-up tries trajectories up to this multiple of the best length so far
# The criterion is flat near its maximum, so the shortest length with this share of it is chosen.
_NEAR_BEST = 0.97
_SHORTEST = 0.25  # the shortest share of the trajectories, which are too few to judge by


@dataclass(frozen=True)
class ChEESAdaptation(WindowAdaptation):
    """The default warm-up, which also learns `Tuning.trajectory_steps` across the chains.

    The kernel must vary its number of leapfrog steps evenly from 1 to `Tuning.trajectory_steps`,
    and report that number as `Info.evaluations`.

    Args:
        target_accept: The mean of `Info.acceptance` for which `Tuning.step_size` is tuned.
        trajectory_length: The first guess at the best maximum integration time.

    Raises:
        ModelError: If `target_accept` is not between 0 and 1.

    >>> ChEESAdaptation(0.75)
    ChEESAdaptation(target_accept=0.75, trajectory_length=2.25)
    """

    trajectory_length: float = BEST_FOR_A_NORMAL

    def end_window(
        self, parameters: Parameters, window: Window, earlier: Window | None, decision: Decision
    ) -> Parameters:
        adapted = super().end_window(parameters, window, earlier, decision)
        if decision.stage == "initial":
            return adapted
        length = best_length(window, parameters.metric, parameters.trajectory_length)
        return adapted._replace(trajectory_length=length)


def best_length(window: Window, metric: LowRankMetric, length: AnyArray | float) -> AnyArray:
    """The best maximum integration time, from a window that explored around `length`."""
    xp, stat, longest = namespace(window), window.transitions.stat, _EXPLORATION * length
    times = (stat("n_steps")[:, 1:] * xp.exp(stat("log_step")[:, :-1])).ravel()
    if not times.size:
        return xp.asarray(length)
    offsets = window.draws - window.draws.mean((0, 1))
    squared_radii = map_chains(lambda own, x: (own.whiten(x) ** 2).sum(-1), metric, offsets)
    order, first = xp.argsort(times, stable=True), int(_SHORTEST * times.size)
    changes = xp.diff(squared_radii).ravel()[order] ** 2
    criterion = (xp.cumsum(changes) / xp.arange(1, times.size + 1))[first:]
    highest = criterion.max()
    best = times[order[first + xp.argmax(criterion >= _NEAR_BEST * highest)]]
    is_informative = (highest > 0) & (highest < np.inf)
    return xp.where(is_informative, xp.clip(best, _SHORTEST * longest, longest), length)


def trajectory_steps(length: AnyArray | float, log_step: AnyArray, explores: bool) -> AnyArray:
    """Convert a maximum integration time to leapfrog steps, at the chains' median step size."""
    xp = namespace(length, log_step)
    step = xp.maximum(xp.exp(xp.median(log_step)), 1e-30)
    return xp.minimum(length * (_EXPLORATION if explores else 1) / step, 1e6)
