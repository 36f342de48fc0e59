"""Choices that depend on values, for code that is written once for NumPy and for JAX.

Traced code can neither branch on a value nor let a value decide a shape. These functions keep to
that under JAX. Under NumPy they skip the work that is not needed.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from ppl.numerics.backend import namespace
from ppl.runtime.types import AnyArray

_Result = TypeVar("_Result")


def cond(
    condition: AnyArray | np.bool_, if_true: Callable[[], _Result], if_false: Callable[[], _Result]
) -> _Result:
    """Call one of two functions. Under JAX, their results must have the same shapes and dtypes."""
    if isinstance(condition, jax.Array):
        return jax.lax.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


def keep_rows(mask: AnyArray, rows: AnyArray, neutral: float) -> AnyArray:
    """Keep the rows where `mask` holds. NumPy drops the others, and JAX sets them to `neutral`."""
    xp = namespace(mask, rows)
    if xp is np:
        return rows[mask]
    return xp.where(mask.reshape(-1, *[1] * (rows.ndim - 1)), rows, neutral)
