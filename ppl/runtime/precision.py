"""The floating type of a run."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ppl.errors import ModelError
from ppl.runtime.devices import mesh_of, platform
from ppl.runtime.settings import own_settings

# A cast loses data when it moves a value by more than this share of the array's spread.
_TOLERATED_ROUNDING = 1e-3


def resolve_dtype(dtype: Any, devices: Any = None) -> str:
    """The name of the type that a `dtype` option asks for: by default float64, but on TPU."""
    if dtype is None:
        kind = devices[0].platform if mesh_of(devices) is not None else platform()
        return "float32" if kind == "tpu" else "float64"
    for name in ("float32", "float64"):
        if np.dtype(name) == dtype if not isinstance(dtype, str) else name == dtype:
            return name
    raise ModelError(f"dtype must be 'float64' or 'float32', but is {dtype!r}.")


def product_precision() -> str:
    """Stops an accelerator from rounding a product's operands. On a CPU it would only slow it."""
    return "default" if platform() == "cpu" else "highest"


@contextlib.contextmanager
def precision(dtype: Any) -> Iterator[None]:
    """Compute in `dtype`, under ppl's settings. They belong to a thread, so workers enter too."""
    is_wide = resolve_dtype(dtype) == "float64"
    with own_settings(), jax.enable_x64(is_wide), jax.default_matmul_precision(product_precision()):
        yield


def float_type() -> np.dtype:
    """The floating type in force."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def cast_loses_data(values: np.ndarray) -> bool:
    """Whether 32 bits would wrap these numbers, or round away the differences between them."""
    if values.dtype.kind not in "if":
        return False
    if values.dtype.kind == "i" and max(-values.min(initial=0), values.max(initial=0)) <= 2**24:
        return False  # float32 holds these exactly
    values = values[np.isfinite(values)]
    if not values.size:
        return False
    if values.dtype.kind == "i" and np.abs(values).max() > np.iinfo(np.int32).max:
        return True
    with np.errstate(over="ignore"):
        error = np.abs(values.astype(np.float32) - values).max()
    return bool(
        np.isinf(error) or (np.ptp(values) > 0 and error > _TOLERATED_ROUNDING * values.std())
    )
