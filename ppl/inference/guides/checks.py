"""Checking that a subclass of `Guide` keeps to the interface, before any time goes into a fit."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from ppl.errors import ModelError
from ppl.inference.guides.base import REQUIRED_METHODS, Guide, Params, Start
from ppl.numerics.metrics import LowRankMetric
from ppl.runtime.program import stage
from ppl.tracing.checks.translation import translated_errors

_MOST_COMPARED = 500  # the most coordinates for which the Jacobian of a draw is cheap
_TOLERANCE = 0.01  # nats


def identity_of(guide: Guide) -> object:
    """The data that identify a guide in a checkpoint: its `repr` if verified, or else its code."""
    if guide.is_verified:
        return repr(guide)
    classes = [cls for cls in type(guide).__mro__ if cls not in Guide.__mro__]
    classes = [cls for cls in classes if not getattr(cls, "is_verified", False)]
    code = [x for cls in classes for name, x in vars(cls).items() if not name.startswith("__")]
    return [type(guide).__name__, guide, *filter(_is_code_or_setting, code)]


def _is_code_or_setting(attribute: object) -> bool:
    return callable(attribute) or isinstance(attribute, int | float | str | np.ndarray)


def require_complete(guide: Guide) -> None:
    """Refuse a guide that lacks one of the methods that have no default."""
    lacking = [x for x in REQUIRED_METHODS if getattr(type(guide), x) is getattr(Guide, x)]
    if lacking:
        raise ModelError(
            "A guide must be a function, or a guides.Guide that defines init(start), "
            f"sample(params, noise) and log_prob(params, x), but {type(guide).__name__} lacks "
            f"{' and '.join(lacking)}."
        )


def initial_params(guide: Guide, start: Start) -> Params:
    """Call `guide.init`, and make arrays of any plain floats so that they are learnt."""
    # From a concrete start the parameters are concrete, even if the caller is being traced.
    with translated_errors(), jax.ensure_compile_time_eval():
        params = guide.init(start)
    if not isinstance(params, Mapping) or "params" in params:
        raise ModelError(
            f"{type(guide).__name__}.init must return a dict of arrays, in which the key 'params' "
            f"is kept for the model's own, but it returned {params!r:.80}."
        )
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, float) else x, dict(params))


def check_methods(guide: Guide, dimension: int) -> None:
    """Refuse results of the wrong shape, and a density that is not that of the draws."""
    if guide.is_verified:
        return
    rng, name = np.random.default_rng(0), type(guide).__name__
    metric = LowRankMetric.diagonal(rng.uniform(0.4, 0.7, dimension))
    covariance = guide.defaults(dimension).covariance(metric, dimension)
    params = initial_params(guide, Start(rng.normal(size=dimension), covariance, metric, 0))
    noise = rng.normal(size=guide.noise_size(dimension))
    is_compared = len(noise) == dimension <= _MOST_COMPARED

    def log_densities(noise: jax.Array) -> tuple[object, object]:
        x = jnp.asarray(guide.sample(params, noise))
        _require_shape(f"{name}.sample", x, (dimension,), "an entry for each coordinate")
        claimed = guide.log_prob(params, x)
        _require_shape(f"{name}.log_prob", claimed, (), "the sum over the coordinates")
        if not is_compared:
            return claimed, claimed
        jacobian = jax.jacrev(lambda noise: guide.sample(params, noise))(noise)
        return claimed, jax.scipy.stats.norm.logpdf(noise).sum() - jnp.linalg.slogdet(jacobian)[1]

    with translated_errors():
        claimed, implied = stage(log_densities, noise).on_host(noise)
    if not abs(claimed - implied) < _TOLERANCE:
        raise ModelError(
            f"{name}.log_prob gives {claimed:.6g} at a draw to which {name}.sample gives the log "
            f"density {implied:.6g}. It must be finite and normalised: check its constants and "
            "the Jacobian of each transformation."
        )


def _require_shape(method: str, result: object, shape: tuple[int, ...], what: str) -> None:
    if (found := getattr(result, "shape", None if result is None else ())) != shape:
        returned = "None" if found is None else f"the shape {found}"
        raise ModelError(f"{method} must return {what}, of shape {shape}, but returned {returned}.")
