"""A mixture of normals fitted to particles, as a proposal that can reach any of their modes."""

from typing import NamedTuple

import numpy as np

from ppl.numerics.kmeans import cluster

LARGEST_DIMENSION = 60  # in more dimensions, independence proposals are hardly ever accepted
_COMPONENTS = (1, 2, 4, 8)
_EM_STEPS = 4
_MOST_ROWS = 1000
_LEAST_GAIN = 0.1  # more components must gain this many nats per held-out point


def _logsumexp(terms: np.ndarray) -> np.ndarray:
    highest = terms.max(0)
    return highest + np.log(np.exp(terms - highest).sum(0))


class NormalMixture(NamedTuple):
    """A mixture of normals, as arrays with a row for each component."""

    weights: np.ndarray
    means: np.ndarray
    cholesky_factors: np.ndarray  # of the covariances

    def log_terms(self, points: np.ndarray) -> np.ndarray:
        """The weighted log density of each component at each point, up to a constant."""
        whitened = (points - self.means[:, None]) @ np.linalg.inv(self.cholesky_factors).mT
        volumes = np.log(np.diagonal(self.cholesky_factors, axis1=1, axis2=2)).sum(1)
        return (np.log(self.weights) - volumes)[:, None] - (whitened * whitened).sum(-1) / 2

    def log_density(self, points: np.ndarray) -> np.ndarray:
        return _logsumexp(self.log_terms(points))

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        chosen = rng.choice(len(self.weights), count, p=self.weights)
        points = rng.standard_normal((count, self.means.shape[1]))
        for number, (mean, root) in enumerate(zip(self.means, self.cholesky_factors, strict=True)):
            points[chosen == number] = mean + points[chosen == number] @ root.T
        return points


def _m_step(points: np.ndarray, responsibilities: np.ndarray) -> NormalMixture:
    """Fit the components, shrinking the correlations of those with few points toward 0."""
    responsibilities = responsibilities[
        responsibilities.sum(1) >= min(4, responsibilities.sum(1).max())
    ]
    dimension = points.shape[1]
    counts = responsibilities.sum(1)[:, None, None]
    means = responsibilities @ points / counts[:, 0]
    offsets = points - means[:, None]
    covariances = (offsets * responsibilities[..., None]).mT @ offsets / counts
    floor = np.eye(dimension) * (1e-10 * points.var(0) + 1e-200)
    kept = np.maximum(counts / (counts + dimension), np.eye(dimension))
    return NormalMixture(
        counts.ravel() / counts.sum(), means, np.linalg.cholesky(covariances * kept + floor)
    )


def _fitted(points: np.ndarray, count: int, rng: np.random.Generator) -> NormalMixture:
    labels = cluster(points, count, rng, scaled=True, quick=True)
    normals = _m_step(points, np.eye(count)[:, labels])
    for _ in range(_EM_STEPS * (count > 1)):
        terms = normals.log_terms(points)
        normals = _m_step(points, np.exp(terms - _logsumexp(terms)))
    return normals


def fit_normal_mixture(points: np.ndarray, rng: np.random.Generator) -> NormalMixture:
    """Fit a mixture with the fewest components that do nearly best on held-out points."""
    points = points[:_MOST_ROWS]
    training, held_out = np.split(points, [3 * len(points) // 4])
    options = [_fitted(training, count, rng) for count in _COMPONENTS]
    scores = np.array([np.median(normals.log_density(held_out)) for normals in options])
    terms = options[int(np.argmax(scores > scores.max() - _LEAST_GAIN))].log_terms(points)
    return _m_step(points, np.exp(terms - _logsumexp(terms)))
