"""Keeping BLAS to one thread while our own threads fill the cores."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import scipy.linalg  # noqa: F401  (Numba multiplies with SciPy's BLAS, which must be loaded to be found)
from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_active_limits: list[Any] = []  # the one limit, repeated for each run that is using it


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Limit BLAS to one thread. The limit is process-wide, so overlapping runs share it and the last one lifts it."""
    with _lock:
        limit = _active_limits[0] if _active_limits else _controller().limit(limits=1, user_api="blas")
        _active_limits.append(limit)
    try:
        yield
    finally:
        with _lock:
            _active_limits.pop()
            if not _active_limits:
                limit.restore_original_limits()
