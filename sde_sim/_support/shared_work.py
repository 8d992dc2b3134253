"""Runs that share one allowance of work, as the cells of a sweep do."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_runs: ContextVar[int] = ContextVar("runs", default=1)


@contextmanager
def one_of(runs: int) -> Iterator[None]:
    """Plan each run inside the block as one of this many, so that their total work decides on a shortcut."""
    token = _runs.set(runs)
    try:
        yield
    finally:
        _runs.reset(token)


def runs_sharing_work() -> int:
    return _runs.get()
