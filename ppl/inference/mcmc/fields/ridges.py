"""Following each hyperparameter into its tails, with the others at their best given it.

This measures the marginals, as in Martins, Simpson, Lindgren & Rue (2013). It also finds the arms
that a posterior has where one scale vanishes and another takes over its work.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from ppl.inference.mcmc.fields.explorer import Explorer, Unsuited
from ppl.inference.mcmc.fields.proposal import Normal
from ppl.inference.mcmc.fields.warmup import DEAR_MOVE

# A ridge is followed to these distances, in sds, until the log density has fallen by `_FALL`.
_FALL, _DISTANCES = 7.0, 1.5 ** np.arange(20)
_LEAST_FALL = 2.0  # above which the others may have strayed from the ridge
_NEWTON_STEPS, _LONGEST_STEP, _LEAST_GAIN = 3, 2.5, 0.3
_BENT = 1.1  # sds by which another hyperparameter must leave its line, for a ridge to be an arm


class Ridge(NamedTuple):
    """Points along a ridge, on one side of a mode.

    Attributes:
        line: How far all the hyperparameters move with one sd of the followed one, at the mode.
        points: A row for each of the first `_DISTANCES`.
        falls: How far the log density at each is below the mode's.
    """

    line: np.ndarray
    points: np.ndarray
    falls: np.ndarray

    @property
    def scores(self) -> np.ndarray:
        """The normal scores at which the density would have fallen as far."""
        return np.sqrt(2 * self.falls.clip(0))


def follow_ridges(explorer: Explorer, mode: Normal) -> list[tuple[Ridge, Ridge]]:
    """The left and the right ridge of each hyperparameter.

    Raises:
        Unsuited: If the density fails, or does not fall, along one of them.
    """
    height = explorer.marginal(mode.mean[None])[0]
    lines = mode.covariance / np.sqrt(mode.covariance.diagonal())[:, None]
    return [
        (
            _follow(explorer, mode, height, entry, -line),
            _follow(explorer, mode, height, entry, line),
        )
        for entry, line in enumerate(lines)
    ]


def _follow(explorer: Explorer, mode: Normal, height: float, entry: int, line: np.ndarray) -> Ridge:
    x, points, falls = mode.mean, [], []
    own, conditional = line * (np.arange(len(x)) == entry), mode.covariance - np.outer(line, line)
    least_fall = _FALL if explorer.posterior.move_work > DEAR_MOVE else _LEAST_FALL
    for distance, step in zip(_DISTANCES, np.diff(_DISTANCES, prepend=0), strict=True):
        # Once a scale is negligible the others stop following it, so that is tried as well.
        tried = x + step * np.array([line, own][: 1 + (distance > 2)])
        values = explorer.marginal(tried)
        x, value = tried[values.argmax()], values.max()
        if not np.isfinite(value):
            break
        if len(x) > 1 and least_fall < height - value < 3 * _FALL:
            x, value = _climb(explorer, x, value, conditional)
        points.append(x)
        falls.append(height - value)
        if falls[-1] > _FALL:
            return Ridge(line, np.array(points), np.array(falls))
    raise Unsuited


def _climb(
    explorer: Explorer, x: np.ndarray, value: float, covariance: np.ndarray
) -> tuple[np.ndarray, float]:
    """Take a few damped Newton steps under a fixed covariance, and return the point and value."""
    for _ in range(_NEWTON_STEPS):
        gradient = explorer.with_gradients(x[None])[1][0]
        square = gradient @ covariance @ gradient
        if not 2 * _LEAST_GAIN < square < np.inf:
            break
        step = min(1, _LONGEST_STEP / np.sqrt(square)) * covariance @ gradient
        tried = x + np.outer([1, 0.4], step)
        values = explorer.marginal(tried)
        if not values.max() > value:
            break
        x, value = tried[values.argmax()], values.max()
    return x, value


def imagined_draws(
    mode: Normal, ridges: list[tuple[Ridge, Ridge]], count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draws with the correlations at the mode, and with the marginals that the ridges show."""
    sds, columns = np.sqrt(mode.covariance.diagonal()), []
    correlation = mode.covariance / np.outer(sds, sds)
    normals = rng.multivariate_normal(0 * sds, correlation, count, method="eigh")
    for (left, right), own in zip(ridges, normals.T, strict=True):
        distances = np.r_[-_DISTANCES[: len(left.falls)][::-1], 0, _DISTANCES[: len(right.falls)]]
        scores = np.r_[-left.scores[::-1], 0, right.scores]
        grid = np.linspace(distances[0], distances[-1], 400)
        mass = np.cumsum(np.exp(-(np.interp(grid, distances, scores) ** 2) / 2))
        columns.append(np.interp(special.ndtr(own), mass / mass[-1], grid))
    return mode.mean + sds * np.transpose(columns)


def find_arms(mode: Normal, ridges: list[tuple[Ridge, Ridge]]) -> list[Normal]:
    """A normal over each part of a ridge that those draws would miss, by decreasing mass."""
    sds, arms = np.sqrt(mode.covariance.diagonal()), []
    for entry, ridge in ((entry, x) for entry, pair in enumerate(ridges) for x in pair):
        bends = np.abs(ridge.points - mode.mean - np.outer(ridge.scores, ridge.line)) / sds
        is_bent = (np.delete(bends, entry, 1) > _BENT).any(1)
        weights = is_bent * np.exp(-ridge.falls) * _DISTANCES[: len(is_bent)]
        if is_bent[:-1].any():
            mean = np.average(ridge.points, 0, weights)
            along = np.cov(ridge.points.T, aweights=weights, bias=True)
            arms.append((weights.sum(), Normal(mean, mode.covariance + along)))
    return [arm for _, arm in sorted(arms, key=lambda pair: -pair[0])]
