"""Maximizing from many dispersed starts, until the important modes have been found repeatedly."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ppl.inference.mode_search.layout import Layout
from ppl.inference.mode_search.masses import NEGLIGIBLE, Mode, weigh
from ppl.inference.mode_search.maximizations import Climbs, Evaluate, row_products
from ppl.inference.mode_search.peaks import LEVEL, Peak, is_on_slope, share_ridge, survey
from ppl.inference.mode_search.regions import Regions
from ppl.inference.mode_search.scans import scan_outward

# Returns a number of points spread over the range of the prior, as `Starts.disperse` does.
Disperse = Callable[[int, np.random.Generator, bool], np.ndarray]
# Whether a point is a peak with the labels of exchangeable components swapped.
IsCopy = Callable[[np.ndarray, Peak], bool]

LARGEST_DIMENSION = 10_000  # the search holds some 400 vectors at a time
_STARTS, _SCREENED_STARTS, _POOL = 16, 4, 40
_START_ENTRIES = 96  # In few dimensions each maximization is short, so more starts are affordable.
_MOST_ROUNDS = 12
_MOST_PEAKS = 48  # no further round begins once this many peaks are known
_MOST_STALLS = 4  # how often one maximization may stall at points that prove not to be peaks
_CHECK_EVERY, _PACE_STEPS = 3, 24  # steps
_FEWEST_HITS = 3
_HELD_QUANTILES, _HELD_STEPS = (0.05, 0.3), 9
_MOST_SCANS = 8
# This many peaks suggest that there are more, with basins too small for a few starts to find.
_RUGGED = 3
_LARGE_POOL, _LARGE_POOL_ENTRIES, _LARGE_POOL_STARTS, _MOST_LARGE_POOLS = 8192, 2**16, 24, 3
_AMPLE_BUDGET, _TIGHT_BUDGET = 50_000, 3000  # in gradient evaluations
_MOST_UNSEEN = 0.1  # the share of the mass that may lie in modes not yet found


@dataclass(frozen=True)
class Modes:
    """What a search found."""

    # the peak of the mode with most mass; None if no peak was found, as in a funnel
    best: Peak | None
    rivals: list[Mode]  # the non-negligible modes by decreasing mass; empty if there is only one
    reached: list[Peak | None]  # the peak reached from each of the given starts
    heights: np.ndarray  # the final log density from each of those starts
    has_copies: bool = False  # whether some starts led to label-switched copies of a peak
    is_complete: bool = True  # false if important new modes were still being found at the end
    regions: Regions | None = None  # assigns each point to one of the rivals
    highest: Peak | None = None  # the peak of highest density, whatever its mass

    @classmethod
    def unknown(cls, starts: int) -> "Modes":
        """The result where no search is made."""
        return cls(None, [], [None] * starts, np.full(starts, np.inf))

    @property
    def peaks(self) -> list[Peak]:
        """The peaks of the modes that are not negligible, by decreasing mass."""
        return [mode.peak for mode in self.rivals] or ([self.best] if self.best else [])

    @property
    def groups(self) -> np.ndarray:
        """A group number for each rival. HMC moves easily between the modes of one group."""
        peaks, groups = self.peaks, np.arange(len(self.rivals))
        for number, mode in enumerate(self.rivals):
            for outlet in filter(peaks.__contains__, mode.outlets):
                groups[groups == groups[number]] = groups[peaks.index(outlet)]
        return groups

    def holding(self, share: float) -> list[Peak]:
        """The best peak, and the others whose modes may hold more than `share` of the mass."""
        upper = [self.shares_favoring(row) @ row for row in np.eye(len(self.rivals))]
        return self.peaks[:1] + [self.peaks[k] for k in range(1, len(upper)) if upper[k] > share]

    @property
    def shares(self) -> np.ndarray:
        """Each rival's share of their total mass."""
        return _shares(np.array([mode.log_mass for mode in self.rivals]))

    def shares_favoring(self, favors: np.ndarray) -> np.ndarray:
        """The shares if each rival's log mass is raised by `favors` standard errors."""
        masses, errors = np.array([(mode.log_mass, mode.error) for mode in self.rivals]).T
        return _shares(masses + favors * errors)


def _shares(log_masses: np.ndarray) -> np.ndarray:
    return np.exp(log_masses - np.logaddexp.reduce(log_masses))


def far_below(value: float, dimension: int) -> float:
    """A log density so far below `value` that even a very wide mode there has no real mass."""
    return value - 10 * (NEGLIGIBLE + dimension)


def find_modes(
    evaluate: Evaluate,
    disperse: Disperse,
    rng: np.random.Generator,
    starts: np.ndarray,
    is_copy: IsCopy | None = None,
    layout: Layout | None = None,
    budget: float = np.inf,
) -> Modes:
    """Maximize from the given `starts` and from dispersed ones, and estimate each mode's mass.

    The density must be finite at the `starts`, of which there is at least one. A mode that is
    already known is best given as one of them. A small `budget` of gradient evaluations reduces the
    search, but is not a strict limit: maximizations are finished, and rival modes are measured.
    """
    if starts.shape[1] > LARGEST_DIMENSION:
        return Modes.unknown(len(starts))
    with np.errstate(all="ignore"):
        dimension = starts.shape[1]
        layout = layout or Layout([slice(0, dimension)], [])
        search = _Search(evaluate, rng, is_copy, budget)
        count = _count_of_starts(dimension, budget)
        fresh, rest = _choose_starts(search.evaluate, disperse, rng, count)
        points, held = _with_held_starts(np.concatenate([starts, fresh]), rest, layout)
        reached, heights = search.climb(points, held)
        search.climb(search.unexplained(rest))
        search.screen_if_rugged(disperse, dimension)
        for _ in range(_MOST_ROUNDS - 1):
            if not search.needs_more_starts():
                break
            search.climb(_choose_starts(search.evaluate, disperse, rng, count)[0])
        is_scanned = search.scan(layout)
        modes = search.conclude(reached[: len(starts)], heights[: len(starts)])
        modes = replace(modes, is_complete=modes.is_complete and is_scanned)
    return replace(modes, highest=max(search.hits, key=lambda peak: peak.value, default=None))


def _count_of_starts(dimension: int, budget: float) -> int:
    if budget < _AMPLE_BUDGET:
        return _STARTS // 2 if budget < _TIGHT_BUDGET else _STARTS
    return max(_STARTS, _START_ENTRIES // dimension)


class _Pool(NamedTuple):
    """Points that have not been used as starts, by decreasing density."""

    x: np.ndarray
    values: np.ndarray
    gradients: np.ndarray


def _choose_starts(
    evaluate: Evaluate, disperse: Disperse, rng: np.random.Generator, count: int
) -> tuple[np.ndarray, _Pool]:
    """Choose mostly random starts, and the few best of a larger pool. Also return the rest."""
    plain = count - _SCREENED_STARTS
    kinds = (plain, False), (_POOL, False), (_POOL, True)
    points = np.concatenate([disperse(size, rng, tied) for size, tied in kinds])
    values, gradients = evaluate(points)
    finite = np.flatnonzero(values > -np.inf)
    order = np.concatenate([finite[:plain], finite[plain:][np.argsort(-values[finite[plain:]])]])
    rest = order[count:]
    return points[order[:count]], _Pool(points[rest], values[rest], gradients[rest])


def _with_held_starts(
    starts: np.ndarray, pool: _Pool, layout: Layout
) -> tuple[np.ndarray, np.ndarray | None]:
    """Add starts whose bounded coordinates are low, and a mask that fixes these at first.

    A scale that is free to move grows until it explains as noise any data that lie far from the
    prior. While it is held small, the locations must move to the data instead.
    """
    if not (layout.real and layout.bounded and len(pool.x)):
        return starts, None
    is_bounded = layout.is_bounded(starts.shape[1])
    low = np.sort(pool.x, axis=0)[[int(share * len(pool.x)) for share in _HELD_QUANTILES]]
    points = np.concatenate([starts, np.where(is_bounded, low, pool.x[0])])
    return points, (np.arange(len(points)) >= len(starts))[:, None] & is_bounded


@dataclass
class _Search:
    density: Evaluate
    rng: np.random.Generator
    is_copy: IsCopy | None
    budget: float  # the gradient evaluations that remain
    hits: dict[Peak, int] = field(default_factory=dict)  # how many climbs reached each peak
    has_copies: bool = False

    def evaluate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.budget -= len(points)
        return self.density(points)

    def climb(
        self, starts: np.ndarray, held: np.ndarray | None = None
    ) -> tuple[list[Peak | None], np.ndarray]:
        """Maximize from each start. Returns the peaks reached (or None) and the final values."""
        reached: list[Peak | None] = [None] * len(starts)
        if not len(starts):
            return reached, np.zeros(0)
        values, gradients = self.evaluate(starts)
        climbs = Climbs(starts, values, gradients, held)
        heights, stalls = climbs.values.copy(), np.zeros(len(starts), int)
        if not (values > -np.inf).all():
            climbs.keep(values > -np.inf)
        most_steps = 200 + 2 * min(starts.shape[1], 100)
        for step in range(1, most_steps + 1):
            stalled = climbs.step(self.evaluate)
            if climbs.held is not None:
                is_holding = climbs.is_holding
                if step == _HELD_STEPS or stalled[is_holding].all():
                    climbs.release(self.evaluate)
                stalled &= ~is_holding
            if step % _CHECK_EVERY and not stalled.any():
                continue
            ended = self._note_ends(climbs, stalled, stalls, reached)
            if step % _PACE_STEPS == 0:
                ended |= self._hopeless(climbs, heights[climbs.numbers], most_steps - step)
                heights[climbs.numbers] = climbs.values
            if ended.any():
                heights[climbs.numbers[ended]] = climbs.values[ended]
                climbs.keep(~ended)
            if not len(climbs.numbers):
                break
        heights[climbs.numbers] = climbs.values
        for peak in filter(None, reached):
            self.hits[peak] += 1
        return reached, heights

    def _note_ends(
        self, climbs: Climbs, stalled: np.ndarray, stalls: np.ndarray, reached: list[Peak | None]
    ) -> np.ndarray:
        """Record in `reached` the peaks that were reached, and return which climbs have ended."""
        ended = np.zeros(len(stalled), bool)
        for peak in self._peaks_just_above(climbs):
            for row in np.flatnonzero(peak.attracts(climbs) & ~ended).tolist():
                reached[climbs.numbers[row]], ended[row] = peak, True
        for row in np.flatnonzero(stalled & ~ended).tolist():
            number = climbs.numbers[row]
            stalls[number] += 1
            reached[number] = self._examine(climbs, row)
            ended[row] = reached[number] is not None or stalls[number] == _MOST_STALLS
        return ended

    def _peaks_just_above(self, climbs: Climbs) -> list[Peak]:
        gaps = np.array([peak.value + LEVEL for peak in self.hits])[:, None] - climbs.values
        is_near = ((gaps > 0) & (gaps < 2 + climbs.x.shape[1] / 2)).any(1)
        return [peak for peak, near in zip(self.hits, is_near, strict=True) if near]

    def _hopeless(self, climbs: Climbs, before: np.ndarray, steps_left: int) -> np.ndarray:
        """Flag the climbs that rise too slowly ever to come near the best known peak."""
        highest = max((peak.value for peak in self.hits), default=-np.inf)
        outlook = climbs.values + 3 * (climbs.values - before) * steps_left / _PACE_STEPS
        return outlook < far_below(highest, climbs.x.shape[1])

    def _examine(self, climbs: Climbs, row: int) -> Peak | None:
        """Return the peak at which a climb has stalled. If it is none, restart the climb."""
        x = climbs.x[row].copy()
        for peak in sorted(self.hits, key=lambda peak: peak.distance(x))[:1]:
            if is_on_slope(self.evaluate, x, peak):
                return peak
        (value,), (gradient,) = self.evaluate(x[None])
        around = survey(self.evaluate, x, value, climbs.curvature.covariance(row), self.rng)
        # With a diagonal metric too few directions are probed to tell a peak from a slope.
        is_top = around.root.ndim == 2 or np.sum((around.root * gradient) ** 2) < LEVEL
        if around.is_measured and is_top:
            return self._enter(Peak(x, float(value), gradient, around.metric))
        onward = x if around.higher is None else around.higher
        climbs.restart(row, onward, self.evaluate, around.covariance)
        return None

    def _enter(self, new: Peak) -> Peak:
        """Return a known peak that is the same mode as `new`, or else record and return `new`."""
        alike = [peak for peak in self.hits if abs(peak.value - new.value) < 1]
        alike.sort(key=lambda peak: peak.distance(new.x))
        for peak in alike:
            if self.is_copy and self.is_copy(new.x, peak):
                self.has_copies = True
                return peak
        if alike and share_ridge(self.evaluate, alike[0], new):
            return alike[0]
        self.hits[new] = 0
        return new

    def unexplained(self, pool: _Pool) -> np.ndarray:
        """The few best points of the pool at which the gradient leads away from every known peak.

        They may lie in a small basin. The mirror image of the highest peak is tried as well, since
        many models are nearly symmetric under a change of sign.
        """
        if not self.hits:
            return pool.x[:0]
        top = max(self.hits, key=lambda peak: peak.value)
        mirrored = -top.x[None], *self.evaluate(-top.x[None])
        x, values, gradients = (np.concatenate(pair) for pair in zip(mirrored, pool, strict=True))
        is_wanted = values > far_below(top.value, x.shape[1])
        for peak in self.hits:
            is_wanted &= row_products(gradients, peak.x - x) < 0
        return x[is_wanted][:_SCREENED_STARTS]

    def screen_if_rugged(self, disperse: Disperse, dimension: int) -> None:
        """If there are many peaks, try the best of far more starts, for as long as that helps."""
        for _ in range(_MOST_LARGE_POOLS):
            size = int(min(_LARGE_POOL, _LARGE_POOL_ENTRIES // dimension, self.budget / 3))
            if len(self.hits) < _RUGGED or size < 2 * _POOL:
                return
            highest = max(peak.value for peak in self.hits)
            points = disperse(size, self.rng, False)
            values = self.evaluate(points)[0]
            best = np.argsort(-values)[: min(_LARGE_POOL_STARTS, size // _POOL)]
            self.climb(points[best[values[best] > -np.inf]])
            if max(peak.value for peak in self.hits) < highest + 1:
                return

    def scan(self, layout: Layout) -> bool:
        """Search along rays from the peak with most mass, and from any major peaks so found.

        Returns whether all of those were scanned.
        """
        waiting = sorted(self.hits, key=lambda peak: peak.laplace_log_mass)[-1:]
        for _ in range(_MOST_SCANS):
            if not waiting:
                break
            known = set(self.hits)
            self.climb(scan_outward(self.evaluate, waiting.pop(), layout))
            for peak in self.hits:
                if peak not in known:
                    # It was found by a scan, not by chance, so it does not suggest further unseen
                    # modes.
                    self.hits[peak] = _FEWEST_HITS
                    waiting.append(peak)
            floor = max(peak.laplace_log_mass for peak in self.hits) - NEGLIGIBLE
            waiting = [peak for peak in waiting if peak.laplace_log_mass > floor]
            waiting.sort(key=lambda peak: peak.laplace_log_mass)
        return not waiting

    def needs_more_starts(self) -> bool:
        """Whether there are several peaks, and those that were rarely reached hold much mass."""
        if not 1 < len(self.hits) < _MOST_PEAKS or self.budget < _TIGHT_BUDGET:
            return False
        shares = _shares(np.array([peak.laplace_log_mass for peak in self.hits]))
        return bool(shares @ (np.array(list(self.hits.values())) < _FEWEST_HITS) > _MOST_UNSEEN)

    def conclude(self, reached: list[Peak | None], heights: np.ndarray) -> Modes:
        peaks, found = weigh(self.evaluate, list(self.hits), self.rng, self.budget)
        if not found:
            return Modes(peaks[0] if peaks else None, [], reached, heights, self.has_copies)
        # The modes never reached hold about as much mass as those reached exactly once (Good,
        # 1953).
        is_single = np.array([self.hits[mode.peak] == 1 for mode in found])
        shares = _shares(np.array([mode.log_mass for mode in found]))
        is_complete = bool(shares @ is_single < _MOST_UNSEEN or shares[0] > 1 - _MOST_UNSEEN)
        regions = Regions.around(peaks)
        return Modes(peaks[0], found, reached, heights, self.has_copies, is_complete, regions)
