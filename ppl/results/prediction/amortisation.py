"""Answering a new observation with the estimator that NPE has trained."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ppl.errors import DataError, DataWarning, InferenceError
from ppl.results.posteriors.scaling import UNLIKE
from ppl.results.posteriors.simulated import Simulated, estimated_draws
from ppl.results.storage import identity
from ppl.runtime.program import stage
from ppl.runtime.user_code.source import warn
from ppl.tracing.data.binding import Data
from ppl.tracing.observations import observations
from ppl.tracing.problem import Problem
from ppl.tracing.stand_ins import OnInputs

_REFIT = "The estimator has learnt nothing about that: run sbi.fit on the new data."


def flat_observation(problem: Problem) -> np.ndarray:
    """All the observed values in one vector, with NaN where one is missing or masked."""
    return np.concatenate([np.ravel(x) for x in observations(problem).values()], dtype=float)


def answer(
    posterior: Simulated, fitted: Problem, new: Problem, n: int, seed: int
) -> dict[str, np.ndarray]:
    estimator = posterior.estimator
    if estimator is None:
        raise InferenceError(
            "ABC gives the posterior of the fitted observation alone. For one that answers new "
            'observations too, use sbi.fit(model, data, method="npe").'
        )
    _require_same_sites(fitted, new)
    observation = flat_observation(new)
    if (np.isnan(observation) == estimator.present).any():
        raise DataError(f"The new observation has other entries missing than the fitted. {_REFIT}")
    _require_same_settings(fitted, new)
    _require_same_distributions(fitted, new)
    if estimator.is_extrapolating(observation):
        warn(UNLIKE, DataWarning)
    return estimated_draws(estimator, new, observation, n, seed)


def _require_same_sites(fitted: Problem, new: Problem) -> None:
    before, now = ({name: site.shape for name, site in p.sites.items()} for p in (fitted, new))
    for name in {**before, **now}:
        if before.get(name) != now.get(name):
            raise DataError(
                f"Site {name!r} was simulated with the shape {before.get(name)}, but with these "
                f"data has {now.get(name)}. Pass one observation at a time, shaped as the fitted."
            )


def _require_same_settings(fitted: Problem, new: Problem) -> None:
    """Only arguments that the observations are made from may change.

    Any other may reach the simulator through its closure, where nothing else would see it.
    """
    before, structure = jax.tree.flatten_with_path(dict(fitted.data.arguments))
    now = dict(jax.tree.flatten_with_path(dict(new.data.arguments))[0])
    for path in now.keys() ^ dict(before).keys():
        raise _changed(path)
    observation = flat_observation(fitted)
    for path, old in before:
        if identity.data_difference(_digests(old), Data({"leaf": now[path]})) is None:
            continue
        if not isinstance(old, np.ndarray | float | int) or np.shape(old) != np.shape(now[path]):
            raise _changed(path)
        leaves = [now[path] if other == path else leaf for other, leaf in before]
        swapped = replace(fitted, data=Data(jax.tree.unflatten(structure, leaves)))
        if np.array_equal(flat_observation(swapped), observation, equal_nan=True):
            # Other raw data may have the same summaries; a nudge tells if they are read at all.
            leaves = [old + np.ones_like(old) if p == path else leaf for p, leaf in before]
            nudged = replace(fitted, data=Data(jax.tree.unflatten(structure, leaves)))
            if np.array_equal(flat_observation(nudged), observation, equal_nan=True):
                raise _changed(path)


def _digests(leaf: Any) -> dict[str, str]:
    return identity.digests(identity.pack_data(Data({"leaf": leaf}))[0])


def _changed(path: Any) -> DataError:
    name = str(path[0].key) + jax.tree_util.keystr(path[1:])
    return DataError(f"The argument {name!r} is not as it was in the simulations. {_REFIT}")


def _require_same_distributions(fitted: Problem, new: Problem) -> None:
    """An argument that is observed may be an input too, as the start of a series is."""
    values = fitted.probe_values()
    for name, value in observations(fitted).items():
        values[name] = np.nan_to_num(value)

    def terms(problem: Problem) -> dict[str, np.ndarray]:
        return stage(lambda x: problem.log_terms(x, handler=OnInputs), values).on_host(values)

    before, now = terms(fitted), terms(new)
    for name in fitted.of_kind("sample", "observe"):
        if not np.allclose(before[name], now[name], rtol=1e-9, atol=0, equal_nan=True):
            raise DataError(f"The new data change the inputs of site {name!r}. {_REFIT}")
