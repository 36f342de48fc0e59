"""Copying a model with the variables that it reads, so that later changes cannot affect a fit."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace

from ppl.effects import Handler
from ppl.runtime.precision import float_type
from ppl.runtime.trace_cache import forget_stale_traces
from ppl.runtime.types import Model
from ppl.runtime.user_code.snapshots import Snapshot
from ppl.tracing.data.binding import Data


class Frozen:
    """Runs a copy of a model or a guide, which reads copies of its global and enclosing variables.

    If the copy writes to such a variable, for example to count its calls, the write is repeated on
    the user's own variable.
    """

    def __init__(self, model: Model, snapshot: Snapshot) -> None:
        self.original: Model | None = model
        self.__wrapped__ = snapshot.take(model)  # `inspect.signature` follows it
        self.writes, self.dtype = snapshot.writes, float_type().name
        self.shared_functions = snapshot.shared_functions()
        forget_stale_traces(self.shared_functions)
        self.check: Callable[[], None] | None = None  # set by `watching.watch`

    def __getstate__(self) -> dict[str, object]:
        """Leave out the user's original functions, which refer to this process's live variables."""
        return {**vars(self), "original": None, "shared_functions": []}

    def __call__(self, /, *arguments: object, **keywords: object) -> object:
        if self.check:
            self.check()
        try:
            return self.__wrapped__(*arguments, **keywords)
        finally:
            self.writes.flush()


def frozen_within(model: Model) -> Frozen | None:
    """Return the `Frozen` function inside any handlers, or None if the model is not frozen."""
    while isinstance(model, Handler):
        model = model.function
    return model if isinstance(model, Frozen) else None


def freeze(model: Model) -> Model:
    """Return a frozen copy of the model, or the model itself if it is already frozen."""
    return model if frozen_within(model) else Frozen(model, Snapshot(_innermost(model)))


def freeze_with_data(model: Model, data: Data) -> tuple[Model, Data]:
    """Like `freeze`, but also copy the arguments, which may hold mutable settings or functions."""
    if frozen_within(model):
        return model, data
    snapshot = Snapshot(_innermost(model))
    data = replace(data, arguments=snapshot.take(data.arguments))
    return Frozen(model, snapshot), data


def stands_for(frozen: Model, model: Model) -> bool:
    """Whether `frozen` is this model, or a frozen copy of it."""
    inner = frozen_within(frozen)
    return frozen is model or (inner is not None and inner.original is model)


def _innermost(model: Model) -> Model:
    """Return the function that the user wrote, inside any handlers, decorators and partials."""
    model = inspect.unwrap(model)
    return _innermost(model.func) if isinstance(model, functools.partial) else model
