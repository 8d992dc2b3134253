"""The one set of compiler options that every kernel uses."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numba
from numba.core import event
from numba.extending import intrinsic

from sde_sim._support.code import fingerprint
from sde_sim._support.jit import Kernel, compiled

# "reassoc" would undo the exponent tricks of the normal transform, and "nnan" would hide divergence.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "nsz"}}
# Numba's cache sees an edit only in a kernel's own file, so every kernel's name carries a digest of them all.
_SOURCES = fingerprint(*(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))))[:8]


def kernel(function: Callable[..., Any], **changes: Any) -> Kernel:
    """Compile an entry point."""
    function.__qualname__ += f"_{_SOURCES}"
    return compiled(function, **_OPTIONS | changes)


def summing_kernel(function: Callable[..., Any]) -> Kernel:
    """A kernel that draws no noise, and may reorder its sums so that they vectorise."""
    return kernel(function, fastmath={*_OPTIONS["fastmath"], "reassoc"})


def inlined(function: Callable[..., Any]) -> Kernel:
    """Compile a helper into its callers, so that their loops still vectorise."""
    return numba.njit(forceinline=True, **_OPTIONS)(function)


def _wide_vectors(context: Any) -> Any:
    """LLVM holds back to 256 bits on Intel's AVX-512 processors. This lifts that for the calling function alone.

    A helper is vectorised before it is inlined, so each function with a hot loop calls it.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        # llvmlite's own add() knows no attributes with values.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')

    return numba.types.none(), emit


prefer_wide_vectors: Kernel = intrinsic(_wide_vectors)


class _FirstCompilation(event.Listener):
    def __init__(self, announce: Callable[[str], None]) -> None:
        self._waiting = [announce]

    def on_start(self, _: event.Event) -> None:
        if self._waiting:
            self._waiting.pop()("Compiling the kernels. This takes some seconds, the first time only.")

    def on_end(self, _: event.Event) -> None:
        pass


def announcing_compilation(announce: Callable[[str], None]) -> AbstractContextManager[None]:
    """Speak once if anything inside is compiled rather than loaded from the cache."""
    return event.install_listener("numba:compile", _FirstCompilation(announce))
