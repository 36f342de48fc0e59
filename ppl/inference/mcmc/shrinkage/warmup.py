"""The warm-up of the shrinkage sampler, which fits its proposals to the draws of all the chains."""

import math
from dataclasses import dataclass

import numpy as np

from ppl.inference.mcmc.adaptation.schedule import Schedule, Windows
from ppl.inference.mcmc.shrinkage.choice import marginal_cost
from ppl.inference.mcmc.shrinkage.compiled import Controls, Draw
from ppl.inference.mcmc.shrinkage.state import Design, Tuning
from ppl.structure.shrinkage.regression import Regression

_WINDOWS: Windows = [("initial", 15), ("metric", 15), ("metric", 25), ("metric", 45), ("trial", 50)]
_GAINS = {"initial": 0.5, "metric": 0.2, "trial": 0.05}
FIRST_LOG_STEP = math.log(1.5)  # in units of the posterior's sd in that direction
_FIRST_SPREAD = 1.5  # about the sd of the logarithm of a half-Cauchy
_FEWEST_DRAWS = 24  # A window with fewer decides nothing.
_SIGNIFICANT = 3.0  # standard errors
_RARE_SHARE = 0.1  # of the work, for the marginal updates, where the sweeps alone mix well
_SLOW = 4.5  # transitions for each effective draw
_STUCK = 3 * _SLOW  # The first trial is too short to measure anything slower.
_SECOND_TRIAL, _MOST_THINNING = 100, 8


@dataclass
class Warmup(Schedule):
    """Windows that tune the proposals, and then a trial of whether the sweeps alone mix well.

    Attributes:
        is_thorough: Whether marginal updates take half of the work, and move the globals.
        first_time: The autocorrelation time in the first trial, once that is over.
    """

    is_thorough: bool = True
    first_time: float = 0.0

    @classmethod
    def plan(cls, length: int | None) -> "Warmup":
        """The default schedule, or one of exactly `length` transitions."""
        if length is None:
            return cls(list(_WINDOWS), is_flexible=True)
        ends = np.cumsum([0, *(count for _, count in _WINDOWS)])
        counts = np.diff(ends * length // ends[-1]).tolist()
        windows = [(stage, n) for (stage, _), n in zip(_WINDOWS, counts, strict=True) if n]
        return cls(windows, is_flexible=False)

    def controls(self, transitions: int, first: int, regression: Regression) -> Controls:
        moves = regression.size(regression.global_sites) * self.is_thorough
        period = (1 + moves) * marginal_cost(regression) / (1 if self.is_thorough else _RARE_SHARE)
        gain = _GAINS[self.stage] if self.windows else 0.0
        return Controls(transitions, first, math.ceil(period), moves, gain)

    def conclude_window(self, was_trial: bool, draws: Draw) -> None:
        """Choose what follows a window, whose draws have the axes (chain, transition, entry)."""
        if not was_trial:
            self.is_thorough = self.stage != "trial" or self.windows[0][1] < _FEWEST_DRAWS
        elif not self.is_thorough:
            self.first_time = _autocorrelation_time(draws)
            self.is_thorough = self.first_time > _SLOW
            if self.is_thorough:
                self.extend("trial", _SECOND_TRIAL, limit=1)
        elif self.is_flexible:
            time = _autocorrelation_time(draws)
            if self.first_time < min(2 * time, _STUCK):  # The updates do not repay their work.
                self.is_thorough, time = False, self.first_time
            self.thinning = min(math.ceil(time / _SLOW), _MOST_THINNING)


def _autocorrelation_time(draws: Draw) -> float:
    """The longest among the latents, if their ranks were autoregressive of order 1.

    That is steadier than an effective sample size, which matters for the worst of many entries.
    """
    values = np.concatenate(draws[:4], axis=-1)
    ranks = values.reshape(-1, values.shape[-1]).argsort(0).argsort(0).reshape(values.shape)
    steps = np.mean(np.diff(ranks, axis=1) ** 2, (0, 1))
    return float(np.max(4 * ranks.var((0, 1)) / steps) - 1)


def first_tuning(design: Design, local_centres: np.ndarray) -> Tuning:
    """The tuning for the first window, in which the locals do not follow the globals."""
    count, spreads = len(design.shifts), np.full(len(local_centres), _FIRST_SPREAD)
    slopes, information = np.zeros((count, len(spreads))), np.asarray(design.squares).sum(0)
    of_rows = information, np.zeros_like(information), np.ones(1)
    return Tuning(np.eye(count) / 4, local_centres, slopes, slopes, spreads, *of_rows)


def fit_tuning(design: Design, draws: Draw) -> Tuning | None:
    """Fit a normal to the globals, and regress the locals on them. None if the draws are few."""
    count = draws.log_density.size
    if count < _FEWEST_DRAWS:
        return None
    global_values, local_values = (x.reshape(count, x.shape[-1]) for x in draws[:2])
    deviations = global_values - global_values.mean(0)
    covariance = deviations.T @ deviations / count
    # The ridge keeps a direction alive in which no chain has moved.
    root = np.linalg.cholesky(covariance + np.diag(np.diag(covariance) / count + 1e-16))
    whitened = np.linalg.solve(root, deviations.T)
    slopes = whitened @ (local_values - local_values.mean(0)) / count
    errors = (local_values - whitened.T @ slopes).std(0) / math.sqrt(count)
    medians = _site_medians(slopes, design)
    # The errors of many slopes add up, and would shorten the steps of the globals.
    slopes = np.where(np.abs(slopes - medians) > _SIGNIFICANT * errors, slopes, medians)
    slopes, medians = np.linalg.solve(root.T, slopes), np.linalg.solve(root.T, medians)
    residuals = local_values - global_values @ slopes
    spreads = np.where(np.ptp(local_values, 0) > 0, residuals.std(0), _FIRST_SPREAD)
    typical = (x.mean((0, 1)) for x in (draws.information, draws.evidence, draws.precision))
    return Tuning(root.T.copy(), residuals.mean(0), slopes, medians, spreads, *typical)


def _site_medians(slopes: np.ndarray, design: Design) -> np.ndarray:
    """Replace each slope by the median of its site."""
    ends = np.cumsum([len(run) for run in design.local_runs])[:-1]
    sites = np.split(slopes, ends, axis=1)
    return np.hstack([np.broadcast_to(np.median(x, 1)[:, None], x.shape) for x in sites])
