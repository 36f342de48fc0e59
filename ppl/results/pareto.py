"""Pareto k-hat, a diagnostic of how well an approximation q matches the posterior.

It measures how heavy the tail of the importance weights p(z, data) / q(z) is, for draws z from q.
Above 0.7, q misses an important part of the posterior (Yao, Vehtari, Simpson and Gelman, 2018).
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from ppl.runtime.types import AnyArray

UNRELIABLE = 0.7
_GOOD = 0.5
# Thresholds for `misplaced_mass`. A normal whose mean is off by an eighth of an sd has 0.05.
_SMALL_DISTANCE, _LARGE_DISTANCE = 0.05, 0.2
_FLAT_TAIL = (
    0.1  # If the tail's log weights span less than this, they are nearly equal and harmless.
)
_SHORTEST_TAIL = 5
_LARGEST_LOG = 700  # roughly the log of the largest float
_FEWEST_DRAWS, _FIRST_DRAWS, _MOST_DRAWS = 100, 1024, 2**19
_MOST_TERMS = 2**25  # the most terms of the log density to evaluate, summed over the draws


def pareto_k(log_weights: ArrayLike) -> float:
    """Return the shape of a generalised Pareto fit to the largest weights (Vehtari et al., 2024).

    >>> round(pareto_k(0.8 * np.random.default_rng(0).exponential(size=100_000)), 1)
    0.8
    """
    ordered = np.sort(np.asarray(log_weights, float))
    if not np.isfinite(ordered[-1]):  # NaN sorts last
        return np.inf
    weights = np.exp(ordered - ordered[-1])
    cutoff = weights[-_tail_length(len(weights)) - 1]
    if cutoff > np.exp(-_FLAT_TAIL):
        return 0.0
    # Weights that tie with the cutoff, as those of a discrete q do, do not count as the tail.
    excess = weights[weights > cutoff * (1 + 1e-6) + 1e-300] - cutoff
    if len(excess) < _SHORTEST_TAIL:  # too few to fit, so ask only whether they dominate the sum
        return np.inf if weights.sum() < 2 * len(excess) else 0.0
    return float(generalised_pareto(excess[None])[0][0])


def _tail_length(draws: int) -> int:
    return int(np.ceil(min(draws / 5, 3 * np.sqrt(draws))))


def generalised_pareto(excess: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit a generalised Pareto distribution to each row, as Zhang and Stephens (2009) do.

    Args:
        excess: The amounts by which values exceed a threshold, sorted within each row.

    Returns:
        The shape of each row, shrunk a little towards 0.5, and its scale.
    """
    count = excess.shape[1]
    size = 30 + int(np.sqrt(count))
    grid = 1 - np.sqrt(size / (np.arange(size) + 0.5))
    rates = 1 / excess[:, -1] + grid[:, None] / (3 * excess[:, int(count / 4 + 0.5) - 1])

    columns = np.ascontiguousarray(excess.T)

    def shape_at(rate: np.ndarray) -> np.ndarray:
        # One logarithm of a product is far quicker than a sum of them, but it may overflow.
        with np.errstate(all="ignore"):
            total = np.log(np.prod(1 - rate * columns, axis=0))
        overflowed = ~(np.abs(total) < _LARGEST_LOG)
        total[overflowed] = np.log1p(-rate[overflowed] * columns[:, overflowed]).sum(axis=0)
        return total / count

    shapes = np.array([shape_at(rate) for rate in rates])
    with np.errstate(all="ignore"):
        profile = np.where(shapes == 0, -np.inf, count * (np.log(-rates / shapes) - shapes - 1))
    weights_of_rates = np.exp(profile - profile.max(axis=0))
    rate = (weights_of_rates * rates).sum(axis=0) / weights_of_rates.sum(axis=0)
    shape = shape_at(rate)
    return (count * shape + 5) / (count + 10), -shape / rate


def misplaced_mass(log_weights: np.ndarray) -> float:
    """Estimate the total variation distance between q and the posterior.

    The estimate cannot include regions in which q has no draws.
    """
    with np.errstate(all="ignore"):
        weights = np.exp(log_weights - log_weights.max())
        return float(np.abs(weights / weights.mean() - 1).mean() / 2)


def draw_log_weights(draw: Callable[[int], AnyArray], terms: int) -> np.ndarray:
    """Draw log weights until k-hat is clearly above or below 0.7, or the budget is spent.

    Args:
        draw: A function that returns log p - log q at a given number of new, independent draws from
            q.
        terms: The number of terms in the model's log density, which sets the cost of a draw.
    """
    most = int(np.clip(_MOST_TERMS // max(terms, 1), _FEWEST_DRAWS, _MOST_DRAWS))
    with np.errstate(all="ignore"):
        log_weights = np.asarray(draw(min(_FIRST_DRAWS, most)))
        while True:
            k, count = pareto_k(log_weights), len(log_weights)
            error = (1 + UNRELIABLE) / np.sqrt(_tail_length(count))
            # With few draws, a slightly skewed posterior can give a high k-hat although q is close.
            # So a high value ends the search only if much of the mass is misplaced too.
            is_bad = k > UNRELIABLE + 3 * error and misplaced_mass(log_weights) > _LARGE_DISTANCE
            if is_bad or k < UNRELIABLE - 3 * error or 2 * count > most:
                return log_weights
            log_weights = np.append(log_weights, draw(count))


def interpret(diagnostics: Mapping[str, Any]) -> str:
    """Return the sentence in which a fit's summary interprets its Pareto k-hat.

    If the diagnostics include `unreliable_rows`, each row has its own k-hat, and `pareto_k` is
    their median.
    """
    k, rows = diagnostics["pareto_k"], ""
    if "unreliable_rows" in diagnostics:
        rows = f" for the median row ({diagnostics['unreliable_rows']:.0%} are above {UNRELIABLE})"
    if np.isnan(k):
        return "Pareto k-hat is not known: the model's density is too costly to evaluate often."
    has_passed = diagnostics.get("check_passed")  # the check of the means and sds, if it was made
    if k <= UNRELIABLE and has_passed is False:
        meaning = "it sees only where the approximation draws, and misses that this is far off"
    elif k <= UNRELIABLE and diagnostics.get("misplaced_mass", 0) > _LARGE_DISTANCE:
        # A q that is far too wide has bounded weights, and so a low k.
        meaning = (
            f"the tails are covered, but {diagnostics['misplaced_mass']:.0%} of the mass is "
            "misplaced, so the sds may be off. Check them with mcmc.fit"
        )
    elif k <= _GOOD:
        meaning = "good"
    elif k <= UNRELIABLE:
        meaning = "usable, but the tails are rough"
    elif diagnostics.get("misplaced_mass", 1) < _SMALL_DISTANCE:
        share = diagnostics["misplaced_mass"]
        meaning = f"the far tails are too thin, but only {share:.1%} of the mass is misplaced"
    elif has_passed:
        meaning = "each mean and sd has passed its check, but joint tails are unreliable"
    else:
        meaning = (
            "unreliable. Do not trust this approximation's sds and tails: use mcmc.fit, or "
            "svi.fit with a richer guide (MeanField < FullRank < Flow)"
        )
    return f"Pareto k-hat {k:.2f}{rows}: {meaning}."
