"""Replacing a file atomically, so that a crash leaves either the old file or the new one."""

import contextlib
import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_OPEN_FILES = "/proc/self/fd"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file, which replaces `path` once it is complete and flushed to disk."""
    remove_leftovers(path)
    temporary = path.with_name(f"{_prefix(path)}{secrets.token_hex(4)}.tmp")
    try:
        unnamed = _unnamed_file(path.parent)
        with unnamed or open(temporary, "x+b") as file:
            _lock(file)
            if path.is_file():
                shutil.copymode(path, f"{_OPEN_FILES}/{file.fileno()}" if unnamed else temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed:
                _give_name(file, temporary)
            if os.name != "posix":  # Windows cannot rename an open file.
                file.close()
            os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    if os.name == "posix":  # the new name must reach the disk too
        with _folder(path.parent) as folder:
            os.fsync(folder)


def remove_leftovers(path: Path) -> None:
    """Delete temporary files left behind by writes to `path` that were killed."""
    path = path.resolve()
    for leftover in path.parent.glob(glob.escape(_prefix(path)) + "[0-9a-f]" * 8 + ".tmp"):
        with contextlib.suppress(OSError):
            with open(leftover, "r+b") as file:
                is_abandoned = _lock(file)
            if is_abandoned:
                leftover.unlink()


def _prefix(path: Path) -> str:
    return f".{path.name:.100}."


def _unnamed_file(folder: Path) -> IO[bytes] | None:
    """Open a file that disappears when the process ends, or return None if that is unsupported."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OPEN_FILES):
        with contextlib.suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "r+b")
    return None


def _give_name(file: IO[bytes], path: Path) -> None:
    with _folder(path.parent) as folder:  # With a directory descriptor, `link` follows symlinks.
        os.link(f"{_OPEN_FILES}/{file.fileno()}", path.name, dst_dir_fd=folder)


def _lock(file: IO[bytes]) -> bool:
    """Lock a file until it is closed. Return False if another writer holds the lock."""
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError) as error:  # not every system has locks
        return not isinstance(error, BlockingIOError)
    return True


@contextlib.contextmanager
def _folder(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
