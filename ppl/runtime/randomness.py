"""Seeds and keys."""

import hashlib
import secrets
from typing import Any

import jax
import numpy as np

from ppl.errors import ModelError


def resolve_seed(seed: object) -> int:
    """Check a `seed` option, or make a fresh seed if it is None."""
    if seed is None:
        return secrets.randbits(31)
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= seed < 2**63:
        raise ModelError(f"seed must be a whole number from 0 to 2**63 - 1, but is {seed!r}.")
    return int(seed)


def key_words(seed: int) -> np.ndarray:
    """A raw JAX key, made with no compilation: the same as `jax.random.PRNGKey(seed)`."""
    return np.array([seed >> 32, seed & 0xFFFFFFFF], np.uint32)


def is_key(value: object) -> bool:
    """Whether a value is a typed JAX key, or an array of them."""
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def key_for_name(key: Any, name: str) -> jax.Array:
    """Derive a key from a stable 64-bit hash of `name`, so that other names do not affect it."""
    if not is_key(key) and np.shape(key) == (2,):  # JAX's default key type may be different.
        key = jax.random.wrap_key_data(key, impl="threefry2x32")
    digest = hashlib.blake2b(name.encode(), digest_size=8).digest()
    for word in np.frombuffer(digest, "<u4"):
        key = jax.random.fold_in(key, word)
    return key
