"""Diagnostics that cost nothing until they are read."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any


class Deferred:
    """A value that is computed once, when it is first needed."""

    def __init__(self, compute: Callable[[], Any]) -> None:
        self._compute = compute

    @functools.cached_property
    def value(self) -> Any:
        return self._compute()

    def __getstate__(self) -> dict[str, Any]:
        return {"value": self.value}  # what computes it may hold traces of JAX


class Resolving(Mapping[str, Any]):
    """A mapping that gives the value of a `Deferred` entry in its place."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self._entries = entries

    def __getitem__(self, key: str) -> Any:
        entry = self._entries[key]
        return entry.value if isinstance(entry, Deferred) else entry

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __or__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**self, **other}

    def __ror__(self, other: Mapping[str, Any]) -> dict[str, Any]:
        return {**other, **self}

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def __repr__(self) -> str:
        return repr(dict(self))
