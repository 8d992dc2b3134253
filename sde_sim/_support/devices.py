"""Optional libraries and torch devices. What is asked for and missing is an error, never a silent fallback."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeAlias

from sde_sim.errors import InputError

if TYPE_CHECKING:
    import torch

Device: TypeAlias = "str | torch.device | None"
Precision: TypeAlias = "str | type | torch.dtype"


def installed(module: str) -> bool:
    return find_spec(module) is not None


def require_extra(module: str, purpose: str, extra: str = "torch") -> Any:
    """Import an optional module, or say that `purpose` needs it and which extra installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        platform = " (on Linux only)" if module == "triton" else ""
        raise InputError(
            f'{purpose} needs {module}{platform}. In the project\'s folder, run: pip install ".[{extra}]"'
        ) from error


def available_devices() -> list[str]:
    import torch

    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return ["cpu", *gpus, *(["mps"] if torch.backends.mps.is_available() else [])]


def cuda_if_present(name: Device) -> "torch.device | None":
    """Return the named CUDA device, or None if it is another kind of device or is absent.

    Absence is no error here: a saved run may name a GPU that this machine lacks, and a device that the user asked for
    has been checked already.
    """
    if not str(name).startswith("cuda") or not installed("torch"):
        return None
    import torch

    device = torch.device(str(name))
    return device if (device.index or 0) < torch.cuda.device_count() else None


def count_that_fits(gpu: "torch.device", item_bytes: int, most: int) -> int:
    """Return how many items fit on the GPU, up to `most`. It is rounded down to a power of two, to seldom change."""
    import torch

    unused = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    fitting = (torch.cuda.mem_get_info(gpu)[0] + unused) // item_bytes
    return min(most, 1 << (max(fitting, 1).bit_length() - 1))


def has_float64(device: "torch.device") -> bool:
    return bool(device.type != "mps")


def torch_device(name: Device, dtype: str) -> "torch.device":
    """Return the named device, having checked that it works. None is the GPU if CUDA has one, or else the CPU."""
    torch = require_extra("torch", f"The device {name!r}")
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{name!r} is not a device. Those present are {', '.join(available_devices())}.") from error
    if dtype == "float64" and not has_float64(device):
        raise InputError(f'The device {name!r} has no float64. Pass dtype="float32" (--dtype float32).')
    try:
        probe = torch.zeros(1, device=device)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        present = ", ".join(available_devices())
        raise InputError(f"The device {name!r} is not available. Those present are {present}.") from error
    return probe.device


@contextmanager
def torch_setting(owner: object, name: str, value: object) -> Iterator[None]:
    """Set one of torch's global switches inside the block.

    `cudnn.flags` will not do: it sets all of them, and fails once `fp32_precision` has been used.
    """
    before = getattr(owner, name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        setattr(owner, name, before)
