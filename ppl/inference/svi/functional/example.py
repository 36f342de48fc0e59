"""Matching the data of one call to the example data for which the functions were built."""

from collections.abc import Collection, Mapping
from types import ModuleType
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ppl.errors import DataError
from ppl.inference.svi.open_data import Arrays, named_leaves
from ppl.runtime.internals import is_traced
from ppl.runtime.types import AnyArray, Model, PyTree
from ppl.tracing.data.binding import bind

_MIXERS = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B)  # odd, so multiplying loses nothing


class Example:
    """The data that `svi.build` was given. `leaves` holds each array or setting by its name."""

    def __init__(self, model: Model, data: object) -> None:
        self._model, self.bound = model, bind(model, data)
        self._by_name = dict(data) if isinstance(data, Mapping) else None
        self.leaves = named_leaves(self.bound)
        if any(map(is_traced, self.leaves.values())):
            raise DataError(
                "svi.build checks the model on its data, so they cannot be traced. Call it once on "
                "an example, outside jax.jit or vmap, and pass each data set to init and step."
            )

    def given(self, data: object) -> Arrays:
        """The arrays of `data`, each checked against the example's. A mapping may omit some."""
        if data is None:
            return {}
        omitted: Collection[str] = ()
        if isinstance(data, Mapping) and self._by_name is not None:
            # None is no leaf, so the leaves that remain are those of the keys that are left out.
            blanked = bind(self._model, self._by_name | dict.fromkeys(data), self.bound)
            omitted, data = named_leaves(blanked), self._by_name | dict(data)
        leaves = named_leaves(bind(self._model, data, self.bound))
        for name in sorted(leaves.keys() ^ self.leaves.keys()):
            raise DataError(
                f"The data must have the form of the example that svi.build was given, but only "
                f"{'they have' if name in leaves else 'the example has'} {name!r}."
            )
        for name, value in leaves.items():
            _require_alike(name, value, self.leaves[name])
        return {name: x for name, x in leaves.items() if _is_numeric(x) and name not in omitted}

    def changed(self, arrays: Arrays) -> dict[str, jax.Array]:
        """Those of the arrays that are traced, or that differ from the example's."""
        return {
            name: self.typed(name, x)
            for name, x in arrays.items()
            if is_traced(x) or not np.array_equal(x, self.leaves[name], equal_nan=True)
        }

    def typed(self, name: str, value: ArrayLike) -> jax.Array:
        """Convert `value` to a default JAX dtype that can also hold the example array."""
        kinds = {np.dtype(jnp.result_type(x)).kind for x in (value, self.leaves[name])}
        dtype = float if "f" in kinds else bool if kinds == {"b"} else int
        return jnp.asarray(value if is_traced(value) else np.array(value), dtype)

    def checksum(self, arrays: Arrays) -> jax.Array:
        """A hash of how the arrays differ from the example's. It is 0 where they do not."""
        total = jnp.zeros((), jnp.uint32)
        for name, value in arrays.items():
            salt = list(self.leaves).index(name)
            total += _hashed(value, salt, jnp) - _hashed(np.asarray(self.leaves[name]), salt, np)
        return total


def _hashed(value: ArrayLike, salt: int, xp: ModuleType) -> AnyArray:
    """A hash of an array's values in 32 bits, so that it is the same in either precision."""
    numbers = xp.ravel(value).astype(np.float32)
    numbers = xp.where(
        xp.isnan(numbers), np.float32(np.inf), xp.where(numbers == 0, np.float32(0), numbers)
    )
    places = xp.arange(numbers.size, dtype=np.uint32) + np.uint32(salt << 24 & 0xFFFFFFFF)
    mixed = numbers.view(np.uint32) ^ (places * _MIXERS[0])
    for mixer in _MIXERS:
        mixed = (mixed ^ (mixed >> 15)) * mixer
    return mixed.sum(dtype=np.uint32)


def _is_numeric(leaf: object) -> TypeGuard[ArrayLike]:
    dtype = getattr(leaf, "dtype", None)
    return isinstance(leaf, bool | int | float) or (
        isinstance(dtype, np.dtype) and dtype.kind in "biuf"
    )


def _require_alike(name: str, value: PyTree, example: PyTree) -> None:
    if _is_numeric(value) and _is_numeric(example):
        if np.shape(value) != np.shape(example):
            raise DataError(
                f"{name!r} has shape {np.shape(value)}, but svi.build was given the shape "
                f"{np.shape(example)}. Pad shorter observations with NaN, or build again. For many "
                "data sets at once, call init and step inside jax.vmap."
            )
        return
    is_array = isinstance(value, np.ndarray) or isinstance(example, np.ndarray)
    if is_traced(value) or not (
        value is example or (np.array_equal(value, example) if is_array else value == example)
    ):
        raise DataError(
            f"{name!r} differs from what svi.build was given, and only arrays of numbers can "
            "change. Give the model integer codes in place of labels, or build again."
        )
