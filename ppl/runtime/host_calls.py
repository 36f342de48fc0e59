"""Calling NumPy code from a traced function.

A program that contains such a call is interpreted on the host, so the NumPy code runs on the
caller's thread and in its precision, and exceptions and Ctrl-C propagate unchanged.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ppl.runtime import internals
from ppl.runtime.precision import float_type


def host_call(function: Callable[..., Any], shape: tuple[int, ...], *arguments: Any) -> jax.Array:
    """Call `function(*arguments)`, which returns floats of the given shape, on the host.

    Under `vmap` the function is called once for each row.
    """
    arrays = map(jnp.asarray, arguments)
    return HOST_CALL.bind(*arrays, function=function, shape=shape, dtype=float_type(), rows=())


def _run(*arguments: Any, function: Any, shape: Any, dtype: Any, rows: Any) -> np.ndarray:
    arrays, results = [np.asarray(x) for x in arguments], np.empty(rows + shape, dtype)
    for row in np.ndindex(rows):
        results[row] = function(*(array[row].copy() for array in arrays))
    return results


def _batched(arguments: Sequence[Any], axes: Sequence[Any], *, rows: Any, **params: Any) -> Any:
    pairs = list(zip(arguments, axes, strict=True))
    count = next(x.shape[axis] for x, axis in pairs if axis is not None)
    arrays = [
        jnp.broadcast_to(x, (count, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in pairs
    ]
    return HOST_CALL.bind(*arrays, rows=(count, *rows), **params), 0


def _compiled(*arguments: Any, **params: Any) -> jax.Array:
    """Make the call from compiled code, passing bytes so that XLA's threads keep all 64 bits."""
    types = [(x.dtype, x.shape) for x in arguments]
    shape, dtype = params["rows"] + params["shape"], params["dtype"]

    def call(*raw: Any) -> np.ndarray:
        arrays = (np.asarray(x).view(t).reshape(s) for x, (t, s) in zip(raw, types, strict=True))
        return _run(*arrays, **params).ravel().view(np.uint8)

    result = jax.ShapeDtypeStruct((int(np.prod(shape)) * dtype.itemsize,), np.uint8)
    raw = jax.pure_callback(call, result, *(jnp.ravel(x).view(np.uint8) for x in arguments))
    return raw.view(dtype).reshape(shape)


HOST_CALL = internals.define_primitive(
    "host_call",
    lambda *arguments, **params: jnp.asarray(_run(*arguments, **params)),
    lambda *_, function, shape, dtype, rows: internals.Aval(rows + shape, dtype),
    batch=_batched,
    lower=_compiled,
)
