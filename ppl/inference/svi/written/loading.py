"""`svi.load`: opening a saved fit together with its written guide."""

import numpy as np

from ppl.errors import ModelError
from ppl.inference.svi.checks import check_roles
from ppl.inference.svi.written.checks import check_sites, prepare_guide
from ppl.inference.svi.written.sampling import GuidePosterior, Sampler
from ppl.results import loading
from ppl.results.fit import Fit
from ppl.results.posteriors.base import Posterior
from ppl.results.posteriors.kinds import Approximation
from ppl.runtime.precision import precision
from ppl.runtime.types import FilePath, Model


def load(
    path: FilePath,
    model: Model,
    guide: Model,
    *,
    data: object = None,
) -> Fit:
    """Open a saved fit together with its guide function, so that it can encode new rows.

    Args:
        path: A file that `Fit.save` or the `checkpoint` option wrote.
        model: The model that was fitted.
        guide: The guide function that was fitted. For a `guides.Guide`, use `ppl.load` instead.
        data: The fitted data. They are needed only if they held objects that a file cannot keep.

    Returns:
        The `Fit`.

    Raises:
        DataError: In the same cases as `ppl.load`.
        ModelError: If the model or the guide is not the one that was fitted.

    >>> import pathlib, tempfile, ppl
    >>> from ppl import distributions as dist
    >>> from ppl.inference import svi
    >>> def model(y):
    ...     with ppl.plate("row", len(y)):
    ...         ppl.observe("y", dist.Normal(ppl.sample("z", dist.Normal(0, 1)), 1), y)
    >>> def guide(y):
    ...     with ppl.plate("row", len(y)):
    ...         ppl.sample("z", dist.Normal(ppl.param("slope", 0.0) * y, 0.5**0.5))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "fit.npz")
    ...     svi.fit(model, guide, {"y": [1.0, -2.0, 0.5]}, seed=0).save(path)
    ...     fit = svi.load(path, model, guide)
    >>> round(float(fit.sample(4000, {"y": [6.0]}, seed=0)["z"].mean()), 1)
    3.0
    """
    check_roles(model, guide)
    fit = loading.load(path, model, data=data)
    if not callable(guide) or fit.method != "svi":
        raise ModelError("svi.load is for a fit of a guide of your own. Use ppl.load(path, model).")
    with precision(fit.dtype):
        problem = fit._origin.problem
        written = prepare_guide(guide, problem)
        check_sites(problem, written)
        for name in set(fit.params) ^ {*problem.param_names, *written.param_names}:
            raise _another_guide(f"only one of the two has the param {name!r}")
        own = {n: fit.params[n] for n in written.param_names if n not in problem.param_names}
        params = {**fit.params, **loading.restored_params(written, own)}
        posterior = GuidePosterior(problem, Sampler(written, params), params, fit.seed or 0)
    _require_same_moments(fit._posterior, posterior)
    return loading.with_parts(fit, fit._origin, posterior, params)


def _another_guide(difference: str) -> ModelError:
    return ModelError(f"This is not the guide that was fitted: {difference}. Pass that guide.")


def _require_same_moments(stored: Posterior, rebuilt: Approximation) -> None:
    if not isinstance(stored, Approximation):
        raise _another_guide("the file holds another kind of posterior")
    for before, now in zip(stored.exact_moments, rebuilt.exact_moments, strict=True):
        for name in {**before, **now}:
            both = name in before and name in now
            if not (both and np.allclose(before[name], now[name], 1e-3, 1e-3, equal_nan=True)):
                raise _another_guide(f"it gives site {name!r} another distribution")
