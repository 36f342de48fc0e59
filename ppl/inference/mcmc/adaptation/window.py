"""The mathematics of warm-up: what a window of transitions says about the chains' parameters.

These are pure functions of NumPy or JAX arrays whose leading axis is the chain. On a CPU they are
called with NumPy, which compiles nothing. Each can also be jitted, with its `bool` arguments
static, so that the draws need not leave an accelerator.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from ppl.inference.mcmc.kernels.transition import Transitions
from ppl.numerics import metric_estimation
from ppl.numerics.backend import namespace
from ppl.numerics.control_flow import cond
from ppl.numerics.metrics import LowRankMetric, stack_metrics, unstack_metrics
from ppl.runtime.types import AnyArray, PyTree

# Energy errors this large are much commoner than divergences, so a short trial run shows them.
_NEAR_DIVERGENCE = 50.0


class Parameters(NamedTuple):
    """What warm-up adapts. The step size and the metric have a leading axis for the chain."""

    log_step: AnyArray
    metric: LowRankMetric
    trajectory_length: AnyArray | float = 0.0  # the maximum integration time of ChEES


class Window(NamedTuple):
    """The transitions of a finished window, with the gradients in the target's own coordinates."""

    transitions: Transitions
    gradients: AnyArray | None  # None if the kernel computes none

    @classmethod
    def of(cls, transitions: Transitions, metric: LowRankMetric, uses_gradients: bool) -> "Window":
        """The window of some transitions that the chains made under `metric`."""
        if not uses_gradients:
            return cls(transitions, None)
        whitened = transitions.whitened_gradients
        return cls(transitions, map_chains(LowRankMetric.unwhiten_gradients, metric, whitened))

    @property
    def draws(self) -> AnyArray:
        """The positions, of shape (chain, draw, dimension)."""
        return self.transitions.positions

    @property
    def size(self) -> int:
        """The number of transitions of all the chains."""
        return self.draws.shape[0] * self.draws.shape[1]

    @property
    def mean_log_density(self) -> AnyArray:
        """The mean for each chain."""
        return self.transitions.stat("lp").mean(1)

    @property
    def tolerance(self) -> float:
        """How much the mean log densities of short runs on one posterior can differ by chance."""
        return 3 + 2 * self.draws.shape[-1] ** 0.5


def map_chains(function: Callable[..., PyTree], metric: LowRankMetric, *arrays: AnyArray) -> PyTree:
    """Apply a function to each chain's metric and rows, and stack the results."""
    if namespace(metric, arrays) is not np:
        return jax.vmap(function)(metric, *arrays)
    results = [function(*own) for own in zip(unstack_metrics(metric), *arrays, strict=True)]
    return stack_metrics(results) if isinstance(results[0], LowRankMetric) else np.stack(results)


def chains_agree(window: Window, metric: LowRankMetric) -> AnyArray:
    """Whether the chains agree in log density and location, so that their draws can be pooled."""
    xp, draws = namespace(window), window.draws
    # The range of many chains is wider by chance alone.
    allowance = max(1.0, np.sqrt(np.log(len(draws)) / np.log(4)))
    differ_in_density = xp.ptp(window.mean_log_density) > (window.tolerance + 2) * allowance
    within = xp.maximum(draws.std(1).mean(0), metric.scales[0])
    return ~differ_in_density & (draws.mean(1).std(0) < 4 * within).all()


def fisher_divergence(window: Window, metric: LowRankMetric) -> AnyArray:
    """The Fisher divergence of the chains' common metric, or infinity if it cannot be estimated."""
    xp, (chains, count, dimension) = namespace(window), window.draws.shape
    draws, gradients, unknown = window.draws, window.gradients, xp.full((), np.inf)
    if gradients is None or chains * count < 10:
        return unknown

    def estimate() -> AnyArray:
        pooled = draws.reshape(-1, dimension), gradients.reshape(-1, dimension)
        return metric_estimation.fisher_divergence(_first(metric), *pooled)

    is_common = (metric.scales == metric.scales[0]).all()
    has_moved = window.transitions.stat("acceptance_rate").mean() > 0.5
    return cond(is_common & has_moved, estimate, lambda: unknown)


def autocorrelation_time(window: Window) -> AnyArray:
    """The autocorrelation time of the slowest coordinate, treated as an AR(1) process."""
    xp = namespace(window)
    squared_jumps = (xp.diff(window.draws, axis=1) ** 2).mean((0, 1))
    return xp.nan_to_num(4 * window.draws.var((0, 1)) / squared_jumps - 1, posinf=0).max()


def near_divergences(window: Window) -> AnyArray:
    """How many transitions had a very large energy error."""
    return (~(window.transitions.stat("max_energy_error") < _NEAR_DIVERGENCE)).sum()


def joined(earlier: Window, later: Window) -> Window:
    """Two successive windows as one. Its whitened gradients mix two metrics, so do not use them."""
    xp = namespace(earlier, later)
    return jax.tree.map(lambda *parts: xp.concatenate(parts, axis=1), earlier, later)


def updated_metrics(
    window: Window, metric: LowRankMetric, pools: bool, step_work: float
) -> LowRankMetric:
    """A new metric for each chain: from its own draws, or if `pools` from those of all chains."""
    xp, draws, gradients = namespace(window), window.draws, window.gradients
    if pools:
        shared = metric_estimation.updated_metric(_first(metric), draws, gradients, step_work)
        return jax.tree.map(lambda x: xp.broadcast_to(x, (len(draws), *x.shape)), shared)

    def alone(own: LowRankMetric, x: AnyArray, g: AnyArray | None = None) -> LowRankMetric:
        own_gradients = None if g is None else g[None]
        return metric_estimation.updated_metric(own, x[None], own_gradients, step_work)

    return map_chains(alone, metric, draws, *(() if gradients is None else (gradients,)))


def scale_change(old: LowRankMetric, new: LowRankMetric) -> AnyArray:
    """The largest change in the log of any scale. For stacked metrics, that of each chain."""
    xp = namespace(old, new)
    return xp.abs(xp.log(new.scales / old.scales)).max(-1)


def log_step_for_new_metric(log_step: AnyArray, old: LowRankMetric, new: LowRankMetric) -> AnyArray:
    """Bring a step size back to the usual range, as a poor metric may have forced a tiny one."""
    xp, change = namespace(log_step, old, new), scale_change(old, new)
    lowest = xp.minimum(np.log(0.1), log_step + change)
    return xp.where(change > 0, xp.clip(log_step, lowest, np.log(3)), log_step)


def average_log_step(window: Window, pools: bool) -> AnyArray:
    """Each chain's mean log step size late in a window, or if `pools` the mean of those."""
    log_steps = window.transitions.stat("log_step")
    means = log_steps[:, log_steps.shape[1] // 3 :].mean(1)
    return namespace(window).full(len(means), means.mean()) if pools else means


def _first(metric: LowRankMetric) -> LowRankMetric:
    return jax.tree.map(lambda x: x[0], metric)
