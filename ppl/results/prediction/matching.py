"""Which latents keep their posterior on new data, element by element, and which are drawn anew."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions.arrays import append_axes
from ppl.distributions.simulator import is_simulated
from ppl.effects import Handler, Site
from ppl.effects.site import Plate
from ppl.effects.stack import Forward
from ppl.errors import DataError, DataWarning, ModelError
from ppl.results.storage import identity
from ppl.runtime.jaxpr import blocks
from ppl.runtime.program import stage
from ppl.runtime.user_code.source import at, warn
from ppl.tracing.data import labels
from ppl.tracing.observations import observations
from ppl.tracing.problem import Problem
from ppl.tracing.survey import SiteInfo, is_learnt


@dataclass(frozen=True)
class Match:
    """Where a site's elements are among the fitted ones: by labelled axis, or -1 if unseen."""

    shape: tuple[int, ...]
    positions: Mapping[int, np.ndarray]

    @property
    def seen(self) -> np.ndarray:
        seen = np.ones(self.shape, bool)
        for axis, index in self.positions.items():
            seen &= append_axes(index >= 0, len(self.shape) - axis - 1)
        return seen

    def take(self, draws: np.ndarray) -> np.ndarray:
        """Rearrange fitted draws, (n, ...). Unseen elements get a filler."""
        for axis, index in self.positions.items():
            draws = draws.take(index, axis + 1)
        return draws


def row_plates(problem: Problem) -> set[str]:
    """The unlabelled plates that hold an observed site: with new data, they hold new rows."""
    axes = {axis for site in problem.of_kind("observe").values() for axis in site.axes}
    return {axis for axis in axes if axis is not None and problem.plates[axis].labels is None}


def match_latents(fitted: Problem, new: Problem, posterior: Collection[str]) -> dict[str, Match]:
    """The latents of `new` that keep their draws in `posterior`, for some elements at least."""
    for name, site in new.latents.items():
        if name not in fitted.latents and not site.is_gap:
            raise ModelError(
                f"With these data the model has a latent {name!r} that the fit did not have. To "
                f"draw the latents of new rows, put them in a plate with the rows.{at(site.line)}"
            )
    latents = {name: site for name, site in new.latents.items() if name in posterior}
    if new.data is fitted.data:
        return {name: Match(site.shape, {}) for name, site in latents.items()}
    rows, in_row_loops = row_plates(fitted), in_loops_of_rows(fitted)
    matches = {
        name: match_site(fitted.sites[name], fitted.plates, site, new.plates)
        for name, site in latents.items()
        if rows.isdisjoint(site.axes) and name not in in_row_loops and not site.is_gap
    }
    _warn_of_hidden_rows(fitted, new, matches)
    return {name: match for name, match in matches.items() if match.seen.any()}


def observations_differ(fitted: Problem, new: Problem) -> bool:
    before, now = observations(fitted), observations(new)
    return not all(np.array_equal(before[name], now.get(name, ()), True) for name in before)


def match_site(
    old: SiteInfo, old_plates: Mapping[str, Plate], new: SiteInfo, new_plates: Mapping[str, Plate]
) -> Match:
    positions = {}
    is_alike = old.axes == new.axes and len(old.shape) == len(new.shape)
    for axis, sizes in enumerate(zip(old.shape, new.shape, strict=True) if is_alike else ()):
        plate = new.axes[axis] if axis < len(new.axes) else None
        before, now = (
            (old_plates[plate].labels, new_plates[plate].labels) if plate else (None, None)
        )
        if plate and before is not None and now is not None:
            positions[axis] = labels.positions(f"Plate {plate!r}", before, now)
        elif plate and before is not None:
            raise DataError(f"Plate {plate!r} had labels in the fit, so it needs them here too.")
        elif sizes[0] != sizes[1]:
            is_alike = False
    if not is_alike:
        raise DataError(
            f"Site {new.name!r} was fitted with shape {old.shape}, but with these data has shape "
            f"{new.shape}, and nothing says which entries are the fitted ones. For new groups give "
            "its plate labels, as in ppl.plate('county', county.levels); for new rows put it in "
            "the plate of the observations. To forecast, fit with NaN for the future."
            + at(new.line)
        )
    return Match(new.shape, positions)


def match_beginning(
    old: SiteInfo, old_plates: Mapping[str, Plate], new: SiteInfo, new_plates: Mapping[str, Plate]
) -> Match | None:
    """As `match_site`, where unlabelled axes may have other lengths, and agree at their starts."""
    if old.axes != new.axes or len(old.shape) != len(new.shape):
        return None
    labelled = [axis for axis, name in enumerate(old.axes) if name and old_plates[name].labels]
    others = [axis for axis in range(len(old.shape)) if axis not in labelled]
    shape = tuple(new.shape[i] if i in labelled else size for i, size in enumerate(old.shape))
    positions = dict(match_site(old, old_plates, replace(new, shape=shape), new_plates).positions)
    for axis in others:
        steps = np.arange(new.shape[axis])
        positions[axis] = np.where(steps < old.shape[axis], steps, -1)
    return Match(new.shape, positions)


def in_loops_of_rows(problem: Problem) -> set[str]:
    """The latents in a `scan` or `vmap` that also holds an observed site."""
    if not any(None in site.axes for site in problem.latents.values()):
        return set()
    loops: dict[str, tuple[Any, ...]] = {}

    class Note(Handler):
        def handle(self, request: Site, forward: Forward) -> Site:
            if request.kind != "plate":
                loops[request.name] = request.loops
            return forward(request)

    stage(lambda values: problem.trace(values, handler=Note) and None, problem.probe_values())
    of_rows = {loop for name in problem.of_kind("observe") for loop in loops[name]}
    return {name for name in problem.latents if of_rows.intersection(loops[name])}


def _warn_of_hidden_rows(fitted: Problem, new: Problem, matches: Mapping[str, Match]) -> None:
    """A latent with an entry for each row, but outside their plate, is kept by position."""
    counts = {
        site.shape[0]
        for name, site in fitted.of_kind("observe").items()
        if site.shape and name in new.sites and new.sites[name].shape == site.shape
    }
    for name, match in matches.items():
        sizes = {size for axis, size in enumerate(match.shape) if axis not in match.positions}
        if sizes & counts - {1} and _arguments_differ(fitted, new):
            warn(
                f"Site {name!r} seems to have an entry for each row, but is not in the rows' "
                "plate, so the new rows get the fitted rows' values, by position. If they are "
                "other rows, put it in that plate, or fit them together."
                + at(new.sites[name].line),
                DataWarning,
            )


def _arguments_differ(fitted: Problem, new: Problem) -> bool:
    before, now = (identity.digests(identity.pack_data(p.data)[0]) for p in (fitted, new))
    return any(
        now[name] != before.get(name) for name in now if new.data.arguments[name] is not None
    )


def downstream(problem: Problem, sources: Collection[str], wrap: Callable[..., Any]) -> set[str]:
    """The sites whose distribution or value is affected, through any others, by the `sources`.

    `wrap(handler)` returns the model with `handler` put where it sees the sources' final values.
    """
    if not sources:
        return set()

    def effects(flag: Any) -> dict[str, Any]:
        model = wrap(lambda inner: _Mark(inner, sources, flag))
        run = problem.trace(handler=lambda _: _Follow(model))
        return {name: run[name].notes.get("causes", run[name].value) for name in problem.sites}

    traced, structure = blocks.trace_block(effects, False)
    reached = blocks.dependents(traced.block, traced.block.inputs)
    flags = structure.unflatten([slot in reached for slot in traced.block.outputs])
    return {name for name, flag in flags.items() if flag}


class _Mark(Handler):
    """Makes the values of some sites depend on a flag, which a trace can then follow."""

    def __init__(self, model: Callable[..., Any], names: Collection[str], flag: Any) -> None:
        super().__init__(model)
        self.names, self.flag = names, flag

    def handle(self, request: Site, forward: Forward) -> Site:
        site = forward(request)
        if request.name not in self.names or request.kind in ("plate", "constant"):
            return site

        def marked(x: Any) -> Any:
            return jnp.where(self.flag, x, x) if request.kind != "param" or is_learnt(x) else x

        return site.replace(value=jax.tree.map(marked, site.value))


class _Follow(Handler):
    """Makes each random site's value depend on its distribution, even if that cannot be drawn."""

    def handle(self, request: Site, forward: Forward) -> Site:
        if (distribution := request.distribution) is None:
            return forward(request)
        blank = np.zeros(distribution.shape(), int if distribution.support.is_discrete else float)
        if request.kind == "sample" and not is_simulated(distribution):
            causes = jnp.any(distribution.log_prob(blank) > 0)
        else:
            causes = jnp.any(distribution.sample(np.zeros(2, np.uint32)) > 0)
        value = request.value if request.fixed else jnp.where(causes, blank, blank)
        return forward(request.replace(value=value, notes={"causes": causes}))
