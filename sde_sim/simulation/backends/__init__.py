"""The back ends. Each is imported when first used."""

from importlib import import_module

from ... import _checks as check
from .protocol import Backend

BACKENDS = {"numba": ".numba"}


def open_backend(name: str, *, device: str | None, dtype: str, threads: int | None) -> Backend:
    check.choice("backend", name, BACKENDS)
    backend: Backend = import_module(BACKENDS[name], __name__).create(device, dtype, threads)
    return backend
