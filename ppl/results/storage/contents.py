"""What a file keeps of a fit, and how its model is recognised."""

import contextlib
import functools
import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ppl.effects import Handler, layers
from ppl.effects.handlers import Do
from ppl.effects.site import Plate
from ppl.errors import DataError, DataWarning, ModelError
from ppl.results.posteriors.kinds import Approximation, Draws, Point, Posterior
from ppl.results.record import FitRecord
from ppl.results.storage import identity
from ppl.runtime import archive
from ppl.runtime.precision import precision
from ppl.tracing.data.binding import Data
from ppl.tracing.frozen.freezing import freeze
from ppl.tracing.frozen.unread import without_unread
from ppl.tracing.observations import observations
from ppl.tracing.preparation import prepare
from ppl.tracing.problem import Problem
from ppl.tracing.survey import is_learnt

_SITE_FIELDS = (
    *("name", "kind", "shape", "axes", "fixed", "family", "support", "event_dim", "discrete"),
    *("states", "bounds", "has_data", "complete", "is_gap"),
)
FIT_FIELDS = ("method", "seed", "dtype", "converged", "history", "log_evidence", "evidence_kind")


def save(fit: FitRecord, path: str | os.PathLike[str]) -> None:
    archive.write(path, {**results(fit), "model": stored_model(fit)})


def results(fit: FitRecord) -> dict[str, Any]:
    """The sections of a file that `load` needs when it has no model."""
    origin, posterior = fit._origin, fit._posterior
    diagnostics = {key: x for key, x in fit.diagnostics.items() if archive.is_storable(x)}
    return {
        "fit": {**{key: getattr(fit, key) for key in FIT_FIELDS}, "diagnostics": diagnostics},
        "sites": [{key: getattr(s, key) for key in _SITE_FIELDS} for s in origin.sites.values()],
        "plates": [_plate_fields(plate) for plate in origin.plates.values()],
        "params": {name: _storable_param(tree) for name, tree in fit.params.items()},
        "posterior": {"kind": posterior.kind, "state": posterior.state()},
    }


def _plate_fields(plate: Plate) -> dict[str, Any]:
    labels = plate.labels and tuple(map(identity.storable_label, plate.labels))
    return {"name": plate.name, "size": plate.size, "labels": labels}


def _storable_param(tree: Any) -> Any:
    """A param as it is; or, of a network or the like, its learnt arrays by their paths."""
    return tree if archive.is_storable(tree) else learnt_by_path(tree)


def learnt_by_path(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.flatten_with_path(tree)[0]
    return {jax.tree_util.keystr(path): leaf for path, leaf in leaves if is_learnt(leaf)}


def stored_model(fit: FitRecord) -> Mapping[str, Any]:
    if fit._origin.stored is not None:
        return fit._origin.stored
    with precision(fit.dtype):
        return describe_model(readers(fit), fit.params, _some_draws(fit._posterior))


def fitted_fingerprint(fit: FitRecord) -> Mapping[str, Any]:
    """What identifies the model of a fit that has it. Call it in the precision of the fit."""
    return identity.fingerprint(fit._origin.problem, fit.params, _some_draws(fit._posterior))


def readers(fit: FitRecord) -> list[Problem]:
    """The fit's model, and its guide if it has one: the functions that read its data."""
    guide = getattr(fit._posterior, "guide", None)
    return [fit._origin.problem, *([guide] if isinstance(guide, Problem) else [])]


def _some_draws(posterior: Posterior) -> list[dict[str, np.ndarray]]:
    """A few draws, from the kinds of posterior that have them at hand."""
    if isinstance(posterior, Point):
        return [dict(posterior.values)]
    if isinstance(posterior, Approximation):
        chains = posterior.chains
    elif isinstance(posterior, Draws) and not posterior.is_empty:
        chains = posterior.values
    else:
        return []
    return [
        {name: x[0, int(share * x.shape[1])] for name, x in chains.items() if x.size}
        for share in (0, 1 / 3, 2 / 3)
    ]


def fitted_observations(fit: FitRecord) -> Mapping[str, np.ndarray]:
    if fit._origin.stored is not None:
        return fit._origin.stored["observed"]
    with precision(fit.dtype):
        return observations(fit._origin.problem)


def describe_model(
    problems: Sequence[Problem], params: Mapping[str, Any], draws: Sequence[Mapping[str, Any]] = ()
) -> dict[str, Any]:
    """What a file keeps of a model, and of the data that it or its guide reads.

    The model is the first of the `problems`. Call this in the precision of the fit.
    """
    problem = problems[0]
    data, left_out = identity.pack_data(without_unread(problems))
    return {
        "fingerprint": identity.fingerprint(problem, params, draws),
        "data": data,
        "columns": dict(problem.data.columns),
        "left_out": left_out,
        "observed": observations(problem),
    }


def fitted_problem(model: Any, data: Data, fingerprint: Mapping[str, Any]) -> Problem:
    """The problem that was fitted: that of `model`, or of a model that it intervenes on."""
    if not callable(model):
        raise ModelError(f"The model must be a function, but is {model!r:.80}.")
    if isinstance(model, Do):
        try:
            return fitted_problem(model.function, data, fingerprint)
        except ModelError:
            pass  # the intervention may have been part of the fit
    problem, change = _compared(model, data, fingerprint)
    if problem is None and layers.may_have_layers():
        problem, _ = _compared(_LayersAsGiven(freeze(model)), data, fingerprint)
    if problem is None:
        raise ModelError(
            f"This is not the model that was fitted: {change}. Pass that model, or load the "
            "fit without one."
        )
    return problem


class _LayersAsGiven(Handler):
    """Runs a network as the first release fitted it: with one dropout mask, and learnt state."""

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        with layers.as_given():
            return self.function(*arguments, **keywords)


def _compared(
    model: Any, data: Data, fingerprint: Mapping[str, Any]
) -> tuple[Problem | None, str | None]:
    """The model's problem if it is the fitted one, and otherwise how it differs."""
    try:
        problem = _prepared_as_fitted(model, data, fingerprint["sites"])
        change = identity.model_difference(fingerprint, problem, strict=False)
    except (TypeError, DataError) as error:
        return None, f"it does not run on the fitted data, {list(data.arguments)} ({error})"
    return None if change else problem, change


def _prepared_as_fitted(model: Any, data: Data, sites: Collection[str]) -> Problem:
    """The model with latents for its missing values only if the fit, of these `sites`, has them.

    It has none if a deterministic site that reads them was added later, or if it was stored by a
    release that imputed nothing.
    """
    prepared = functools.partial(prepare, model, data, needs_density=False)
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        with contextlib.suppress(ModelError, DataError):
            problem = prepared()
            if all(name in sites for name, site in problem.latents.items() if site.is_gap):
                return problem if not problem.simulators else prepared(imputes=False)
        return prepared(imputes=False)
