"""Interventions that are made after a fit."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from ppl.effects.handlers import Condition, Do
from ppl.effects.stack import active_handlers
from ppl.errors import ModelError
from ppl.results.record import FitRecord
from ppl.results.storage.contents import fitted_fingerprint, fitted_problem
from ppl.tracing.frozen.freezing import stands_for

Model = Callable[..., Any]


def interventions(fit: FitRecord, model: Model | None) -> tuple[Model, list[Mapping[str, Any]]]:
    """The fitted model, and the values of each `do` put on it since, innermost first."""
    fitted = fit._origin.problem
    model = model if model is not None else fit._origin.model or fitted.written
    layers = [model]
    while isinstance(layers[-1], Do) and not stands_for(fitted.written, layers[-1]):
        layers.append(layers[-1].function)
    base = fitted.written
    if not stands_for(base, layers[-1]):  # it may be the same one, defined again or wrapped again
        base = fitted_problem(model, fitted.data, fitted_fingerprint(fit)).written
    added: list[Any] = list(itertools.takewhile(lambda x: not stands_for(base, x), layers))[::-1]
    for handler in reversed(active_handlers()):  # as in ppl.do(fit.predict, values)(data)
        if isinstance(handler, Condition):
            raise ModelError(
                "Conditioning changes the posterior, so it cannot be added after the fit. Fit "
                "ppl.condition(model, values), or set the sites without learning from them: ppl.do."
            )
        if isinstance(handler, Do):
            handler._met.update(dict.fromkeys(handler.names, "sample"))  # its copy checks them
            added.append(handler)
    return base, [handler.values for handler in added]
