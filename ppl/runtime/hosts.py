"""Fitting one model with several processes, each of which holds its own rows of the data.

Each process traces and compiles the model on its own rows, and the programs communicate only
through `total`. Every process computes everything else identically, from the same totals and the
same seed. So any value that depends on a process's own rows or clock must first be passed through
`agreed`.

With a single process, these functions do not communicate and leave values unchanged.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ppl.errors import InferenceError
from ppl.runtime import devices, internals
from ppl.runtime.types import PyTree

TOTAL = internals.define_primitive(
    "total_over_hosts", lambda x: jnp.asarray(gathered(x).sum(0)), lambda x: x
)
# The exchanges so far in the function being traced, each with the trace state that it is in.
_EXCHANGES: ContextVar[list[tuple[object, jax.Array]]] = ContextVar("exchanges")


def count() -> int:
    """How many processes take part in the fit."""
    mesh = devices.mesh()
    return mesh.size if mesh is not None and mesh.is_multi_process else 1


def _mesh() -> jax.sharding.Mesh:
    mesh = devices.mesh()
    assert mesh is not None, "a fit with several processes has a mesh"
    return mesh


def is_first() -> bool:
    """Whether this is the process that writes progress and checkpoints."""
    return count() == 1 or _mesh().devices[0].process_index == jax.process_index()


def total(tree: PyTree) -> PyTree:
    """Sum each floating-point array in `tree` over the processes, inside a staged program."""
    if count() == 1:
        return tree
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, tree))
    joined = TOTAL.bind(jnp.concatenate([leaf.ravel() for leaf in leaves]))  # one exchange for all
    parts = jnp.split(joined, np.cumsum([leaf.size for leaf in leaves])[:-1])
    return jax.tree.unflatten(
        structure, [x.reshape(y.shape) for x, y in zip(parts, leaves, strict=True)]
    )


def summed(term: Callable[[PyTree], PyTree], inputs: PyTree) -> PyTree:
    """Sum the scalar `term(inputs)` over the processes, in a way that can be differentiated.

    `inputs` must be the same on every process.
    """
    if count() == 1:
        return term(inputs)
    leaves, structure = jax.tree.flatten(inputs)
    shared = _shared_input({i: x for i, x in enumerate(leaves) if _is_traced_float(x)})
    return _summed_output(
        term(jax.tree.unflatten(structure, [shared.get(i, x) for i, x in enumerate(leaves)]))
    )


def _is_traced_float(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)


# Gradient rules. The gradient for an input that all processes share is the sum of their gradients.
# The gradient for a sum passes unchanged to each process's term.
_shared_input, _summed_output = jax.custom_vjp(lambda tree: tree), jax.custom_vjp(total)
_shared_input.defvjp(
    lambda tree: (tree, None), lambda _, gradients: (total(gradients) if gradients else {},)
)
_summed_output.defvjp(lambda value: (total(value), None), lambda _, gradient: (gradient,))


def add_across(array: jax.Array) -> jax.Array:
    """Sum an array over the processes. This replaces `TOTAL` under `on_all_processes`.

    Each process compiles its own program, and XLA may order independent exchanges differently in
    each. So every exchange is made to depend on the previous one in the same loop.
    """
    exchanges, scope = _EXCHANGES.get(), internals.trace_state()
    before = [result for other, result in exchanges if other == scope and result.size][-1:]
    array = internals.after(array, before) if before and array.size else array
    exchanges.append(
        (
            scope,
            jax.lax.psum(array, devices.AXIS)
            if _communicate_directly()
            else _sum_by_callback(array),
        )
    )
    return exchanges[-1][1]


def _communicate_directly() -> bool:
    """Whether separately compiled programs can communicate directly.

    If not, each exchange goes through a host callback, which runs a program common to all.
    """
    return internals.DIFFERENT_PROGRAMS_COMMUNICATE or devices.platform() != "cpu"


def _sum_by_callback(array: jax.Array) -> jax.Array:
    mesh, dtype = devices.mesh(), array.dtype

    def add(raw: ArrayLike) -> np.ndarray:
        with devices.placement(mesh=mesh):
            return gathered(np.ascontiguousarray(raw).view(dtype)).sum(0).view(np.uint8)

    raw = array.ravel().view(np.uint8)  # The callback's thread may be in 32-bit mode.
    like = jax.ShapeDtypeStruct(raw.shape, raw.dtype)
    summed = jax.pure_callback(add, like, raw, vmap_method="expand_dims")
    return summed.view(dtype).reshape(array.shape)


def on_all_processes(
    function: Callable[..., PyTree], mesh: jax.sharding.Mesh
) -> Callable[..., PyTree]:
    """Wrap a function to run on all processes at once.

    Compile the result, and call it through `call_on_all_processes`.
    """

    def traced(*arguments: PyTree) -> PyTree:
        token = _EXCHANGES.set([])
        try:
            return function(*arguments)
        finally:
            _EXCHANGES.reset(token)

    return _on_each_device(traced, mesh) if _communicate_directly() else traced


def _on_each_device(
    function: Callable[..., PyTree], mesh: jax.sharding.Mesh
) -> Callable[..., PyTree]:
    return jax.shard_map(function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)


def own_device() -> "jax.Device":
    """Return the device of this process."""
    return _mesh().local_devices[0]


def call_on_all_processes(compiled: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Call a function that was compiled from `on_all_processes`."""
    if _communicate_directly():
        return _call_replicated(compiled, *arguments)
    with _reporting_lost_process():
        return jax.block_until_ready(compiled(*jax.device_put(arguments, own_device())))


def _call_replicated(compiled: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Call `compiled` on this process's own arrays, which are declared to JAX as replicated."""
    replicated = jax.NamedSharding(_mesh(), jax.P())

    def as_replicated(leaf: ArrayLike) -> jax.Array:
        own = jax.device_put(leaf, own_device())
        return jax.make_array_from_single_device_arrays(own.shape, replicated, [own])

    with _reporting_lost_process():
        results = compiled(*jax.tree.map(as_replicated, arguments))
        return jax.block_until_ready(jax.tree.map(lambda x: x.addressable_data(0), results))


@contextlib.contextmanager
def _reporting_lost_process() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not any(word in str(error).lower() for word in ("gloo", "nccl", "another process")):
            raise
        raise InferenceError(
            "Another process of this fit has stopped, or cannot be reached. Start all of them "
            "again: with the same checkpoint= the run goes on from its last save."
        ) from error


@functools.cache
def _gatherer(mesh: jax.sharding.Mesh) -> Callable[..., jax.Array]:
    return jax.jit(_on_each_device(lambda array: jax.lax.all_gather(array, devices.AXIS), mesh))


def gathered(array: ArrayLike) -> np.ndarray:
    """Stack a small array from every process. Its shape and dtype must be the same on all."""
    array = np.asarray(array, order="C")
    if count() == 1:
        return array[None]
    # Sending bytes keeps 64-bit values intact.
    raw = _call_replicated(_gatherer(_mesh()), array.ravel().view(np.uint8))
    return np.asarray(raw).view(array.dtype).reshape(count(), *array.shape)


def gathered_text(text: str) -> list[str]:
    """Collect a string from every process."""
    encoded = text.encode()
    longest = gathered(len(encoded)).max() + 1
    rows = gathered(np.frombuffer(encoded.ljust(longest, b"\0"), np.uint8))
    return [row.tobytes().rstrip(b"\0").decode() for row in rows]


def agreed(value: Any) -> Any:
    """Return the first process's value of a number or array, on every process."""
    if count() == 1:
        return value
    first = gathered(value)[0]
    return first if np.ndim(value) or isinstance(value, np.ndarray) else first.item()


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Raise on every process if the block raises on any, so that none is left waiting."""
    try:
        yield
    except Exception as error:
        gathered_text(f"{type(error).__name__}: {error}")
        raise
    for number, message in enumerate(gathered_text("")):
        if message:
            raise InferenceError(f"Process {number} of this fit has failed. {message}")
