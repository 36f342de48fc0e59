"""Writing a method once for NumPy and for JAX.

Such code calls its array library `xp`. With NumPy it compiles nothing, which suits work that runs
only a few times on a CPU. With `jax.numpy` it can be traced, and so can stay on an accelerator.
"""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from ppl.runtime.types import AnyArray, PyTree


def namespace(*arrays: PyTree) -> ModuleType:
    """Return `jax.numpy` if any of the arrays is JAX's, and `numpy` otherwise."""
    for tree in arrays:
        if isinstance(tree, np.ndarray):  # the usual case in loops on the host, so it is kept cheap
            continue
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree)):
            return jnp
    return np


def put(array: AnyArray, index: object, values: AnyArray | float) -> AnyArray:
    """Set `array[index] = values` and return the array. A NumPy array is changed in place."""
    if isinstance(array, np.ndarray):
        array[index] = values  # type: ignore[call-overload]
        return array
    return array.at[index].set(jnp.asarray(values, array.dtype))


def add_at(array: AnyArray, rows: np.ndarray, values: AnyArray) -> AnyArray:
    """Return a copy of `array` with each of `values` added to its row. Rows may repeat."""
    if namespace(array, values) is jnp:
        return jnp.asarray(array).at[rows].add(values, mode="promise_in_bounds")
    result = np.array(array)
    np.add.at(result, rows, values)
    return result
