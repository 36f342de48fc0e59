"""Running JAX callbacks in a user's model without losing precision.

XLA runs callbacks on its own threads, where JAX is in 32-bit mode whatever the precision of the
fit. So 64-bit numbers are passed to and from a callback as arrays of 32-bit words.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from ppl.runtime import internals
from ppl.runtime.internals import Bindable, Params
from ppl.runtime.jaxpr.blocks import Operation
from ppl.runtime.precision import float_type
from ppl.runtime.types import AnyArray

_DEBUGGING = frozenset(["debug_callback", "debug_print"])
_CALLBACKS = _DEBUGGING | {"io_callback", "pure_callback"}
_WIDE_TYPES = (np.float64, np.int64, np.uint64, np.complex128)


def has_side_effect(operation: Operation) -> bool:
    """Whether an operation must run even if nothing reads its results."""
    return _contains(operation.primitive, operation.params, _CALLBACKS - {"pure_callback"})


def with_exact_callbacks(operation: Operation) -> Operation:
    """Wrap an operation so that its callbacks keep full precision.

    An operation that is wrapped can no longer be differentiated.
    """
    if not _contains(operation.primitive, operation.params, _CALLBACKS):
        return operation
    return replace(operation, primitive=_Exact(operation.primitive))


def bind_now(primitive: Bindable, operands: Sequence[AnyArray], params: Params) -> list[AnyArray]:
    """Apply a primitive through JAX. A callback on concrete values runs directly on this thread."""
    primitive = primitive.original if isinstance(primitive, _Exact) else primitive
    if any(map(internals.is_traced, operands)) or primitive.name in _DEBUGGING:
        return internals.bind(primitive, operands, params)
    if primitive.name in _CALLBACKS:
        return _results_of(params, [jnp.asarray(x) for x in operands])
    return _bind(primitive, operands, params)


@dataclass(frozen=True)
class _Exact:
    """Wraps a primitive that is or contains a callback, to pass 64-bit values to it intact."""

    original: Bindable
    multiple_results = True

    @property
    def name(self) -> str:
        return self.original.name

    def get_bind_params(self, params: Params) -> Params:
        return params

    def bind(self, *operands: AnyArray, **params: object) -> list[AnyArray]:
        return _bind(self.original, operands, params)


def _contains(primitive: Bindable, params: Params, names: frozenset[str]) -> bool:
    return primitive.name in names or not names.isdisjoint(internals.inner_primitives(params))


def _bind(primitive: Bindable, operands: Sequence[AnyArray], params: Params) -> list[AnyArray]:
    if primitive.name in _DEBUGGING:
        return _debug(primitive, operands, params)
    if primitive.name in _CALLBACKS:
        return _call_back(primitive, operands, params)
    if _contains(primitive, params, _CALLBACKS):
        return internals.bind_throughout(_bind, primitive, operands, params)
    return internals.bind(primitive, operands, params)


def _debug(primitive: Bindable, operands: Sequence[AnyArray], params: Params) -> list[AnyArray]:
    call = _taking_words(lambda arrays: internals.bind(primitive, arrays, params), operands)
    # Under vmap, JAX would compile a copy of the callback for each row.
    for_each_row = jax.custom_batching.sequential_vmap(functools.partial(jax.debug.callback, call))
    for_each_row(*map(_as_words, operands))
    return []


def _call_back(primitive: Bindable, operands: Sequence[AnyArray], params: Params) -> list[AnyArray]:
    avals = params["result_avals"]
    if not any(x.dtype in _WIDE_TYPES for x in (*operands, *avals)):
        return internals.bind(primitive, operands, params)
    call = _taking_words(lambda arrays: [*map(_as_words, _results_of(params, arrays))], operands)
    shapes, words = [jax.eval_shape(_as_words, x) for x in avals], map(_as_words, operands)
    if primitive.name == "pure_callback":
        method = params["vmap_method"] or "sequential"
        results = jax.pure_callback(call, shapes, *words, vmap_method=method)
    else:
        results = jax.experimental.io_callback(call, shapes, *words)
    return [_from_words(x, aval.dtype) for x, aval in zip(results, avals, strict=True)]


def _results_of(params: Params, arrays: Sequence[AnyArray]) -> list[AnyArray]:
    pairs = zip(params["callback"](*arrays), params["result_avals"], strict=True)
    return [np.asarray(result, aval.dtype) for result, aval in pairs]


def _taking_words(
    function: Callable[[list[jax.Array]], Sequence[AnyArray]], operands: Sequence[AnyArray]
) -> Callable[..., Sequence[AnyArray]]:
    """Wrap `function` to take its arguments as 32-bit words, so that any thread can call it.

    The wrapper restores the dtypes of `operands`, and the precision that is now in force.
    """
    dtypes, is_wide = [x.dtype for x in operands], float_type() == np.float64

    def call(*words: AnyArray) -> Sequence[AnyArray]:
        arrays = map(_from_words, map(np.array, words), dtypes)
        with jax.enable_x64(is_wide):
            return function([jnp.asarray(x) for x in arrays])

    return call


def _as_words(x: AnyArray) -> AnyArray:
    return x[..., None].view(np.uint32) if x.dtype in _WIDE_TYPES else x


def _from_words(words: AnyArray, dtype: np.dtype) -> AnyArray:
    return words.view(dtype)[..., 0] if dtype in _WIDE_TYPES else words
