"""Random keys as plain integers, which NumPy can draw with no compilation."""

import jax
import numpy as np


def random_key_data(rng: np.random.Generator, count: int) -> np.ndarray:
    """Draw the data of `count` keys, one in each row."""
    return rng.integers(2**32, size=(count, 2), dtype=np.uint32)


def as_key(key_data: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(key_data, impl="threefry2x32")
