"""What the moves of the shrinkage sampler share: the design, a chain's state, and the tuning."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl.runtime.program import Program
from ppl.runtime.types import AnyArray, PyTree
from ppl.structure.shrinkage.regression import Regression, Scales

_SMALLEST_VARIANCE = 1e-290  # Beyond this the squares of the coefficients underflow.
_BIMODALITY = 0.95
_ACCEPTANCE = 0.3  # the best rate for the two-humped proposal


class State(NamedTuple):
    """A chain. The latents are unconstrained, and the coefficients are those of `Design`."""

    global_values: Array
    local_values: Array
    shrunk: Array
    fixed: Array
    mixing: Array  # the Pólya-gamma weights of a logistic regression; otherwise empty
    sweep_log_steps: Array  # for each direction of the globals, in a sweep
    noncentred_log_steps: Array  # in the sweeps that use `Tuning.noncentred`
    marginal_log_steps: Array  # and with the coefficients integrated out


class Tuning(NamedTuple):
    """What warm-up learns. Any values give the right posterior.

    The locals are predicted from the globals, as `centres + global_values @ slopes`.
    """

    directions: AnyArray  # a row for each direction in which the globals move
    centres: AnyArray
    slopes: AnyArray
    median_slopes: AnyArray  # of each site, which are those of its small coefficients
    spreads: AnyArray  # the sd of each local about its prediction
    information: AnyArray  # the typical precision that the rows give to each shrunk coefficient
    evidence: AnyArray  # that precision times their estimate of it, given the other coefficients
    precision: AnyArray  # the typical precision of the noise

    def noncentred(self) -> "Tuning":
        """The tuning under which every coefficient keeps its ratio to its prior sd."""
        zeros = jnp.zeros_like(self.information)
        return self._replace(slopes=self.median_slopes, information=zeros, evidence=zeros)

    def moved(self, state: State, direction: Array, distance: Array) -> State:
        """Move the globals, and the locals with their predictions.

        The data fix the product of the global and the local scale of a large coefficient, and the
        prior fixes the local scale of a small one. So either would hold the globals in place.
        """
        change = distance * jax.lax.dynamic_index_in_dim(self.directions, direction, 0, False)
        return state._replace(
            global_values=state.global_values + change,
            local_values=state.local_values + combination(change, self.slopes),
        )


class Rows(NamedTuple):
    """A normal likelihood: each target is observed with the precision of its weight."""

    targets: Array
    weights: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Design:
    """A regression as weighted least squares.

    The priors of the fixed coefficients, which are not shrunk, are extra rows. Those coefficients
    are changed linearly so that their columns are orthogonal to all others. Otherwise an intercept
    would hold the coefficient of an uncentred column in place.
    """

    shrunk: Array  # the columns, with the axes (coefficient, row)
    fixed: Array
    squares: Array  # of the shrunk columns, with the axes (row, coefficient)
    shifts: Array  # the columns of the globals
    offset: Array
    values: Array
    fixed_precisions: Array
    program: Program  # `Regression.scales`
    local_runs: tuple[range, ...] = field(metadata={"static": True})  # each site's coefficients
    is_logistic: bool = field(metadata={"static": True})

    @classmethod
    def of(cls, regression: Regression, program: Program) -> "Design":
        rows, starts = regression.rows, regression.local_sites
        shear = np.linalg.lstsq(rows.fixed, rows.shrunk, rcond=1e-8)[0]
        rotation = np.linalg.eigh(rows.fixed.T @ rows.fixed)[1]
        shrunk = np.vstack([rows.shrunk - rows.fixed @ shear, -shear])
        columns = shrunk.T, np.vstack([rows.fixed @ rotation, rotation]).T, shrunk**2, rows.shifts.T
        arrays = *columns, rows.offset, rows.values, regression.fixed_precisions
        runs = tuple(range(start, start + regression.size([k])) for k, start in starts.items())
        placed = jax.device_put([*map(np.ascontiguousarray, arrays), program])
        return cls(*placed, local_runs=runs, is_logistic=regression.is_logistic)  # type: ignore[misc]

    @property
    def shrunk_count(self) -> int:
        return self.squares.shape[1]

    @functools.cached_property
    def scales(self) -> Callable[[Array, Array], Scales]:
        """Use it first outside any loop, since that unpacks the program's constants."""
        return self.program.unpacked()

    def fitted(self, state: State) -> Array:
        """The columns times the coefficients."""
        return state.shrunk @ self.shrunk + jnp.sum(state.fixed[:, None] * self.fixed, 0)

    def logits(self, state: State, fitted: Array) -> Array:
        shifts = combination(state.global_values, self.shifts)
        return self.offset + shifts + fitted[: len(self.offset)]

    def rows(self, state: State, scales: Scales) -> Rows:
        if self.is_logistic:
            values, weights = (self.values - 0.5) / state.mixing, state.mixing
        else:
            values, weights = self.values, jnp.broadcast_to(scales.precision, self.values.shape)
        targets = values - self.offset - combination(state.global_values, self.shifts)
        padding = jnp.zeros_like(self.fixed_precisions)
        return Rows(jnp.hstack([targets, padding]), jnp.hstack([weights, self.fixed_precisions]))

    def by_coefficient(self, of_locals: Array) -> Array:
        """Add up an array over the local entries of each shrunk coefficient."""
        ends, count = np.cumsum([len(run) for run in self.local_runs]), self.shrunk_count
        parts = zip(jnp.split(of_locals, ends[:-1]), self.local_runs, strict=True)
        return functools.reduce(jnp.add, [jnp.pad(x, (r.start, count - r.stop)) for x, r in parts])

    def by_local(self, of_coefficients: Array) -> Array:
        """Give each local entry the value of its coefficient."""
        return jnp.concatenate([of_coefficients[run.start : run.stop] for run in self.local_runs])


def combination(weights: Array, rows: AnyArray) -> Array:
    """`weights @ rows` for a few rows, in a form that the compiler merges with what reads it."""
    terms = (weight * row for weight, row in zip(weights, rows, strict=True))
    return sum(terms, jnp.zeros(rows.shape[1]))


def two_humped(normal: Array, uniform: Array) -> Array:
    """A symmetric step of unit variance that is seldom short (Yang & Rodríguez, 2013)."""
    hump = jnp.where(uniform < 0.5, -_BIMODALITY, _BIMODALITY)
    return hump + np.sqrt(1 - _BIMODALITY**2) * normal


def adapted(log_steps: Array, direction: Array, is_accepted: Array, gain: Array) -> Array:
    """Lengthen a direction's step after an acceptance, and shorten it after a rejection."""
    is_own = jax.lax.iota(np.int32, len(log_steps)) == direction
    return log_steps + jnp.where(is_own, gain * (is_accepted - _ACCEPTANCE), 0)


def choose(condition: Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), if_true, if_false)


def computed(arrays: PyTree) -> PyTree:
    """Compute arrays once. The compiler would otherwise repeat their work for each reader."""
    return jax.tree.map(lambda x: jax.lax.optimization_barrier(x) if x.size else x, arrays)


def is_usable(variances: Array) -> Array:
    return (variances > _SMALLEST_VARIANCE) & (variances < 1 / _SMALLEST_VARIANCE)
