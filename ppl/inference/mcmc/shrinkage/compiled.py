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

from ppl.inference.mcmc.shrinkage import logistic, marginal, sweeps
from ppl.inference.mcmc.shrinkage.choice import SWEEPS
from ppl.inference.mcmc.shrinkage.state import Design, State, Tuning, computed
from ppl.runtime.compilation import jit, on_this_thread
from ppl.runtime.internals import as_fused_loop
from ppl.runtime.jaxpr.fusion import for_fused_loop
from ppl.runtime.jaxpr.stand_ins import row_of, with_row
from ppl.runtime.program import stage
from ppl.structure.shrinkage.regression import Regression

# Each distribution has a stream of its own, so the draws do not depend on where calls end.
DISTRIBUTIONS = ("uniforms", "exponentials", "normals")
_MOST_NOISE = 2**18  # numbers in one call
_Noise = TypeVar("_Noise", sweeps.Noise, marginal.Noise)


class Controls(NamedTuple):
    """The settings of some transitions, which all chains share."""

    transitions: int
    first: int  # the number of the first
    period: int  # the transitions from one marginal update to the next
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
    evidence: Array  # that precision times their estimate of it, given the other coefficients
    precision: Array  # of the noise


def _noise_sizes(design: Design) -> tuple[sweeps.Noise, marginal.Noise]:
    coefficients, rows = design.shrunk_count + len(design.fixed), len(design.squares)
    shrunk, few, local = design.shrunk_count, len(design.shifts), sum(map(len, design.local_runs))
    mixing = len(design.values) * design.is_logistic
    of_sweep = local, few, 1, shrunk, few, mixing, 1, coefficients, few, mixing, 1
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

    def advance(point: sweeps.Point, given: list[Array]) -> tuple[sweeps.Point, None]:
        own = _unpacked(sizes, given[1:])
        point = sweeps.update_coefficients(design, tuning, point, own, given[0])
        if design.is_logistic:
            point = logistic.update_weights_and_globals(design, tuning, point, own, given[0], gain)
            return point, None
        log_likelihood = functools.partial(sweeps.normal_log_likelihood, design)
        return sweeps.update_globals(design, tuning, point, own, gain, log_likelihood), None

    scales = design.scales(state.global_values, state.local_values)
    start = sweeps.Point(state, scales, design.fitted(state), jnp.zeros(()))
    point = lax.scan(advance, start, [lax.iota(np.int32, len(noise[0])), *noise])[0]
    return jnp.hstack([*point.state, *_recorded(design, point)])


def _recorded(design: Design, point: sweeps.Point) -> Draw:
    state, scales, fitted, accepted = point
    shrunk, count = state.shrunk, len(design.values)
    targets, weights = design.rows(state, scales)
    terms, slopes = -weights * (targets - fitted) ** 2 / 2, weights * (targets - fitted)
    if design.is_logistic:
        logits = design.logits(state, fitted)
        probs = jax.nn.sigmoid(logits)
        terms = jnp.hstack([-jnp.logaddexp(0, (1 - 2 * design.values) * logits), terms[count:]])
        slopes = jnp.hstack([design.values - probs, slopes[count:]])
        weights = jnp.hstack([probs * (1 - probs), weights[count:]])
    priors = shrunk**2 / scales.variances + jnp.log(scales.variances / scales.multipliers**2)
    value = scales.global_term + jnp.sum(scales.local_terms - priors / 2) + jnp.sum(terms)
    latents = state.global_values, state.local_values, shrunk / scales.multipliers, fitted[count:]
    acceptance = accepted / (SWEEPS * len(design.shifts))
    information = weights @ design.squares
    gradient = jnp.sum(design.shrunk * computed(slopes), 1)
    evidence = gradient + information * shrunk
    return Draw(*latents, value, acceptance, information, evidence, jnp.mean(scales.precision))


def _transitions(
    design: Design,
    tuning: Tuning,
    state: State,
    noise: list[Array],
    controls: Array,
    is_fused: bool,
) -> tuple[State, Array]:
    """Make some transitions of one chain. Returns its state, and a `Draw` in a row for each."""
    (count, first, period, moves), gain = controls[:-1].astype(np.int32), controls[-1]
    sizes, (flat, unflatten) = _noise_sizes(design)[1], ravel_pytree(state)
    ends, run_sweeps = _widths(sizes), as_fused_loop(_sweeps) if is_fused else _sweeps
    design.scales  # noqa: B018  # This unpacks the program outside the loop.

    def advance(number: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        own = [jnp.split(row_of(x, number), [end]) for x, end in zip(noise, ends, strict=True)]
        earlier = _unpacked(sizes, [x for x, _ in own])
        state = lax.cond(
            (first + number) % period == 0,
            lambda: marginal.marginal_update(design, tuning, carry[0], earlier, moves, gain),
            lambda: carry[0],
        )
        later = [x.reshape(SWEEPS, -1) for _, x in own]
        # A fused loop cannot hold constant arrays, so the barrier prevents constant folding.
        result = run_sweeps(
            *lax.optimization_barrier((replace(design), tuning, state, later, gain))
        )
        return unflatten(result[: len(flat)]), with_row(carry[1], number, result[len(flat) :])

    rows = jnp.zeros((len(noise[0]), sum(_draw_sizes(design))))
    return lax.fori_loop(np.int32(0), count, advance, (state, rows))


def _draw_sizes(design: Design) -> list[int]:
    shrunk, local = design.shrunk_count, sum(map(len, design.local_runs))
    return [
        len(design.shifts),
        local,
        shrunk,
        len(design.fixed_precisions),
        1,
        1,
        shrunk,
        shrunk,
        1,
    ]


_COMPILED = jit(_transitions, contains_fused_loop=True, static_argnums=5)


class Sampler:
    """A regression's transitions. Each makes some sweeps, and some make a marginal update first."""

    def __init__(self, regression: Regression) -> None:
        groups = regression.global_sites, list(regression.local_sites)
        self.program = stage(regression.scales, *(np.zeros(regression.size(x)) for x in groups))
        fused = for_fused_loop(self.program)
        with on_this_thread():
            self.design = Design.of(regression, fused or self.program)
        self._is_fused = fused is not None
        of_sweep, of_marginal = _noise_sizes(self.design)
        self._widths = SWEEPS * np.array(_widths(of_sweep)) + _widths(of_marginal)
        self._capacity = int(np.clip(_MOST_NOISE // self._widths.sum(), 1, 256))

    def run(
        self, state: State, tuning: Tuning, controls: Controls, rngs: Sequence[np.random.Generator]
    ) -> tuple[State, np.ndarray]:
        """Advance a chain. Returns its state, and a row for each transition. See `split`."""
        noise, parts = [np.zeros((self._capacity, width)) for width in self._widths], []
        fillers = rngs[0].random, rngs[1].standard_exponential, rngs[2].standard_normal
        with on_this_thread():
            run = functools.partial(_COMPILED, self.design, jax.device_put(tuning))
            state = jax.device_put(state)
            for done in range(0, controls.transitions, self._capacity):
                count = min(self._capacity, controls.transitions - done)
                for fill, numbers in zip(fillers, noise, strict=True):
                    fill(out=numbers[:count])
                settings = np.array(
                    controls._replace(transitions=count, first=controls.first + done), float
                )
                state, rows = run(state, noise, settings, self._is_fused)
                parts.append(np.asarray(rows)[:count])
        return State._make(map(np.array, state)), np.concatenate(parts)

    def evaluations(self, controls: Controls) -> int:
        """How often some transitions of one chain evaluate the priors of the scales."""
        numbers = controls.first + np.arange(controls.transitions)
        updates = int(np.sum(numbers % controls.period == 0))
        of_sweeps = 1 + SWEEPS * (1 + len(self.design.shifts))
        return controls.transitions * of_sweeps + updates * (1 + controls.marginal_moves)

    def split(self, rows: np.ndarray) -> Draw:
        return Draw._make(np.split(rows, np.cumsum(_draw_sizes(self.design))[:-1], axis=-1))
