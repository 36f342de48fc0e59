"""Saving and loading fits."""

import contextlib
import copy
import functools
import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ppl.effects import Handler, layers
from ppl.effects.handlers import Do
from ppl.effects.site import Plate
from ppl.errors import DataError, DataWarning, ModelError
from ppl.results import identity, marginals, simulated, thinned  # noqa: F401  # they register their kinds
from ppl.results.fit import Fit, make_fit
from ppl.results.origin import Origin
from ppl.results.posteriors import Approximation, Draws, Point, Posterior
from ppl.runtime import archive
from ppl.runtime.precision import precision
from ppl.runtime.program import stage
from ppl.runtime.source import warn
from ppl.tracing.binding import Data, bind
from ppl.tracing.freezing import freeze, stands_for
from ppl.tracing.imputation import read_but_not_imputed
from ppl.tracing.observations import observations
from ppl.tracing.problem import Problem, prepare
from ppl.tracing.survey import SiteInfo, is_learnt
from ppl.tracing.unread import without_unread
from ppl.tracing.watching import watch

_SITE_FIELDS = (
    *("name", "kind", "shape", "axes", "fixed", "family", "support", "event_dim", "discrete"),
    *("states", "bounds", "has_data", "complete", "is_gap"),
)
_FIT_FIELDS = ("method", "seed", "dtype", "converged", "history", "log_evidence", "evidence_kind")


def save(fit: Fit, path: str | os.PathLike[str]) -> None:
    archive.write(path, {**results(fit), "model": stored_model(fit)})


def results(fit: Fit) -> dict[str, Any]:
    """The sections of a file that `load` needs when it has no model."""
    origin, posterior = fit._origin, fit._posterior
    diagnostics = {key: x for key, x in fit.diagnostics.items() if archive.is_storable(x)}
    return {
        "fit": {**{key: getattr(fit, key) for key in _FIT_FIELDS}, "diagnostics": diagnostics},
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
    return tree if archive.is_storable(tree) else _learnt_by_path(tree)


def _learnt_by_path(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.flatten_with_path(tree)[0]
    return {jax.tree_util.keystr(path): leaf for path, leaf in leaves if is_learnt(leaf)}


def stored_model(fit: Fit) -> Mapping[str, Any]:
    if fit._origin.stored is not None:
        return fit._origin.stored
    with precision(fit.dtype):
        return describe_model(readers(fit), fit.params, _some_draws(fit._posterior))


def fitted_fingerprint(fit: Fit) -> Mapping[str, Any]:
    """What identifies the model of a fit that has it. Call it in the precision of the fit."""
    return identity.fingerprint(fit._origin.problem, fit.params, _some_draws(fit._posterior))


def readers(fit: Fit) -> list[Problem]:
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


def fitted_observations(fit: Fit) -> Mapping[str, np.ndarray]:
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


def load(
    path: str | os.PathLike[str], model: Callable[..., Any] | None = None, *, data: Any = None
) -> Fit:
    """Open a saved fit, or the results in a checkpoint. No code in the file is run.

    Summaries and draws need no `model`; `predict` and `log_likelihood` do. It must be the fitted
    one, or that under `ppl.do`. Pass `data` too if they held objects that a file cannot keep.

    >>> import pathlib, tempfile, ppl
    >>> from ppl import distributions as dist
    >>> from ppl.inference import optimize
    >>> def model(y):
    ...     ppl.observe("y", dist.Normal(ppl.sample("mean", dist.Normal(0, 1)), 1), y)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     optimize.fit(model, 3.0).save(pathlib.Path(folder, "fit.npz"))
    ...     fit = ppl.load(pathlib.Path(folder, "fit.npz"), model)
    >>> round(float(fit.mean("mean")), 3)
    1.5
    """
    content = archive.read(path, "fit", "sites", "plates", "params", "posterior", "model")
    with archive.reading(path):
        sites = {fields["name"]: SiteInfo(**fields) for fields in content["sites"]}
        plates = {fields["name"]: Plate(**fields) for fields in content["plates"]}
        kind, state = content["posterior"]["kind"], content["posterior"]["state"]
        if kind not in Posterior.kinds:
            raise DataError(f"{os.fspath(path)!r} holds a posterior of the unknown kind {kind!r}.")
        origin = Origin(sites, plates, stored=content["model"])
        posterior = Posterior.kinds[kind].from_state(state)
        fit = make_fit(origin, posterior, params=content["params"], **content["fit"])
        arguments = identity.unpack_data(content["model"]["data"])
        arguments = replace(arguments, columns=content["model"].get("columns", {}))
    return fit if model is None else _with_model(fit, model, arguments, data)


def _with_model(fit: Fit, model: Callable[..., Any], arguments: Data, data: Any) -> Fit:
    stored = stored_model(fit)
    if data is not None:
        arguments = bind(model, data)
        if change := identity.stored_data_difference(stored["data"], arguments):
            raise DataError(f"These are not the data that were fitted: {change}.")
    elif stored["left_out"]:
        raise DataError(
            f"The file could not keep the argument {stored['left_out'][0]!r}. "
            "Pass the fitted data again: ppl.load(path, model, data=data)."
        )
    with precision(fit.dtype):
        problem = fitted_problem(model, arguments, stored["fingerprint"])
        _warn_of_unimputed_gaps(problem)
        params = restored_params(problem, fit.params)
        posterior = fit._posterior.with_problem(problem)
        watch(problem)
    intervention = _frozen_interventions(model, problem.written)
    origin = Origin(problem.sites, problem.plates, lambda: problem, model=intervention)
    return with_parts(fit, origin, posterior, params)


def _frozen_interventions(model: Any, fitted: Callable[..., Any]) -> Callable[..., Any]:
    """The `ppl.do`s that `model` adds, as they are now, around the frozen model."""
    if stands_for(fitted, model):
        return fitted
    return Do(_frozen_interventions(model.function, fitted), copy.deepcopy(model.values))


def with_parts(fit: Fit, origin: Origin, posterior: Posterior, params: Mapping[str, Any]) -> Fit:
    """A loaded fit, with the parts that are rebuilt from code."""
    fields = {key: getattr(fit, key) for key in (*_FIT_FIELDS, "diagnostics")}
    return make_fit(origin, posterior, params=params, **fields)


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


def _warn_of_unimputed_gaps(problem: Problem) -> None:
    if not problem.simulators and (names := read_but_not_imputed(problem)):
        warn(
            f"The model reads the missing values of {names[0]!r}, but this stored fit did not "
            "impute them, so its posterior may be wrong. Fit the model again.",
            DataWarning,
        )


def restored_params(problem: Problem, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Put stored arrays back into the networks that they came from."""
    inits: dict[str, Any] = {}

    def arrays(values: Any) -> Any:
        run = problem.trace(values)
        inits.update({name: run[name].value for name in problem.param_names})
        return [x for x in jax.tree.leaves(inits) if isinstance(x, jax.Array)]

    if not problem.param_names:
        return dict(stored)
    values = problem.probe_values()
    computed = iter(stage(arrays, values).on_host(values))
    inits = jax.tree.map(lambda x: next(computed) if isinstance(x, jax.Array) else x, inits)
    return {
        name: _filled(name, inits[name], value) if name in inits else value
        for name, value in stored.items()
    }


def _filled(name: str, init: Any, stored: Any) -> Any:
    if archive.is_storable(init):
        return stored
    shapes = [{path: x.shape for path, x in xs.items()} for xs in (_learnt_by_path(init), stored)]
    if shapes[0] != shapes[1]:
        raise ModelError(f"This is not the model that was fitted: the param {name!r} differs.")
    return jax.tree.map_with_path(lambda path, x: stored.get(jax.tree_util.keystr(path), x), init)
