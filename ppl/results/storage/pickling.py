"""Sending a fit to another process, with its model as it was fitted."""

import dataclasses
import functools
import io
import pickle
from typing import Any

import numpy as np

from ppl.errors import ModelError
from ppl.results.posteriors.kinds import Posterior
from ppl.results.record import FitRecord
from ppl.results.storage.contents import readers
from ppl.runtime.internals import Equation
from ppl.runtime.precision import precision
from ppl.runtime.user_code.pickler import Pickler
from ppl.tracing.chunks import Windows
from ppl.tracing.data.binding import Data
from ppl.tracing.data.groups import Groups
from ppl.tracing.frozen.unread import masked_like, without_unread


def reduced(fit: FitRecord) -> tuple[Any, ...]:
    """What any pickler rebuilds a fit from: bytes that hold its functions too."""
    kept = Data({})
    if fit._origin.has_model:
        with precision(fit.dtype):
            kept = without_unread(readers(fit))
    try:
        try:
            return _rebuilt, (type(fit), _pickled(fit, kept))
        except _HoldsProgram:  # then the posterior crosses in the form that a file keeps
            stored = Posterior.kinds[fit._posterior.kind].from_state(fit._posterior.state())
            with precision(fit.dtype):
                posterior = stored.with_problem(fit._origin.problem)
            fit = dataclasses.replace(fit, _posterior=posterior)
            return _rebuilt, (type(fit), _pickled(fit, kept))
    except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
        raise ModelError(
            f"This fit cannot be pickled, as its model or data hold something that cannot be: "
            f"{error!s:.200}. Keep that out of the model, or use fit.save and ppl.load."
        ) from None


def _pickled(fit: FitRecord, kept: Data) -> bytes:
    file = io.BytesIO()
    _FitPickler(file, kept).dump([getattr(fit, x.name) for x in dataclasses.fields(fit)])
    return file.getvalue()


def _rebuilt(kind: type[FitRecord], fields: bytes) -> FitRecord:
    return kind(*pickle.loads(fields))


class _HoldsProgram(pickle.PicklingError):
    """JAX's own form of a program refers to the state of its tracing, which cannot be sent."""


class _FitPickler(Pickler):
    """Keeps as much of the data as a saved fit does."""

    def __init__(self, file: io.BytesIO, kept: Data) -> None:
        super().__init__(file)
        self._kept = kept

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Data):
            return masked_like(self._kept, value).__reduce_ex__(self.proto)
        if isinstance(value, Groups):  # without the index of its frame, which may identify people
            rebuild = functools.partial(Groups.from_codes, name=value.name)
            return rebuild, (np.asarray(value._codes), value.levels)
        if isinstance(value, Equation):
            raise _HoldsProgram("a program that JAX has traced")
        if isinstance(value, Windows):  # a stream or a huge file stays behind
            return type(None), ()
        return super().reducer_override(value)
