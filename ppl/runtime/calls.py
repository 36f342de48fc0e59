"""Telling one call of ppl from the next. Between two, the user's program may change anything."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_CALL: ContextVar[object | None] = ContextVar("call", default=None)


@contextlib.contextmanager
def one_call() -> Iterator[None]:
    """Mark a piece of work. One that begins inside another is part of it."""
    token = _CALL.set(current_call())
    try:
        yield
    finally:
        _CALL.reset(token)


def current_call() -> object:
    """A token that stays the same throughout the work in progress. Without any, it is new."""
    return _CALL.get() or object()


def is_within_call() -> bool:
    return _CALL.get() is not None
