"""Missing values as latent variables.

The missing entries of a site that the model reads become one extra latent, with a flat prior. Its
values are inserted into the site's observed value, so the site's own distribution gives them their
density, and the rest of the model sees them. Every engine then receives an ordinary model.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ppl.distributions.arrays import append_axes, last_axes, to_common_backend
from ppl.distributions.missing import Missing, MissingStates
from ppl.effects import Handler, Site
from ppl.effects.site import Plate
from ppl.effects.stack import Forward, send
from ppl.runtime.types import AnyArray, Model
from ppl.runtime.user_code.source import Line


@dataclass(frozen=True, eq=False)
class Gap:
    """The missing entries of one site.

    Attributes:
        missing: Which entries of the site are missing.
        imputed: Which of those become latents. The others affect nothing, and are left out.
        latent: The name of the latent site that holds the imputed entries.
        prior: That latent's flat prior.
        line: The line of the user's code that declares the site.
        in_place: Whether the latent has the site's own shape and plates, so that a minibatch can
            sum out the finite values in its own rows. Otherwise it has one row per imputed event.
    """

    missing: np.ndarray
    imputed: np.ndarray
    latent: str
    prior: Missing
    line: Line = None
    in_place: bool = False

    @property
    def events(self) -> np.ndarray:
        """Which of the site's events are imputed. Each of those is one row of the latent."""
        return np.asarray(self.imputed.any(last_axes(self.prior.event_dim)))

    def spread(self, latent: AnyArray) -> Any:
        """Rearrange values of the latent, which may have leading axes, into the shape of the site.

        The entries that are not imputed get arbitrary values.
        """
        if self.in_place:
            return latent
        rows = np.maximum(np.cumsum(self.events) - 1, 0).reshape(self.events.shape)
        return latent[(..., rows, *[slice(None)] * self.prior.event_dim)]


Gaps = Mapping[str, Gap]


class Imputing(Handler):
    """Declares the latent of each gap, and fills the sites' missing entries from it."""

    def __init__(self, model: Model, gaps: Gaps) -> None:
        super().__init__(model)
        self.gaps = gaps
        self._spread: dict[str, AnyArray] = {}

    def __call__(self, /, *arguments: object, **keywords: object) -> object:
        run = copy.copy(self)  # each call has its own latents, so threads can share the handler
        # Declare the latents first, because a site in a loop cannot declare one for all the steps.
        run._spread = {
            name: gap.spread(jnp.asarray(_declare(gap)))
            for name, gap in self.gaps.items()
            if gap.imputed.any() and not gap.in_place
        }
        return Handler.__call__(run, *arguments, **keywords)

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.name not in self.gaps or request.kind not in ("observe", "sample"):
            return forward(request)
        gap, latent = self.gaps[request.name], self._spread.get(request.name)
        missing, imputed = request.part_of(gap.missing), request.part_of(gap.imputed)
        if request.kind == "sample":  # for a partly known latent, an outer handler gives the value
            known = forward(request).value
            request = request.replace(name=conditional_name(request.name), value=known)
        value = with_fillers(request, missing)
        if gap.in_place:
            value = jnp.where(imputed, _declare_in_place(gap, request, forward), value)
        elif latent is not None:
            value = jnp.where(imputed, request.part_of(latent), value)
        mask = None
        if request.mask is not None or (gap.missing != gap.imputed).any():
            mask = _present(request, missing) | imputed
        filled = request.replace(kind="observe", value=value, mask=mask, complete=True)
        return forward(filled.replace(recorded=request.value))


def conditional_name(name: str) -> str:
    """Name the site that holds the density of a latent that is partly known and partly imputed."""
    return f"{name} given its parents"


def _declare(gap: Gap) -> AnyArray:
    """Declare a gap's latent, in a plate whose labels are the positions of the imputed events."""
    positions = np.argwhere(np.atleast_1d(gap.events)).tolist()
    labels = tuple(x[0] if len(x) == 1 else ", ".join(map(str, x)) for x in positions)
    plates = (Plate(gap.latent, len(labels), labels),)
    send(Site(gap.latent, "plate", plates=plates, line=gap.line))
    return send(Site(gap.latent, "sample", gap.prior, plates=plates, line=gap.line)).value


def _declare_in_place(gap: Gap, request: Site, forward: Forward) -> AnyArray:
    prior = MissingStates(gap.prior.support, ~request.part_of(gap.imputed))
    latent = Site(gap.latent, "sample", prior, scale=request.scale, plates=request.plates)
    return forward(latent.replace(loops=request.loops, line=request.line)).value


def _present(request: Site, missing: AnyArray) -> AnyArray:
    if request.mask is None:
        return ~missing
    return append_axes(request.mask, np.ndim(missing) - np.ndim(request.mask)) & ~missing


def with_fillers(request: Site, missing: ArrayLike) -> AnyArray:
    """Return the site's value with a point of the support in each `missing` entry.

    The result has the type of a draw: integers for a discrete site, and floats for any other.
    """
    support, shape = request.distribution.support, request.distribution.shape()
    filler = support.feasible_like(np.zeros(shape, int))
    given = filler if request.value is None else request.value
    xp, missing, given, filler = to_common_backend(missing, given, filler)
    value = xp.where(missing, filler, given)
    return value.astype(int if support.is_discrete else float)


def as_drawn(site: Site) -> Site:
    """Cast a discrete site's complete value to integers.

    It may be stored as floats because it was taken from an array that has NaN elsewhere.
    """
    is_count = site.distribution.support.is_discrete and site.value.dtype.kind == "f"
    return site.replace(value=site.value.astype(int)) if is_count else site
