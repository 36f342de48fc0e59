"""Whether new data continue the fitted series, and which latents run along a series."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.results.matching import Match, match_beginning, row_plates
from ppl.results.posteriors import Arrays
from ppl.runtime.program import stage
from ppl.tracing.observations import observations
from ppl.tracing.problem import Problem
from ppl.tracing.reading import Reading
from ppl.tracing.survey import SiteInfo


@dataclass(frozen=True)
class Series:
    """The `given` values of the observed sites of `new`, with NaN where they have none."""

    fitted: Problem
    new: Problem
    given: Arrays

    @cached_property
    def _before(self) -> Arrays:
        return observations(self.fitted)

    @cached_property
    def beginnings(self) -> Mapping[str, Match]:
        """Where the fitted observations are in the new ones, if these begin with all of them."""
        if all(np.isnan(x).all() for x in self.given.values()):
            return {}
        matches, is_informative = {}, False
        for name in self._before.keys() & self.given.keys():
            if (match := self.match(name)) is None:
                return {}
            before = self._aligned(name, match)
            counted = ~np.isnan(before)
            if (before[counted] != self.given[name][counted]).any():
                return {}
            matches[name] = match
            is_informative |= bool(counted.any()) and not self.new.sites[name].fixed
        return matches if is_informative else {}

    def _aligned(self, name: str, match: Match) -> np.ndarray:
        return np.where(match.seen, match.take(self._before[name][None])[0], np.nan)

    def match(self, name: str) -> Match | None:
        old, now = self.fitted.sites[name], self.new.sites[name]
        return match_beginning(old, self.fitted.plates, now, self.new.plates)

    @property
    def has_news(self) -> bool:
        """Whether any value is given that the fit has not taken in."""
        for name, values in self.given.items():
            match = self.beginnings.get(name)
            is_new = True if match is None else np.isnan(self._aligned(name, match))
            if (is_new & ~np.isnan(values)).any():
                return True
        return False

    @cached_property
    def latents(self) -> set[str]:
        """The latents with an entry for each step of an observed series.

        A chain over something else, such as age groups, is a prior on effects and no series.
        """
        sites = {
            name: self.new.sites[name] for name in self.fitted.latents if name in self.new.sites
        }
        steps = {name: len(x.shape) - x.event_dim for name, x in sites.items() if x.is_chain}
        steps |= {name: axis for name, axis in _scanned_axes(self.fitted).items() if name in sites}
        return {name for name, axis in steps.items() if self.runs_with_data(sites[name], axis)}

    def runs_with_data(self, site: SiteInfo, axis: int) -> bool:
        """Whether an observed axis has the latent's length, or has grown with it and is one off."""
        before, now = self.fitted.sites[site.name].shape[axis], site.shape[axis]
        for name in self._before.keys() & self.given.keys():
            for old, new in zip(self._before[name].shape, self.given[name].shape, strict=False):
                if old - before == new - now and abs(new - now) <= (before != now):
                    return True
        return False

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
