"""Keeping JAX from reusing its trace of a function whose globals have changed since."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import jax

from ppl.runtime.digests import digest

_LAST_SEEN: weakref.WeakKeyDictionary[Callable[..., Any], str] = weakref.WeakKeyDictionary()


def forget_stale_traces(functions: Iterable[Callable[..., Any]]) -> None:
    """JAX can only forget all its traces and executables at once, so this waits for a change."""
    now = {function: digest(function) for function in functions}
    if any(_LAST_SEEN.get(function, hashed) != hashed for function, hashed in now.items()):
        jax.clear_caches()
    _LAST_SEEN.update(now)
