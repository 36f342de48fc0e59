"""Checking that a subclass of `Guide` keeps to the interface, before any time goes into a fit."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from ppl.errors import ModelError
from ppl.inference.guides.base import REQUIRED_METHODS, Defaults, Guide, Params, Start
from ppl.inference.guides.consistency import as_traced, density_mismatch, perturbed
from ppl.numerics.metrics import LowRankMetric
from ppl.runtime.limits import require_count
from ppl.runtime.program import stage
from ppl.tracing.checks.translation import translated_errors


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
        try:
            params = guide.init(start)
        except AttributeError as error:
            if error.obj is not start:
                raise
            raise ModelError(
                f"{type(guide).__name__}.init reads start.{error.name}, which does not exist. Use "
                "start.loc, start.scale, start.dimension or start.seed."
            ) from None
    if not isinstance(params, Mapping) or "params" in params:
        raise ModelError(
            f"{type(guide).__name__}.init must return a dict of arrays, in which the key 'params' "
            f"is kept for the model's own, but it returned {params!r:.80}."
        )
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, float) else x, dict(params))


def check_methods(guide: Guide, dimension: int) -> None:
    """Refuse results of the wrong kind or shape, and a density that is not that of the draws."""
    if guide.is_verified:
        return
    _check_settings(guide, dimension)
    if guide.is_point_mass:
        return
    rng = np.random.default_rng(0)
    metric = LowRankMetric.diagonal(rng.uniform(0.4, 0.7, dimension))
    covariance = guide.defaults(dimension).covariance(metric, dimension)
    params = initial_params(guide, Start(rng.normal(size=dimension), covariance, metric, 0))
    with translated_errors():
        _check_one_draw(guide, params, dimension, rng.normal(size=guide.noise_size(dimension)))
        where = "parameters near the initial ones"
        mismatch = density_mismatch(guide, perturbed(params, rng), dimension, where)
    if mismatch:
        raise ModelError(mismatch)


def _check_settings(guide: Guide, dimension: int) -> None:
    name = type(guide).__name__
    for method in ("defaults", "noise_size"):
        if not callable(setting := getattr(guide, method)):
            raise ModelError(
                f"{name}.{method} must be a method that takes the dimension, but is "
                f"{setting!r:.60}."
            )
    defaults = guide.defaults(dimension)
    if not isinstance(defaults, Defaults):
        raise ModelError(
            f"{name}.defaults must return a guides.Defaults, such as guides.Defaults(particles=16),"
            f" but returned {defaults!r:.60}."
        )
    require_count(f"The particles of {name}.defaults", defaults.particles)
    if defaults.optimizer is not None and not hasattr(defaults.optimizer, "update"):
        raise ModelError(
            f"The optimizer of {name}.defaults must be an optax optimiser, such as "
            f"optax.adam(0.01), but is {defaults.optimizer!r:.60}."
        )
    if not guide.is_point_mass:
        require_count(f"The result of {name}.noise_size", guide.noise_size(dimension))


def _check_one_draw(guide: Guide, params: Params, dimension: int, noise: np.ndarray) -> None:
    name = type(guide).__name__

    def log_density(noise: jax.Array) -> object:
        traced = as_traced(params)
        try:
            x = guide.sample(traced, noise)
        except (TypeError, ValueError) as error:
            if "PRNG" not in str(error):
                raise
            raise ModelError(
                f"{name}.sample uses its noise as a random key, but it is a vector of standard "
                "normal draws. Transform those, and define noise_size if a draw needs more of them."
            ) from None
        x = jnp.asarray(x) if isinstance(x, list | tuple) else x
        _require_shape(f"{name}.sample", x, (dimension,), "an entry for each coordinate")
        claimed = guide.log_prob(traced, jnp.asarray(x))
        _require_shape(f"{name}.log_prob", claimed, (), "the sum over the coordinates")
        return claimed

    if not np.isfinite(claimed := stage(log_density, noise).on_host(noise)):
        raise ModelError(
            f"{name}.log_prob gives {claimed} at a draw of {name}.sample, with the initial "
            "parameters. It must be finite and normalised, and the parameters unconstrained."
        )


def _require_shape(method: str, result: object, shape: tuple[int, ...], what: str) -> None:
    if (found := getattr(result, "shape", None if result is None else ())) != shape:
        returned = "None" if found is None else f"the shape {found}"
        raise ModelError(f"{method} must return {what}, of shape {shape}, but returned {returned}.")
