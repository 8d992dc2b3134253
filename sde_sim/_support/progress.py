"""A progress display on standard error, for runs long enough to need one."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Self

from .text import duration

if TYPE_CHECKING:
    import rich.console
    import rich.progress

_QUIET_SECONDS = 2.0
_LOG_INTERVAL_SECONDS = 5.0
_watcher: ContextVar[Callable[[float], None] | None] = ContextVar("watcher", default=None)


@contextmanager
def watched_by(watcher: Callable[[float], None]) -> Iterator[None]:
    """Make every run inside the block report its progress to `watcher` too, which may raise to end the run.

    That is how Ctrl-C, which reaches only the main thread, ends a run in another one.
    """
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


class Progress:
    """A bar in a terminal or a notebook, and occasional lines in a log.

    `shown=True` starts at once, `False` shows nothing, and `None` starts only if the run lasts two seconds.
    """

    def __init__(self, shown: bool | None, label: str = "Simulating") -> None:
        if shown is None:
            delay = _QUIET_SECONDS
        elif shown:
            delay = 0.0
        else:
            delay = math.inf
        self._label = label
        self._silent = delay == math.inf
        self._start_time = time.monotonic()
        self._next_display_time = self._start_time + delay
        self._bar: rich.progress.Progress | None = None
        self._has_logged = False

    def announce(self, message: str) -> None:
        if not self._silent:
            print(message, file=sys.stderr)

    def restart(self) -> None:
        """Start the clock again, because time spent compiling says nothing of the time left."""
        now = time.monotonic()
        self._next_display_time += now - self._start_time
        self._start_time = now

    def update(self, done: float) -> None:
        """Report that the fraction `done` of the work is finished."""
        if (watcher := _watcher.get()) is not None:
            watcher(done)
        now = time.monotonic()
        if now < self._next_display_time:
            return
        from rich.console import Console

        time_left = ""
        if done > 0:
            time_left = f", about {duration((now - self._start_time) * (1 - done) / done)} left"
        if self._bar is None:
            console = Console(stderr=True)
            if not (console.is_terminal or console.is_jupyter):
                console.out(f"{self._label}: {done:.0%}{time_left}", highlight=False)
                # A first line without the time left is soon followed by one with it.
                pause = _LOG_INTERVAL_SECONDS if time_left or self._has_logged else _QUIET_SECONDS / 2
                self._next_display_time = now + pause
                self._has_logged = True
                return
            self._bar = _new_bar(console, self._label)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, description=self._label + time_left, refresh=True)

    def __enter__(self) -> Self:
        self.update(0.0)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.stop()


def _new_bar(console: "rich.console.Console", label: str) -> "rich.progress.Progress":
    from rich import progress

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        console=console,
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task(label, total=1.0)
    return bar
