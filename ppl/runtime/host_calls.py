"""Calling NumPy code from a traced function.

A program that contains such a call is interpreted on the host, so the NumPy code runs on the
caller's thread and in its precision, and exceptions and Ctrl-C propagate unchanged.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ppl.runtime import internals
from ppl.runtime.precision import float_type
from ppl.runtime.types import AnyArray, Shape


def host_call(
    function: Callable[..., ArrayLike], shape: tuple[int, ...], *arguments: ArrayLike
) -> jax.Array:
    """Call `function(*arguments)`, which returns floats of the given shape, on the host.

    Under `vmap` the function is called once for each row.
    """
    arrays = map(jnp.asarray, arguments)
    return HOST_CALL.bind(*arrays, function=function, shape=shape, dtype=float_type(), rows=())


def _run(
    *arguments: AnyArray,
    function: Callable[..., ArrayLike],
    shape: Shape,
    dtype: np.dtype,
    rows: Shape,
) -> np.ndarray:
    arrays, results = [np.asarray(x) for x in arguments], np.empty(rows + shape, dtype)
    for row in np.ndindex(rows):
        results[row] = function(*(array[row].copy() for array in arrays))
    return results


def _batched(
    arguments: Sequence[jax.Array], axes: Sequence[int | None], *, rows: Shape, **params: object
) -> tuple[jax.Array, int]:
    pairs = list(zip(arguments, axes, strict=True))
    count = next(x.shape[axis] for x, axis in pairs if axis is not None)
    arrays = [
        jnp.broadcast_to(x, (count, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in pairs
    ]
    return HOST_CALL.bind(*arrays, rows=(count, *rows), **params), 0


def _compiled(
    *arguments: AnyArray,
    function: Callable[..., ArrayLike],
    shape: Shape,
    dtype: np.dtype,
    rows: Shape,
) -> jax.Array:
    """Make the call from compiled code, passing bytes so that XLA's threads keep all 64 bits."""
    types = [(x.dtype, x.shape) for x in arguments]

    def call(*raw: AnyArray) -> np.ndarray:
        arrays = (np.asarray(x).view(t).reshape(s) for x, (t, s) in zip(raw, types, strict=True))
        results = _run(*arrays, function=function, shape=shape, dtype=dtype, rows=rows)
        return results.ravel().view(np.uint8)

    result = jax.ShapeDtypeStruct((int(np.prod(rows + shape)) * dtype.itemsize,), np.uint8)
    raw = jax.pure_callback(call, result, *(jnp.ravel(x).view(np.uint8) for x in arguments))
    return raw.view(dtype).reshape(rows + shape)


HOST_CALL = internals.define_primitive(
    "host_call",
    lambda *arguments, **params: jnp.asarray(_run(*arguments, **params)),
    lambda *_, function, shape, dtype, rows: internals.Aval(rows + shape, dtype),
    batch=_batched,
    lower=_compiled,
)
