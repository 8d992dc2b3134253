"""The back ends, each imported when first used, and the choice between them."""

from importlib import import_module
from typing import Any

from sde_sim._support import checks as check
from sde_sim._support.devices import Device, installed, require_extra
from sde_sim.errors import InputError

from .protocol import Backend

# Each name is a subpackage with a `create` function; the values are the optional libraries that it needs.
BACKENDS: dict[str, tuple[str, ...]] = {"numba": (), "torchsde": ("torch", "torchsde"), "triton": ("torch", "triton")}

# Below these the Numba kernels finish before a GPU has started, or before sdeint has queued a step.
_GPU_UPDATES = 1e10
_SDEINT_STATES = 2**20


def open_backend(name: str, *, device: Any, dtype: str, threads: int | None) -> Backend:
    for module in BACKENDS[check.choice("backend", name, BACKENDS)]:
        require_extra(module, f"The {name} back end")
    backend: Backend = import_module(f".{name}", __name__).create(device, dtype, threads)
    return backend


def fastest_backend(device: Device, *, dtype: str, size: int, dense: bool, paths: int, steps: int) -> str:
    """What `backend="auto"` stands for. A device that was named is always used."""
    states = paths * size * (1 + size / 40 if dense else 1)
    if device is None:
        wants_gpu = states * steps >= _GPU_UPDATES and installed("torch")
        kind = "cuda" if wants_gpu and import_module("torch").cuda.is_available() else "cpu"
    else:
        kind = str(device).partition(":")[0]
    if kind == "cpu":
        return "numba"
    if kind == "cuda" and not dense and _opens("triton", device, dtype):
        return "triton"
    return "torchsde" if device is not None or (states >= _SDEINT_STATES and installed("torchsde")) else "numba"


def _opens(name: str, device: Device, dtype: str) -> bool:
    try:
        open_backend(name, device=device, dtype=dtype, threads=None)
    except InputError:
        return False
    return True
