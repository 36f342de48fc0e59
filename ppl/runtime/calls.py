"""Tracking which call into ppl is in progress.

The user's program may change anything between two calls, so what was found during one call may not
hold in the next.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_CALL: ContextVar[object | None] = ContextVar("call", default=None)


@contextlib.contextmanager
def one_call() -> Iterator[None]:
    """Treat the block as one call into ppl. A nested block is part of the outer call."""
    token = _CALL.set(current_call())
    try:
        yield
    finally:
        _CALL.reset(token)


def current_call() -> object:
    """Return a token that identifies the call in progress, or a new token if there is none."""
    return _CALL.get() or object()


def is_within_call() -> bool:
    return _CALL.get() is not None
