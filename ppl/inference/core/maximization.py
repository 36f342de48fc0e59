"""Finding the highest mode of a density, and checking that it is a proper maximum."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ppl.errors import ModelError
from ppl.inference.accuracy.assessment import has_network
from ppl.inference.core.density import Density
from ppl.inference.core.driver import Outcome, RunOptions, drive
from ppl.inference.core.optimum import Peak, examine, funnel
from ppl.inference.mode_search import density_modes, is_affordable
from ppl.numerics.bfgs import DENSE_LIMIT, Ascent
from ppl.results.fit import Fit
from ppl.runtime.types import PyTree
from ppl.tracing.supports.limits import with_walls_named

_MOST_STARTS = 4
_MOST_STEPS = 5000
_TOLERANCE = 1e-10
_SAME_HEIGHT = 1e-2
# After this many steps, a run is abandoned if a coordinate is this far out in a funnel.
_LOST, _PATIENT_STEPS = 16.0, 200

# Makes an engine's result from the seed, the mode, the history and the diagnostics.
Report = Callable[[int, Peak, list[float], Mapping[str, object]], Outcome]


class Climb:
    """BFGS from random starts until two runs agree, and then from the best mode of a wider search.

    With `by_mass`, the best mode is the one with the most mass rather than the highest.
    """

    def __init__(
        self, density: Density, seed: int, *, tolerance: float, most_steps: int, by_mass: bool
    ) -> None:
        self.density, self.seed = density, seed
        self.tolerance, self.most_steps, self.by_mass = tolerance, most_steps, by_mass
        self.ascents: list[Ascent] = []
        self.histories: list[list[float]] = []
        # the results of the mode search, once it has run
        self.searched: dict[str, Any] | None = None
        self._begin()

    @property
    def step(self) -> int:
        return sum(ascent.steps for ascent in self.ascents)

    @property
    def finished(self) -> bool:
        is_searched = self.searched is not None and not self.searched["starts"]
        return is_searched and self._has_ended(self.ascents[-1])

    @property
    def has_one_mode(self) -> bool:
        """Whether the mode search has run, and found only one mode with real mass."""
        return self.searched is not None and self.searched["has_one_mode"]

    @property
    def _is_chosen(self) -> bool:
        """Whether the user has said where to start."""
        density = self.density
        return not density.latent_size or bool(density.init.keys() & density.target.space.shapes)

    @property
    def _has_enough_random_starts(self) -> bool:
        heights = np.sort([ascent.value for ascent in self.ascents if ascent.converged])
        agree = len(heights) > 1 and heights[-1] - heights[-2] < _SAME_HEIGHT
        hopeless = len(self.ascents) > 1 and not len(heights)
        return bool(self._is_chosen or agree or hopeless or len(self.ascents) == _MOST_STARTS)

    @property
    def best(self) -> Ascent:
        return self.ascents[self._best_position()]

    @property
    def history(self) -> list[float]:
        return self.histories[self._best_position()]

    def advance(self, most: int) -> None:
        if self._has_ended(self.ascents[-1]):
            if self.searched is not None:
                self._begin(self.searched["starts"].pop())
            elif self._has_enough_random_starts:
                return self._search()
            else:
                self._begin()
        ascent = self.ascents[-1]
        for _ in range(most):
            with np.errstate(all="ignore"):
                ascent.step(self.density.objective)
            self.histories[-1].append(ascent.value)
            if self._has_ended(ascent):
                break

    def status(self) -> str:
        return f"log density {self.ascents[-1].value:.6g}"

    def state(self) -> dict[str, Any]:
        histories = [np.array(history) for history in self.histories]
        ascents = [vars(ascent) for ascent in self.ascents]
        return {"ascents": ascents, "histories": histories, "searched": self.searched}

    def restore(self, state: dict[str, Any]) -> None:
        self.ascents = [Ascent(**fields) for fields in state["ascents"]]
        self.histories = [history.tolist() for history in state["histories"]]
        self.searched = state.get("searched")

    def _begin(self, point: np.ndarray | None = None) -> None:
        if point is None:
            point = self.density.start(np.random.default_rng([0, len(self.ascents), self.seed]))
        self.ascents.append(Ascent(point, *self.density.objective(point), self.tolerance))
        self.histories.append([])

    def _search(self) -> None:
        """Look for a better mode from dispersed starts, with the params fixed at their best."""
        density, best = self.density, self.best.x
        self.searched = {"starts": [], "has_one_mode": False, "has_moved": False}
        if (
            self._is_chosen
            or not is_affordable(density.work, density.latent_size)
            or has_network(density.target.problem)
        ):
            return
        modes = density_modes(density, self.seed, best)
        better = modes.best if self.by_mass else modes.highest
        is_there = better is not None and abs(better.value - self.best.value) < _SAME_HEIGHT
        if better is not None and not (is_there and self.best.converged):
            self.searched["starts"] = [np.concatenate([better.x, best[density.latent_size :]])]
            self.searched["has_moved"] = True
        self.searched["has_one_mode"] = (
            len(modes.peaks) == 1 and density.size == density.latent_size
        )

    def _has_ended(self, ascent: Ascent) -> bool:
        if ascent.finished or ascent.steps >= self.most_steps:
            return True
        if ascent.steps < _PATIENT_STEPS:
            return False
        return funnel(self.density, ascent, self.density.at_edges(ascent.x, _LOST)) is not None

    def _best_position(self) -> int:
        def merit(ascent: Ascent) -> tuple[bool, float]:
            has_volume = self.by_mass and ascent.root is not None
            volume = np.linalg.slogdet(ascent.root)[1] if has_volume else 0.0
            return ascent.converged, ascent.value + volume

        count = len(self.ascents)
        if self.searched and self.searched["has_moved"] and not self.searched["starts"]:
            if not self.ascents[-1].converged:
                count -= 1
            # The search estimates masses by sampling, which is more reliable than `merit`.
            elif self.by_mass:
                return count - 1
        return max(range(count), key=lambda i: merit(self.ascents[i]))


class _ModeRun:
    """A maximisation as a `Run` for the driver, which ends by checking the optimum."""

    total = None

    def __init__(self, climb: Climb, report: Report, method: str) -> None:
        self._climb, self._report, self._method = climb, report, method
        self._earlier_evaluations = 0

    @property
    def step(self) -> int:
        return self._climb.step

    @property
    def finished(self) -> bool:
        return self._climb.finished

    @property
    def _evaluations(self) -> int:
        return self._earlier_evaluations + self._climb.density.evaluations

    def advance(self, most: int) -> None:
        self._climb.advance(most)

    def status(self) -> str:
        return self._climb.status()

    def state(self) -> PyTree:
        return self._climb.state() | {"evaluations": self._evaluations}

    def restore(self, state: PyTree) -> None:
        self._climb.restore(state)
        self._earlier_evaluations = state["evaluations"] - self._climb.density.evaluations

    def fit_so_far(self) -> Fit:
        return self._outcome_at(self._unchecked_peak()).fit

    def conclude(self) -> Outcome:
        peak = self._checked_peak() if self.finished else self._unchecked_peak()
        fit, warning, _ = self._outcome_at(peak)
        if peak.flaw:
            warning = f"{self._method}.fit has not found a proper optimum: {peak.flaw}"
        problem = self._climb.density.target.problem
        return Outcome(fit, with_walls_named(warning, problem) if warning else None)

    def _unchecked_peak(self) -> Peak:
        return Peak(self._climb.best.x, self._climb.best.value, None, "it was interrupted.")

    def _checked_peak(self) -> Peak:
        climb = self._climb
        dense = climb.by_mass or climb.density.size <= DENSE_LIMIT
        peak = examine(climb.density, climb.best, dense=dense, edges_count=not climb.by_mass)
        return replace(peak, is_only_mode=climb.has_one_mode)

    def _outcome_at(self, peak: Peak) -> Outcome:
        diagnostics = {
            "gradient_evaluations": self._evaluations,
            "log_density": peak.value,
            "optimizer_converged": peak.flaw is None,
            "starts": len(self._climb.ascents),
        }
        return self._report(self._climb.seed, peak, self._climb.history, diagnostics)


def fit_mode(
    density: Density,
    report: Report,
    options: RunOptions,
    *,
    method: str,
    settings: Mapping[str, object],
    estimate: bool,
    most_steps: int | None = None,
) -> Fit:
    """Maximize the density and return the fit, with a warning if the optimum is not proper.

    `estimate` says that the mode is wanted as a point estimate, rather than as the centre of a
    normal approximation. `options`, `method` and `settings` are passed to `drive`.
    """
    if not density.size:
        raise ModelError(
            f"There is nothing for {method}.fit to estimate: no continuous latent and no param. "
            "For a model whose latents are all discrete, use exact.fit."
        )
    limit = most_steps or _MOST_STEPS

    def start(seed: int) -> _ModeRun:
        climb = Climb(density, seed, tolerance=_TOLERANCE, most_steps=limit, by_mass=not estimate)
        return _ModeRun(climb, report, method)

    return drive(start, density.target.problem, options, method=method, settings=settings)
