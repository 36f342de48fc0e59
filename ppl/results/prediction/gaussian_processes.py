"""Predicting a fitted Gaussian process at new inputs, by conditioning on its fitted values."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ppl.distributions import GaussianProcess
from ppl.distributions.arrays import as_float
from ppl.distributions.base import Wrapper
from ppl.distributions.processes import condition_process, predictive
from ppl.effects import Handler, Site
from ppl.effects.stack import Forward
from ppl.errors import DataError, DataWarning, StructureError
from ppl.results.posteriors.base import Arrays
from ppl.results.prediction.matching import Match, match_site, row_plates
from ppl.results.record import FitRecord
from ppl.runtime.types import AnyArray, Model, Shape
from ppl.runtime.user_code.source import at, warn
from ppl.tracing.problem import Problem


class FittedProcesses:
    """The Gaussian processes of a prediction that are conditioned on their fitted values.

    Args:
        fit: The fit.
        new: The model on the data to predict. Its latent processes are conditioned if these are not
            the fitted data.
        posterior: Draws of the fitted latents, as `{name: (draws, ...)}`.
        include_observed: Whether to condition the observed processes too.
        affected: Sites that are never conditioned, such as those that an intervention affects.

    Attributes:
        names: The sites that are conditioned.
        draws: The posterior draws that `condition` needs, one at a time.
    """

    def __init__(
        self,
        fit: FitRecord,
        new: Problem,
        posterior: Arrays,
        *,
        include_observed: bool,
        affected: Collection[str] = (),
    ) -> None:
        self._fitted, self._params = fit._origin.problem, fit.params
        wanted = {"sample": new.data is not self._fitted.data, "observe": include_observed}
        self.names = {
            name
            for name, site in new.of_kind("sample", "observe").items()
            if site.has_process and wanted[site.kind] and not site.fixed and name not in affected
        } & set(self._fitted.sites)
        found = {name: _match_functions(self._fitted, new, name) for name in sorted(self.names)}
        self._matches = {name: match for name, match in found.items() if match is not None}
        self.draws = {name: posterior[name] for name in self._fitted.latents if self._matches}

    def condition(self, model: Model, draw: Arrays) -> Model:
        """Return the model with each process conditioned on its fitted values at one draw."""
        if not self._matches:
            return model
        run = self._fitted.trace({**self._params, **draw}, handler=_NoteProcesses)
        fitted_values = {
            name: _fitted_values(run[name], match) for name, match in self._matches.items()
        }
        return _ConditionProcesses(model, fitted_values)


def _match_functions(fitted: Problem, new: Problem, name: str) -> Match | None:
    """Match the functions in a site's batch to the fitted ones, or return None if all are new."""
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
    """Records each site's process in its notes, so that loops stack it over their steps."""

    def handle(self, request: Site, forward: Forward) -> Site:
        if isinstance(request.distribution, GaussianProcess):
            request = request.replace(notes={**request.notes, "process": request.distribution})
        return forward(request)


class _FittedValues(NamedTuple):
    """What a process is conditioned on, with its functions in the order of the new labels."""

    process: GaussianProcess  # at the fitted inputs, with a mean of 0
    offset: AnyArray  # the fitted values minus the fitted mean
    present: AnyArray | None  # False where there is no fitted value; None if all are there


def _fitted_values(site: Site, match: Match) -> _FittedValues:
    if "process" not in site.notes:
        raise site.error(
            "its GaussianProcess is wrapped in another distribution, so it cannot be carried to "
            "new inputs. Sample the process itself, and transform its value afterwards.",
            StructureError,
        )
    process, shape = site.notes["process"], np.shape(site.value)
    loops = sum(plate.name is None for plate in site.plates)

    def rearranged(array: AnyArray, steps: int = 0) -> AnyArray:
        # A parameter's first `steps` axes are those of loops. Its others broadcast from the right.
        gap = range(steps, steps + len(shape) - np.ndim(array))
        whole: Any = jnp.broadcast_to(jnp.expand_dims(array, tuple(gap)), shape)
        return match.take(whole[None])[0]

    present = None if site.present is None else rearranged(site.present)
    if not match.seen.all():
        seen = np.broadcast_to(match.seen[..., None], (*match.shape, shape[-1]))
        present = seen if present is None else present & seen
    noise = rearranged(process.noise, loops) if process.noise.ndim > 1 + loops else process.noise
    origin = jnp.zeros_like(process.x[..., 0, :1])
    offset = rearranged(site.value) - rearranged(process.loc, loops)
    return _FittedValues(process._replace(loc=origin, noise=noise, _ranks=()), offset, present)


class _ConditionProcesses(Handler):
    """Replaces the prior of each process with its distribution given the fitted values."""

    def __init__(self, model: Model, known: Mapping[str, _FittedValues]) -> None:
        super().__init__(model)
        self.known = known

    def handle(self, request: Site, forward: Forward) -> Site:
        if request.name not in self.known or request.distribution is None:
            return forward(request)
        prior = request.distribution
        before, offset, present = jax.tree.map(request.part_of, self.known[request.name])
        if before.x.shape[1] != prior.x.shape[1]:
            raise request.error(
                f"it was fitted on inputs of shape {before.x.shape}, and the new ones have "
                f"{prior.x.shape}. Give the same columns.",
                DataError,
            )
        conditional = condition_process(prior, before, offset, present)
        if request.kind == "sample" and before.x.shape == prior.x.shape:
            has_same_inputs = jnp.all(as_float(before.x) == as_float(prior.x))
            kept = has_same_inputs if present is None else has_same_inputs & present
            with_kept = _KeptAtFittedInputs(conditional, kept, as_float(prior.loc) + offset)
            return forward(request.replace(distribution=with_kept))
        return forward(request.replace(distribution=conditional))


class _KeptAtFittedInputs(Wrapper):
    """A latent process that returns its fitted `value` wherever `where` is True.

    At the fitted inputs a conditional draw would add new noise to values that are already known.
    """

    def __init__(self, base: GaussianProcess, where: AnyArray, value: AnyArray) -> None:
        self.base, self.where, self.value = base, where, value
        super().__init__(base.batch_shape, base.event_shape)

    def draw(self, key: jax.Array, shape: Shape) -> jax.Array:
        return jnp.where(self.where, self.value, self.base.draw(key, shape))

    def log_density(self, value: AnyArray) -> jax.Array:
        return self.base.log_density(value)


class SparsePredictive(Handler):
    """Gives a sparse process its predictive density, instead of the bound that fitting uses."""

    def handle(self, request: Site, forward: Forward) -> Site:
        return forward(request.replace(distribution=predictive(request.distribution)))
