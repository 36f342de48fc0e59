"""Drawing the posterior of a new observation from the estimator that NPE has trained.

The estimator is valid only for the model that was simulated. So most of this module checks that the
new data change the observed values and nothing else.
"""

from dataclasses import replace

import jax
import numpy as np

from ppl.errors import DataError, DataWarning, InferenceError
from ppl.results.origin import Origin
from ppl.results.posteriors.base import Arrays
from ppl.results.posteriors.scaling import EXTRAPOLATION_WARNING
from ppl.results.posteriors.simulated import Simulated, estimated_draws
from ppl.results.storage import identity
from ppl.runtime.program import stage
from ppl.runtime.user_code.source import warn
from ppl.tracing.data.binding import Data
from ppl.tracing.observations import observations
from ppl.tracing.problem import Problem
from ppl.tracing.stand_ins import InputStandIn

_REFIT = "The estimator has learnt nothing about that: run sbi.fit on the new data."


def flat_observation(problem: Problem) -> np.ndarray:
    """Return all the observed values in one vector, with NaN where one is missing or masked."""
    return _flattened(observations(problem))


def _flattened(observed: Arrays) -> np.ndarray:
    return np.concatenate([np.ravel(x) for x in observed.values()], dtype=float)


def sample_for_observation(
    posterior: Simulated, origin: Origin, new: Problem, n: int, seed: int
) -> dict[str, np.ndarray]:
    """Return `n` draws of the latents given the observation in `new`, without any simulation."""
    estimator = posterior.estimator
    if estimator is None:
        raise InferenceError(
            "ABC gives the posterior of the fitted observation alone. For one that answers new "
            'observations too, use sbi.fit(model, data, method="npe").'
        )
    _require_same_sites(origin.problem, new)
    observation = flat_observation(new)
    if (np.isnan(observation) == estimator.present).any():
        raise DataError(f"The new observation has other entries missing than the fitted. {_REFIT}")
    _require_same_settings(origin, new)
    _require_same_distributions(origin, new)
    if estimator.is_extrapolating(observation):
        warn(EXTRAPOLATION_WARNING, DataWarning)
    return estimated_draws(estimator, new, observation, n, seed)


def _require_same_sites(fitted: Problem, new: Problem) -> None:
    before, now = ({name: site.shape for name, site in p.sites.items()} for p in (fitted, new))
    for name in {**before, **now}:
        if before.get(name) != now.get(name):
            raise DataError(
                f"Site {name!r} was simulated with the shape {before.get(name)}, but with these "
                f"data has {now.get(name)}. Pass one observation at a time, shaped as the fitted."
            )


def _require_same_settings(origin: Origin, new: Problem) -> None:
    """Raise if an argument has changed, unless the observations are computed from it.

    Any other argument may reach the simulator through its closure, where the check of the
    distributions could not see it.
    """
    fitted = origin.problem
    before, structure = jax.tree.flatten_with_path(dict(fitted.data.arguments))
    now = dict(jax.tree.flatten_with_path(dict(new.data.arguments))[0])
    for path in now.keys() ^ dict(before).keys():
        raise _changed_argument(path)
    observation = _flattened(origin.observations)
    for path, old in before:
        if _digest(old) == _digest(now[path]):
            continue
        if not isinstance(old, np.ndarray | float | int) or np.shape(old) != np.shape(now[path]):
            raise _changed_argument(path)
        leaves = [now[path] if other == path else leaf for other, leaf in before]
        swapped = replace(fitted, data=Data(jax.tree.unflatten(structure, leaves)))
        if np.array_equal(flat_observation(swapped), observation, equal_nan=True):
            # Different raw data may have the same summaries, so see if any change has an effect.
            leaves = [old + np.ones_like(old) if p == path else leaf for p, leaf in before]
            perturbed = replace(fitted, data=Data(jax.tree.unflatten(structure, leaves)))
            if np.array_equal(flat_observation(perturbed), observation, equal_nan=True):
                raise _changed_argument(path)


def _digest(leaf: object) -> str | None:
    """Return a hash of an argument, or None if it is of a type that has none."""
    return identity.data_digests(Data({"leaf": leaf})).get("leaf")


def _changed_argument(path: jax.tree_util.KeyPath) -> DataError:
    name = str(path[0].key) + jax.tree_util.keystr(path[1:])
    return DataError(f"The argument {name!r} is not as it was in the simulations. {_REFIT}")


def _require_same_distributions(origin: Origin, new: Problem) -> None:
    """Raise if the new data change the distribution of any site.

    An argument that is observed may also be an input, as the first value of a series is.
    """
    fitted = origin.problem
    values = fitted.probe_values()
    for name, value in origin.observations.items():
        values[name] = np.nan_to_num(value)

    def terms(problem: Problem) -> dict[str, np.ndarray]:
        return stage(lambda x: problem.log_terms(x, handler=InputStandIn), values).on_host(values)

    before, now = terms(fitted), terms(new)
    for name in fitted.of_kind("sample", "observe"):
        if not np.allclose(before[name], now[name], rtol=1e-9, atol=0, equal_nan=True):
            raise DataError(f"The new data change the inputs of site {name!r}. {_REFIT}")
