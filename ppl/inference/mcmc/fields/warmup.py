"""The warm-up of the field sampler: what it keeps of its windows, and what it concludes."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ppl.inference.mcmc.adaptation.schedule import SHORTEST_STAGED, Schedule, Windows
from ppl.inference.mcmc.fields.compiled import Rows
from ppl.inference.mcmc.fields.posterior import FieldPosterior
from ppl.results import diagnostics

_TRACKED = 200  # variables of the field, whose autocorrelation is measured
_MOST_TRIES, _MOST_THINNING = 8, 40
# The rest are in the units of `runtime.jaxpr.work`. Each kept draw costs this much to convert and
# to check, with its share of the fixed cost of a fit.
_PER_DRAW, _PER_ENTRY = 300_000, 80
_PER_NORMAL = 25  # to draw one, and to return the result
DEAR_MOVE = 5e6  # At this cost, one move of the hyperparameters for each draw takes half a minute.
_LONGEST_TIME = 4.5  # the autocorrelation time of the kept draws that is good enough
_FEWEST_MOVES = 250  # of the hyperparameters, in each chain


class Summary(NamedTuple):
    """How the chains moved in a window. Times are autocorrelation times, in transitions."""

    acceptance: float  # of the hyperparameters
    time_of_hyperparameters: float
    time_of_field: float
    gradients: float  # in one move of the field

    @property
    def time(self) -> float:
        return max(self.time_of_hyperparameters, self.time_of_field)


@dataclass
class FieldWarmup(Schedule):
    """A schedule, with what its current window has shown so far."""

    tries: float = 1.0  # the mean number of moves of the hyperparameters in a transition
    tables: list[np.ndarray] = field(default_factory=list)  # with only the tracked variables
    snapshots: list[np.ndarray] = field(default_factory=list)  # a few whole rows of each chain
    retries: int = 0  # how many times sampling was restarted

    @classmethod
    def plan(cls, length: int | None, posterior: FieldPosterior) -> "FieldWarmup":
        """The default schedule, which may grow, or one of exactly `length` transitions."""
        is_dear = posterior.move_work > DEAR_MOVE
        if length is None:
            lengths = [20] if is_dear else [20, 40]
        elif length < SHORTEST_STAGED:
            lengths = [length]
        else:
            lengths = [length // 6, length // 3, length - length // 6 - length // 3]
        windows: Windows = [("metric", count) for count in lengths if count]
        tries = 1 if is_dear else 1 + posterior.space.dimension // 3
        return cls(windows, is_flexible=length is None, tries=min(tries, _MOST_TRIES))

    def tries_in(self, first: int, count: int) -> np.ndarray:
        """How often the hyperparameters move in each of some transitions."""
        return np.diff(np.floor(np.arange(first, first + count + 1) * self.tries))

    def record(self, rows: Rows, size: int, snapshots: int) -> None:
        """Keep what is needed of the next transitions, and `snapshots` whole rows per window."""
        length, table = self.windows[0][1], rows.table
        tracked = np.unique(np.linspace(0, size - 1, _TRACKED).round().astype(int))
        extra = rows.scores.shape[-1] + 2 + rows.stats.shape[-1]
        self.tables.append(np.concatenate([table[..., tracked], table[..., -extra:]], -1))
        wanted = np.linspace(length - 1, length // 3, snapshots).astype(int)
        self.snapshots.append(table[:, np.isin(self.done + np.arange(table.shape[1]), wanted)])

    def take_window(self, dimension: int) -> tuple[Rows, Rows]:
        """Give up the finished window's rows, without its first few, and its whole rows."""
        table, whole = np.concatenate(self.tables, 1), np.concatenate(self.snapshots, 1)
        self.tables, self.snapshots = [], []
        whole = whole.reshape(-1, whole.shape[-1])
        return Rows(table[:, min(10, table.shape[1] // 4) :], dimension), Rows(whole, dimension)

    def summarize(self, rows: Rows) -> Summary:
        count = rows.scores[..., 0].size
        times = count / np.nan_to_num(diagnostics.ess(rows.scores), nan=1.0)
        # Many short series would overstate the largest time, so these are taken to be AR(1).
        variables = rows.table[..., : -rows.dimension - 2 - rows.stats.shape[-1]]
        jumps = (np.diff(variables, axis=1) ** 2).mean((0, 1))
        field_times = np.nan_to_num(4 * variables.var((0, 1)) / jumps - 1, nan=1, posinf=count)
        gradients = rows.stat("n_steps").mean() - self.tries - 1
        acceptance = rows.moves_accepted.mean() / self.tries
        return Summary(acceptance, max(times.max(), 1), max(field_times.max(), 1), gradients)

    def transition_work(self, summary: Summary, posterior: FieldPosterior) -> float:
        field_work = summary.gradients * posterior.gradient_work + posterior.value_work
        return self.tries * posterior.move_work + field_work + _PER_NORMAL * posterior.field.size

    def choose_pace(self, summary: Summary, posterior: FieldPosterior, draws: int) -> None:
        """Choose the thinning that gives the most effective draws for the work of a whole fit.

        If factorising is dear, the hyperparameters move only as often as convergence requires.
        """
        work = self.transition_work(summary, posterior)
        thinnings = np.arange(1, _MOST_THINNING + 1)
        correlations = ((summary.time - 1) / (summary.time + 1)) ** thinnings
        times = (1 + correlations) / (1 - correlations)
        costs = times * (_PER_DRAW + _PER_ENTRY * posterior.plain.dimension + thinnings * work)
        is_enough = (times < _LONGEST_TIME) | (thinnings == _MOST_THINNING)
        self.thinning = int(thinnings[is_enough][costs[is_enough].argmin()])
        if self.thinning == 1 and self.tries == 1:
            others = max(work - posterior.move_work, DEAR_MOVE) / posterior.move_work
            needed = max(summary.time_of_hyperparameters, 2 / summary.acceptance - 1)
            self.tries = min(1, max(others, needed / _LONGEST_TIME, _FEWEST_MOVES / draws))
