"""Following the variables of the user's code, to find the line at which a value went wrong."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ppl.runtime.internals import users_line

Assignment = tuple[tuple[str, int], str]  # the line, and the variable that it sets


def assignments(function: Callable[[], object], file: str) -> dict[Assignment, Any]:
    """Call `function`, and record the first value that each line of `file` gives each variable.

    This is slow and suspends any debugger, so it is used only to write an error message.
    """
    found: dict[Assignment, Any] = {}

    def enter(frame: FrameType, *_: object) -> Any:
        if frame.f_code.co_filename != file or not users_line([(file, 0)]):
            return None
        line, before = frame.f_lineno, dict(frame.f_locals)

        def step(frame: FrameType, *_: object) -> Any:
            nonlocal line, before
            now = dict(frame.f_locals)
            for name, value in now.items():
                if before.get(name) is not value:
                    found.setdefault(((file, line), name), value)
            line, before = frame.f_lineno, now
            return step

        return step

    tracer = sys.gettrace()
    sys.settrace(enter)
    try:
        function()
    finally:
        sys.settrace(tracer)
    return found
