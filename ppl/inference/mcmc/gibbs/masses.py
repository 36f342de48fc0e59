"""Bounds on the posterior mass of the mode that a chain is in, from its draws.

The log mass is the mean log density plus the entropy. The entropy is at most that of a normal with
the draws' covariance, plus the marginal entropies of the discrete elements, which gives an upper
bound. Importance sampling from that same distribution gives a lower bound, since by Markov's
inequality its estimate is seldom much too high. The log density alone bounds nothing.
"""

import math
from typing import NamedTuple

import numpy as np

from ppl.inference.mcmc.gibbs.sweeps import State, Sweeper
from ppl.inference.mcmc.gibbs.updates import Controls
from ppl.inference.mixtures.components import Draws
from ppl.runtime.program import Program, stage
from ppl.tracing.problem import Values
from ppl.tracing.unconstrained import Space

_PROPOSALS = 32
_DRAWS_PER_CORRELATED = 5  # a full covariance is estimated given this many draws per dimension


class ShortRun(NamedTuple):
    """A short run: its draws of the latents that are not summed out, and their log densities."""

    draws: Draws
    log_densities: np.ndarray
    end: State


class Bounds(NamedTuple):
    """Bounds on a log mass."""

    lower: float
    upper: float


def short_run(sweeper: Sweeper, state: State, sweeps: int, rng: np.random.Generator) -> ShortRun:
    """Run a copy of a chain."""
    parts, log_densities = [], []
    for done in range(0, sweeps, sweeper.capacity):
        state, rows = sweeper.run(state, rng, [Controls()] * min(sweeper.capacity, sweeps - done))
        parts.append({name: rows.sites[name] for name in sweeper.not_summed_out})
        log_densities.append(rows.stats["lp"])
    draws = {name: np.concatenate([x[name] for x in parts]) for name in sweeper.not_summed_out}
    return ShortRun(draws, np.concatenate(log_densities, dtype=float), state)


class MassEstimator:
    """Computes bounds on the masses of one model's modes."""

    def __init__(self, sweeper: Sweeper) -> None:
        problem, example = sweeper.joint.problem, sweeper.joint.example
        self._sweeper = sweeper
        self._discrete = [name for name, site in problem.latents.items() if site.discrete]
        space = Space(problem, problem.latents.keys() - set(self._discrete))
        self._shapes, self.dimension = space.shapes, space.dimension

        def coordinates(values: Values) -> Values:
            own = {name: values[name] for name in space.shapes}
            return space.inverted(np.zeros(space.dimension), own, self._states(values))

        def values_at(x: np.ndarray, states: Values) -> tuple[Values, float]:
            run = space.trace(x, states)
            return {name: run[name].value for name in space.shapes}, space.log_jacobian(run)

        self._coordinates: Program = stage(coordinates, example)
        self._values_at: Program = stage(values_at, np.zeros(self.dimension), self._states(example))

    def _states(self, values: Values) -> Values:
        return {name: values[name] for name in self._discrete}

    def bounds(self, run: ShortRun, rng: np.random.Generator) -> Bounds:
        """Bound the log mass. The bounds are infinite if, say, draws touch a support's edge."""
        points, jacobians = self._unconstrained(run)
        log_densities = run.log_densities + jacobians
        if not (
            np.isfinite(points).all() and np.isfinite(log_densities).all() and points.std(0).all()
        ):
            return Bounds(-np.inf, np.inf)
        root = _covariance_root(points)
        volume = np.log(root if root.ndim == 1 else root.diagonal()).sum()
        volume += self.dimension * math.log(2 * math.pi) / 2
        tables = {k: x.reshape(len(x), -1) for k, x in run.draws.items() if k in self._discrete}
        entropy = volume + self.dimension / 2 + sum(map(_entropy, tables.values()))
        weights = []
        for normals in rng.standard_normal((_PROPOSALS, self.dimension)):
            x = points.mean(0) + (root * normals if root.ndim == 1 else root @ normals)
            states, log_proposal = dict(self._states(run.end.values)), 0.0
            for name, table in tables.items():
                drawn = table[
                    rng.integers(len(table), size=table.shape[1]), np.arange(table.shape[1])
                ]
                states[name] = drawn.reshape(states[name].shape)
                log_proposal += np.log((table == drawn).mean(0)).sum()
            weights.append(
                self._log_density(x, states) - log_proposal + normals @ normals / 2 + volume
            )
        lower = np.logaddexp.reduce(weights) - math.log(_PROPOSALS)
        upper = log_densities.mean() + log_densities.std() + entropy
        return Bounds(float(min(lower, upper)), float(max(lower, upper)))

    def _unconstrained(self, run: ShortRun) -> tuple[np.ndarray, np.ndarray]:
        """The draws' coordinates, and the log Jacobians there."""
        points, jacobians = [], []
        for row in range(len(run.log_densities)):
            values = {**run.end.values, **{name: x[row] for name, x in run.draws.items()}}
            found = self._coordinates.on_host(values)
            points.append(np.concatenate([[], *(found[name].ravel() for name in self._shapes)]))
            jacobians.append(self._values_at.on_host(points[-1], self._states(values))[1])
        return np.array(points), np.array(jacobians)

    def _log_density(self, x: np.ndarray, states: Values) -> float:
        values, jacobian = self._values_at.on_host(x, states)
        log_density = self._sweeper.log_density(values | states) + float(jacobian)
        return log_density if np.isfinite(log_density) else -np.inf


def _covariance_root(points: np.ndarray) -> np.ndarray:
    """A Cholesky factor of the covariance, or just the sds if the points are too few for one."""
    count, dimension = points.shape
    if not 1 < dimension <= count / _DRAWS_PER_CORRELATED:
        return points.std(0, ddof=1)
    covariance = np.cov(points.T)
    return np.linalg.cholesky(covariance + np.diag(covariance.diagonal()) * dimension / count / 10)


def _entropy(table: np.ndarray) -> float:
    """The sum of the columns' entropies, with the bias correction of Miller (1955)."""
    ordered = np.sort(table, 0).T
    begins = np.ones(ordered.shape, bool)
    begins[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    frequencies = np.diff(np.flatnonzero(begins), append=begins.size) / len(table)
    return -float(frequencies @ np.log(frequencies)) + (len(frequencies) - len(ordered)) / (
        2 * len(table)
    )
