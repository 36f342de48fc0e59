"""A model as it was when it was prepared, whatever the program does afterwards."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ppl.effects import Handler
from ppl.runtime.precision import float_type
from ppl.runtime.trace_cache import forget_stale_traces
from ppl.runtime.user_code.snapshots import Snapshot
from ppl.tracing.data.binding import Data

Model = Callable[..., Any]


class Frozen:
    """Runs a copy of a model or a guide, which reads copies of the variables around it.

    What the copy writes, such as a count of its calls, is repeated on the user's own variables.
    """

    def __init__(self, model: Model, snapshot: Snapshot) -> None:
        self.original: Model | None = model
        self.__wrapped__ = snapshot.take(model)  # `inspect.signature` follows it
        self.writes, self.dtype = snapshot.writes, float_type().name
        self.shared_functions = snapshot.shared_functions()
        forget_stale_traces(self.shared_functions)
        self.check: Callable[[], None] | None = None  # see `watching`

    def __getstate__(self) -> dict[str, Any]:
        """The user's own functions, with their variables of the moment, stay in this process."""
        return {**vars(self), "original": None, "shared_functions": []}

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if self.check:
            self.check()
        try:
            return self.__wrapped__(*arguments, **keywords)
        finally:
            self.writes.flush()


def frozen_within(model: Model) -> Frozen | None:
    """The frozen function that a model is, or that handlers wrap."""
    while isinstance(model, Handler):
        model = model.function
    return model if isinstance(model, Frozen) else None


def freeze(model: Model) -> Model:
    """The model as it is now. One that is frozen already stays as it is."""
    return model if frozen_within(model) else Frozen(model, Snapshot(_innermost(model)))


def freeze_with_data(model: Model, data: Data) -> tuple[Model, Data]:
    """As `freeze`, with the arguments too, which may hold settings or functions."""
    if frozen_within(model):
        return model, data
    snapshot = Snapshot(_innermost(model))
    data = replace(data, arguments=snapshot.take(data.arguments))
    return Frozen(model, snapshot), data


def stands_for(frozen: Model, model: Model) -> bool:
    """Whether `frozen` is this model, or was made from it."""
    inner = frozen_within(frozen)
    return frozen is model or (inner is not None and inner.original is model)


def _innermost(model: Model) -> Model:
    """The function that the user wrote, inside any handlers and decorators."""
    model = inspect.unwrap(model)
    return _innermost(model.func) if isinstance(model, functools.partial) else model
