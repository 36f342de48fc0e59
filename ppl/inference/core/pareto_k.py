"""The Pareto k-hat of an approximation, as diagnostics that are computed when first read."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ppl.inference.core.density import Evaluator
from ppl.results import pareto
from ppl.results.deferred import Deferred
from ppl.runtime.precision import float_type, precision
from ppl.runtime.types import AnyArray, PyTree
from ppl.tracing.problem import Problem

ParetoDiagnostics = dict[str, Deferred]
# Returns the given number of independent draws of the noise from which an approximation samples.
Noise = Callable[[np.random.Generator, int], PyTree]
# A traceable function from one such draw to log p - log q.
LogWeight = Callable[[PyTree], AnyArray]

_MOST_TERMS = 2**23  # A model with more terms is too costly to evaluate a hundred times.
_BLOCK_ENTRIES, _BLOCK_DRAWS = 2**21, 1024
_RANDOM_STREAM = 99  # a random stream that no run uses


def normals(size: int) -> Noise:
    """Noise that is a standard normal vector of this size."""
    return lambda rng, count: rng.standard_normal((count, size))


def pareto_diagnostics(
    problem: Problem, log_weight: LogWeight, noise: Noise, seed: int, *, cost: int = 0
) -> ParetoDiagnostics:
    """Return the Pareto k-hat and the misplaced mass of an approximation q, computed lazily.

    `cost` is that of one draw from q, counted in log density terms, if q is itself expensive.
    """
    dtype, terms = float_type(), cost + sum(site.size for site in problem.sites.values())

    # The diagnostics are NaN in two cases. In a distributed fit, the other processes may have
    # exited when they are read. With data read in chunks, each weight would take a full pass.
    is_unavailable = bool(problem.own_rows or problem.chunks)

    @functools.cache
    def estimates() -> tuple[float, float]:
        if terms > _MOST_TERMS or is_unavailable:
            return np.nan, np.nan
        with precision(dtype), np.errstate(all="ignore"):
            log_weights = pareto.draw_log_weights(
                log_weight_sampler(log_weight, noise, seed), terms
            )
            return pareto.pareto_k(log_weights), pareto.misplaced_mass(log_weights)

    return {
        "pareto_k": Deferred(lambda: estimates()[0]),
        "misplaced_mass": Deferred(lambda: estimates()[1]),
    }


def log_weight_sampler(
    log_weight: LogWeight, noise: Noise, seed: int
) -> Callable[[int], np.ndarray]:
    """Return a compiled function from a count to the log weights of that many new draws."""
    rng = np.random.default_rng([_RANDOM_STREAM, seed])
    example = jax.tree.map(lambda array: array[0], noise(rng, 1))
    entries = sum(map(np.size, jax.tree.leaves(example)))
    block = int(np.clip(_BLOCK_ENTRIES // (entries + 1), 1, _BLOCK_DRAWS))
    evaluate = Evaluator(lambda _, row: jnp.asarray(log_weight(row), float), (), example, block)

    def draw(count: int) -> np.ndarray:
        sizes = (min(block, count - done) for done in range(0, count, block))
        return np.concatenate([evaluate((), noise(rng, size)) for size in sizes])

    return draw
