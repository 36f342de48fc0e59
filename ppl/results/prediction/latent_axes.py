"""Which latents of a fitted model have an axis of steps, and which belong to its rows."""

from dataclasses import dataclass
from functools import cached_property

from ppl.results.prediction.matching import (
    Match,
    latents_in_row_loops,
    loops_around_sites,
    match_prefix,
    row_plates,
)
from ppl.tracing.problem import Problem
from ppl.tracing.survey import SiteInfo


@dataclass(frozen=True)
class LatentAxes:
    """The axes of the latents that a model has both on the `fitted` data and on the `new` data."""

    fitted: Problem
    new: Problem

    @cached_property
    def sites(self) -> dict[str, SiteInfo]:
        """The fitted latents that the new problem also has, with the same number of axes."""
        new = self.new.latents
        return {
            name: site
            for name, site in self.fitted.latents.items()
            if name in new and len(site.shape) == len(new[name].shape) and not site.is_gap
        }

    @cached_property
    def steps(self) -> dict[str, int]:
        """The axis of the steps, for each latent that is a Markov chain or is in a `ppl.scan`."""
        sites = self.sites
        axes = {name: len(x.shape) - x.event_dim for name, x in sites.items() if x.is_chain}
        for name, loops in loops_around_sites(self.fitted).items():
            is_scan = [loop.is_series for loop in loops]
            if name in sites and any(is_scan):
                axes[name] = is_scan.index(True)
        return axes

    @cached_property
    def of_rows(self) -> set[str]:
        """The latents that share an unlabelled plate or a loop with an observed site."""
        rows = row_plates(self.fitted)
        in_plates = {name for name, site in self.sites.items() if rows.intersection(site.axes)}
        return in_plates | latents_in_row_loops(self.fitted)

    def match(self, name: str) -> Match | None:
        """Line any site up with its fitted form, by label or else from the start of each axis."""
        old, now = self.fitted.sites[name], self.new.sites[name]
        return match_prefix(old, self.fitted.plates, now, self.new.plates)

    def unlabelled(self, name: str) -> list[int]:
        """Return the axes of any fitted site that have no labels."""
        site, plates = self.fitted.sites[name], self.fitted.plates
        labelled = [axis for axis, plate in enumerate(site.axes) if plate and plates[plate].labels]
        return [axis for axis in range(len(site.shape)) if axis not in labelled]
