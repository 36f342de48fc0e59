"""Deciding whether a model is a regression that the shrinkage sampler suits."""

from typing import TYPE_CHECKING

import numpy as np

from ppl.inference.core.reuse import once
from ppl.runtime import devices, hosts
from ppl.runtime.precision import float_type
from ppl.structure.shrinkage import FEWEST_LOCALS, MOST_GLOBALS
from ppl.tracing.problem import Problem

if TYPE_CHECKING:
    from ppl.structure.shrinkage.regression import Regression

# The costs are in the units of `runtime.jaxpr.work`.
_PER_PRODUCT, _PER_LIBRARY_PRODUCT = 0.25, 0.07  # in a matrix with a vector, and with a matrix
_PER_COEFFICIENT = 50  # of its scales and their priors
_PER_FACTORISATION = 30_000
_FEWEST_SWEEPS, _MOST_SWEEPS = 6, 24
_SWEEPS_PER_UPDATE = 2  # The sweeps take about this multiple of the marginal update's work.
_GRADIENTS_PER_TRANSITION = 1000  # what NUTS would need for as many effective draws, at the least


def choose_regression(problem: Problem) -> "Regression | None":
    """The model as a shrinkage regression, if it is one and its sampler pays."""
    # The factorisations need float64, and the costs have been measured only on a CPU.
    is_elsewhere = float_type() != np.float64 or devices.is_vectorised() or hosts.count() > 1
    if is_elsewhere or not _has_suitable_sites(problem):
        return None
    from ppl.structure.shrinkage.regression import find_regression

    regression = once(problem, find_regression)
    if regression is None:
        return None
    # A sparse design, such as one of indexed effects, makes gradients cheap but not these moves.
    gradient = 2 * sum(map(np.count_nonzero, regression.rows[:2])) * _PER_PRODUCT
    gradient += 2 * _PER_COEFFICIENT * regression.size(regression.shrunk)
    sweep, update = _work(regression)
    pays = sweep_count(regression) * sweep + update < _GRADIENTS_PER_TRANSITION * gradient
    return regression if pays else None


def _has_suitable_sites(problem: Problem) -> bool:
    """A test on the sizes of the sites alone, which spares most models a trace."""
    latents = problem.latents.values()
    if problem.shielded or problem.hard_bounds or any(site.discrete for site in latents):
        return False
    largest = max((site.size for site in latents if site.is_real), default=0)
    scales = [site.size for site in latents if not site.is_real and site.size >= FEWEST_LOCALS]
    # Local scales are about as many as the largest site of coefficients.
    return any(size <= largest <= 2 * size + MOST_GLOBALS for size in scales)


def sweep_count(regression: "Regression") -> int:
    """How many sweeps follow each marginal update."""
    sweep, update = _work(regression)
    return int(np.clip(_SWEEPS_PER_UPDATE * update / sweep, _FEWEST_SWEEPS, _MOST_SWEEPS))


def _work(regression: "Regression") -> tuple[float, float]:
    """The cost of a sweep, and of a marginal update."""
    rows, columns = (
        len(regression.rows.values),
        regression.size(regression.shrunk + regression.fixed),
    )
    passes = regression.size(regression.global_sites) + 4
    sweep = passes * columns * (rows * _PER_PRODUCT + _PER_COEFFICIENT)
    update = min(rows, columns) * rows * columns * _PER_LIBRARY_PRODUCT + _PER_FACTORISATION
    return sweep, update


def describe_regression(regression: "Regression") -> tuple[str, ...]:
    """The lines for `ppl.explain` and `fit.diagnostics["rewrites"]`."""
    shrunk, local = (", ".join(x) for x in (regression.shrunk, regression.local_sites))
    return (f"{shrunk}: integrated out to update the local scales {local}, by Gibbs sampling",)
