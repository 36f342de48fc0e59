"""Finding the interventions that `ppl.do` has added to a model since it was fitted."""

import itertools
from collections.abc import Mapping

from ppl.effects.handlers import Condition, Do
from ppl.effects.stack import active_handlers
from ppl.errors import ModelError
from ppl.results.record import FitRecord
from ppl.results.storage.contents import fitted_fingerprint, fitted_problem
from ppl.runtime.types import Model, PyTree
from ppl.tracing.frozen.freezing import stands_for


def interventions(fit: FitRecord, model: Model | None) -> tuple[Model, list[Mapping[str, PyTree]]]:
    """Return the fitted model, and the values of each `do` added since, innermost first.

    A `do` may wrap the `model` that is passed, the model that the fit was loaded with, or the call
    of `predict` itself.

    Raises:
        ModelError: If `model` is not the fitted model, or the call is under `ppl.condition`.
    """
    fitted = fit._origin.problem
    model = model if model is not None else fit._origin.model or fitted.written
    layers = [model]
    while isinstance(layers[-1], Do) and not stands_for(fitted.written, layers[-1]):
        layers.append(layers[-1].function)
    base = fitted.written
    if not stands_for(base, layers[-1]):  # it may be the same model, defined or wrapped again
        base = fitted_problem(model, fitted.data, fitted_fingerprint(fit)).written
    outer = itertools.takewhile(lambda x: not stands_for(base, x), layers)
    added = [layer for layer in outer if isinstance(layer, Do)][::-1]
    for handler in reversed(active_handlers()):  # as in ppl.do(fit.predict, values)(data)
        if isinstance(handler, Condition):
            raise ModelError(
                "Conditioning changes the posterior, so it cannot be added after the fit. Fit "
                "ppl.condition(model, values), or set the sites without learning from them: ppl.do."
            )
        if isinstance(handler, Do):
            # The prediction applies a copy of this handler, which checks the names in its place.
            handler._met.update(dict.fromkeys(handler.names, "sample"))
            added.append(handler)
    return base, [handler.values for handler in added]
