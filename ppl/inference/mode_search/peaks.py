"""Deciding whether a maximization has stopped at a peak, how wide that is, and if it is new."""

from dataclasses import dataclass

import numpy as np

from ppl.inference.mode_search.maximizations import Climbs, Evaluate, row_products
from ppl.numerics.metrics import LowRankMetric

LEVEL = 0.02  # log densities that differ by less than this count as equal
_MOST_ROUNDS = 10
_REACH = 0.5  # the finite-difference step for the curvature, in standard deviations
_ALONG_LINE = np.array([0.0, 0.01, 0.04, 0.13, 0.31, 0.5, 0.77, 0.93])[:, None]
_ACROSS_RIDGE = (0.5, 0.23, 0.81)
_RIDGE_STEPS = 60


@dataclass(frozen=True, eq=False)
class Peak:
    """A local maximum. Its `metric` whitens the normal approximation there."""

    x: np.ndarray
    value: float
    gradient: np.ndarray
    metric: LowRankMetric

    @property
    def laplace_log_mass(self) -> float:
        """The Laplace log mass, up to a constant. It is rough, and only guides the search."""
        return self.value + self.metric.log_det

    def distance(self, x: np.ndarray) -> float:
        """The distance of `x` from the peak, in standard deviations."""
        return float(np.linalg.norm(self.metric.whiten(x - self.x)))

    def attracts(self, climbs: Climbs) -> np.ndarray:
        """Flag the climbs that may stop: near this peak, with gradients that match its normal."""
        z = self.metric.whiten(climbs.x - self.x)
        mismatch = z + self.metric.whiten_gradients(climbs.gradients)
        squares = row_products(z, z)
        is_near = (squares < 4 + len(self.x)) & (climbs.values < self.value + LEVEL)
        return is_near & (row_products(mismatch, mismatch) < 0.01 + 0.1 * squares)


@dataclass(frozen=True)
class Survey:
    """The curvature around a point. `root` is a square root of the covariance, or the sds."""

    root: np.ndarray
    is_measured: bool  # whether the estimate of the curvature converged
    higher: np.ndarray | None  # a point nearby with a higher density, if one turned up

    @property
    def covariance(self) -> np.ndarray:
        return self.root @ self.root.T if self.root.ndim == 2 else self.root**2

    @property
    def metric(self) -> LowRankMetric:
        return (
            LowRankMetric.from_root(self.root)
            if self.root.ndim == 2
            else LowRankMetric.diagonal(self.root)
        )


def survey(
    evaluate: Evaluate, x: np.ndarray, value: float, guess: np.ndarray, rng: np.random.Generator
) -> Survey:
    """Measure the curvature at `x`, starting from a `guess` at the covariance.

    The differences span half a standard deviation, so a peak with a kink also gets a width.
    """
    root = _root_of(guess)
    for attempt in range(_MOST_ROUNDS):
        if root.ndim == 2:
            offsets = _REACH * root.T
        else:
            offsets = _REACH * root * rng.choice([-1.0, 1.0], (8, len(x)))
        points = np.concatenate([x + offsets, x - offsets])
        values, gradients = evaluate(points)
        if values.max() > value + LEVEL:
            return Survey(root, False, points[values.argmax()])
        ahead, behind = gradients[: len(offsets)], gradients[len(offsets) :]
        changes = (behind.astype(float) - ahead) / (2 * _REACH)
        if not (values.min() > -np.inf and np.abs(changes * np.abs(offsets)).max() < 1e30):
            root = root / 4
            continue
        if root.ndim == 2:
            product = changes @ root
            curvatures, axes = np.linalg.eigh((product + product.T) / 2)
            root = root @ axes
        else:
            curvatures = np.sqrt((changes**2).mean(0)) * root
        curvatures = np.clip(np.abs(curvatures), 1e-6, 1e8)
        if curvatures.min() > 0.2 and curvatures.max() < 5:
            return Survey(root / np.sqrt(curvatures), True, None)
        # A full correction would oscillate on a peak that is not quadratic.
        root = root / curvatures ** (0.5 if attempt < 2 else 0.25)
    return Survey(root, False, None)


def _root_of(covariance: np.ndarray) -> np.ndarray:
    if covariance.ndim == 1:
        return np.sqrt(covariance)
    if not np.isfinite(covariance).all():
        return np.eye(len(covariance))
    scales = np.sqrt(np.abs(np.diag(covariance))) + 1e-150
    variances, axes = np.linalg.eigh(covariance / scales / scales[:, None])
    return scales[:, None] * axes * np.sqrt(np.maximum(variances, 1e-12))


def is_on_slope(evaluate: Evaluate, x: np.ndarray, peak: Peak) -> bool:
    """Whether the straight line from `x` up to a peak has no valley in it."""
    values, gradients = evaluate(x + _ALONG_LINE * (peak.x - x))
    slack = LEVEL + 8 * np.finfo(gradients.dtype).eps * abs(peak.value)
    heights = np.append(values, peak.value)
    return bool((heights >= np.maximum.accumulate(heights) - slack).all())


def share_ridge(evaluate: Evaluate, one: Peak, other: Peak) -> bool:
    """Whether a path, possibly curved, joins two peaks without falling below the lower one.

    Such a path crosses every plane between the two, so the density is maximized over a few planes.
    """
    floor, line = min(one.value, other.value) - 5 * LEVEL, other.x - one.x
    normal = line / one.metric.scales**2 if len(line) > 1 else line
    # Start slightly off the line, since by symmetry the gradient on it may vanish.
    push = 0.1 * one.metric.scales * np.cos(np.arange(len(line)) + 1.0)
    return all(
        _reaches(evaluate, one.x + fraction * line, push, normal / np.linalg.norm(normal), floor)
        for fraction in _ACROSS_RIDGE
    )


def _reaches(
    evaluate: Evaluate, origin: np.ndarray, start: np.ndarray, normal: np.ndarray, height: float
) -> bool:
    """Whether maximizing within the plane through `origin` reaches the log density `height`."""

    def flattened(rows: np.ndarray) -> np.ndarray:
        return (rows - np.outer(rows @ normal, normal)).astype(rows.dtype)

    def on_plane(offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, gradients = evaluate(origin + flattened(offsets))
        return values, flattened(gradients)

    values, gradients = on_plane(start[None])
    if not values[0] > -np.inf:
        return False
    climbs = Climbs(start[None], values, gradients)
    for _ in range(_RIDGE_STEPS):
        if climbs.values[0] >= height or climbs.step(on_plane)[0]:
            break
    return bool(climbs.values[0] >= height)
