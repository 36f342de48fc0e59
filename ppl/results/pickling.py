"""Sending a fit to another process, with its model as it was fitted."""

import dataclasses
import functools
import io
import pickle
from typing import Any

import cloudpickle
import numpy as np

from ppl.errors import ModelError
from ppl.results.fit import Fit
from ppl.results.storage import readers
from ppl.runtime.internals import is_traced
from ppl.runtime.precision import precision
from ppl.runtime.python_code import is_exported
from ppl.tracing.binding import Data
from ppl.tracing.unread import masked_like, without_unread

_CACHED = type(functools.cache(abs))


def reduced(fit: Fit) -> tuple[Any, ...]:
    """What any pickler rebuilds a fit from: bytes that hold its functions too."""
    kept = None
    if fit._origin.has_model:
        with precision(fit.dtype):
            kept = without_unread(readers(fit))
    file = io.BytesIO()
    try:
        _Pickler(file, kept).dump({x.name: getattr(fit, x.name) for x in dataclasses.fields(fit)})
    except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
        raise ModelError(
            f"This fit cannot be pickled, as its model or data hold something that cannot be: "
            f"{error!s:.200}. Keep that out of the model, or use fit.save and ppl.load."
        ) from None
    return _rebuilt, (file.getvalue(),)


def _rebuilt(fields: bytes) -> Fit:
    return Fit(**pickle.loads(fields))


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, kept: Data | None) -> None:
        super().__init__(file)
        self._kept = kept

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Data) and self._kept is not None:
            return masked_like(self._kept, value).__reduce_ex__(5)
        if isinstance(value, np.ndarray) and not value.flags.writeable:
            return _read_only, (np.array(value), type(value))
        if isinstance(value, _CACHED) and not is_exported(value):
            return functools.cache, (value.__wrapped__,)
        if is_traced(value):  # a model may have logged it, and it means nothing any more
            return type(None), ()
        return super().reducer_override(value)


def _read_only(array: np.ndarray, kind: type[np.ndarray]) -> np.ndarray:
    array = array.view(np.ndarray if kind is np.memmap else kind)
    array.flags.writeable = False
    return array
