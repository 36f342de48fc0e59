"""Keeping JAX from reusing its trace of a function whose globals have changed since."""

import contextlib
import weakref
from collections.abc import Callable, Iterable

import jax

from ppl.runtime.jaxpr.digests import digest

_LAST_SEEN: weakref.WeakKeyDictionary[Callable[..., object], str] = weakref.WeakKeyDictionary()


def forget_stale_traces(functions: Iterable[Callable[..., object]]) -> None:
    """Clear JAX's caches if any of these functions, or what it reads, has changed since last time.

    JAX can only clear all its traces and executables at once, so this is done only on a change.
    """
    now = {}
    for function in functions:
        with contextlib.suppress(Exception):  # it may read anything, such as a traced value
            now[function] = digest(function)
    if any(_LAST_SEEN.get(function, hashed) != hashed for function, hashed in now.items()):
        jax.clear_caches()
    _LAST_SEEN.update(now)
