"""Opening a stored fit."""

import copy
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax

from ppl.effects.handlers import Do
from ppl.effects.site import Plate
from ppl.errors import DataError, DataWarning, ModelError
from ppl.results.fit import Fit, make_fit
from ppl.results.origin import Origin
from ppl.results.posteriors.kinds import Posterior
from ppl.results.storage import identity
from ppl.results.storage.contents import FIT_FIELDS, fitted_problem, learnt_by_path, stored_model
from ppl.runtime import archive
from ppl.runtime.precision import precision
from ppl.runtime.program import stage
from ppl.runtime.user_code.source import warn
from ppl.tracing.data.binding import Data, bind
from ppl.tracing.frozen.freezing import stands_for
from ppl.tracing.frozen.watching import watch
from ppl.tracing.missing.imputation import read_but_not_imputed
from ppl.tracing.problem import Problem
from ppl.tracing.survey import SiteInfo


def load(
    path: str | os.PathLike[str], model: Callable[..., Any] | None = None, *, data: Any = None
) -> Fit:
    """Open a saved fit, or the results in a checkpoint. No code in the file is run.

    Args:
        path: A file that `Fit.save` or an engine's `checkpoint` option wrote.
        model: The model that was fitted, or that model under `ppl.do`. Summaries and draws do not
            need it, but `predict` and `log_likelihood` do.
        data: The fitted data. They are needed only with `model`, and only if they held objects that
            a file cannot keep.

    Returns:
        The `Fit`.

    Raises:
        DataError: If the file cannot be read or is damaged, or if `data` are needed but are absent
            or differ from the fitted data.
        ModelError: If `model` is not the model that was fitted.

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
    fields = {key: getattr(fit, key) for key in (*FIT_FIELDS, "diagnostics")}
    return make_fit(origin, posterior, params=params, **fields)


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
    shapes = [{path: x.shape for path, x in xs.items()} for xs in (learnt_by_path(init), stored)]
    if shapes[0] != shapes[1]:
        raise ModelError(f"This is not the model that was fitted: the param {name!r} differs.")
    return jax.tree.map_with_path(lambda path, x: stored.get(jax.tree_util.keystr(path), x), init)
