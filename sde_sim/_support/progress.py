"""A progress display on standard error, for runs long enough to need one."""

import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from types import TracebackType
from typing import Any, Self

_QUIET_SECONDS = 2.0
_LINE_SECONDS = 5.0
_stop: ContextVar[threading.Event | None] = ContextVar("stop", default=None)


@contextmanager
def cancelled_by(event: threading.Event) -> Iterator[None]:
    """Ctrl-C reaches only the main thread. A run in another one ends at its next report once this is set."""
    token = _stop.set(event)
    try:
        yield
    finally:
        _stop.reset(token)


class Progress:
    """A bar in a terminal or notebook, and occasional lines in a log. `shown=None` waits two seconds."""

    def __init__(self, shown: bool | None, label: str = "Simulating") -> None:
        self._label, self._began = label, time.monotonic()
        self._due = self._began + (_QUIET_SECONDS if shown is None else 0 if shown else float("inf"))
        self._bar: Any = None
        self._silent = shown is not None and not shown

    def announce(self, message: str) -> None:
        if not self._silent:
            print(message, file=sys.stderr)

    def restart(self) -> None:
        """Time spent compiling says nothing of the time left."""
        now = time.monotonic()
        self._began, self._due = now, self._due + now - self._began

    def update(self, done: float) -> None:
        if (stop := _stop.get()) is not None and stop.is_set():
            raise CancelledError
        now = time.monotonic()
        if now < self._due:
            return
        from rich import console, progress

        if self._bar is None:
            screen = console.Console(stderr=True)
            if not (screen.is_terminal or screen.is_jupyter):
                left = f", about {(now - self._began) * (1 - done) / done:.0f} s left" if done > 0.001 else ""
                screen.out(f"{self._label}: {done:.0%}{left}", highlight=False)
                self._due = now + _LINE_SECONDS
                return
            self._bar = progress.Progress(
                console=screen, transient=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
            )
            self._bar.add_task(self._label, total=1.0)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, refresh=True)

    def __enter__(self) -> Self:
        self.update(0.0)
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._bar is not None:
            self._bar.stop()
