"""The schedule of a warm-up: a series of windows, after each of which the chains are adapted.

Each window belongs to a stage:

- "initial" windows are short and have shallow trees. They bring the chains to the typical set.
- "metric" windows grow in length, and give the draws from which the metric is estimated.
- The "step size" window adapts the step size under the final metric.
- "trial" windows run at a fixed step size, to see whether it is short enough.
- A "burn-in" window adapts nothing.
"""

from dataclasses import dataclass, field
from typing import Literal

Stage = Literal["initial", "metric", "step size", "trial", "burn-in"]
Windows = list[tuple[Stage, int]]  # the stage and the length of each

SHORTEST_STAGED = 60  # A shorter warm-up than this adapts only the step size.
WINDOW_ENTRIES = 2**20  # the most numbers that a long window keeps of each chain's positions
_INITIAL, _METRIC, _STEP_SIZE = [10] * 3, [15, 25, 40, 50], 30
# Limits on the depth of a tree. Long trajectories are wasted far from the typical set.
SHALLOW, NO_LIMIT = 6, 30
_LARGEST_THINNED_WALK = 50  # dimensions; in more, no affordable thinning makes a random walk mix


@dataclass
class Schedule:
    """The windows that remain, and the progress so far. `vars` of it can go in a checkpoint."""

    windows: Windows
    is_flexible: bool  # whether windows may be added or dropped
    thinning: int = 1  # the transitions that each draw needs after warm-up
    done: int = 0  # the transitions made in the current window
    added: dict[Stage, int] = field(default_factory=dict)  # how many windows each stage has gained
    restarted: list[int] = field(default_factory=list)  # the chains moved out of negligible modes

    @property
    def remaining(self) -> int:
        """How many transitions are still planned."""
        return sum(length for _, length in self.windows) - self.done

    @property
    def stage(self) -> Stage:
        """The stage of the current window."""
        return self.windows[0][0]

    def next_count(self, most: int) -> int:
        """How many transitions to make next: at most `most`, and all in the current window."""
        return min(most, self.windows[0][1] - self.done)

    def advance(self, count: int) -> Stage | None:
        """Count some transitions. If they complete a window, drop it and return its stage."""
        stage, length = self.windows[0]
        self.done += count
        if self.done < length:
            return None
        self.windows, self.done = self.windows[1:], 0
        return stage

    def extend(self, stage: Stage, length: int, limit: int) -> bool:
        """Run one more window next, unless the stage has gained `limit` or the length is fixed."""
        if not self.is_flexible or self.added.get(stage, 0) >= limit:
            return False
        self.added[stage] = self.added.get(stage, 0) + 1
        self.windows = [(stage, length), *self.windows]
        return True

    def note_restarts(self, chains: list[int]) -> None:
        self.restarted = sorted({*self.restarted, *chains})


def single_window(stage: Stage, length: int) -> Schedule:
    """A fixed schedule with one window, or with none if `length` is 0."""
    return Schedule([(stage, length)] if length else [], is_flexible=False)


def plan_warmup(length: int | None, dimension: int, uses_gradients: bool) -> Schedule:
    """The default schedule, or one of exactly `length` transitions."""
    # In D dimensions, a random walk needs about D steps to move as far as one NUTS transition.
    factor = min(5 * dimension + 5, max(5, WINDOW_ENTRIES // (50 * dimension)))
    factor = 1 if uses_gradients else factor
    windows: Windows = [("initial", n * factor) for n in _INITIAL]
    windows += [("metric", n * factor) for n in _METRIC]
    windows.append(("step size", _STEP_SIZE * factor))
    if length is None:
        is_thinned = not uses_gradients and dimension <= _LARGEST_THINNED_WALK
        return Schedule(windows, is_flexible=True, thinning=dimension + 1 if is_thinned else 1)
    if length < SHORTEST_STAGED:
        return single_window("step size", length)
    surplus = max(length - sum(n for _, n in windows), 0)
    initial = min(length // 4, 30 * factor + surplus // 4)
    count = max(2, initial // (10 * factor))
    windows = [("initial", initial // count) for _ in range(count)]
    longest = max(50, WINDOW_ENTRIES // dimension)
    for n in _METRIC:
        share = int(0.6 * length * n / sum(_METRIC))
        parts = -(-share // longest)
        windows += [("metric", share // parts) for _ in range(parts)]
    windows.append(("step size", length - sum(n for _, n in windows)))
    return Schedule(windows, is_flexible=False)
