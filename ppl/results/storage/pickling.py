"""Pickling a fit, together with its model as it was when it was fitted."""

import dataclasses
import functools
import io
import pickle

import numpy as np

from ppl.errors import ModelError
from ppl.results.posteriors.base import Posterior
from ppl.results.record import FitRecord
from ppl.results.storage.contents import model_and_guide
from ppl.results.storage.unpickled import UnpickledModel
from ppl.runtime.internals import Equation
from ppl.runtime.precision import precision
from ppl.runtime.user_code.pickler import Pickler
from ppl.tracing.chunks import DataChunks
from ppl.tracing.data.binding import Data
from ppl.tracing.data.groups import Groups
from ppl.tracing.frozen.freezing import Frozen
from ppl.tracing.frozen.unread import masked_like, without_unread


def reduce_fit(fit: FitRecord) -> tuple[object, ...]:
    """Implement `Fit.__reduce__`, by pickling the fit's fields into bytes with our own pickler.

    The standard pickler cannot send a lambda or a function of `__main__`, but it can send bytes.
    """
    read_data = Data({})
    if fit._origin.has_model:
        with precision(fit.dtype):
            read_data = without_unread(model_and_guide(fit))
    try:
        try:
            return _unpickle_fit, (type(fit), _pickle_fields(fit, read_data))
        except _HoldsProgram:  # so send the posterior in the form that a file holds
            stored = Posterior.kinds[fit._posterior.kind].from_state(fit._posterior.state())
            with precision(fit.dtype):
                posterior = stored.with_problem(fit._origin.problem)
            fit = dataclasses.replace(fit, _posterior=posterior)
            return _unpickle_fit, (type(fit), _pickle_fields(fit, read_data))
    except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
        raise ModelError(
            f"This fit cannot be pickled, as its model or data hold something that cannot be: "
            f"{error!s:.200}. Keep that out of the model, or use fit.save and ppl.load."
        ) from None


def _pickle_fields(fit: FitRecord, read_data: Data) -> bytes:
    file = io.BytesIO()
    _FitPickler(file, read_data).dump([getattr(fit, x.name) for x in dataclasses.fields(fit)])
    return file.getvalue()


def _unpickle_fit(kind: type[FitRecord], fields: bytes) -> FitRecord:
    return kind(*pickle.loads(fields))


class _HoldsProgram(pickle.PicklingError):
    """The fit holds a traced program, which refers to JAX's state and so cannot be pickled."""


class _FitPickler(Pickler):
    """A pickler that, like a saved fit, leaves out the data that the model does not read."""

    def __init__(self, file: io.BytesIO, read_data: Data) -> None:
        super().__init__(file)
        self._read_data = read_data

    def reducer_override(self, value: object) -> object:
        if isinstance(value, Data):
            return masked_like(self._read_data, value).__reduce_ex__(self.proto)
        if isinstance(value, Groups):  # leave out its frame's index, which may identify people
            rebuild = functools.partial(Groups.from_codes, name=value.name)
            return rebuild, (np.asarray(value._codes), value.levels)
        if isinstance(value, Equation):
            raise _HoldsProgram("a program that JAX has traced")
        if isinstance(value, DataChunks):  # a stream or a huge file is not sent
            return type(None), ()
        if isinstance(value, Frozen):
            return object.__new__, (UnpickledModel,), value.__getstate__()
        return super().reducer_override(value)
