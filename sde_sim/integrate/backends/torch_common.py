"""What the back ends on torch devices share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from sde_sim._support.devices import fitting_on, has_float64
from sde_sim._support.workspace import Piece, to_tensor
from sde_sim.errors import InputError

from .protocol import Capacity

_BYTES_PER_STATE = 160


@dataclass
class TorchBackend:
    target: torch.device
    dtype: str
    threads: int | None

    @property
    def device(self) -> str:
        return str(self.target)

    def capacity(self, size: int, dense: bool) -> Capacity:
        """One block at a time: the device's own parallelism fills it."""
        most = 2**18 if self.target.type == "cpu" else 2**24
        if self.target.type == "cuda":
            most = fitting_on(self.target, _BYTES_PER_STATE, most)
        return Capacity(1, most, max(most, 256 * size * dense))

    @contextmanager
    def session(self, dense: bool, announce: Callable[[str], None]) -> Iterator[None]:
        before = torch.get_num_threads()
        try:
            if self.threads:
                torch.set_num_threads(self.threads)
            yield
        except torch.cuda.OutOfMemoryError as error:
            raise InputError(f"{self.device} ran out of memory. Lower paths, or use float32.") from error
        finally:
            if self.threads:
                torch.set_num_threads(before)


def wait_for(device: torch.device) -> None:
    """Without this a call returns at once, and progress and Ctrl-C would run ahead of the device."""
    if device.type != "cpu":
        getattr(torch, device.type).synchronize(*([device] if device.type == "cuda" else []))


def to_device(values: Piece, device: torch.device, dtype: torch.dtype = torch.float64) -> torch.Tensor:
    """A device without float64 gets its numbers rounded on the host."""
    return to_tensor(values, device if has_float64(device) else torch.device("cpu")).to(dtype).to(device)
