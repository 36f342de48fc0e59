"""The compiled transitions of the shrinkage sampler, and the random numbers that they take."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from ppl.inference.mcmc.shrinkage import marginal, sweeps
from ppl.inference.mcmc.shrinkage.state import Design, State, Tuning
from ppl.runtime.compilation import jit, on_this_thread
from ppl.runtime.internals import as_fused_loop
from ppl.runtime.jaxpr.fusion import for_fused_loop
from ppl.runtime.jaxpr.stand_ins import row_of, with_row
from ppl.runtime.program import stage
from ppl.structure.shrinkage.regression import Regression

# Each distribution has a stream of its own, so the draws do not depend on where calls end.
DISTRIBUTIONS = ("uniforms", "exponentials", "normals")
_MOST_NOISE = 2**17  # numbers in one call
_Noise = TypeVar("_Noise", sweeps.Noise, marginal.Noise)


class Controls(NamedTuple):
    """The settings of some transitions, which all chains share."""

    transitions: int
    marginal_moves: int  # how many directions of the globals move with no coefficients
    gain: float  # the rate at which steps adapt


class Draw(NamedTuple):
    """What is recorded of a transition. The latents are the model's own, unconstrained."""

    global_values: Array
    local_values: Array
    shrunk: Array
    fixed: Array  # less their prior means
    log_density: Array
    acceptance: Array  # the share of the globals' steps in the sweeps
    information: Array  # the precision that the rows give to each shrunk coefficient


def _noise_sizes(design: Design) -> tuple[sweeps.Noise, marginal.Noise]:
    coefficients, rows = design.columns.shape
    shrunk, few, local = design.shrunk_count, len(design.shifts), sum(map(len, design.local_runs))
    mixing = len(design.values) * design.is_logistic
    of_sweep = local, local, few, shrunk, shrunk, few, mixing, coefficients, few, mixing
    of_marginal = few, few, few, coefficients, rows * marginal.is_wide(design)
    return sweeps.Noise._make(of_sweep), marginal.Noise._make(of_marginal)


def _widths(sizes: _Noise) -> list[int]:
    """How many numbers of each distribution some moves take."""
    pairs = sizes._asdict().items()
    return [sum(size for name, size in pairs if name.endswith(kind)) for kind in DISTRIBUTIONS]


def _unpacked(sizes: _Noise, numbers: Sequence[Array]) -> _Noise:
    """Divide up the numbers of each distribution. The fields are in the order of those."""
    parts = []
    for kind, own in zip(DISTRIBUTIONS, numbers, strict=True):
        lengths = [size for name, size in sizes._asdict().items() if name.endswith(kind)]
        parts += jnp.split(own, np.cumsum(lengths[:-1], dtype=int))
    return type(sizes)._make(parts)


def _sweeps(design: Design, tuning: Tuning, state: State, noise: list[Array], gain: Array) -> Array:
    """Make a sweep for each row of the noise. Returns the state and its `Draw`, in one vector."""
    sizes = _noise_sizes(design)[0]

    def advance(point: sweeps.Point, numbers: list[Array]) -> tuple[sweeps.Point, None]:
        return sweeps.sweep(design, tuning, point, _unpacked(sizes, numbers), gain), None

    scales = design.scales(state.global_values, state.local_values)
    start = sweeps.Point(state, scales, state.coefficients @ design.columns, jnp.zeros(()))
    point = lax.scan(advance, start, noise)[0]
    return jnp.hstack([*point.state, *_recorded(design, point, len(noise[0]))])


def _recorded(design: Design, point: sweeps.Point, sweep_count: int) -> Draw:
    state, scales, fitted, accepted = point
    shrunk, count = state.coefficients[: design.shrunk_count], len(design.values)
    targets, weights = design.rows(state, scales)
    terms = -weights * (targets - fitted) ** 2 / 2
    if design.is_logistic:
        logits = (design.values - 0.5) / state.mixing - (targets - fitted)[:count]
        terms = jnp.hstack([-jnp.logaddexp(0, (1 - 2 * design.values) * logits), terms[count:]])
    priors = shrunk**2 / scales.variances + jnp.log(scales.variances / scales.multipliers**2)
    value = scales.global_term + jnp.sum(scales.local_terms - priors / 2) + jnp.sum(terms)
    latents = state.global_values, state.local_values, shrunk / scales.multipliers, fitted[count:]
    acceptance = accepted / (sweep_count * len(design.shifts))
    return Draw(*latents, value, acceptance, weights @ design.squares)


def _transitions(
    design: Design,
    tuning: Tuning,
    state: State,
    noise: list[Array],
    controls: Array,
    sweep_count: int,
    is_fused: bool,
) -> tuple[State, Array]:
    """Make some transitions of one chain. Returns its state, and a `Draw` in a row for each."""
    count, moves, gain = controls[0].astype(np.int32), controls[1].astype(np.int32), controls[2]
    sizes, (flat, unflatten) = _noise_sizes(design)[1], ravel_pytree(state)
    ends, run_sweeps = _widths(sizes), as_fused_loop(_sweeps) if is_fused else _sweeps
    design.scales  # noqa: B018  # This unpacks the program outside the loop.

    def advance(number: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        own = [jnp.split(row_of(x, number), [end]) for x, end in zip(noise, ends, strict=True)]
        first = _unpacked(sizes, [x for x, _ in own])
        state = marginal.marginal_update(design, tuning, carry[0], first, moves, gain)
        later = [x.reshape(sweep_count, -1) for _, x in own]
        # A fused loop cannot hold constant arrays, so the barrier prevents constant folding.
        result = run_sweeps(
            *lax.optimization_barrier((replace(design), tuning, state, later, gain))
        )
        return unflatten(result[: len(flat)]), with_row(carry[1], number, result[len(flat) :])

    rows = jnp.zeros((len(noise[0]), sum(_draw_sizes(design))))
    return lax.fori_loop(np.int32(0), count, advance, (state, rows))


def _draw_sizes(design: Design) -> list[int]:
    shrunk, local = design.shrunk_count, sum(map(len, design.local_runs))
    return [len(design.shifts), local, shrunk, len(design.fixed_precisions), 1, 1, shrunk]


_COMPILED = jit(_transitions, contains_fused_loop=True, static_argnums=(5, 6))


class Sampler:
    """Transitions of one marginal update and then `sweep_count` sweeps, for one regression."""

    def __init__(self, regression: Regression, sweep_count: int) -> None:
        groups = regression.global_sites, list(regression.local_sites)
        self.program = stage(regression.scales, *(np.zeros(regression.size(x)) for x in groups))
        fused = for_fused_loop(self.program)
        self.design = Design.of(regression, fused or self.program)
        self.sweep_count, self._is_fused = sweep_count, fused is not None
        of_sweep, of_marginal = map(_widths, _noise_sizes(self.design))
        self._widths = sweep_count * np.array(of_sweep) + of_marginal
        self._capacity = int(np.clip(_MOST_NOISE // self._widths.sum(), 1, 256))
        with on_this_thread():
            self._placed = jax.device_put(self.design)

    def run(
        self, state: State, tuning: Tuning, controls: Controls, rngs: Sequence[np.random.Generator]
    ) -> tuple[State, np.ndarray]:
        """Advance a chain. Returns its state, and a row for each transition. See `split`."""
        noise, parts = [np.zeros((self._capacity, width)) for width in self._widths], []
        fillers = rngs[0].random, rngs[1].standard_exponential, rngs[2].standard_normal
        with on_this_thread():
            run = functools.partial(_COMPILED, self._placed, jax.device_put(tuning))
            state = jax.device_put(state)
            for done in range(0, controls.transitions, self._capacity):
                count = min(self._capacity, controls.transitions - done)
                for fill, numbers in zip(fillers, noise, strict=True):
                    fill(out=numbers[:count])
                settings = np.array(controls._replace(transitions=count), float)
                state, rows = run(state, noise, settings, self.sweep_count, self._is_fused)
                parts.append(np.asarray(rows)[:count])
        return State._make(map(np.array, state)), np.concatenate(parts)

    def evaluations(self, controls: Controls) -> int:
        """How often some transitions of one chain evaluate the priors of the scales."""
        of_sweep = 2 + len(self.design.shifts)
        return controls.transitions * (2 + controls.marginal_moves + self.sweep_count * of_sweep)

    def split(self, rows: np.ndarray) -> Draw:
        return Draw._make(np.split(rows, np.cumsum(_draw_sizes(self.design))[:-1], axis=-1))
