"""Optional libraries and torch devices. What is asked for and missing is an error, never a fall back."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
    """A saved run may name a GPU that this machine lacks. One that was asked for has been checked by now."""
    if not str(name).startswith("cuda") or not installed("torch"):
        return None
    import torch

    device = torch.device(str(name))
    return device if (device.index or 0) < torch.cuda.device_count() else None


def fitting_on(gpu: "torch.device", item_bytes: int, most: int) -> int:
    """How many items the GPU has room for: a power of two, so that it seldom changes, and at most `most`."""
    import torch

    unused = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    fitting = (torch.cuda.mem_get_info(gpu)[0] + unused) // item_bytes
    return min(most, 1 << (max(fitting, 1).bit_length() - 1))


def has_float64(device: "torch.device") -> bool:
    return bool(device.type != "mps")


def torch_device(name: Device, dtype: str) -> "torch.device":
    """The named device, checked. None is the GPU if CUDA has one, and otherwise the CPU."""
    torch = require_extra("torch", f"The device {name!r}")
    name = ("cuda" if torch.cuda.is_available() else "cpu") if name is None else name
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
    """One global switch, put back afterwards. `cudnn.flags` sets them all, and fails once `fp32_precision` is used."""
    before = getattr(owner, name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def full_precision_convolutions() -> Iterator[None]:
    """No TF32 in cuDNN's convolutions.

    A precision that was never set follows the one above it, and reads as that one. Writing back what was read would
    pin it for good. So the switch above is tried first, and is put back to following if that reads the same.
    """
    cudnn = import_module("torch").backends.cudnn

    def put_back(before: str) -> None:
        cudnn.fp32_precision = "none"
        if cudnn.fp32_precision != before:
            cudnn.fp32_precision = before

    with ExitStack() as stack:
        if not hasattr(cudnn, "conv"):  # before torch 2.9
            stack.enter_context(torch_setting(cudnn, "allow_tf32", False))
        elif cudnn.conv.fp32_precision == "tf32":
            stack.callback(put_back, cudnn.fp32_precision)
            cudnn.fp32_precision = "ieee"
            if cudnn.conv.fp32_precision == "tf32":  # it was set itself
                stack.enter_context(torch_setting(cudnn.conv, "fp32_precision", "ieee"))
        yield
