"""Numba's compiler, with its cache on disk."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numba

Kernel: TypeAlias = Any  # a Numba dispatcher


def compiled(function: Callable[..., object], **options: Any) -> Kernel:
    """Cached where some folder is writable."""
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:
        return numba.njit(**options)(function)
