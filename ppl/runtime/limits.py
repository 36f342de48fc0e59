"""Checks of integer options, and of requests that would not fit in memory."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ppl.errors import InferenceError, ModelError

_MEMORY_SHARE = 0.5  # results are copied at least once, as they are gathered and summarised
_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def require_count(name: str, value: object, least: int = 1) -> int:
    """Validate the option `name`, which must be a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ModelError(
            f"{name} must be a whole number of at least {least}, but is {value!r:.60}."
        )
    return int(value)


def physical_memory() -> float:
    """The bytes of memory that the machine has, or the container if it has fewer.

    It is infinite on a system that does not say.
    """
    if not hasattr(os, "sysconf"):
        return np.inf
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_group_limits()])


def _group_limits() -> Iterator[int]:
    """Yield the memory limits of this process's Linux control groups and of their ancestors."""
    try:
        lines = _MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers:  # Version 2 has one tree for all controllers.
            root, name = _GROUPS, "memory.max"
        elif "memory" in controllers.split(","):
            root, name = _GROUPS / "memory", "memory.limit_in_bytes"
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            # A container sees only part of the tree, and a group with no limit says "max".
            with contextlib.suppress(OSError, ValueError):
                yield int((root / folder / name).read_text())


def fits_in_memory(size: float) -> bool:
    """Whether there is room for results of `size` bytes."""
    return size <= _MEMORY_SHARE * physical_memory()


def require_memory(size: float, hint: str) -> None:
    """Raise if results of `size` bytes would not fit in memory. `hint` ends the message."""
    if not fits_in_memory(size):
        raise InferenceError(
            f"The draws would take {size / 1e9:,.1f} GB, but the limit is half of the "
            f"{physical_memory() / 1e9:,.1f} GB of memory that this process may use. {hint}"
        )
