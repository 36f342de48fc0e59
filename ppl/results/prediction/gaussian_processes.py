"""Carrying a fitted Gaussian process over to new inputs."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions import GaussianProcess
from ppl.distributions.arrays import Shape, as_float
from ppl.distributions.base import Wrapper
from ppl.distributions.processes import given, predictive
from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.errors import DataError, DataWarning, StructureError
from ppl.results.posteriors.kinds import Arrays
from ppl.results.prediction.matching import Match, match_site, row_plates
from ppl.results.record import FitRecord
from ppl.runtime.user_code.source import at, warn
from ppl.tracing.problem import Problem

Model = Callable[..., Any]


class Carried:
    """The processes of `new` that are to be drawn given their values in the fit.

    Those are the latent ones, if the data are new, and with `observed` the observed ones too.
    """

    def __init__(
        self,
        fit: FitRecord,
        new: Problem,
        posterior: Arrays,
        *,
        observed: bool,
        moved: Collection[str] = (),
    ) -> None:
        self._fitted, self._params = fit._origin.problem, fit.params
        wanted = {"sample": new.data is not self._fitted.data, "observe": observed}
        self.names = {
            name
            for name, site in new.of_kind("sample", "observe").items()
            if site.has_process and wanted[site.kind] and not site.fixed and name not in moved
        } & set(self._fitted.sites)
        found = {name: _match_functions(self._fitted, new, name) for name in sorted(self.names)}
        self._matches = {name: match for name, match in found.items() if match is not None}
        self.draws = {name: posterior[name] for name in self._fitted.latents if self._matches}

    def around(self, model: Model, draw: Arrays) -> Model:
        """The model with each process conditioned, at one of the `draws`."""
        if not self._matches:
            return model
        run = self._fitted.trace({**self._params, **draw}, handler=_NoteProcesses)
        known = {name: _rearranged(run[name], match) for name, match in self._matches.items()}
        return _Conditioning(model, known)


def _match_functions(fitted: Problem, new: Problem, name: str) -> Match | None:
    """Where each function in the site's batch is among the fitted ones; None if all are new."""
    old, now = (replace(p.sites[name], shape=p.sites[name].shape[:-1]) for p in (fitted, new))
    plates = sorted(row_plates(fitted).intersection(now.axes))
    if not plates or new.data is fitted.data:
        return match_site(old, fitted.plates, now, new.plates)
    warn(
        f"Site {name!r} is in the unlabelled plate {plates[0]!r}, which holds new rows, so its "
        "functions are drawn from the prior. To predict the fitted ones, give that plate labels."
        + at(now.line),
        DataWarning,
    )
    return None


class _NoteProcesses(Handler):
    def handle(self, request: Site, forward: Forward) -> Site:
        if isinstance(request.distribution, GaussianProcess):
            request = request.replace(notes={**request.notes, "process": request.distribution})
        return forward(request)


def _rearranged(site: Site, match: Match) -> dict[str, Any]:
    """A fitted process and its offsets from its mean, in the order of the new labels."""
    if "process" not in site.notes:
        raise site.error(
            "its GaussianProcess is wrapped in another distribution, so it cannot be carried to "
            "new inputs. Sample the process itself, and transform its value afterwards.",
            StructureError,
        )
    process, shape = site.notes["process"], np.shape(site.value)
    loops = sum(plate.name is None for plate in site.plates)

    def taken(array: Any, steps: int = 0) -> Any:
        # A parameter lines up with the loops from the left, and with the rest from the right.
        gap = range(steps, steps + len(shape) - np.ndim(array))
        whole: Any = jnp.broadcast_to(jnp.expand_dims(array, tuple(gap)), shape)
        return match.take(whole[None])[0]

    present = None if site.present is None else taken(site.present)
    if not match.seen.all():
        seen = np.broadcast_to(match.seen[..., None], (*match.shape, shape[-1]))
        present = seen if present is None else present & seen
    noise = taken(process.noise, loops) if process.noise.ndim > 1 + loops else process.noise
    origin = jnp.zeros_like(process.x[..., 0, :1])
    return {
        "process": process._replace(loc=origin, noise=noise, _ranks=()),
        "offset": taken(site.value) - taken(process.loc, loops),
        "present": present,
    }


class _Conditioning(Handler):
    def __init__(self, model: Model, known: Mapping[str, Any]) -> None:
        super().__init__(model)
        self.known = known

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.name not in self.known or request.distribution is None:
            return forward(request)
        known, prior = jax.tree.map(request.part_of, self.known[request.name]), request.distribution
        before, offset, present = known["process"], known["offset"], known["present"]
        if before.x.shape[1] != prior.x.shape[1]:
            raise request.error(
                f"it was fitted on inputs of shape {before.x.shape}, and the new ones have "
                f"{prior.x.shape}. Give the same columns.",
                DataError,
            )
        process: Any = given(prior, before, offset, present)
        if request.kind == "sample" and before.x.shape == prior.x.shape:
            unmoved = jnp.all(as_float(before.x) == as_float(prior.x))
            kept = unmoved if present is None else unmoved & present
            process = _Kept(process, kept, as_float(prior.loc) + offset)
        return forward(request.replace(distribution=process))


class _Kept(Wrapper):
    """A latent process at the fitted inputs keeps its values, noise and all."""

    def __init__(self, base: GaussianProcess, where: Any, value: Any) -> None:
        self.base, self.where, self.value = base, where, value
        super().__init__(base.batch_shape, base.event_shape)

    def draw(self, key: jax.Array, shape: Shape) -> jax.Array:
        return jnp.where(self.where, self.value, self.base.draw(key, shape))

    def log_density(self, value: Any) -> jax.Array:
        return self.base.log_density(value)


class Predictive(Handler):
    """Gives the rows of a sparse process their predictive density, in place of the bound on it."""

    def handle(self, request: Site, forward: Forward) -> Site:
        return forward(request.replace(distribution=predictive(request.distribution)))
