"""Warm-up for Gibbs: windows of sweeps, after each of which the chains are adapted and compared.

The stages are those of `adaptation.schedule`. Pilot chains are extra chains that search for other
modes, and run only in the initial stage.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from ppl.inference.mcmc.adaptation.schedule import (
    NO_LIMIT,
    SHALLOW,
    SHORTEST_STAGED,
    WINDOW_ENTRIES,
    Schedule,
    Windows,
    single_window,
)
from ppl.inference.mcmc.base import Sizes
from ppl.inference.mcmc.gibbs.kernel_update import KernelUpdate
from ppl.inference.mcmc.gibbs.modes import compare_modes, pilot_count
from ppl.inference.mcmc.gibbs.relabelling import favoured, matched
from ppl.inference.mcmc.gibbs.sweeps import Rows, State, Sweeper, without_position
from ppl.inference.mcmc.gibbs.updates import Controls
from ppl.inference.mixtures.components import Draws
from ppl.numerics.metrics import LowRankMetric
from ppl.tracing.problem import Values

_WINDOWS: Windows = [("initial", 25) for _ in range(4)]
_WINDOWS += [("metric", 50), ("metric", 100), ("step size", 50)]
_ADDED_LENGTH, _MOST_ADDED = 50, 30  # of initial windows
_RANDOM_WALK_FACTOR = 5
_GAINS = {"initial": 2.0, "metric": 1.5, "step size": 1.0}
_RECORD_EVERY = 10  # if recording a sweep has a cost, only one in this many is recorded

# These lists have an entry for each `KernelUpdate`, in the order of the sweep.
_Metrics = list[dict[str, np.ndarray]]  # the fields of a `LowRankMetric`
_Samples = list[np.ndarray]  # adaptation samples, of shape (chain, sweep, ...)


@dataclass
class GibbsWarmup(Schedule):
    """A schedule, with what its windows have shown so far."""

    pilots: int = 0  # the number of pilot chains, which come last in the list of states
    metrics: list[_Metrics] = field(default_factory=list)  # of each chain
    # The current window's log densities, in parts of shape (chain, sweep), and its latest samples.
    log_densities: list[np.ndarray] = field(default_factory=list)
    samples: _Samples = field(default_factory=list)
    highest: np.ndarray | None = None  # each chain's best mean log density in a window so far
    relabelled: list[int] = field(default_factory=list)
    modes: list[Draws] = field(default_factory=list)  # a few draws of each mode with real mass

    @classmethod
    def plan(cls, sweeper: Sweeper, sizes: Sizes) -> "GibbsWarmup":
        """Plan the user's warm-up, or by default one that grows while the log density rises."""
        schedule, chains = _schedule(sizes["warmup"], sweeper), sizes["chains"]
        sweeps = chains * (sizes["draws"] * sizes["thin"] + schedule.remaining)
        pilots = pilot_count(sweeper, sweeps) if len(schedule.windows) > 1 else 0
        first = [vars(update.first_metric()) for update in _kernel_updates(sweeper).values()]
        metrics = [list(first) for _ in range(chains + pilots)]
        return cls(**vars(schedule), pilots=pilots, metrics=metrics)

    def controls(self, most: int, sweeper: Sweeper) -> np.ndarray:
        """A row of `Controls` for each of the next sweeps in the current window."""
        stage, length = self.windows[0]
        numbers = self.done + np.arange(self.next_count(most))
        every = _RECORD_EVERY if sweeper.skips_unrecorded else 1
        taper = np.minimum(1, 3 * (1 - numbers / length))
        return Controls(
            is_recorded=(length - 1 - numbers) % every == 0,
            learning_rate=_GAINS[stage] / np.sqrt(numbers + 2) * taper,
            depth_limit=SHALLOW if stage == "initial" else NO_LIMIT,
        ).as_rows()

    def absorb(
        self, parts: list[Rows], count: int, states: list[State], sweeper: Sweeper, seed: int
    ) -> None:
        """Record `count` sweeps of each chain, and adapt `states` if they complete a window."""
        self._record(parts, sweeper)
        if (stage := self.advance(count)) is None:
            return
        log_densities = np.concatenate(self.log_densities, axis=1, dtype=float)
        samples, self.log_densities, self.samples = self.samples, [], []
        if self.pilots and not (is_kept := np.isfinite(log_densities).all(1)).all():
            # A pilot can fail numerically far from the posterior, which is no fault of the model.
            self._keep(np.flatnonzero(is_kept), states)
            log_densities, samples = log_densities[is_kept], [x[is_kept] for x in samples]
        if stage != "step size":
            with np.errstate(all="ignore"):
                self._adapt_metrics(samples, states, sweeper)
        means, sds = log_densities.mean(1), log_densities[:, log_densities.shape[1] // 2 :].std(1)
        is_rising = means > (-np.inf if self.highest is None else self.highest + sds + 0.5)
        self.highest = means if self.highest is None else np.maximum(means, self.highest)
        if stage == "initial" and self.stage == "initial":
            return
        if (
            stage == "initial"
            and is_rising.any()
            and self.extend(stage, _ADDED_LENGTH, _MOST_ADDED)
        ):
            return
        # The plan that is left tells this window's random numbers from those of every other.
        spare = _MOST_ADDED - self.added.get("initial", 0) if self.is_flexible else 0
        rng = np.random.default_rng([seed, len(self.windows), spare])
        self._regroup(means, states, sweeper, stage != "metric", rng)

    def _record(self, parts: list[Rows], sweeper: Sweeper) -> None:
        self.log_densities.append(np.stack([rows.stats["lp"] for rows in parts]))
        samples = [
            np.stack([rows.adaptation_samples[number] for rows in parts])
            for number in _kernel_updates(sweeper)
        ]
        if self.samples:
            samples = [np.concatenate(x, axis=1) for x in zip(self.samples, samples, strict=True)]
        self.samples = [x[:, -max(20, WINDOW_ENTRIES // math.prod(x.shape[2:])) :] for x in samples]

    def _keep(self, numbers: np.ndarray, states: list[State]) -> None:
        """Drop the pilot chains that are not among `numbers`."""
        self.pilots -= len(states) - len(numbers)
        states[:], self.metrics = [states[n] for n in numbers], [self.metrics[n] for n in numbers]
        self.highest = None if self.highest is None else self.highest[numbers]

    def _adapt_metrics(self, samples: _Samples, states: list[State], sweeper: Sweeper) -> None:
        for position, (number, update) in enumerate(_kernel_updates(sweeper).items()):
            for state, metrics, own in zip(states, self.metrics, samples[position], strict=True):
                old = LowRankMetric(**metrics[position])
                new, tuning = update.end_window(own.astype(float), old, state.tunings[number])
                metrics[position] = vars(new)
                state.tunings[number] = {k: np.asarray(x, sweeper.dtype) for k, x in tuning.items()}

    def _regroup(
        self,
        log_densities: np.ndarray,
        states: list[State],
        sweeper: Sweeper,
        may_swap: bool,
        rng: np.random.Generator,
    ) -> None:
        """Align the chains' labels, move the chains in negligible modes, and drop the pilots."""
        chains = len(states) - self.pilots
        best = int(log_densities[:chains].argmax())  # not a pilot, as `init` may set the labels
        self._relabel(states, best, sweeper, may_swap)
        heaviest, negligible, modes = compare_modes(sweeper, states, log_densities, chains, rng)
        for chain in negligible:
            self._move(chain, states[heaviest].values, heaviest, states)
        self.note_restarts(negligible)
        self.modes = self.modes or list(map(dict, modes))
        self._keep(np.arange(chains), states)
        if modes:  # While the modes were compared, some chains may have reached a better one.
            self._relabel(states, best, sweeper, may_swap=False)

    def _relabel(self, states: list[State], best: int, sweeper: Sweeper, may_swap: bool) -> None:
        found = [favoured(sweeper, x.values) if may_swap else x.values for x in states]
        for number, values in enumerate(found):
            if (values := matched(sweeper, values, found[best])) is not states[number].values:
                self._move(number, values, best, states)
                if number < len(states) - self.pilots:
                    self.relabelled = sorted({*self.relabelled, number})

    def _move(self, chain: int, values: Values, like: int, states: list[State]) -> None:
        """Give a chain new values, with the tuning of another."""
        states[chain] = State(dict(values), list(map(without_position, states[like].tunings)))
        self.metrics[chain] = list(self.metrics[like])


def _kernel_updates(sweeper: Sweeper) -> dict[int, KernelUpdate]:
    """The updates that have a metric, by their position in the sweep."""
    return {n: x for n, x in enumerate(sweeper.updates) if isinstance(x, KernelUpdate)}


def _schedule(length: int | None, sweeper: Sweeper) -> Schedule:
    if length is None:
        has_walk = not all(x.kernel.uses_gradients for x in _kernel_updates(sweeper).values())
        factor = _RANDOM_WALK_FACTOR if has_walk else 1
        return Schedule([(stage, n * factor) for stage, n in _WINDOWS], is_flexible=True)
    if length < SHORTEST_STAGED:
        return single_window("step size", length)
    ends = np.cumsum([0, *(n for _, n in _WINDOWS)])
    lengths = np.diff(ends * length // ends[-1]).tolist()
    windows = [(stage, n) for (stage, _), n in zip(_WINDOWS, lengths, strict=True)]
    return Schedule(windows, is_flexible=False)
