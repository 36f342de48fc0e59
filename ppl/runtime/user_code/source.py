"""Pointing at the user's code in messages."""

import contextlib
import linecache
import os
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

from ppl.errors import printable_lines
from ppl.runtime.internals import calling_line

Line = tuple[str, int] | None  # a file and a line number, where known
Warned = tuple[str, type[Warning]]
_MOST_LINES = 6
_HELD: ContextVar[list[Warned] | None] = ContextVar("held warnings", default=None)


def _text_of(line: tuple[str, int]) -> str:
    """The text of a line, and of the few after it that close its brackets."""
    text = ""
    for number in range(line[1], line[1] + _MOST_LINES):
        text += linecache.getline(line[0], number).strip()
        if sum(map(text.count, "([{")) <= sum(map(text.count, ")]}")):
            break
    return text


def at(line: Line) -> str:
    """A suffix for a message that shows the line, or nothing if it is unknown."""
    if line is None:
        return ""
    text = _text_of(line)
    return f"\n  at {os.path.basename(line[0])}, line {line[1]}" + (f": {text}" if text else "")


def warn(message: str, category: type[Warning]) -> None:
    """Issue a warning at the user's calling line. It is repeated for each fit from that line."""
    message = printable_lines(message)
    if (held := _HELD.get()) is not None:
        held.append((message, category))
    else:
        warnings.warn_explicit(message, category, *(calling_line() or ("ppl", 0)))


@contextlib.contextmanager
def held_warnings() -> Iterator[list[Warned]]:
    """Collect this thread's `warn` calls in a list, for a caller that may discard its result."""
    held: list[Warned] = []
    token = _HELD.set(held)
    try:
        yield held
    finally:
        _HELD.reset(token)
