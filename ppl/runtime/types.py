"""Names for the types that appear in signatures throughout ppl."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

# An array in code that runs both on the host and under JAX, where it may be traced.
AnyArray: TypeAlias = np.ndarray | jax.Array
Shape: TypeAlias = tuple[int, ...]
# Nested dicts, lists, tuples and registered classes with arrays as leaves. Python's types cannot
# describe that, so this is for values whose structure really is open.
PyTree: TypeAlias = Any
# A model or a written guide. ppl ignores what it returns.
Model: TypeAlias = Callable[..., object]
Devices: TypeAlias = Sequence[jax.Device]
FilePath: TypeAlias = str | os.PathLike[str]
