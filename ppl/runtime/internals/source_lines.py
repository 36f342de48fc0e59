"""Finding the line of the user's code that is running, or from which an equation was traced."""

import contextlib
import dis
import os
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import TypeAlias

import jax
import numpy as np
from jax.extend import source_info_util

from ppl.runtime.internals.jaxprs import Equation

SourceInfo: TypeAlias = source_info_util.SourceInfo
Line: TypeAlias = tuple[str, int]  # a file name and a line number

_LIBRARIES = (
    os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep,  # ppl itself
    os.path.dirname(jax.__file__) + os.sep,
    os.path.dirname(np.__file__) + os.sep,
    os.path.dirname(os.__file__) + os.sep + "contextlib.py",
    os.path.dirname(os.__file__) + os.sep + "functools.py",
    "<frozen",
)


def users_line(frames: Iterable[Line]) -> Line | None:
    """Return the first (file, line) pair in the user's code. List `frames` innermost first."""
    return next((frame for frame in frames if not frame[0].startswith(_LIBRARIES)), None)


def _traced_from(source_info: SourceInfo) -> Iterator[Line]:
    """Yield the lines that were running when an equation was traced, innermost first."""
    if source_info.traceback:
        yield from ((frame.file_name, frame.line_num) for frame in source_info.traceback.frames)


def equation_line(sources: Iterable[SourceInfo]) -> Line | None:
    """Return the user's line from which an equation was traced, if it is known.

    `sources` lists the calls around the equation, outermost first, and then the equation itself.
    The outermost is the most reliable, because JAX reuses the traces of inner calls.
    """
    return next(filter(None, (users_line(_traced_from(source)) for source in sources)), None)


def is_traced_by_ppl(source_info: SourceInfo) -> bool:
    """Whether the code that called JAX for an equation is ppl's own."""
    files = (file for file, _ in _traced_from(source_info))
    caller = next((name for name in files if not name.startswith(_LIBRARIES[1:])), "")
    return caller.startswith(_LIBRARIES[0])


def keywords_of_call(source_info: SourceInfo) -> tuple[str, ...]:
    """The names of the keyword arguments in the user's call from which an equation was traced."""
    if not source_info.traceback:
        return ()
    for code, offset in zip(*source_info.traceback.raw_frames(), strict=True):
        if not code.co_filename.startswith(_LIBRARIES):
            steps = [x for x in dis.get_instructions(code) if x.offset <= offset]
            *_, before, call = (x for x in steps if x.opname not in ("EXTENDED_ARG", "PRECALL"))
            # Python loads the names just before the call: by KW_NAMES up to version 3.12.
            for step in (before, call):
                is_names = step.opname == "KW_NAMES" and (step is call or call.opname == "CALL")
                is_names = is_names or (step is before and call.opname == "CALL_KW")
                if is_names and step.arg is not None:
                    return code.co_consts[step.arg]
            break
    return ()


def calling_line() -> Line | None:
    """The user's line that is running now."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else None


def traced_at(equation: Equation) -> contextlib.AbstractContextManager[object]:
    """Return a context in which new equations point at the line that `equation` came from."""
    return source_info_util.user_context(equation.source_info.traceback)
