"""Warm-up: a short series of adaptation windows, extended only if the posterior requires it.

In the "settle" stage, short windows with shallow trees run until the log density stops rising. In
"learn", growing windows estimate the metric until it stops changing. In "tune", the step size is
adapted under the final metric. If some transitions nearly diverged, a "confirm" stage follows,
which shrinks the step size for as long as trial runs still nearly diverge.

If the first draws still have rare divergences, they are counted as warm-up and the step size
shrinks again. If the chains mix slowly even under the final metric, each kept draw takes two or
three transitions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ppl.inference.mcmc.adaptation.chees import EXPLORATION, best_length
from ppl.inference.mcmc.adaptation.stragglers import weigh_stragglers
from ppl.inference.mcmc.adaptation.window import Window
from ppl.inference.mcmc.chains import Chain, Rows
from ppl.inference.mcmc.compiled import NO_LIMIT, Controls

_SETTLE, _LEARN, _TUNE, _CONFIRM = [10] * 3, [15, 25, 40, 50], 30, 150
_BURN_IN = 1000
_SHALLOW = 6
_MOST_EXTRA_SETTLING, _MOST_EXTRA_LEARNING, _MOST_CONFIRMING = 60, 4, 4
_GOOD_FIT = 0.25  # A metric whose Fisher divergence is below this is not updated.
# Above this Fisher divergence per dimension, the step is shortened to cope with the tails.
_CURVED = 0.1
_RETREAT = np.log(0.7)
# Energy errors this large are much commoner than divergences, so a short trial run shows them.
_NEAR_DIVERGENCE = 50.0
_MOST_REPEATS = 3
_LARGEST_REPEATED_WALK = 50  # dimensions; in more, no affordable thinning makes a random walk mix
_MOST_RETRIES, _RETRY_RETREAT = 3, np.log(0.6)
_RARE = 0.005  # A larger share of divergent transitions than this points to a fault of the model.
_CAUTION = np.log(0.8)
_MOVING = np.log(1.3)  # If any scale changes by more than this factor, a window is added.
_WINDOW_ENTRIES = 2**20  # per chain; bounds the memory of added windows


@dataclass
class Warmup:
    """The warm-up plan and its progress. `vars(warmup)` holds only arrays, numbers and lists."""

    windows: list[Any]  # the remaining windows, each as [stage, length]
    goal: float  # the target mean acceptance probability, or 0 to keep the step size fixed
    flexible: bool  # whether windows may be added or dropped
    done: int = 0  # transitions in the current window
    # the sampler's output for those transitions
    tables: list[np.ndarray] = field(default_factory=list)
    earlier: Any = None  # the draws and gradients of the window before
    levels: Any = None  # each chain's mean log density in that window
    added: dict[str, int] = field(default_factory=lambda: {"settle": 0, "learn": 0, "confirm": 0})
    is_suspect: bool = False  # some transition nearly diverged
    is_curved: bool = False  # no metric makes the posterior look Gaussian
    pooled: bool = False
    retries: int = 0  # how many times sampling was restarted
    repeats: int = 1  # transitions for each draw
    restarted: list[int] = field(default_factory=list)
    cleared: list[int] = field(default_factory=list)  # chains known to be in a mode with real mass
    length: float = 0.0  # the best maximum length of a ChEES trajectory; 0 for other kernels
    most_steps: float = 1.0  # the maximum length in use, in leapfrog steps

    @property
    def remaining(self) -> int:
        return sum(length for _, length in self.windows) - self.done

    def controls(self, most: int) -> Controls:
        """How to run the next part of the current window."""
        stage, length = self.windows[0]
        gain, clock = {"settle": (2.0, 1), "learn": (1.5, 2), "tune": (1.5, 3)}.get(stage, (0, 1))
        is_shallow = stage == "settle" and self.added["settle"] < 10
        depth = _SHALLOW if is_shallow else NO_LIMIT
        count = min(most, length - self.done)
        gain = gain if self.goal else 0
        return Controls(None, None, count, depth, gain, self.goal, clock + self.done)

    def absorb(self, rows: Rows, chains: Sequence[Chain]) -> None:
        """Record some transitions, and adapt the metric or step size if they complete a window."""
        stage, length = self.windows[0]
        self.done += rows.table.shape[1]
        if stage != "burn":
            self.tables.append(rows.table)
        if self.done < length:
            return
        tables, self.tables, self.done = self.tables, [], 0
        self.windows.pop(0)
        if stage == "burn":
            return
        rows = Rows(np.concatenate(tables, axis=1).astype(float, copy=False))
        with np.errstate(all="ignore"):
            if self.length and stage != "settle":
                self.length = best_length(rows, chains, EXPLORATION * self.length)
            if stage in ("settle", "learn"):
                self._adapt_metric(stage, rows, chains)
            else:
                self._adapt_step(stage, rows, chains)
        self.fit_steps(chains)

    def retreat_for_retry(self, diverged: float) -> float:
        """The change in log step size for a restart, given the divergent share; 0 for none."""
        if not (self.flexible and 0 < diverged <= _RARE and self.retries < _MOST_RETRIES):
            return 0.0
        self.retries += 1
        return _RETRY_RETREAT

    def fit_steps(self, chains: Sequence[Chain]) -> None:
        """Convert the maximum ChEES length to leapfrog steps, at the chains' median step size."""
        step = np.exp(np.median([chain.log_step for chain in chains]))
        length = self.length * (EXPLORATION if self.windows else 1)
        self.most_steps = float(min(length / max(step, 1e-30), 1e6))

    def _adapt_metric(self, stage: str, rows: Rows, chains: Sequence[Chain]) -> None:
        window = Window(rows, chains)
        levels, before = rows.stat("lp").mean(1), self.levels
        self.levels = levels
        self.is_suspect |= stage == "learn" and _nearly_diverged(rows)
        climbing = np.ones(len(chains), bool) if before is None else levels - before > window.slack
        self.pooled = window.chains_agree()
        misfit = window.misfit()
        self.is_curved = window.uses_gradients and misfit > max(
            _GOOD_FIT, _CURVED * window.dimension
        )
        if self.pooled and not climbing.any() and misfit < _GOOD_FIT:
            self.earlier = None
            if self.flexible and (stage == "learn" or self.windows[0][0] == "learn"):
                self.windows = self.windows[-2:] if stage == "settle" else self.windows[-1:]
            return
        if self.windows[0][0] == "tune":
            self.repeats = self._repeats_for(window)
        old = [chain.metric for chain in chains]
        recent = window.with_earlier(self.earlier if stage == "learn" else None)
        self.earlier = None if climbing.any() else [window.draws, window.gradients]
        window.update_metrics(*recent, self.pooled)
        if not self.pooled and self.windows[0][0] != "settle":
            self._restart(window, ~climbing)
        if self.flexible and self.windows[0][0] != stage:
            change = max(
                np.abs(np.log(c.metric.scales / m.scales)).max()
                for c, m in zip(chains, old, strict=True)
            )
            is_moving = stage == "learn" and change > _MOVING
            self._extend(stage, rows, bool(climbing.any() or is_moving))

    def _repeats_for(self, window: Window) -> int:
        """The thinning that gives an effective sample size of about a third of the draws."""
        if not window.uses_gradients:
            return self.repeats
        if not (self.flexible and self.pooled):
            return 1
        return int(np.clip(round(window.autocorrelation_time() / 3), 1, _MOST_REPEATS))

    def _restart(self, window: Window, resting: np.ndarray) -> None:
        """Move each chain that is stuck in a negligible mode to another chain's position."""
        stragglers, weighty = weigh_stragglers(window, resting, self.cleared)
        self.cleared, chains = self.cleared + weighty, window.chains
        others = [number for number in range(len(chains)) if number not in stragglers]
        for turn, number in enumerate(stragglers):
            host = others[turn % len(others)]
            chains[number].set_metric(chains[host].metric, like=chains[host])
            chains[number].log_step = chains[host].log_step
            self.levels[number], self.earlier = self.levels[host], None
            self.restarted = sorted({*self.restarted, number})

    def _extend(self, stage: str, rows: Rows, is_needed: bool) -> None:
        limit = _MOST_EXTRA_SETTLING if stage == "settle" else _MOST_EXTRA_LEARNING
        if is_needed and self.added[stage] < limit:
            self.added[stage] += 1
            _, length, dimension = rows.positions.shape
            longer = max(length, min(int(1.5 * length), _WINDOW_ENTRIES // dimension))
            self.windows.insert(0, [stage, length if stage == "settle" else longer])

    def _adapt_step(self, stage: str, rows: Rows, chains: Sequence[Chain]) -> None:
        if stage == "tune":
            log_steps = rows.stat("log_step")
            averages = log_steps[:, log_steps.shape[1] // 3 :].mean(1)
            for chain, average in zip(chains, averages, strict=True):
                chain.log_step = averages.mean() if self.pooled else average
                chain.log_step += _CAUTION * self.is_curved
            # Adaptation also tries steps that are too long, so a near-divergence here only calls
            # for a trial run at a fixed step size.
            is_suspect = self.is_suspect or _nearly_diverged(rows)
        else:
            is_suspect = _nearly_diverged(rows)
            self.repeats = max(self.repeats, self._repeats_for(Window(rows, chains)))
            for chain in chains:
                chain.log_step += _RETREAT * is_suspect
        if is_suspect and self.flexible and self.added["confirm"] < _MOST_CONFIRMING:
            self.added["confirm"] += 1
            self.windows.append(
                ["confirm", min(_CONFIRM, max(20, _WINDOW_ENTRIES // len(chains[0].z)))]
            )


def _nearly_diverged(rows: Rows) -> bool:
    return not (rows.stat("max_energy_error") < _NEAR_DIVERGENCE).all()


def plan_burn_in(length: int | None) -> Warmup:
    """A warm-up that adapts nothing, and only discards its draws."""
    return Warmup([["burn", _BURN_IN if length is None else length]] * (length != 0), 0.0, False)


def plan_warmup(length: int | None, dimension: int, uses_gradients: bool, goal: float) -> Warmup:
    """The default plan, or one of exactly `length` transitions."""
    windows: list[list[Any]] = [["settle", n] for n in _SETTLE]
    windows += [*(["learn", n] for n in _LEARN), ["tune", _TUNE]]
    default = sum(_SETTLE + _LEARN) + _TUNE
    # In D dimensions, a random walk needs about D steps to move as far as one NUTS transition.
    factor = (
        1 if uses_gradients else min(5 * dimension + 5, max(5, _WINDOW_ENTRIES // (50 * dimension)))
    )
    if length is None:
        is_walk = not uses_gradients and dimension <= _LARGEST_REPEATED_WALK
        repeats = dimension + 1 if is_walk else 1
        return Warmup([[stage, n * factor] for stage, n in windows], goal, True, repeats=repeats)
    if length < 60:
        return Warmup([["tune", length]] * (length != 0), goal, False)
    settling = min(length // 4, 30 * factor + max(length - default * factor, 0) // 4)
    count = max(2, settling // (10 * factor))
    windows = [["settle", settling // count] for _ in range(count)]
    longest = max(50, _WINDOW_ENTRIES // dimension)
    for n in _LEARN:
        share = int(0.6 * length * n / sum(_LEARN))
        parts = -(-share // longest)
        windows += [["learn", share // parts] for _ in range(parts)]
    return Warmup([*windows, ["tune", length - sum(n for _, n in windows)]], goal, False)
