"""The distribution from which the hyperparameters are proposed, and how it is fitted to draws.

Each hyperparameter is a monotone function of a score that is nearly standard normal. The function
lengthens a tail, as the logarithm of a scale that may be near 0 requires. The scores follow a
mixture of normals, which bends around ridges and covers separate modes.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from scipy import special

from ppl.numerics.backend import namespace
from ppl.numerics.kmeans import cluster
from ppl.numerics.resampling import systematic_resample

Scores = TypeVar("Scores", np.ndarray, jax.Array)

MOST_ANCHORS = 5
_MOST_FITTED = 4  # components
# The weights and the relative sds of wide components, which reach wherever the others fall short.
_WIDE = (0.1, 1.7), (0.015, 4.0)
_COMPONENTS = _MOST_FITTED + MOST_ANCHORS + len(_WIDE)
_WEIGHT_OF_ANCHOR = 0.04
_EM_STEPS, _ROWS = 8, 1200
# What the last proposal is worth, in draws for each dimension and as a share of the new draws.
_IMAGINED_PER_DIMENSION, _IMAGINED_SHARE = 15, 0.5
# Importance sampling gives the wide components more weight, and stops once it is this efficient.
_MOST_ROUNDS, _WIDER, _EFFICIENT = 3, 4.0, 0.65
_SCORES = np.linspace(-2.5, 2.5, 11)  # at which a marginal is matched
_GRID = np.sinh(np.linspace(-8, 8, 1601))  # of scores, on which a marginal is inverted
_LEAST_WIDTH = 0.15  # of a marginal, relative to the best normal's


class Normal(NamedTuple):
    mean: np.ndarray
    covariance: np.ndarray


class Marginals(NamedTuple):
    """For each hyperparameter, a line in its score, plus a square in either tail."""

    centre: np.ndarray
    width: np.ndarray
    left: np.ndarray
    right: np.ndarray

    def apply(self, scores: Scores) -> tuple[Scores, Scores]:
        """The hyperparameters, and their derivatives."""
        below, above, root = _tails(scores)
        values = scores * self.width - below * self.left + above * self.right + self.centre
        return values, 2 * (below * self.left + above * self.right) / root + self.width

    def scores(self, rows: np.ndarray) -> np.ndarray:
        """An approximate inverse of `apply`."""
        tables = self.apply(_GRID[:, None])[0].T
        return np.transpose([np.interp(x, y, _GRID) for x, y in zip(rows.T, tables, strict=True)])


def _tails(scores: Scores) -> tuple[Scores, Scores, Scores]:
    """Smooth versions of min(score, 0)², max(score, 0)² and |score|."""
    root = namespace(scores).sqrt(scores * scores + 1)
    return (root - scores) ** 2 / 4, (root + scores) ** 2 / 4, root


def _fit_marginal(draws: np.ndarray) -> np.ndarray:
    """The numbers of one marginal, by non-negative least squares on the quantiles."""
    quantiles, (below, above, _) = np.quantile(draws, special.ndtr(_SCORES)), _tails(_SCORES)
    design = np.column_stack([np.ones(len(_SCORES)), _SCORES, -below, above])
    tails = [0, 0], [1, 0], [0, 1], [1, 1]
    fits = [np.linalg.lstsq(design * [1, 1, *used], quantiles)[0] * [1, 1, *used] for used in tails]
    valid = [x for x in fits if x[1] >= _LEAST_WIDTH * fits[0][1] and x[2:].min() >= 0]
    return min(valid, key=lambda x: np.sum((design @ x - quantiles) ** 2))


class Proposal(NamedTuple):
    """The marginals and the mixture. It always has the same shapes, so that nothing recompiles.

    Attributes:
        marginals: The map from the scores to the hyperparameters.
        weights: The weight of each component. Those that are not in use have 0.
        means: Their means.
        roots: The Cholesky factors of their covariances.
        whiteners: The inverses of those.
        log_heights: The log of each weighted component at its mean, up to a constant.
    """

    marginals: Marginals
    weights: np.ndarray
    means: np.ndarray
    roots: np.ndarray
    whiteners: np.ndarray
    log_heights: np.ndarray

    @classmethod
    def of(cls, marginals: Marginals, parts: Sequence[tuple[float, Normal]]) -> "Proposal":
        parts = [*parts, *[(0.0, parts[0][1])] * (_COMPONENTS - len(parts))]
        weights, roots = np.array([x for x, _ in parts]), np.array([x[1] for _, x in parts])
        weights, roots = weights / weights.sum(), np.linalg.cholesky(roots)
        log_heights = np.log(weights.clip(1e-300)) - np.log(roots.diagonal(0, 1, 2)).sum(1)
        means = np.array([part.mean for _, part in parts])
        return cls(marginals, weights, means, roots, np.linalg.inv(roots), log_heights)

    @classmethod
    def standard(cls, dimension: int) -> "Proposal":
        """A proposal whose scores are the hyperparameters themselves."""
        zeros = np.zeros(dimension)
        marginals = Marginals(zeros, zeros + 1, zeros, zeros)
        return cls.of(marginals, [(1.0, Normal(zeros, np.eye(dimension)))])

    def log_parts(self, scores: jax.Array) -> jax.Array:
        """The log density of each weighted component, at one vector of scores."""
        whitened = ((scores - self.means)[:, None] * self.whiteners).sum(2)
        return -(whitened**2).sum(1) / 2 + self.log_heights

    def log_densities(self, rows: np.ndarray) -> np.ndarray:
        """The log density of some rows of hyperparameters, up to a constant."""
        scores = self.marginals.scores(rows)
        whitened = (scores - self.means[:, None]) @ self.whiteners.mT
        logs = np.logaddexp.reduce(self.log_heights[:, None] - (whitened**2).sum(2) / 2)
        return logs - np.log(self.marginals.apply(scores)[1]).sum(1)

    def widened(self, factor: float) -> "Proposal":
        """The proposal with the weights of its wide components, which come first, multiplied."""
        factors = np.where(np.arange(_COMPONENTS) < len(_WIDE), factor, 1)
        factors = factors / (factors @ self.weights)
        log_heights = self.log_heights + np.log(factors.clip(1e-300))
        return self._replace(weights=self.weights * factors, log_heights=log_heights)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw rows of hyperparameters."""
        chosen = rng.choice(_COMPONENTS, count, p=self.weights)
        noise = rng.standard_normal((count, self.means.shape[1], 1))
        return self.marginals.apply(self.means[chosen] + (self.roots[chosen] @ noise)[..., 0])[0]


def fit_proposal(
    samples: Sequence[tuple[np.ndarray, float]], anchors: Sequence[Normal], rng: np.random.Generator
) -> Proposal:
    """Fit a proposal to some draws of the hyperparameters.

    Args:
        samples: Pairs of some draws, as rows, and how many independent draws they are worth.
        anchors: Regions that each keep a component of their own, however seldom the draws visit.
        rng: The source of the first clusters.
    """
    effective = sum(worth for _, worth in samples)
    draws = np.concatenate(
        [x[np.linspace(0, len(x) - 1, round(_ROWS * n / effective), dtype=int)] for x, n in samples]
    )
    marginals = Marginals(*np.transpose([_fit_marginal(column) for column in draws.T]))
    scores = marginals.scores(draws)
    whole = Normal(scores.mean(0), np.atleast_2d(np.cov(scores.T)))
    parts = [(weight, Normal(whole.mean, sd**2 * whole.covariance)) for weight, sd in _WIDE]
    parts += _best_mixture(scores, min(effective, _ROWS / 2), whole, rng)
    for anchor in anchors:
        mean = marginals.scores(anchor.mean[None])[0]
        slopes = marginals.apply(mean)[1]
        parts.append(
            (_WEIGHT_OF_ANCHOR, Normal(mean, anchor.covariance / np.outer(slopes, slopes)))
        )
    return Proposal.of(marginals, parts)


def improve_proposal(
    proposal: Proposal,
    draws: np.ndarray,
    worth: float,
    anchors: Sequence[Normal],
    rng: np.random.Generator,
) -> Proposal:
    """Fit a proposal to new draws, together with imagined ones of the last proposal.

    A short run may miss a tail that the last proposal has, so that always keeps a share.
    """
    imagined = proposal.widened(0).draw(_ROWS, rng)
    its_worth = max(_IMAGINED_PER_DIMENSION * draws.shape[1], _IMAGINED_SHARE * worth)
    return fit_proposal([(draws, worth), (imagined, its_worth)], anchors, rng)


def refine_proposal(
    proposal: Proposal,
    log_density: Callable[[np.ndarray], np.ndarray],
    count: int,
    anchors: Sequence[Normal],
    rng: np.random.Generator,
) -> Proposal:
    """Improve a proposal by rounds of importance sampling, with about `count` draws in each.

    The weights show a tail or a bend at once, where a chain must wait to visit it. Each round uses
    all the draws so far (Cornuet, Marin, Mira & Robert, 2012).
    """
    sources: list[Proposal] = []
    draws, values = np.zeros((0, proposal.means.shape[1])), np.zeros(0)
    for _ in range(_MOST_ROUNDS):
        sources.append(proposal.widened(_WIDER))
        new = sources[-1].draw(count, rng)
        draws, values = np.vstack([draws, new]), np.append(values, log_density(new))
        logs = values - np.logaddexp.reduce([source.log_densities(draws) for source in sources])
        weights = np.exp(logs - logs.max())
        weights = np.minimum(weights, np.sqrt(len(draws)) * weights.mean())  # Ionides (2008)
        worth = weights.sum() ** 2 / (weights**2).sum()
        if not worth > 1:
            break
        places = systematic_resample(weights, _ROWS, rng)
        proposal = improve_proposal(proposal, draws[places], worth, anchors, rng)
        if worth > _EFFICIENT * len(draws):
            break
    return proposal


def _best_mixture(
    scores: np.ndarray, effective: float, whole: Normal, rng: np.random.Generator
) -> list[tuple[float, Normal]]:
    """Add components for as long as Akaike's criterion improves."""
    dimension = scores.shape[1]
    penalty = (dimension + 1) * (dimension + 2) / 2 / effective  # per component and draw
    best, highest = [(1.0, whole)], float(_log_normal(scores, whole).mean())
    for count in range(2, _MOST_FITTED + 1):
        labels = cluster(scores, count, rng, scaled=False, quick=True)
        parts, fit = _fit_mixture(scores, np.eye(count)[labels].T, effective, whole)
        if not fit - penalty > highest:
            break
        best, highest = parts, fit
    return best


def _fit_mixture(
    scores: np.ndarray, shares: np.ndarray, effective: float, whole: Normal
) -> tuple[list[tuple[float, Normal]], float]:
    """Improve each component's `shares` of the draws by EM. Also return the mean log density."""
    # A chain repeats its draws, so a component is kept from collapsing by a few imaginary ones.
    prior = (scores.shape[1] + 2) / effective
    for _ in range(_EM_STEPS):
        parts = []
        for own in shares / len(scores):
            weight = own.sum()
            mean = (own @ scores + 1e-9 * whole.mean) / (weight + 1e-9)
            scatter = (scores - mean).T * own @ (scores - mean) + prior * whole.covariance
            parts.append((weight + prior, Normal(mean, scatter / (weight + prior))))
        total = sum(weight for weight, _ in parts)
        logs = np.array([np.log(x / total) + _log_normal(scores, part) for x, part in parts])
        densities = np.logaddexp.reduce(logs)
        shares = np.exp(logs - densities)
    return [(weight / total, part) for weight, part in parts], float(densities.mean())


def _log_normal(rows: np.ndarray, normal: Normal) -> np.ndarray:
    whitener = np.linalg.inv(np.linalg.cholesky(normal.covariance))
    squares = (((rows - normal.mean) @ whitener.T) ** 2).sum(1)
    return np.log(whitener.diagonal()).sum() - squares / 2
