"""Warm-up for Gibbs: windows of sweeps, after each of which the chains are tuned and compared."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ppl.inference.mcmc.gibbs.relabelling import Relabeller
from ppl.inference.mcmc.gibbs.sweeps import Rows, State, Sweeper
from ppl.inference.mcmc.gibbs.tuned import Tuned
from ppl.inference.mcmc.gibbs.updates import Controls
from ppl.inference.whitening import Metric

_WINDOWS = [*[("settle", 25)] * 4, ("learn", 50), ("learn", 100), ("tune", 50)]
_SHORTEST_PLAN = 60
_MOST_EXTRA_SETTLING = 30
_RANDOM_WALK_FACTOR = 5
_SHALLOW = 6
_GAINS = {"settle": 2.0, "learn": 1.5, "tune": 1.0}
_LESSON_ENTRIES = 2**20  # for each chain and update
_RECORD_EVERY = 10  # sweeps, where recording has a cost


@dataclass
class Warmup:
    """The plan and its progress. `vars(warmup)` holds only arrays, numbers and lists of them."""

    windows: list[Any]  # those still to come, each a stage and a length
    extensions: int  # how many windows may still be added
    metrics: list[Any]  # for each chain and update, the fields of a `Metric` or None
    done: int = 0  # sweeps in the current window
    levels: list[Any] = field(default_factory=list)  # their log densities, (chain, sweep)
    lessons: list[Any] = field(default_factory=list)  # and the updates' lessons, likewise
    highest: Any = None  # each chain's best mean log density in a window so far
    restarted: list[int] = field(default_factory=list)
    relabelled: list[int] = field(default_factory=list)

    @classmethod
    def plan(cls, length: int | None, sweeper: Sweeper, chains: int) -> "Warmup":
        """The default plan, which grows while the chains climb, or one of `length` sweeps."""
        updates = sweeper.updates
        first = [vars(x.first_metric()) if isinstance(x, Tuned) else None for x in updates]
        metrics = [list(first) for _ in range(chains)]
        if length is None:
            walks = any(isinstance(x, Tuned) and not x.kernel.uses_gradients for x in updates)
            factor = _RANDOM_WALK_FACTOR if walks else 1
            return cls([[s, n * factor] for s, n in _WINDOWS], _MOST_EXTRA_SETTLING, metrics)
        if length < _SHORTEST_PLAN:
            return cls([["tune", length]] * (length > 0), 0, metrics)
        ends = np.cumsum([0, *(n for _, n in _WINDOWS)])
        lengths = np.diff(ends * length // ends[-1]).tolist()
        return cls(
            [[stage, n] for (stage, _), n in zip(_WINDOWS, lengths, strict=True)], 0, metrics
        )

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

    def absorb(self, parts: list[Rows], count: int, states: list[State], sweeper: Sweeper) -> None:
        """Take in `count` sweeps of each chain, and change `states` if they end a window."""
        stage, length = self.windows[0]
        self.done += count
        self.levels.append(np.stack([rows.stats["lp"] for rows in parts]))
        lessons = [_stacked([x.lessons[i] for x in parts]) for i in range(len(sweeper.updates))]
        self.lessons = list(map(_latest, self.lessons or [None] * len(lessons), lessons))
        if self.done < length:
            return
        levels, lessons = np.concatenate(self.levels, axis=1, dtype=float), self.lessons
        self.windows, self.levels, self.lessons, self.done = self.windows[1:], [], [], 0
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
        self._regroup(means + 3 * spread, int(means.argmax()), states, sweeper, stage != "learn")

    def _learn_metrics(self, lessons: list[Any], states: list[State], sweeper: Sweeper) -> None:
        for number, update in enumerate(sweeper.updates):
            for chain, state in enumerate(states if isinstance(update, Tuned) else ()):
                old = Metric(**self.metrics[chain][number])
                new = update.learn(lessons[number][chain].astype(float), old)  # type: ignore[attr-defined]
                # A step that a poor metric forced down has no bearing on a better one.
                tuning, change = state.tunings[number], np.abs(np.log(new.scales / old.scales))
                floor = min(np.log(0.1), tuning["log_step"] + change.max())
                tuning["log_step"] = np.asarray(
                    np.clip(tuning["log_step"], floor, np.log(3)), sweeper.dtype
                )
                tuning["metric"] = new.packed().astype(sweeper.dtype)
                self.metrics[chain][number] = vars(new)

    def _regroup(
        self, peaks: np.ndarray, best: int, states: list[State], sweeper: Sweeper, search: bool
    ) -> None:
        """Move chains out of modes of negligible mass, and give all the best chain's labels."""
        margin, relabeller = _greatest_advantage(sweeper), Relabeller(sweeper, states[best])
        found = [relabeller.improved(x.values) if search else x.values for x in states]
        tunings, metrics = states[best].tunings, self.metrics[best]
        for chain, values in enumerate(found):
            if peaks[chain] < peaks[best] - margin:
                values, self.restarted = found[best], sorted({*self.restarted, chain})
            elif (values := relabeller.matched(values, found[best])) is not states[chain].values:
                self.relabelled = sorted({*self.relabelled, chain})
            else:
                continue
            states[chain] = State(dict(values), list(map(_borrowed, tunings)))
            self.metrics[chain] = list(metrics)


def _greatest_advantage(sweeper: Sweeper) -> float:
    """How much lower in log density a mode of a mixture may lie, and still hold as much mass.

    Each parameter that the data leave free makes a mode up to √rows times as wide (Schwarz, 1978).
    This bounds nothing unless the density has the finite latents summed out.
    """
    problem, last = sweeper.joint.problem, sweeper.updates[-1]
    discrete = {name for name, site in problem.latents.items() if site.discrete}
    if not (last.sums_out_finite and discrete <= set(last.names)):
        return np.inf
    parameters = sum(site.size for site in problem.latents.values() if not site.discrete)
    rows = sum(site.size for site in problem.of_kind("observe", "factor").values())
    return 20 + parameters * np.log(rows + 1) / 2


def _borrowed(tuning: Any) -> Any:
    """A copy of another chain's tuning, without its position."""
    return tuning and {k: np.full_like(x, np.nan) if k == "x" else x for k, x in tuning.items()}


def _stacked(lessons: list[Any]) -> Any:
    return None if lessons[0] is None else np.stack(lessons)


def _latest(earlier: Any, later: Any) -> Any:
    if later is None:
        return None
    both = later if earlier is None else np.concatenate([earlier, later], axis=1)
    return both[:, -max(20, _LESSON_ENTRIES // both[0, 0].size) :]
