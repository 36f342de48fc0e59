"""Advancing a computation in short chunks, with a progress bar, saves and Ctrl-C between them."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Protocol

from ppl.errors import printable
from ppl.runtime import hosts

_CHUNK_SECONDS = 0.2
_FIRST_CHUNK = 50
_CHECKPOINT_SECONDS = 1.0
_CHECKPOINT_SHARE = 0.1  # of the run's time, at most
_PROGRESS_DELAY_SECONDS = 1.0
_WATCHER: ContextVar[threading.Event | None] = ContextVar("interrupt watcher", default=None)


class Steppable(Protocol):
    """A computation in progress. Its result must not depend on how its steps are chunked."""

    @property
    def step(self) -> int:
        """How many steps are done."""

    @property
    def total(self) -> int | None:
        """The total number of steps, as far as it is known now."""

    @property
    def finished(self) -> bool: ...

    def advance(self, max_steps: int, /) -> None:
        """Take from one to `max_steps` steps. Raise `InferenceError` at a non-finite state."""

    def status(self) -> str:
        """A few words for the progress bar."""


def run_in_chunks(
    run: Steppable,
    *,
    label: str,
    progress: bool | None = None,
    save: Callable[[], None] | None = None,
) -> None:
    """Advance `run` until it finishes or Ctrl-C is pressed.

    `save` is called periodically, and after Ctrl-C. Saving a finished run is left to the caller.
    """
    chunk, next_save, progress = _FIRST_CHUNK, 0.0, progress if hosts.is_first() else False
    with _deferred_interrupt() as interrupted, _progress_bar(run, label, progress) as show:
        while not run.finished and not hosts.gathered(interrupted.is_set()).any():
            before, started = run.step, time.monotonic()
            run.advance(chunk)
            ended = time.monotonic()
            steps_per_second = max(run.step - before, 1) / max(ended - started, 1e-6)
            chunk = hosts.agreed(max(1, min(int(steps_per_second * _CHUNK_SECONDS), 8 * chunk)))
            show()
            if save and hosts.agreed(ended >= next_save) and not run.finished:
                save()
                cost = time.monotonic() - ended
                next_save = ended + max(_CHECKPOINT_SECONDS, cost / _CHECKPOINT_SHARE)
        if save and not run.finished:
            save()
    if not run.finished and (watcher := _WATCHER.get()):
        watcher.set()


@contextlib.contextmanager
def watching_for_interrupts() -> Iterator[threading.Event]:
    """Yield an event that is set if Ctrl-C cuts short a run inside the block."""
    watcher = threading.Event()
    token = _WATCHER.set(watcher)
    try:
        yield watcher
    finally:
        _WATCHER.reset(token)


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Make the first Ctrl-C set the yielded event. A second one raises `KeyboardInterrupt`."""
    interrupted = threading.Event()
    # A process that ignores Ctrl-C, as under nohup, goes on ignoring it.
    is_ignored = signal.getsignal(signal.SIGINT) == signal.SIG_IGN
    if is_ignored or threading.current_thread() is not threading.main_thread():
        yield interrupted
        return

    def handle(*_: object) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()

    previous = signal.signal(signal.SIGINT, handle)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL if previous is None else previous)


@contextlib.contextmanager
def _progress_bar(
    run: Steppable, label: str, progress: bool | None
) -> Iterator[Callable[[], None]]:
    """Yield a function that updates the bar, which by default shows in terminals and notebooks."""
    is_interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    opens_at = time.monotonic() + (0 if progress else _PROGRESS_DELAY_SECONDS)
    bar = None

    def show() -> None:
        nonlocal bar
        if not (is_interactive if progress is None else progress) or time.monotonic() < opens_at:
            return
        if bar is None:
            from tqdm import tqdm

            bar = tqdm(desc=label, total=run.total, initial=run.step, unit="step")
        bar.total = run.total
        bar.set_postfix_str(printable(run.status()), refresh=False)
        bar.update(run.step - bar.n)

    try:
        yield show
    finally:
        if bar is not None:
            bar.close()
