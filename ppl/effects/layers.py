"""Adapting the layers of Flax and Equinox for use in a model.

Dropout is active only within `training`, which gives it a fresh key, and is off everywhere else.
ppl imports neither library: if the user's program has not imported one, it has none of its layers.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from jax.tree_util import KeyPath

from ppl.runtime.precision import float_type
from ppl.runtime.randomness import is_key, key_for_name
from ppl.runtime.types import AnyArray, PyTree

_STEP_KEY: ContextVar[AnyArray | None] = ContextVar("key of a training step", default=None)
_AS_GIVEN = ContextVar("whether layers are left as they are", default=False)
# By module, the classes of pytree nodes whose arrays are not weights.
_STATE_NODES = {"equinox.nn": ("State", "StateIndex"), "paramax": ("NonTrainable",)}


def may_have_layers() -> bool:
    return "flax" in sys.modules or "equinox" in sys.modules


@contextlib.contextmanager
def training(key: AnyArray | None) -> Iterator[None]:
    """Within this block, the dropout layers of a model draw their masks from `key`."""
    token = _STEP_KEY.set(key)
    try:
        yield
    finally:
        _STEP_KEY.reset(token)


@contextlib.contextmanager
def as_given() -> Iterator[None]:
    """Within this block, dropout keeps its own keys, and every float array is a weight."""
    token = _AS_GIVEN.set(True)
    try:
        yield
    finally:
        _AS_GIVEN.reset(token)


def weight_flags(network: PyTree) -> PyTree:
    """Return a pytree like `network` that says which of its leaves are weights.

    A weight is any floating-point array other than state, such as a running mean.
    """
    nnx = sys.modules.get("flax.nnx")
    state_nodes = tuple(
        getattr(sys.modules[module], name)
        for module, names in _STATE_NODES.items()
        if module in sys.modules
        for name in names
    )

    def is_state(node: PyTree) -> bool:
        if _AS_GIVEN.get():
            return False
        if nnx and isinstance(node, nnx.Variable):
            return not isinstance(node, nnx.Param)
        return isinstance(node, state_nodes)

    def flags(path: KeyPath, node: PyTree) -> PyTree:
        # Flax Linen keeps its statistics in a dict under this name.
        is_statistic = jax.tree_util.DictKey("batch_stats") in path
        if (is_state(node) or is_statistic) and not _AS_GIVEN.get():
            return jax.tree.map(lambda _: False, node)
        is_array = isinstance(node, jax.Array | np.ndarray | np.floating)
        return is_array and jax.numpy.issubdtype(node.dtype, np.floating)

    return jax.tree.map_with_path(flags, network, is_leaf=is_state)


def ready_to_call(name: str, network: PyTree) -> PyTree:
    """Copy a network, with its dropout switched on or off and its state in the fit's precision."""
    if _AS_GIVEN.get() or jax.tree_util.all_leaves([network]):
        return network
    key = _STEP_KEY.get()
    key = None if key is None else key_for_name(key, name)
    if "flax.nnx" in sys.modules:
        network = _ready_in_nnx(network, key)
    if "equinox" in sys.modules:
        network = _ready_in_equinox(network, key)
    return network


def _ready_in_nnx(network: PyTree, key: AnyArray | None) -> PyTree:
    nnx = sys.modules["flax.nnx"]

    def prepare(path: str, node: PyTree) -> PyTree:
        if isinstance(node, nnx.RNNCellBase) and hasattr(node, "param_dtype"):
            node.param_dtype = float_type()  # Its initial state has this type.
        for kind, rate in ((nnx.Dropout, "rate"), (nnx.MultiHeadAttention, "dropout_rate")):
            if isinstance(node, kind) and key is None:
                setattr(node, rate, 0.0)
            elif isinstance(node, kind):
                node.rngs = _with_fresh_keys(node.rngs, key_for_name(key, str(path)))
        return node

    return _map_nodes(prepare, network, (nnx.RNNCellBase, nnx.Dropout, nnx.MultiHeadAttention))


def _map_nodes(
    change: Callable[[str, PyTree], PyTree],
    tree: PyTree,
    kinds: type | tuple[type, ...],
    above: KeyPath = (),
) -> PyTree:
    """Copy a pytree, and apply `change(path, node)` to each node of these `kinds`, at any depth."""

    def is_inner(node: PyTree) -> bool:
        return node is not tree and isinstance(node, kinds)

    def visit(path: KeyPath, node: PyTree) -> PyTree:
        return _map_nodes(change, node, kinds, (*above, *path)) if is_inner(node) else node

    copy = jax.tree.map_with_path(visit, tree, is_leaf=is_inner)
    return change(jax.tree_util.keystr(above), copy) if isinstance(tree, kinds) else copy


def _with_fresh_keys(tree: PyTree, key: AnyArray) -> PyTree:
    """Replace each random key in a pytree by one that is derived from `key` and its path."""

    def renewed(path: KeyPath, leaf: PyTree) -> PyTree:
        own = key_for_name(key, jax.tree_util.keystr(path))
        return jax.random.split(own, leaf.shape) if is_key(leaf) else leaf

    return jax.tree.map_with_path(renewed, tree)


def _ready_in_equinox(network: PyTree, step_key: AnyArray | None) -> PyTree:
    equinox = sys.modules["equinox"]

    def prepare(path: str, layer: PyTree) -> PyTree:
        if step_key is None:
            return equinox.tree_at(lambda layer: layer.p, layer, 0.0)
        return jax.tree_util.Partial(_call_equinox_dropout, layer, key_for_name(step_key, path))

    return _map_nodes(prepare, network, equinox.nn.Dropout)


def _call_equinox_dropout(
    layer: Callable[..., jax.Array],
    step_key: AnyArray,
    x: jax.Array,
    *,
    key: AnyArray | None = None,
    **rest: object,
) -> jax.Array:
    """Call an Equinox dropout layer with the step's key, combined with any that the user passed."""
    return layer(x, key=step_key if key is None else _combined_key(step_key, key), **rest)


def _combined_key(step_key: AnyArray, own_key: AnyArray) -> AnyArray:
    """Combine two keys, so that the result changes with the step and with the user's key."""
    return functools.reduce(jax.random.fold_in, jax.random.key_data(own_key), step_key)


def linen_layers_ready() -> contextlib.AbstractContextManager[object]:
    """Do for Flax Linen what `ready_to_call` does for the other libraries.

    Linen's layers are not part of a param's value, so they are intercepted as they are called.
    """
    linen = sys.modules.get("flax.linen")
    return linen.intercept_methods(_call_in_linen) if linen else contextlib.nullcontext()


def _call_in_linen(
    method: Callable[..., PyTree],
    arguments: Sequence[object],
    keywords: Mapping[str, PyTree],
    context: Any,
) -> PyTree:
    linen, layer, key = sys.modules["flax.linen"], context.module, _STEP_KEY.get()
    if context.method_name != "__call__" or layer.scope is None or _AS_GIVEN.get():
        return method(*arguments, **keywords)
    # A layer that has a scope is a copy made by `apply`, so changing it leaves the user's alone.
    if isinstance(layer, linen.RNN) and hasattr(layer.cell, "param_dtype"):
        object.__setattr__(layer.cell, "param_dtype", float_type())
    elif isinstance(layer, linen.Dropout) and key is None:
        object.__setattr__(layer, "rate", 0.0)
    elif isinstance(layer, linen.MultiHeadDotProductAttention) and key is None:
        object.__setattr__(layer, "dropout_rate", 0.0)
    elif isinstance(layer, linen.Dropout) and len(arguments) < 3:
        keywords = _with_linen_key(keywords, "rng", layer, layer.rng_collection)
    elif isinstance(layer, linen.MultiHeadDotProductAttention):
        keywords = _with_linen_key(keywords, "dropout_rng", layer, "dropout")
    return method(*arguments, **keywords)


def _with_linen_key(
    keywords: Mapping[str, PyTree], name: str, layer: Any, stream: str
) -> dict[str, PyTree]:
    """Add the step's key to a Linen layer's keywords, combined with any key that it already has."""
    key, own = key_for_name(_STEP_KEY.get(), str(layer.path)), keywords.get(name)
    if own is None and layer.has_rng(stream):
        own = layer.make_rng(stream)
    return {**keywords, name: key if own is None else _combined_key(key, own)}
