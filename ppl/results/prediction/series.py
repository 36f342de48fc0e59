"""Whether new data continue the fitted series, and which latents run along a series."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.errors import DataWarning, Error
from ppl.results.posteriors.kinds import Arrays
from ppl.results.prediction.beginnings import has_same_beginning
from ppl.results.prediction.matching import Match, in_loops_of_rows, match_beginning, row_plates
from ppl.runtime.program import stage
from ppl.runtime.user_code.source import warn
from ppl.tracing.checks.rows import taken
from ppl.tracing.missing.reading import Reading
from ppl.tracing.observations import observations
from ppl.tracing.problem import Problem
from ppl.tracing.survey import SiteInfo, survey


@dataclass(frozen=True)
class Series:
    """The `given` values of the observed sites of `new`, with NaN where they have none."""

    fitted: Problem
    new: Problem
    given: Arrays
    _longer: dict[int, Mapping[str, tuple[int, ...]]] = field(default_factory=dict)

    @cached_property
    def _before(self) -> Arrays:
        return observations(self.fitted)

    @cached_property
    def beginnings(self) -> Mapping[str, Match]:
        """Where the fitted observations are in the new ones, if these continue the fitted data.

        They do if they begin with the fitted values, or are left out while the covariates do, and
        if the model treats that beginning as it did in the fit.
        """
        if not (self.has_values or self._has_longer_covariates()):
            return {}
        matches, is_informative = {}, False
        for name in self._before.keys() & self.given.keys():
            if (match := self.match(name)) is None or self._has_shrunk(name):
                return {}
            before = self._aligned(name, match)
            counted, is_fixed = ~np.isnan(before), self.new.sites[name].fixed
            fitted, given = before[counted], self.given[name][counted]
            if self.has_values and not _is_same(fitted, given):
                self._warn_if_nearly_equal(name, fitted, given)
                return {}
            matches[name] = match
            is_informative |= bool(counted.any()) and not is_fixed
        latents = {name: match for name in self._sites if (match := self.match(name))}
        sites = matches | latents
        if is_informative and has_same_beginning(self.fitted, self._before, self.new, sites):
            return matches
        return {}

    def _warn_if_nearly_equal(self, name: str, fitted: np.ndarray, given: np.ndarray) -> None:
        site, gap = self.new.sites[name], np.abs(given - fitted).max()
        if (self._steps or site.is_chain or None in site.axes) and gap < 0.01 * fitted.std():
            warn(
                f"The new values of {name!r} begin like the fitted ones, but differ by up to "
                f"{gap:.2g}, so they count as another series. To continue the fitted series, "
                "pass its values unrounded.",
                DataWarning,
            )

    @cached_property
    def has_values(self) -> bool:
        sites = self.new.sites
        return any(not (np.isnan(x).all() or sites[k].fixed) for k, x in self.given.items())

    def _has_longer_covariates(self) -> bool:
        """Whether the model may have a series, and the covariates are the fitted ones and more."""
        sites = self.fitted.sites.values()
        if not (self._of_rows or any(site.is_chain or None in site.axes for site in sites)):
            return False
        before = dict(self.fitted.data.arrays())
        is_longer = any(x.size > before[k].size for k, x in self._covariates.items() if k in before)
        return is_longer and self._has_fitted_covariates()

    @cached_property
    def _covariates(self) -> Arrays:
        arrays = ((name, x) for name, x in self.new.data.arrays() if x.ndim)
        return {name: x for name, x in arrays if not (x.dtype.kind == "f" and np.isnan(x).all())}

    @cached_property
    def unchanged_tables(self) -> set[str]:
        """The observed sites in a plate all of whose values are the fitted ones, as of groups."""
        sites = {k: x for k, x in self.new.of_kind("observe").items() if k in self._before}
        changed = [k for k in sites if not np.array_equal(self._before[k], self.given[k], True)]
        plates = {None, *(axis for name in changed for axis in sites[name].axes)}
        loose = {size for name in changed if not sites[name].axes for size in sites[name].shape}
        plates |= {name for name, plate in self.new.plates.items() if plate.size in loose}
        return {k for k, x in sites.items() if changed and x.axes and plates.isdisjoint(x.axes)}

    def _has_shrunk(self, name: str) -> bool:
        old, now = self.fitted.sites[name], self.new.sites[name]
        return any(now.shape[axis] < old.shape[axis] for axis in _unlabelled(self.fitted, old))

    def fitted_values(self, name: str) -> np.ndarray:
        """The new values of an observed site that the fit has taken in, and NaN elsewhere."""
        match = self.beginnings.get(name)
        return (
            np.full(self.given[name].shape, np.nan) if match is None else self._aligned(name, match)
        )

    def _aligned(self, name: str, match: Match) -> np.ndarray:
        return np.where(match.seen, match.take(self._before[name][None])[0], np.nan)

    def match(self, name: str) -> Match | None:
        old, now = self.fitted.sites[name], self.new.sites[name]
        return match_beginning(old, self.fitted.plates, now, self.new.plates)

    @property
    def has_news(self) -> bool:
        """Whether any value is given that the fit has not taken in."""
        return any(flags.any() for flags in self.news.values())

    @cached_property
    def news(self) -> Arrays:
        """The entries with values that the fit has not seen; with no values, the added ones."""
        if not self.has_values and self.beginnings:
            return {name: ~match.seen for name, match in self.beginnings.items()}
        return {k: np.isnan(self.fitted_values(k)) & ~np.isnan(x) for k, x in self.given.items()}

    @cached_property
    def _sites(self) -> dict[str, SiteInfo]:
        names = self.fitted.latents.keys() & self.new.latents.keys()
        return {name: self.fitted.sites[name] for name in names if self._is_comparable(name)}

    @cached_property
    def _steps(self) -> dict[str, int]:
        """For each latent that is a chain or is in a scan, the axis of its steps."""
        sites = self._sites
        steps = {name: len(x.shape) - x.event_dim for name, x in sites.items() if x.is_chain}
        return steps | {k: axis for k, axis in _scanned_axes(self.fitted).items() if k in sites}

    @cached_property
    def _of_rows(self) -> set[str]:
        rows = row_plates(self.fitted)
        plated = {name for name, site in self._sites.items() if rows.intersection(site.axes)}
        return plated | in_loops_of_rows(self.fitted)

    def extended(self) -> dict[str, Match]:
        """The shared chains that now have another number of steps, as one indexed by year may.

        A chain with a step for each row is shared only if no values and no new covariates say
        that it may be another series.
        """
        matches = {}
        for name, axis in self._steps.items():
            old, now = self.fitted.sites[name], self.new.sites[name]
            resized = [i for i in _unlabelled(self.fitted, old) if old.shape[i] != now.shape[i]]
            if resized != [axis] or name in self._of_rows:
                continue
            if name in self.latents and (self.has_values or not self._has_fitted_covariates()):
                continue
            if match := self.match(name):
                matches[name] = match
        return matches

    def _has_fitted_covariates(self) -> bool:
        """Whether each array of the new data that is not blank begins with the fitted one."""
        before = dict(self.fitted.data.arrays())
        return all(
            name in before
            and x.ndim == before[name].ndim
            and np.array_equal(x[tuple(map(slice, before[name].shape))], before[name])
            for name, x in self._covariates.items()
        )

    @cached_property
    def latents(self) -> set[str]:
        """The latents with an entry for each step of an observed series.

        A chain over something else, such as age groups, is a prior on effects and no series.
        """
        axes = {name: [axis] for name, axis in self._steps.items()}
        for name, site in self._sites.items():
            if name not in axes and name not in self._of_rows and not site.has_process:
                axes[name] = _unlabelled(self.fitted, site)
        return {x for x in axes if any(self._runs_with_data(x, axis) for axis in axes[x])}

    def _is_comparable(self, name: str) -> bool:
        old, now = self.fitted.sites[name], self.new.sites[name]
        return len(old.shape) == len(now.shape) and not old.is_gap

    def _runs_with_data(self, name: str, axis: int) -> bool:
        """Whether the length of a latent's axis follows that of an observed axis."""
        before, now = self.fitted.sites[name].shape[axis], self.new.sites[name].shape[axis]
        for other in self._before.keys() & self.given.keys():
            for old, new in zip(self._before[other].shape, self.given[other].shape, strict=False):
                if old - before != new - now:
                    continue
                if before != now and (abs(new - now) <= 1 or self.beginnings):
                    return True
                if name in self._steps and old == before:
                    return True
                longer = self._shapes_with_one_more(old) if 2 * before >= old else {}
                if name in longer and longer[name][axis : axis + 1] == (before + 1,):
                    return True
        return False

    def _shapes_with_one_more(self, length: int) -> Mapping[str, tuple[int, ...]]:
        """The shapes of the sites if each axis of the data of this length repeated its last row."""
        if length not in self._longer:
            self._longer[length] = _shapes_on(self.fitted, length)
        return self._longer[length]

    @cached_property
    def carried_forward(self) -> set[str]:
        """The latents in a plate of rows whose first entries the last row reads, as in a cumsum."""
        plates = row_plates(self.fitted)
        rows = {
            name: site
            for name, site in self.new.latents.items()
            if site.axes and site.axes[0] in plates and site.shape[0] > 1
        }
        if not rows:
            return set()
        last = {name: np.zeros(x.shape, bool) for name, x in self.given.items() if x.size > 1}
        for flags in last.values():
            flags[-1] = True
        unknown = {name: np.ones(site.shape, bool) for name, site in rows.items()}
        read = Reading(self.new, unknown | last).ancestors(last)
        return {name for name in rows if read[name][0].any()}


def _is_same(fitted: np.ndarray, given: np.ndarray) -> bool:
    """Values may have passed through float32, if that is slight beside their own spread."""
    errors = np.abs(given - fitted)
    is_rounding = (errors <= 1e-6 * np.abs(fitted)).all()
    return bool(is_rounding and (not errors.any() or errors.max() <= 1e-3 * fitted.std()))


def _unlabelled(problem: Problem, site: SiteInfo) -> list[int]:
    labelled = [i for i, name in enumerate(site.axes) if name and problem.plates[name].labels]
    return [i for i in range(len(site.shape)) if i not in labelled]


def _shapes_on(problem: Problem, length: int) -> dict[str, tuple[int, ...]]:
    index = np.r_[np.arange(length), length - 1]

    def longer(value: Any) -> Any:
        if isinstance(value, np.ndarray) and length in value.shape[1:]:
            return value.take(index, 1 + value.shape[1:].index(length))
        return value

    arguments = jax.tree.map(longer, dict(taken(problem.data, length, index).arguments))
    try:
        found = survey(problem.written, replace(problem.data, arguments=arguments), problem.like)
    except (Error, TypeError, ValueError, IndexError):
        return {}  # the model fixes the length in some other way
    return {
        name: np.shape(site.value) for name, site in found.sites.items() if site.kind == "sample"
    }


def _scanned_axes(problem: Problem) -> dict[str, int]:
    """For each latent in a `ppl.scan`, the axis of its steps."""
    if not any(None in site.axes for site in problem.latents.values()):
        return {}
    axes: dict[str, int] = {}

    class Note(Handler):
        def handle(self, request: Site, forward: Forward) -> Site:
            flags = [loop.is_series for loop in request.loops]
            if request.kind == "sample" and any(flags):
                axes[request.name] = flags.index(True)
            return forward(request)

    stage(lambda values: problem.trace(values, handler=Note) and None, problem.probe_values())
    return axes
