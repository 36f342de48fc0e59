"""Which entries of a prediction's sites keep the values that they have in the posterior."""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from ppl.results.posteriors.kinds import Arrays
from ppl.results.prediction.forward import Known
from ppl.results.prediction.matching import Match, downstream, match_latents, row_plates
from ppl.results.prediction.series import Series
from ppl.tracing.problem import Problem
from ppl.tracing.survey import SiteInfo


def latents_to_draw(series: Series) -> list[str]:
    """The fitted latents that a prediction may use. Those of other rows can be many."""
    fitted, new = series.fitted, series.new
    has_process = any(site.has_process for site in fitted.sites.values())
    if new.data is fitted.data or has_process or series.beginnings:
        return list(fitted.latents)
    rows = row_plates(fitted)
    shared = [x for x, site in fitted.latents.items() if rows.isdisjoint(site.axes)]
    of_rows = {name for name in fitted.gaps if not _has_only_labels(fitted, fitted.sites[name])}
    gaps = {fitted.gaps[name].latent for name in of_rows if name not in series.unchanged_tables}
    return [name for name in shared if name not in gaps]


class Reuse:
    """What the new data of a `series` take from the `posterior`. `redrawn` sites take nothing."""

    def __init__(self, series: Series, posterior: Arrays, redrawn: Collection[str]) -> None:
        self.fitted, self.new, self.given = series.fitted, series.new, series.given
        self._series, self._posterior, self._redrawn = series, posterior, redrawn
        self._is_new = self.new.data is not self.fitted.data

    @cached_property
    def _of_series(self) -> set[str]:
        """The latents of series, where new values say whether these are the fitted series."""
        series = self._series
        return (
            series.latents if self._is_new and (series.has_values or series.beginnings) else set()
        )

    @cached_property
    def shared(self) -> Known:
        """The latents that belong to no new row or series: they keep their posterior by label."""
        names = self._posterior.keys() - self._redrawn - self._of_series
        extended = self._series.extended() if self._is_new else {}
        matches = {name: match for name, match in extended.items() if name in names}
        matches |= match_latents(self.fitted, self.new, names - matches.keys())
        return Known.matched(matches, self._posterior)

    @cached_property
    def _beginnings(self) -> dict[str, Match]:
        """Where each fitted latent lies in its new form, if the data continue the fitted ones."""
        if not (self._is_new and self._series.beginnings):
            return {}
        names = (self._posterior.keys() & self.new.latents.keys()) - set(self._redrawn)
        return {name: match for name in names if (match := self._series.match(name))}

    @property
    def has_news(self) -> bool:
        return self._is_new and self._series.has_news

    def for_replicates(self) -> Known:
        """A series goes on from its fitted states, but rows that are passed again are new rows."""
        names = set(self._of_series)
        if self._beginnings:
            names |= self._series.carried_forward
        fixed = [name for name, site in self.new.of_kind("observe").items() if site.fixed]
        return self.shared | self._continued(names) | self._imputed(fixed)

    def for_likelihood(self) -> Known:
        return self.for_replicates() | self._imputed(self.given)

    def for_filling(self) -> Known:
        own = self._beginnings.keys() - self.shared.values.keys()
        return self.shared | self._continued(own) | self._imputed(self.given)

    @property
    def appended(self) -> Arrays | None:
        """Which observed entries follow the fitted ones; None if there are no such entries."""
        is_continued = self._is_new and self._series.beginnings
        return self._series.news if is_continued and self.has_news else None

    def for_appended(self, draws: int) -> Known:
        """All that the fit has seen or inferred, and none of the values that follow it."""
        known = self.for_filling()
        values, entries = dict(known.values), dict(known.entries)
        for name in self.given.keys() - self._redrawn:
            seen = self._series.fitted_values(name)
            imputed = np.where(np.isnan(seen), values[name], seen) if name in values else seen
            values[name] = np.broadcast_to(imputed, (draws, *seen.shape))
            entries[name] = ~np.isnan(seen) | entries.get(name, False)
        return Known(values, entries)

    def _continued(self, names: Collection[str]) -> Known:
        matches = {name: match for name, match in self._beginnings.items() if name in names}
        return Known.matched(matches, self._posterior)

    def _imputed(self, names: Collection[str]) -> Known:
        """The values that the fit gave to the missing entries of some observed sites."""
        values, entries = {}, {}
        for name, gap in self.fitted.gaps.items():
            is_drawn = name not in self._redrawn and gap.latent in self._posterior
            if name in names and is_drawn and (match := self._match_of_gap(name)):
                values[name] = match.take(gap.spread(self._posterior[gap.latent]))
                was_imputed = match.take(gap.imputed[None])[0] & match.seen
                entries[name] = was_imputed & np.isnan(self.given[name])
        return Known(values, entries)

    def _match_of_gap(self, name: str) -> Match | None:
        if not self._is_new:
            return Match(self.fitted.sites[name].shape, {})
        if name in self._of_groups:
            return self._series.match(name)
        return self._series.beginnings.get(name)

    @cached_property
    def _of_groups(self) -> set[str]:
        """The observed sites that all rows share, or that belong to labelled groups."""
        observed = self.new.of_kind("observe")
        names = {name for name, site in observed.items() if _has_only_labels(self.new, site)}
        names |= self._series.unchanged_tables
        return {
            x for x in names if observed[x].shape or observed[x].fixed or names != set(observed)
        }

    def group_covariates(self) -> set[str]:
        """Those of them with missing entries that other rows read. New rows do not inform them."""
        new, of_rows = self.new, self.given.keys() - self._of_groups
        return {
            name
            for name in self._of_groups
            if of_rows and np.isnan(self.given[name]).any()
            if of_rows & downstream(new, [name], lambda mark: mark(new.model))
        }

    def inferable(self) -> dict[str, np.ndarray]:
        """The entries of latents that a row's or a series' own values may inform.

        The effect of a new group is not among them: it would carry one row's value to another.
        """
        new = self.new
        fresh = [name for name in new.latents if not self.shared.has_all(name)]
        observed = [set(site.axes) for site in new.of_kind("observe").values()]
        own = set(self._of_series)
        own |= {
            x
            for x in fresh
            if (axes := set(new.sites[x].axes)) and any(map(axes.issubset, observed))
        }
        if own and not own.issuperset(fresh):
            own |= downstream(new, own, lambda mark: mark(new.model))
        return {
            name: ~self.shared.entries.get(name, np.zeros(new.sites[name].shape, bool))
            for name in fresh
            if name in own
        }


def _has_only_labels(problem: Problem, site: SiteInfo) -> bool:
    """Whether it is a single number, or has one number or vector for each labelled group."""
    is_labelled = all(axis and problem.plates[axis].labels for axis in site.axes)
    is_whole = len(site.axes) + site.event_dim == len(site.shape) and not site.is_chain
    return is_labelled and is_whole and bool(site.axes or not site.shape)
