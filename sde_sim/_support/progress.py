"""A progress display on standard error, for runs long enough to need one."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import TracebackType
from typing import Any, Self

from .text import duration

_QUIET_SECONDS = 2.0
_LINE_SECONDS = 5.0
_watcher: ContextVar[Callable[[float], None] | None] = ContextVar("watcher", default=None)


@contextmanager
def watched_by(watcher: Callable[[float], None]) -> Iterator[None]:
    """A run inside reports its progress to the watcher too, which may raise to end it.

    That is how Ctrl-C, which reaches only the main thread, ends a run in another one.
    """
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


class Progress:
    """A bar in a terminal or notebook, and occasional lines in a log. `shown=None` waits two seconds."""

    def __init__(self, shown: bool | None, label: str = "Simulating") -> None:
        self._label = label
        self._began = time.monotonic()
        self._due = self._began + (_QUIET_SECONDS if shown is None else 0 if shown else float("inf"))
        self._bar: Any = None
        self._spoken = False
        self._silent = shown is not None and not shown

    def announce(self, message: str) -> None:
        if not self._silent:
            print(message, file=sys.stderr)

    def restart(self) -> None:
        """Time spent compiling says nothing of the time left."""
        now = time.monotonic()
        self._began, self._due = now, self._due + now - self._began

    def update(self, done: float) -> None:
        if (watcher := _watcher.get()) is not None:
            watcher(done)
        now = time.monotonic()
        if now < self._due:
            return
        from rich import console, progress

        left = f", about {duration((now - self._began) * (1 - done) / done)} left" if done > 0 else ""
        if self._bar is None:
            screen = console.Console(stderr=True)
            if not (screen.is_terminal or screen.is_jupyter):
                screen.out(f"{self._label}: {done:.0%}{left}", highlight=False)
                self._due = now + (_LINE_SECONDS if left or self._spoken else _QUIET_SECONDS / 2)
                self._spoken = True
                return
            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.TaskProgressColumn(),
                console=screen,
                transient=True,
                auto_refresh=False,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bar.add_task(self._label, total=1.0)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, description=self._label + left, refresh=True)

    def __enter__(self) -> Self:
        self.update(0.0)
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._bar is not None:
            self._bar.stop()
