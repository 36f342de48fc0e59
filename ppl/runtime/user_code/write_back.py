"""Passing a snapshot's side effects, such as a count of calls, back to the user's variables."""

import contextlib
import functools
import itertools
import threading
import types
from collections.abc import Callable, Hashable, Mapping, MutableSequence, Sequence
from typing import Any

from ppl.runtime.user_code.introspection import attributes

_ABSENT = object()
_MOST_ENTRIES = 16


class WriteBack:
    """Pairs of a mutable value and its copy. Changes pass from the copy to the original only."""

    def __init__(self) -> None:
        self._pairs: list[tuple[Callable[[], Mapping[Any, object]], Callable[..., None]]] = []
        self._seen: list[Mapping[Hashable, object]] = []
        self._lists: list[tuple[MutableSequence[object], Sequence[object]]] = []
        self._lengths: list[int] = []
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return WriteBack, ()  # the originals stay in this process

    def of_container(self, original: Any, clone: Any) -> None:
        """Watch the entries of a dict, set, list or deque."""
        if isinstance(clone, dict):
            self._pairs.append((lambda: dict(clone), original.__setitem__))
        elif isinstance(clone, set):
            self._pairs.append((lambda: dict.fromkeys(clone), lambda key, _: original.add(key)))
        else:
            self._lists.append((original, clone))
            # An entry may be assigned, as in `count[0] += 1`. A long list is not searched for that.
            first = range(min(len(clone), _MOST_ENTRIES))
            self._pairs.append(
                (lambda: dict(zip(first, clone, strict=False)), original.__setitem__)
            )

    def of_attributes(self, original: object, clone: object) -> None:
        """Watch the attributes of an object."""
        self._pairs.append((lambda: attributes(clone), functools.partial(setattr, original)))

    def of_cell(self, original: types.CellType, clone: types.CellType) -> None:
        """Watch a variable of a closure."""

        def read() -> dict[str, object]:
            try:
                return {"cell_contents": clone.cell_contents}
            except ValueError:  # it has no value yet
                return {}

        self._pairs.append((read, functools.partial(setattr, original)))

    def start(self) -> None:
        """Record the current state of the copies, against which `flush` finds changes."""
        self._seen = [read() for read, _ in self._pairs]
        self._lengths = [len(clone) for _, clone in self._lists]

    def flush(self) -> None:
        """Apply to the originals what was assigned or appended since the last flush."""
        with self._lock:
            for (read, write), seen in zip(self._pairs, self._seen, strict=True):
                for key, value in read().items():
                    if seen.get(key, _ABSENT) is not value:
                        with contextlib.suppress(AttributeError, IndexError):
                            write(key, value)
            for (original, clone), length in zip(self._lists, self._lengths, strict=True):
                if len(clone) > length:
                    original.extend(itertools.islice(clone, length, None))
            self.start()
