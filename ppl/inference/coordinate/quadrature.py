"""Expectations under the normals of the sites that have no closed-form update.

The quadrature points are fixed for a whole run, so the objective is one deterministic function that
every update increases. Up to three coordinates can use a grid, and more use stratified draws.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl.runtime.precision import float_type
from ppl.runtime.types import AnyArray

_ENTRIES = 2**18  # that one expectation may touch, unless it then has too few points
_ENTRIES_AT_ONCE = 2**20
_RADIUS = 5.0  # of a grid, in standard deviations
_FEWEST_ON_AXIS, _MOST_ON_AXIS = 9, 65
_FEWEST_DRAWS, _MOST_DRAWS = 64, 512
_DRAWS_PER_COORDINATE = 4
_MOST_NOISE = 2**20  # numbers that are kept for one unit

_Value = TypeVar("_Value")


class Rule(NamedTuple):
    """A quadrature rule whose points have exactly the mean and covariance of a standard normal.

    `noise` has an array of shape (points, patterns, block size) for each unit. The unit's blocks
    cycle through the patterns. `at_once` points are evaluated together.
    """

    noise: tuple[np.ndarray, ...]
    weights: np.ndarray
    is_grid: bool
    at_once: int

    def average(self, function: Callable[[Sequence[AnyArray]], _Value]) -> _Value:
        """The mean of a function that takes each unit's (patterns, block size) of noise."""

        def weighted_sum(noise: Sequence[AnyArray], weights: AnyArray) -> _Value:
            values = jax.vmap(function)(noise)
            return jax.tree.map(lambda x: jnp.tensordot(weights, x, 1, precision="highest"), values)

        if len(self.weights) <= self.at_once:
            return weighted_sum(self.noise, self.weights)

        def in_chunks(x: np.ndarray) -> np.ndarray:
            padding = np.zeros((-len(x) % self.at_once, *x.shape[1:]), x.dtype)
            return np.concatenate([x, padding]).reshape(-1, self.at_once, *x.shape[1:])

        def add(total: _Value, chunk: tuple[Sequence[Array], Array]) -> tuple[_Value, None]:
            # A gradient then recomputes each chunk, and does not hold all of them in memory.
            return jax.tree.map(jnp.add, total, jax.checkpoint(weighted_sum)(*chunk)), None

        chunks = jax.tree.map(in_chunks, (self.noise, self.weights))
        shapes = jax.eval_shape(weighted_sum, *jax.tree.map(lambda x: x[0], chunks))
        return lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), chunks)[0]


def rule_for(shapes: Sequence[tuple[int, int]], entries: int) -> Rule:
    """Return a rule for terms that each read one block from each of several units.

    `shapes` gives each unit's number of blocks and their size, and `entries` the number of terms.
    """
    sizes, affordable = [size for _, size in shapes], min(_ENTRIES // entries, _MOST_DRAWS)
    dimension = sum(sizes)
    is_grid = dimension <= 2 or (dimension == 3 and affordable == _MOST_DRAWS)
    if is_grid:
        on_axis = np.clip(affordable ** (1 / dimension), _FEWEST_ON_AXIS, _MOST_ON_AXIS)
        points, weights = _grid(dimension, int(on_axis))
        noise = np.split(points[:, None], np.cumsum(sizes)[:-1], -1)
    else:
        pairs = max(affordable, _FEWEST_DRAWS, _DRAWS_PER_COORDINATE * max(sizes)) // 2
        noise, weights = _draws(shapes, pairs), np.full(2 * pairs, 0.5 / pairs)
    in_precision = functools.partial(np.asarray, dtype=float_type())
    at_once = max(_ENTRIES_AT_ONCE // entries, 1)
    return Rule(tuple(map(in_precision, noise)), in_precision(weights), is_grid, at_once)


def _grid(dimension: int, on_axis: int) -> tuple[np.ndarray, np.ndarray]:
    """The trapezoidal rule in a ball. Its error falls exponentially for a smooth integrand."""
    axes = np.meshgrid(*[np.linspace(-_RADIUS, _RADIUS, on_axis)] * dimension)
    points = np.stack(axes, -1).reshape(-1, dimension)
    points = points[np.linalg.norm(points, axis=1) < 1.05 * _RADIUS]
    weights = np.exp(-(points**2).sum(1) / 2)
    weights /= weights.sum()
    return points / np.sqrt(weights @ points**2), weights


def _draws(shapes: Sequence[tuple[int, int]], pairs: int) -> list[np.ndarray]:
    """Return antithetic Latin hypercube draws, made uncorrelated within each block."""
    from scipy.special import ndtri

    # Represent each stratum of the half normal by its mean, which accounts for the tail.
    edges = ndtri(np.linspace(0.5, 1, pairs + 1))
    levels = -np.diff(np.exp(-(edges**2) / 2)) * 2 * pairs / np.sqrt(2 * np.pi)
    rng, halves = np.random.default_rng(0), []
    for count, size in shapes:
        shape = int(np.clip(_MOST_NOISE // (2 * pairs * size), 1, count)), size, pairs
        halves.append(rng.permuted(levels + np.zeros(shape), axis=-1) * rng.choice([-1, 1], shape))
    rows = [x.shape[0] * x.shape[1] for x in halves]
    if _DRAWS_PER_COORDINATE * sum(rows) <= pairs:  # enough draws to decorrelate units too
        joint = _whitened(np.concatenate([x.reshape(-1, pairs) for x in halves]))
        parts = np.split(joint, np.cumsum(rows)[:-1])
        halves = [part.reshape(x.shape) for part, x in zip(parts, halves, strict=True)]
    halves = [np.moveaxis(_whitened(x), -1, 0) for x in halves]
    return [np.concatenate([x, -x]) for x in halves]


def _whitened(rows: np.ndarray) -> np.ndarray:
    """Return the nearest rows that have mean squares of one and mean cross-products of zero."""
    values, vectors = np.linalg.eigh(rows @ rows.mT / rows.shape[-1])
    return vectors / np.sqrt(values)[..., None, :] @ vectors.mT @ rows
