"""Missing values as latent variables.

The missing entries of a site that something reads become one more latent, with a flat prior. They
are put into the site's value, so its own distribution scores them and its readers see them. Every
engine then meets an ordinary model.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from ppl.distributions.arrays import append_axes, last_axes, namespace
from ppl.distributions.missing import Missing, MissingStates
from ppl.effects import Handler, Site
from ppl.effects.site import Plate
from ppl.effects.stack import Forward, send
from ppl.runtime.user_code.source import Line


@dataclass(frozen=True, eq=False)
class Gap:
    """The `missing` entries of a site. Those that are `imputed` form the site named `latent`.

    The others drop out: nothing that counts reads them. The latent has a row for each imputed
    event, unless it is `in_place`. Then it has the site's own shape and plates, which lets a
    minibatch sum out the finite values of its own rows.
    """

    missing: np.ndarray
    imputed: np.ndarray
    latent: str
    prior: Missing
    line: Line = None
    in_place: bool = False

    @property
    def events(self) -> np.ndarray:
        """As `imputed`, with one flag for each row of the latent."""
        return np.asarray(self.imputed.any(last_axes(self.prior.event_dim)))

    def spread(self, latent: Any) -> Any:
        """Put values of the latent, with any leading axes, in the shape of the whole site.

        The entries that are not imputed get a filler.
        """
        if self.in_place:
            return latent
        rows = np.maximum(np.cumsum(self.events) - 1, 0).reshape(self.events.shape)
        return latent[(..., rows, *[slice(None)] * self.prior.event_dim)]


Gaps = Mapping[str, Gap]


class Imputing(Handler):
    """Declares the latent of each gap, and fills the sites' values from them."""

    def __init__(self, model: Callable[..., Any], gaps: Gaps) -> None:
        super().__init__(model)
        self.gaps = gaps
        self._spread: dict[str, Any] = {}

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        run = copy.copy(self)  # each call has its own latents, so threads can share the handler
        # They are declared first, as a site in a loop cannot declare one for all the steps.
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
        if request.kind == "sample":  # the entries that are known are given as its value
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
    """The site that holds the density of a latent of which some entries are imputed."""
    return f"{name} given its parents"


def _declare(gap: Gap) -> Any:
    positions = np.argwhere(np.atleast_1d(gap.events)).tolist()
    labels = tuple(x[0] if len(x) == 1 else ", ".join(map(str, x)) for x in positions)
    plates = (Plate(gap.latent, len(labels), labels),)
    send(Site(gap.latent, "plate", plates=plates, line=gap.line))
    return send(Site(gap.latent, "sample", gap.prior, plates=plates, line=gap.line)).value


def _declare_in_place(gap: Gap, request: Site, forward: Forward) -> Any:
    prior = MissingStates(gap.prior.support, ~request.part_of(gap.imputed))
    where: dict[str, Any] = {"plates": request.plates, "loops": request.loops, "line": request.line}
    return forward(Site(gap.latent, "sample", prior, scale=request.scale, **where)).value


def _present(request: Site, missing: Any) -> Any:
    if request.mask is None:
        return ~missing
    return append_axes(request.mask, np.ndim(missing) - np.ndim(request.mask)) & ~missing


def with_fillers(request: Site, missing: Any) -> Any:
    """The site's value with a point of the support where it is `missing`, typed as a draw is."""
    support, shape = request.distribution.support, request.distribution.shape()
    filler = support.feasible_like(np.zeros(shape, int))
    given = filler if request.value is None else request.value
    xp, missing, given, filler = namespace(missing, given, filler)
    value = xp.where(missing, filler, given)
    return value.astype(int if support.is_discrete else float)


def as_drawn(site: Site) -> Site:
    """Make integers of complete counts, which are floats if another column of theirs has gaps."""
    is_count = site.distribution.support.is_discrete and site.value.dtype.kind == "f"
    return site.replace(value=site.value.astype(int)) if is_count else site
