"""The one set of compiler options that every kernel uses."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numba
from numba.core import event

# "reassoc" would undo the exponent tricks in noise.py, and "nnan" would hide divergence.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "nsz"}}


def kernel(function: Callable[..., Any], **changes: Any) -> Any:
    """Compile an entry point, cached on disk where some folder is writable."""
    try:
        return numba.njit(cache=True, **_OPTIONS | changes)(function)
    except RuntimeError:
        return numba.njit(**_OPTIONS | changes)(function)


def summing_kernel(function: Callable[..., Any]) -> Any:
    """A kernel that draws no noise, and may reorder its sums so that they vectorise."""
    return kernel(function, fastmath={*_OPTIONS["fastmath"], "reassoc"})


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a helper into its callers, so that their loops still vectorise."""
    return numba.njit(forceinline=True, **_OPTIONS)(function)


class _FirstCompilation(event.Listener):
    def __init__(self, announce: Callable[[str], None]) -> None:
        self._waiting = [announce]

    def on_start(self, _: Any) -> None:
        if self._waiting:
            self._waiting.pop()("Compiling the kernels. This takes some seconds, the first time only.")

    def on_end(self, _: Any) -> None:
        pass


def announcing_compilation(announce: Callable[[str], None]) -> AbstractContextManager[None]:
    """Speak once if anything inside is compiled rather than loaded from the cache."""
    return event.install_listener("numba:compile", _FirstCompilation(announce))
