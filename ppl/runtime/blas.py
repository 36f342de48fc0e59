"""Keeping the BLAS libraries of NumPy and SciPy to one thread.

After each product, their idle threads spin for a while in wait for the next. A sampler makes small
products between its compiled calls, so those threads would take cores away from its chains.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator

import threadpoolctl


@functools.cache
def _libraries(has_scipy: bool) -> threadpoolctl.ThreadpoolController:
    """The BLAS libraries that are loaded. Finding them takes milliseconds, so it is done seldom.

    SciPy brings a BLAS of its own, which JAX calls too. It is slow to import, so it may come late.
    """
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


class _SharedLimit:
    """The limit holds for the whole process, so the first user sets it and the last lifts it."""

    def __init__(self) -> None:
        self._lock, self._users, self._limits = threading.Lock(), 0, contextlib.ExitStack()
        self._limited: threadpoolctl.ThreadpoolController | None = None

    def acquire(self) -> None:
        with self._lock:
            libraries = _libraries(hasattr(sys.modules.get("scipy.linalg"), "solve"))
            if libraries is not self._limited:
                self._limits.enter_context(libraries.limit(limits=1))
                self._limited = libraries
            self._users += 1

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limits.close()
                self._limited = None


_LIMIT = _SharedLimit()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Run BLAS on one thread within the block. Blocks may nest, or overlap in several threads.

    A nested block costs microseconds, and extends the limit to SciPy if that was imported since.
    """
    _LIMIT.acquire()
    try:
        yield
    finally:
        _LIMIT.release()
