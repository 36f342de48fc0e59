"""Estimating a metric (the inverse mass matrix) from warm-up draws.

With gradients, the metric minimises the Fisher divergence between the whitened posterior and a
standard normal (Seyboldt, Carlson & Carpenter; the method of nutpie). That is exact for a Gaussian
after only D + 1 draws, where the covariance of the draws alone needs many times more.
"""

import numpy as np

from ppl.numerics.metrics import LowRankMetric, most_directions

_RIDGE = 1e-5
# A direction is kept if its scale differs from the diagonal metric's by more than a cutoff factor,
# up or down. The first cutoff keeps no direction, and so gives a diagonal metric.
_CUTOFFS = np.log([np.inf, 2.0, 1.4, 1.0])
# The simplest metric that scores within this of the best, per dimension, is chosen.
_NEAR_ENOUGH = 0.01
_MOST_ROWS = 128  # draws used to find directions, if the dimension is too high for full rank


def fisher_metric(
    draws: np.ndarray, gradients: np.ndarray, fallback: LowRankMetric
) -> LowRankMetric:
    """Estimate a dense, low-rank or diagonal metric by minimising the Fisher divergence.

    Candidates of several ranks are fitted to half of the draws, and the simplest one that scores
    nearly best on the other half is refitted to all. `draws` and `gradients` have shape (n, d).
    `fallback` is the current metric, which supplies the scales that cannot be estimated.
    """
    scales = _scales(draws, gradients, fallback.scales)
    x, g = (draws - draws.mean(0)) / scales, (gradients - gradients.mean(0)) * scales
    cutoffs = _CUTOFFS
    if most_directions(len(scales)) < len(scales):
        x, g = (rows[:: -(-len(rows) // _MOST_ROWS)] for rows in (x, g))
        cutoffs = _CUTOFFS[:-1]  # here a weak direction costs more time than it saves
    half = len(x) // 2
    if half < 3 or len(scales) == 1 or not np.abs([x, g]).max() < 1e30:
        return LowRankMetric.diagonal(scales)
    directions, stretches = _directions(x[:half], g[:half])
    spread, steepness = (x[half:] @ directions.T).var(0), (g[half:] @ directions.T).var(0)
    variances = np.where(np.abs(np.log(stretches)) > cutoffs[:, None], stretches**2, 1.0)
    scores = (spread / variances + steepness * variances).sum(1)
    cutoff = cutoffs[np.argmax(scores < scores.min() + _NEAR_ENOUGH * len(scales))]
    if cutoff == np.inf:
        return LowRankMetric.diagonal(scales)
    directions, stretches = _directions(x, g)
    kept = np.abs(np.log(stretches)) > cutoff
    return LowRankMetric(scales, directions[kept], stretches[kept])


def _scales(draws: np.ndarray, gradients: np.ndarray, fallback: np.ndarray) -> np.ndarray:
    """Each coordinate's scale, (var x / var g)^¼, or `fallback` where that is undefined."""
    with np.errstate(all="ignore"):
        scales = np.sqrt(draws.std(0) / gradients.std(0))
    scales = np.where(np.isfinite(scales) & (scales > 0), scales, fallback)
    return np.clip(scales, np.maximum(1e-4 * fallback, 1e-30), np.minimum(1e4 * fallback, 1e30))


def _directions(x: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Solve S Cov(g) S = Cov(x), and return eigenvectors of S and the roots of their eigenvalues.

    Only those whose eigenvalues are furthest from 1, as a ratio, are kept.
    """
    count, dimension = x.shape
    x, g, basis = x - x.mean(0), g - g.mean(0), None
    if dimension > 2 * count:  # work within the span of the rows, so that nothing is D × D
        rows = np.concatenate([x, g])
        lengths, mixes = np.linalg.eigh(rows @ rows.T)
        solid = lengths > 1e-9 * lengths[-1]
        basis = (mixes[:, solid] / np.sqrt(lengths[solid])).T @ rows
        x, g = x @ basis.T, g @ basis.T
    # With G = C Cᵀ, the solution is S = C⁻ᵀ (Cᵀ X C)^½ C⁻¹.
    ridge = _RIDGE * np.eye(x.shape[1])
    steepness, axes = np.linalg.eigh(g.T @ g / count + ridge)
    steepness = np.sqrt(np.maximum(steepness, _RIDGE))
    root = axes * steepness
    products, turns = np.linalg.eigh(root.T @ (x.T @ x / count + ridge) @ root)
    half = (axes / steepness) @ turns * np.maximum(products, _RIDGE**2) ** 0.25
    variances, directions = np.linalg.eigh(half @ half.T)
    stretches = np.sqrt(np.maximum(variances, 1e-12))
    strongest = np.argsort(-np.abs(np.log(stretches)))[: most_directions(dimension)]
    directions = directions.T[strongest]
    return directions if basis is None else directions @ basis, stretches[strongest]


def covariance_metric(draws: np.ndarray, moves: int, fallback: LowRankMetric) -> LowRankMetric:
    """Estimate a metric from the covariance of a random walk's draws (Haario et al., 2001).

    The estimate is shrunk toward the previous metric, `fallback`. The more proposals were accepted
    (`moves`), the less it is shrunk.
    """
    dimension = draws.shape[1]
    trust = moves / (moves + 2 * dimension + 5)
    offsets = draws - draws.mean(0)
    if most_directions(dimension) < dimension:
        return LowRankMetric.diagonal(
            np.sqrt(trust * offsets.var(0) + (1 - trust) * fallback.scales**2)
        )
    white = fallback.whiten(offsets)
    covariance = white.T @ white / len(white)
    typical = np.exp(np.log(np.diag(covariance) + 1e-12).mean())
    variances, axes = np.linalg.eigh(trust * covariance + (1 - trust) * typical * np.eye(dimension))
    root = axes * np.sqrt(np.maximum(variances, 1e-12))
    return LowRankMetric.from_root(fallback.whiten_gradients(np.eye(dimension)) @ root)


def fisher_divergence(metric: LowRankMetric, draws: np.ndarray, gradients: np.ndarray) -> float:
    """E|z + ∇log p(z)|² for the whitened draws, at the best overall scale. 0 for a perfect fit."""
    z = metric.whiten(draws - draws.mean(0))
    g = metric.whiten_gradients(gradients - gradients.mean(0))
    return float(2 * (np.sqrt((z * z).sum() * (g * g).sum()) + (z * g).sum()) / len(z))
