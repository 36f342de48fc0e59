"""Passing a snapshot's side effects, such as a count of calls, back to the user's variables."""

import contextlib
import functools
import itertools
import threading
import types
from collections.abc import Callable
from typing import Any

from ppl.runtime.user_code.introspection import attributes

_ABSENT = object()
_MOST_ENTRIES = 16


class WriteBack:
    """Pairs of a mutable value and its copy. Changes pass from the copy to the original only."""

    def __init__(self) -> None:
        self._pairs: list[tuple[Callable[[], dict[Any, Any]], Callable[[Any, Any], None]]] = []
        self._seen: list[dict[Any, Any]] = []
        self._lists: list[tuple[Any, Any]] = []
        self._lengths: list[int] = []
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return WriteBack, ()  # the originals stay in this process

    def of_container(self, original: Any, twin: Any) -> None:
        if isinstance(twin, dict):
            self._pairs.append((lambda: dict(twin), original.__setitem__))
        elif isinstance(twin, set):
            self._pairs.append((lambda: dict.fromkeys(twin), lambda key, _: original.add(key)))
        else:
            self._lists.append((original, twin))
            # An entry may be assigned, as in `count[0] += 1`. A long list is not searched for that.
            first = range(min(len(twin), _MOST_ENTRIES))
            self._pairs.append((lambda: dict(zip(first, twin, strict=False)), original.__setitem__))

    def of_attributes(self, original: Any, twin: Any) -> None:
        self._pairs.append((lambda: attributes(twin), functools.partial(setattr, original)))

    def of_cell(self, original: types.CellType, twin: types.CellType) -> None:
        def read() -> dict[str, Any]:
            try:
                return {"cell_contents": twin.cell_contents}
            except ValueError:  # it has no value yet
                return {}

        self._pairs.append((read, functools.partial(setattr, original)))

    def start(self) -> None:
        """Record the current state of the copies, against which `flush` finds changes."""
        self._seen = [read() for read, _ in self._pairs]
        self._lengths = [len(twin) for _, twin in self._lists]

    def flush(self) -> None:
        """Apply to the originals what was assigned or appended since the last flush."""
        with self._lock:
            for (read, write), seen in zip(self._pairs, self._seen, strict=True):
                for key, value in read().items():
                    if seen.get(key, _ABSENT) is not value:
                        with contextlib.suppress(AttributeError, IndexError):
                            write(key, value)
            for (original, twin), length in zip(self._lists, self._lengths, strict=True):
                if len(twin) > length:
                    original.extend(itertools.islice(twin, length, None))
            self.start()
