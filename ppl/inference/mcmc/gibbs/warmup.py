"""Warm-up for Gibbs: windows of sweeps, after each of which the chains are tuned and compared.

The stages are those of `mcmc.warmup`. Scouts are extra chains that search for other modes.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ppl.inference.mcmc.gibbs.modes import compare_modes, scout_count
from ppl.inference.mcmc.gibbs.relabelling import favoured, matched
from ppl.inference.mcmc.gibbs.sweeps import Rows, State, Sweeper, without_position
from ppl.inference.mcmc.gibbs.tuned import Tuned
from ppl.inference.mcmc.gibbs.updates import Controls
from ppl.numerics.metrics import LowRankMetric
from ppl.tracing.problem import Values

_WINDOWS = [*[("settle", 25)] * 4, ("learn", 50), ("learn", 100), ("tune", 50)]
_SHORTEST_PLAN = 60
_MOST_EXTRA_SETTLING = 30
_RANDOM_WALK_FACTOR = 5
_SHALLOW = 6
_GAINS = {"settle": 2.0, "learn": 1.5, "tune": 1.0}
_LESSON_ENTRIES = 2**20  # the most numbers kept to estimate a metric, for each chain and update
_RECORD_EVERY = 10  # if recording a sweep has a cost, only one in this many is recorded


@dataclass
class Warmup:
    """The plan and its progress. `vars(warmup)` holds only arrays, numbers and lists of them."""

    windows: list[Any]  # the remaining windows, each as [stage, length]
    extensions: int  # how many windows may still be added
    metrics: list[Any]  # for each chain and update, the fields of a `LowRankMetric` or None
    done: int = 0  # sweeps in the current window
    levels: list[Any] = field(default_factory=list)  # their log densities, (chain, sweep)
    # each update's samples from them, to estimate a metric
    lessons: list[Any] = field(default_factory=list)
    highest: Any = None  # each chain's best mean log density in a window so far
    restarted: list[int] = field(default_factory=list)
    relabelled: list[int] = field(default_factory=list)
    scouts: int = 0  # the number of scouts, which come last in the list of states
    rivals: list[Any] = field(default_factory=list)  # a few draws of each mode with real mass

    @classmethod
    def plan(cls, length: int | None, sweeper: Sweeper, chains: int, sweeps: int) -> "Warmup":
        """Plan `length` sweeps, or by default a warm-up that grows while the log density rises.

        `sweeps` is the number that each of the `chains` makes after warm-up.
        """
        windows = _windows(length, sweeper)
        in_all = chains * (sweeps + sum(count for _, count in windows))
        scouts = scout_count(sweeper, in_all) if len(windows) > 1 else 0
        first = [vars(x.first_metric()) if isinstance(x, Tuned) else None for x in sweeper.updates]
        metrics = [list(first) for _ in range(chains + scouts)]
        return cls(windows, _MOST_EXTRA_SETTLING if length is None else 0, metrics, scouts=scouts)

    @property
    def remaining(self) -> int:
        return sum(length for _, length in self.windows) - self.done

    def controls(self, most: int, sweeper: Sweeper) -> np.ndarray:
        """A row of `Controls` for each of the next sweeps in the current window."""
        stage, length = self.windows[0]
        numbers = np.arange(self.done, min(self.done + most, length))
        every = _RECORD_EVERY if sweeper.is_lazy else 1
        controls = Controls(
            is_recorded=(length - 1 - numbers) % every == 0,
            rate=_GAINS[stage] / np.sqrt(numbers + 2) * np.minimum(1, 3 * (1 - numbers / length)),
        )
        controls = controls._replace(depth_limit=_SHALLOW) if stage == "settle" else controls
        return np.column_stack(np.broadcast_arrays(*controls))

    def absorb(
        self, parts: list[Rows], count: int, states: list[State], sweeper: Sweeper, seed: int
    ) -> None:
        """Record `count` sweeps of each chain, and adapt `states` if they complete a window."""
        stage, length = self.windows[0]
        self.done += count
        self.levels.append(np.stack([rows.stats["lp"] for rows in parts]))
        lessons = [_stacked([x.lessons[i] for x in parts]) for i in range(len(sweeper.updates))]
        self.lessons = list(map(_latest, self.lessons or [None] * len(lessons), lessons))
        if self.done < length:
            return
        levels, lessons = np.concatenate(self.levels, axis=1, dtype=float), self.lessons
        self.windows, self.levels, self.lessons, self.done = self.windows[1:], [], [], 0
        if self.scouts and not (is_kept := np.isfinite(levels).all(1)).all():
            # A scout can fail numerically far from the posterior, which is no fault of the model.
            self._keep(np.flatnonzero(is_kept), states)
            levels, lessons = levels[is_kept], [x if x is None else x[is_kept] for x in lessons]
        if stage != "tune":
            with np.errstate(all="ignore"):
                self._learn_metrics(lessons, states, sweeper)
        means, spread = levels.mean(1), levels[:, levels.shape[1] // 2 :].std(1)
        climbing = means > (-np.inf if self.highest is None else self.highest + spread + 0.5)
        self.highest = means if self.highest is None else np.maximum(means, self.highest)
        if stage == "settle" and self.windows[0][0] == "settle":
            return
        if stage == "settle" and climbing.any() and self.extensions:
            self.windows, self.extensions = [["settle", 50], *self.windows], self.extensions - 1
            return
        rng = np.random.default_rng([seed, len(self.windows), self.extensions])
        self._regroup(means, states, sweeper, stage != "learn", rng)

    def _keep(self, numbers: np.ndarray, states: list[State]) -> None:
        """Drop the scouts that are not among `numbers`."""
        self.scouts -= len(states) - len(numbers)
        states[:], self.metrics = ([x[n] for n in numbers] for x in (states, self.metrics))
        self.highest = None if self.highest is None else self.highest[numbers]

    def _learn_metrics(self, lessons: list[Any], states: list[State], sweeper: Sweeper) -> None:
        for number, update in enumerate(sweeper.updates):
            for chain, state in enumerate(states if isinstance(update, Tuned) else ()):
                old = LowRankMetric(**self.metrics[chain][number])
                new = update.learn(lessons[number][chain].astype(float), old)  # type: ignore[attr-defined]
                # A poor metric may have forced a tiny step size, which the new one does not need.
                tuning, change = state.tunings[number], np.abs(np.log(new.scales / old.scales))
                floor = min(np.log(0.1), tuning["log_step"] + change.max())
                tuning["log_step"] = np.asarray(
                    np.clip(tuning["log_step"], floor, np.log(3)), sweeper.dtype
                )
                tuning["metric"] = new.packed().astype(sweeper.dtype)
                self.metrics[chain][number] = vars(new)

    def _regroup(
        self,
        levels: np.ndarray,
        states: list[State],
        sweeper: Sweeper,
        may_swap: bool,
        rng: np.random.Generator,
    ) -> None:
        """Align the chains' labels, move the chains in negligible modes, and drop the scouts."""
        chains = len(states) - self.scouts
        best = int(levels[:chains].argmax())  # not a scout, as `init` may have chosen the labels
        self._relabel(states, best, sweeper, may_swap)
        heaviest, negligible, rivals = compare_modes(sweeper, states, levels, chains, rng)
        for chain in negligible:
            self._move(chain, states[heaviest].values, heaviest, states)
        self.restarted = sorted({*self.restarted, *negligible})
        self.rivals = self.rivals or list(map(dict, rivals))
        self._keep(np.arange(chains), states)
        if rivals:  # While the modes were compared, some chains may have reached a better one.
            self._relabel(states, best, sweeper, may_swap=False)

    def _relabel(self, states: list[State], best: int, sweeper: Sweeper, may_swap: bool) -> None:
        found = [favoured(sweeper, x.values) if may_swap else x.values for x in states]
        for number, values in enumerate(found):
            if (values := matched(sweeper, values, found[best])) is not states[number].values:
                self._move(number, values, best, states)
                if number < len(states) - self.scouts:
                    self.relabelled = sorted({*self.relabelled, number})

    def _move(self, chain: int, values: Values, like: int, states: list[State]) -> None:
        """Give a chain new values, with the tuning of another."""
        states[chain] = State(dict(values), list(map(without_position, states[like].tunings)))
        self.metrics[chain] = list(self.metrics[like])


def _windows(length: int | None, sweeper: Sweeper) -> list[Any]:
    if length is None:
        walks = any(isinstance(x, Tuned) and not x.kernel.uses_gradients for x in sweeper.updates)
        return [[stage, n * (_RANDOM_WALK_FACTOR if walks else 1)] for stage, n in _WINDOWS]
    if length < _SHORTEST_PLAN:
        return [["tune", length]] * (length > 0)
    ends = np.cumsum([0, *(n for _, n in _WINDOWS)])
    lengths = np.diff(ends * length // ends[-1]).tolist()
    return [[stage, n] for (stage, _), n in zip(_WINDOWS, lengths, strict=True)]


def _stacked(lessons: list[Any]) -> Any:
    return None if lessons[0] is None else np.stack(lessons)


def _latest(earlier: Any, later: Any) -> Any:
    if later is None:
        return None
    both = later if earlier is None else np.concatenate([earlier, later], axis=1)
    return both[:, -max(20, _LESSON_ENTRIES // both[0, 0].size) :]
