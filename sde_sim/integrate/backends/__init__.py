"""The back ends, each imported when it is first used, and the choice between them."""

from importlib import import_module

from sde_sim._support import checks as check
from sde_sim._support.devices import Device, installed, require_extra
from sde_sim.errors import InputError

from .protocol import Backend

# Each name is a module here with a `create` function. The values are the optional libraries that it needs.
BACKENDS: dict[str, tuple[str, ...]] = {"numba": (), "torchsde": ("torch", "torchsde"), "triton": ("torch", "triton")}
_FEWEST_GPU_UPDATES = 1e10  # With fewer, the Numba kernels finish before a GPU has started.
_FEWEST_SDEINT_STATES = 2**20  # With fewer, they finish a step before sdeint has queued one.


def open_backend(name: str, *, device: Device, dtype: str, threads: int | None) -> Backend:
    for module in BACKENDS[check.choice("backend", name, BACKENDS)]:
        require_extra(module, f"The {name} back end")
    backend: Backend = import_module(f".{name}", __name__).create(device, dtype, threads)
    return backend


def fastest_backend(device: Device, *, dtype: str, size: int, coupled: bool, paths: int, steps: int) -> str:
    """Return the back end that `backend="auto"` stands for. A device that was named is always used."""
    states = paths * size * (1 + size / 40 if coupled else 1)
    if device is None:
        wants_gpu = states * steps >= _FEWEST_GPU_UPDATES and installed("torch")
        kind = "cuda" if wants_gpu and import_module("torch").cuda.is_available() else "cpu"
    else:
        kind = str(device).partition(":")[0]
    if kind == "cpu":
        return "numba"
    if kind == "cuda" and not coupled and _can_open("triton", device, dtype):
        return "triton"
    if device is not None or (states >= _FEWEST_SDEINT_STATES and installed("torchsde")):
        return "torchsde"
    return "numba"


def _can_open(name: str, device: Device, dtype: str) -> bool:
    try:
        open_backend(name, device=device, dtype=dtype, threads=None)
    except InputError:
        return False
    return True
