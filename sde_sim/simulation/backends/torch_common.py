"""What the back ends on torch devices share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

import torch

from sde_sim._support.checks import Array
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
            unused = torch.cuda.memory_reserved(self.target) - torch.cuda.memory_allocated(self.target)
            fitting = (torch.cuda.mem_get_info(self.target)[0] + unused) // _BYTES_PER_STATE
            most = min(most, 2 ** (max(fitting, 1).bit_length() - 1))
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


def to_device(values: Array, device: torch.device, dtype: torch.dtype = torch.float64) -> torch.Tensor:
    """Rows that repeat cross to the device once."""
    if values.ndim == 2 and values.strides[0] == 0:
        return to_device(values[0], device, dtype).expand(values.shape)
    return torch.from_numpy(values.copy()).to(dtype).to(device)


def pool_on_device(means: torch.Tensor, variances: torch.Tensor, edges: Array) -> tuple[Array, Array]:
    """As `moments.pool_paths`, so that only the groups' moments cross to the host."""
    groups = [slice(begin, end) for begin, end in pairwise((edges - edges[0]).tolist())]
    spreads = [variances[group].mean(0) + means[group].var(0, correction=0) for group in groups]
    return torch.stack([means[group].mean(0) for group in groups]).cpu().numpy(), torch.stack(spreads).cpu().numpy()
