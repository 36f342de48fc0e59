"""The log joint as a function of named values."""

from collections.abc import Callable, Mapping

import jax

from ppl.effects.recording import total
from ppl.errors import ModelError
from ppl.runtime.settings import usual_promotion
from ppl.runtime.types import Model
from ppl.tracing.checks.sites import unknown_name
from ppl.tracing.preparation import prepare
from ppl.tracing.problem import Values


@usual_promotion()
def log_joint(model: Model, data: object = None) -> Callable[[Values], jax.Array]:
    """Return a model's log joint density as a pure function of its latents.

    The values are in the model's own parameterisation, so there is no Jacobian term. For a density
    on a flat, unconstrained vector, use `ppl.unconstrained`.

    Args:
        model: The model function.
        data: The model's arguments, as for `ppl.fit`.

    Returns:
        A function from `{name: value}` to one number. It needs a value for every latent, while a
        param that is not given keeps its initial value. It works under `jax.jit`, `grad` and
        `vmap`, in the caller's JAX precision.

    Raises:
        ModelError: If the model holds a mistake. The function raises it too, if a latent is left
            out or a name is unknown.
        DataError: If the data do not suit the model.

    >>> import ppl
    >>> from ppl import distributions as dist
    >>> def model(y):
    ...     ppl.observe("y", dist.Exponential(ppl.sample("rate", dist.Exponential(1))), y)
    >>> float(ppl.log_joint(model, {"y": 2.0})({"rate": 1.0}))
    -3.0
    """
    problem = prepare(model, data, needs_rows=False)
    inputs = [*problem.latents, *problem.param_names]

    @usual_promotion()
    def log_density(values: Values) -> jax.Array:
        if not isinstance(values, Mapping):
            raise ModelError(f"The log joint takes a mapping of values, but got {values!r:.80}.")
        for name in values:
            # Deterministic sites are ignored, so that a whole draw from a fit can be passed.
            if name not in inputs and name not in problem.of_kind("deterministic"):
                raise unknown_name(name, "The log joint's argument", inputs, "latent or param")
        for name in problem.latents:
            if name not in values:
                raise ModelError(f"The log joint needs a value for the latent {name!r}.")
        given = {name: values[name] for name in inputs if name in values}
        return total(problem.log_terms(given, in_support=False))

    return log_density
