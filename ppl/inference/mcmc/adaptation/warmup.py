"""The warm-up of chains that move one flat vector. It is extended only if the posterior needs it.

Initial windows repeat until the log density stops rising, and metric windows until the metric stops
changing. If some transition nearly diverged, trial windows follow the step-size window, and shorten
the step for as long as they nearly diverge too. NUTS turns to refinement instead, as `remedies`
describes.

If the first draws still have divergences that a remedy may mend, they are counted as warm-up and
sampling begins again. If the chains mix slowly even under the final metric, each kept draw takes
several transitions.

This module only takes decisions. The arithmetic on the draws is in `window` and in the kernel's
`Adaptation`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ppl.inference.mcmc.adaptation import chees
from ppl.inference.mcmc.adaptation import window as windows
from ppl.inference.mcmc.adaptation.base import Decision
from ppl.inference.mcmc.adaptation.remedies import Remedies, is_rare
from ppl.inference.mcmc.adaptation.schedule import (
    NO_LIMIT,
    SHALLOW,
    WINDOW_ENTRIES,
    Schedule,
    Stage,
)
from ppl.inference.mcmc.adaptation.stuck_chains import find_stuck_chains
from ppl.inference.mcmc.adaptation.window import Parameters, Window
from ppl.inference.mcmc.chains import Chain
from ppl.inference.mcmc.compiled import Controls
from ppl.inference.mcmc.kernels.transition import Transitions
from ppl.numerics.metrics import LowRankMetric, stack_metrics, unstack_metrics
from ppl.runtime.types import AnyArray

# The step size's learning rate at transition t of a window is gain / √(offset + t).
_GAIN_AND_OFFSET = {"initial": (2.0, 1), "metric": (1.5, 2), "step size": (1.5, 3)}
_MOST_ADDED = {"initial": 60, "metric": 4, "trial": 4}
_MOST_ADDED_SHALLOW = 10  # After this many added initial windows, trees may grow to full depth.
_TRIAL_LENGTH, _RETUNING = 150, 30
_REFINED_TRIAL_LENGTH = 500  # It measures the thinning, for which other windows are too short.
_GOOD_FIT = 0.25  # A metric whose Fisher divergence is below this is not updated.
# Above this Fisher divergence per dimension, the step is shortened to cope with the tails.
_CURVED = 0.1
_STILL_CHANGING = np.log(1.3)  # If any scale changes by more than this factor, a window is added.
_MOST_THINNING = 3
# A chain takes a hundred transitions or so to cross a funnel. So refined chains may be thinned
# further, as long as a draw takes no more than this work.
_MOST_REFINED_THINNING, _CHEAP_DRAW = 32, 8_000_000
_LONG_MEMORY = 2  # In a funnel, correlations last longer than those of an AR(1) process.
_MOST_RETRIES, _SHORTER_FOR_RETRY = 3, np.log(0.6)


@dataclass
class Warmup(Remedies, Schedule):
    """A schedule, with what its windows have shown so far."""

    tables: list[AnyArray] = field(default_factory=list)  # the current window's transitions
    # The table and the gradients of the window before, if its draws can be used again.
    earlier: tuple[AnyArray, AnyArray | None] | None = None
    mean_log_density: np.ndarray | None = None  # of each chain in the window before
    nearly_diverged: bool = False  # in any metric window
    is_curved: bool = False  # No metric makes the posterior look Gaussian.
    pools: bool = False  # The chains agreed in the last window that estimated a metric.
    retries: int = 0  # how many times sampling was restarted
    in_real_modes: list[int] = field(default_factory=list)  # chains whose mode has real mass
    trajectory_length: float = 0.0  # the best maximum integration time of ChEES
    trajectory_steps: float = 1.0  # the maximum in use, in leapfrog steps

    def controls(self, most: int) -> Controls:
        """How to run the next part of the current window."""
        gain, offset = _GAIN_AND_OFFSET.get(self.stage, (0, 1))
        is_early = self.stage == "initial" and self.added.get("initial", 0) < _MOST_ADDED_SHALLOW
        depth_limit = SHALLOW if is_early else NO_LIMIT
        return Controls(self.next_count(most), depth_limit, gain, offset + self.done)

    def absorb(self, transitions: Transitions, chains: Sequence[Chain]) -> Transitions | None:
        """Record some transitions, and adapt the chains if they complete a window.

        If they complete a trial that has passed, return all of its transitions. Those were made
        just as sampling will make the rest, so they can be kept as draws.
        """
        if self.stage != "burn-in":
            self.tables.append(transitions.table)
        stage = self.advance(transitions.table.shape[1])
        if stage is None or stage == "burn-in":
            return None
        table, self.tables = np.concatenate(self.tables, axis=1, dtype=float), []
        log_steps, metric = np.array([chain.log_step for chain in chains]), _metrics_of(chains)
        parameters = Parameters(log_steps, metric, self.trajectory_length)
        with np.errstate(all="ignore"):
            window = Window.of(Transitions(table), metric, chains[0].sampler.kernel.uses_gradients)
            if stage in ("metric", "step size"):
                self.refine_if_frequent(int(windows.near_divergences(window)), window.size)
            if stage in ("initial", "metric"):
                self._end_metric_window(stage, window, parameters, chains)
            else:
                self._end_step_size_window(stage, window, parameters, chains)
        self.set_trajectory_steps(chains)
        # The trials of ChEES still explore longer trajectories.
        has_passed = stage == "trial" and not windows.near_divergences(window)
        is_kept = has_passed and not self.trajectory_length
        return Transitions(table.astype(transitions.table.dtype)) if is_kept else None

    def log_step_change_for_retry(self, divergences: int, transitions: int) -> float | None:
        """The change in log step size with which to restart sampling, or None for no restart."""
        # Beside the many halvings of refinement, a slightly shorter step would change nothing.
        if self.refines or not (self.is_flexible and divergences and self.retries < _MOST_RETRIES):
            return None
        if self.refine_or_shorten(divergences, transitions):
            self.extend("step size", _RETUNING, 1)
            return 0.0
        if not is_rare(divergences, transitions):
            return None  # They point to a fault of the model.
        self.retries += 1
        return _SHORTER_FOR_RETRY

    def set_trajectory_steps(self, chains: Sequence[Chain]) -> None:
        """Call this whenever the chains' step sizes have changed."""
        if length := self.trajectory_length:
            log_steps = np.array([chain.log_step for chain in chains])
            steps = chees.trajectory_steps(length, log_steps, explores=bool(self.windows))
            self.trajectory_steps = float(steps)

    def _end_metric_window(
        self, stage: Stage, window: Window, parameters: Parameters, chains: Sequence[Chain]
    ) -> None:
        means, before = np.array(window.mean_log_density), self.mean_log_density
        is_rising = np.full(len(chains), before is None or means - before > window.tolerance)
        divergence = float(windows.fisher_divergence(window, parameters.metric))
        highest = max(_GOOD_FIT, _CURVED * window.draws.shape[-1])
        self.mean_log_density = means
        self.nearly_diverged |= stage == "metric" and bool(windows.near_divergences(window))
        self.pools = bool(windows.chains_agree(window, parameters.metric))
        self.is_curved = window.gradients is not None and divergence > highest
        fits_well = self.pools and not is_rising.any() and divergence < _GOOD_FIT
        decision = Decision(stage, self.pools, fits_well, step_work=chains[0].sampler.step_work)
        self._adapt(window, parameters, chains, decision)
        is_reusable = not (fits_well or is_rising.any())
        self.earlier = (window.transitions.table, window.gradients) if is_reusable else None
        if fits_well:
            # Skip to the step-size window. After the initial stage, one metric window comes first.
            if self.is_flexible and "metric" in (stage, self.stage):
                self.windows = self.windows[-2:] if stage == "initial" else self.windows[-1:]
            return
        if self.stage == "step size":
            self.thinning = self._thinning_for(window, chains)
        # After an initial window, a chain that is merely slow to arrive would look stuck.
        if not self.pools and stage == "metric":
            self._restart_stuck_chains(window, chains, ~is_rising)
        if self.stage != stage:
            change = windows.scale_change(parameters.metric, _metrics_of(chains)).max()
            if is_rising.any() or (stage == "metric" and change > _STILL_CHANGING):
                _, length, dimension = window.draws.shape
                longer = max(length, min(int(1.5 * length), WINDOW_ENTRIES // dimension))
                self.extend(stage, length if stage == "initial" else longer, _MOST_ADDED[stage])

    def _end_step_size_window(
        self, stage: Stage, window: Window, parameters: Parameters, chains: Sequence[Chain]
    ) -> None:
        troubled, self.earlier = int(windows.near_divergences(window)), None
        if stage == "trial":
            self.thinning = max(self.thinning, self._thinning_for(window, chains))
            if self.refines:
                return
            if troubled and self.refine_or_shorten(troubled, window.size):
                self.extend("step size", _RETUNING, 1)  # Earlier trials may have shortened it.
                return
        is_curved = self.is_curved and not self.refines
        decision = Decision(stage, self.pools, keeps_metric=True, is_curved=is_curved)
        self._adapt(window, parameters, chains, decision)
        longest = max(20, WINDOW_ENTRIES // window.draws.shape[-1])
        if self.refines:
            self.extend("trial", min(_REFINED_TRIAL_LENGTH, longest), _MOST_ADDED["trial"])
        # Adaptation also tries steps that are too long, so a near-divergence before the trials only
        # calls for one.
        elif troubled or (stage == "step size" and self.nearly_diverged):
            self.extend("trial", min(_TRIAL_LENGTH, longest), _MOST_ADDED["trial"])

    def _adapt(
        self, window: Window, parameters: Parameters, chains: Sequence[Chain], decision: Decision
    ) -> None:
        """Ask the kernel's adaptation for new parameters, and give them to the chains."""
        earlier = None
        if self.earlier and decision.stage == "metric":
            earlier = Window(Transitions(self.earlier[0]), self.earlier[1])
        new = chains[0].sampler.kernel.adaptation.end_window(parameters, window, earlier, decision)
        self.trajectory_length = float(new.trajectory_length)
        metrics = unstack_metrics(new.metric)
        for chain, log_step, metric in zip(chains, new.log_step.tolist(), metrics, strict=True):
            chain.log_step = log_step
            if not np.array_equal(metric.scales, chain.metric.scales):
                chain.set_metric(metric)

    def _thinning_for(self, window: Window, chains: Sequence[Chain]) -> int:
        """The thinning that gives an effective sample size of about a third of the draws."""
        if window.gradients is None:
            return self.thinning
        if not (self.is_flexible and (self.pools or self.refines)):
            return 1
        time, most = float(windows.autocorrelation_time(window)), _MOST_THINNING
        if self.refines:
            work = chains[0].sampler.step_work * window.transitions.stat("n_steps").mean()
            most = int(np.clip(_CHEAP_DRAW // work, most, _MOST_REFINED_THINNING))
            time *= _LONG_MEMORY
        return min(max(round(time / 3), 1), most)

    def _restart_stuck_chains(
        self, window: Window, chains: Sequence[Chain], is_stationary: np.ndarray
    ) -> None:
        """Move each chain that is stuck in a negligible mode to another chain's position."""
        assert self.mean_log_density is not None
        stuck, substantial = find_stuck_chains(window, chains, is_stationary, self.in_real_modes)
        self.in_real_modes += substantial
        others = [number for number in range(len(chains)) if number not in stuck]
        for turn, number in enumerate(stuck):
            other = others[turn % len(others)]
            chains[number].move_to(chains[other])
            self.mean_log_density[number], self.earlier = self.mean_log_density[other], None
        self.note_restarts(stuck)


def _metrics_of(chains: Sequence[Chain]) -> LowRankMetric:
    return stack_metrics([chain.metric for chain in chains])
