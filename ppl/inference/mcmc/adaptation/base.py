"""`Adaptation`, by which a kernel tells warm-up what to adapt, and its two general kinds."""

import abc
import numbers
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np
from jax import Array

from ppl.errors import ModelError
from ppl.inference.mcmc.adaptation import window as windows
from ppl.inference.mcmc.adaptation.schedule import Schedule, Stage, plan_warmup, single_window
from ppl.inference.mcmc.adaptation.window import Parameters, Window
from ppl.inference.mcmc.kernels.transition import Info

_BURN_IN = 1000
_SHORTER_IF_CURVED, _SHORTER_AFTER_TRIAL = np.log(0.8), np.log(0.7)


class Decision(NamedTuple):
    """What the schedule has decided at the end of a window. Under `jax.jit` it is static."""

    stage: Stage
    pools: bool  # The chains agree, so they share one estimate.
    keeps_metric: bool = False  # The metric fits well already.
    is_curved: bool = False  # No metric makes the posterior look Gaussian.
    step_work: float = np.inf  # that of one step under a diagonal metric, as `work_of` counts it


class Adaptation(abc.ABC):
    """How warm-up adapts a kernel. It is part of the compiled sampler, so it must be hashable.

    It has three parts. `update` runs in the compiled loop after each transition. `end_window` is a
    pure function of NumPy or JAX arrays. `schedule` runs in Python, as does the warm-up that
    follows it, which reads only a few numbers from each window.
    """

    # If not, the kernel sees the target's own coordinates, and chooses its own step size.
    is_adaptive: bool
    # Whether a chain that has a warm-up begins at or near the mode that the search reaches from it.
    starts_near_mode: bool = True
    target_accept: float | None = None
    trajectory_length: float = 0.0  # the first value of `Parameters.trajectory_length`

    @abc.abstractmethod
    def schedule(self, length: int | None, dimension: int, uses_gradients: bool) -> Schedule:
        """Plan a warm-up of `length` transitions, or by default of as many as are needed."""

    def update(self, log_step: Array, info: Info, learning_rate: Array) -> Array:
        """Return the log step size after a transition. After warm-up, `learning_rate` is 0."""
        return log_step

    def end_window(
        self, parameters: Parameters, window: Window, earlier: Window | None, decision: Decision
    ) -> Parameters:
        """Return the parameters for the next window.

        Args:
            parameters: Those with which `window` ended.
            window: The window that has just ended.
            earlier: The window before it, if its draws are also from the posterior.
            decision: The stage, and what the schedule has concluded from the window's summaries.
        """
        return parameters


@dataclass(frozen=True)
class WindowAdaptation(Adaptation):
    """The default warm-up, which whitens the posterior and tunes the step size.

    Args:
        target_accept: The mean of `Info.acceptance` for which `Tuning.step_size` is tuned. If it is
            None, the step size is not tuned.

    Raises:
        ModelError: If `target_accept` is not between 0 and 1.

    >>> WindowAdaptation(0.574)
    WindowAdaptation(target_accept=0.574)
    """

    target_accept: float | None = None

    is_adaptive = True

    def __post_init__(self) -> None:
        given = self.target_accept
        if given is not None and not (isinstance(given, numbers.Real) and 0 < float(given) < 1):
            raise ModelError(
                "A kernel's target_accept must be between 0 and 1, or None to leave the step size "
                f"untuned, but is {given!r:.60}."
            )

    def schedule(self, length: int | None, dimension: int, uses_gradients: bool) -> Schedule:
        return plan_warmup(length, dimension, uses_gradients)

    def update(self, log_step: Array, info: Info, learning_rate: Array) -> Array:
        """One step of stochastic approximation (Robbins & Monro, 1951)."""
        if self.target_accept is None:
            return log_step
        return log_step + learning_rate * (info.acceptance - float(self.target_accept))

    def end_window(
        self, parameters: Parameters, window: Window, earlier: Window | None, decision: Decision
    ) -> Parameters:
        log_step, old = parameters.log_step, parameters.metric
        if decision.stage == "step size":
            average = windows.average_log_step(window, decision.pools)
            return parameters._replace(log_step=average + _SHORTER_IF_CURVED * decision.is_curved)
        if decision.stage == "trial":
            change = _SHORTER_AFTER_TRIAL * (windows.near_divergences(window) > 0)
            return parameters._replace(log_step=log_step + change)
        if decision.keeps_metric:
            return parameters
        recent = window if earlier is None else windows.joined(earlier, window)
        new = windows.updated_metrics(recent, old, decision.pools, decision.step_work)
        log_step = windows.log_step_for_new_metric(log_step, old, new)
        return parameters._replace(log_step=log_step, metric=new)


@dataclass(frozen=True)
class NoAdaptation(Adaptation):
    """A warm-up that only discards transitions, by default 1,000.

    The kernel's position is not whitened, and the kernel must choose its own step size. The chains
    do not jump between modes.

    Args:
        starts_near_mode: Whether a chain starts from a draw of the normal approximation at the
            mode that the search reaches. Otherwise it keeps its random start.

    >>> NoAdaptation()
    NoAdaptation(starts_near_mode=True)
    """

    _: KW_ONLY
    starts_near_mode: bool = True

    is_adaptive = False

    def schedule(self, length: int | None, dimension: int, uses_gradients: bool) -> Schedule:
        return single_window("burn-in", _BURN_IN if length is None else length)
