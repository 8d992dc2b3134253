"""Where work on long vectors is done, a piece at a time: on the host with NumPy, or on a CUDA GPU with torch.

Whole vectors stay in the host's memory, so a result can be saved or pickled and holds nothing on a device.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias, cast

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.devices import Device, cuda_if_present, fitting_on
from sde_sim._support.memory import chunks, slices
from sde_sim.integrate.moments import POOLED_ABOVE
from sde_sim.integrate.run import RunRecord

if TYPE_CHECKING:
    import torch

# An array, or a tensor on a GPU. Code that takes one keeps to what NumPy and torch spell alike.
Piece: TypeAlias = Array

_GPU_WIDTH = 2**22  # an operation outlasts its launch
_BYTES_PER_MODE = 1024  # of a piece, with its temporaries
_FEW_ROWS = 64


class Workspace:
    """The host."""

    def pieces(self, size: int) -> Iterator[slice]:
        return chunks(size)

    def put(self, values: Array) -> Piece:
        """In float64. It may be a view, so it is only read."""
        return np.asarray(values, np.float64)

    def fetch(self, piece: Piece) -> Array:
        return piece

    def store(self, piece: Piece, target: Array) -> None:
        target[...] = piece


@dataclass(frozen=True)
class GpuWorkspace(Workspace):
    device: "torch.device"

    def pieces(self, size: int) -> Iterator[slice]:
        return slices(size, fitting_on(self.device, _BYTES_PER_MODE, _GPU_WIDTH))

    def put(self, values: Array) -> Piece:
        return cast(Piece, to_tensor(values, self.device).double())

    def fetch(self, piece: Piece) -> Array:
        return cast("torch.Tensor", piece).cpu().numpy()

    def store(self, piece: Piece, target: Array) -> None:
        import torch

        rows = torch.from_numpy(np.atleast_2d(target))
        narrowed = cast("torch.Tensor", piece).to(rows.dtype).reshape(rows.shape)
        # A strided target would be filled through a buffer on the host.
        for row, source in zip(rows, narrowed, strict=True):
            row.copy_(source)


HOST = Workspace()


def workspace_on(device: Device) -> Workspace:
    """The work needs float64, so only a CUDA device takes it over."""
    gpu = cuda_if_present(device)
    return HOST if gpu is None else GpuWorkspace(gpu)


def workspace_of(piece: Piece) -> Workspace:
    return HOST if library(piece) is np else GpuWorkspace(cast("torch.Tensor", piece).device)


def library(piece: Piece) -> ModuleType:
    """NumPy or torch, whichever has the functions for this piece."""
    return np if isinstance(piece, np.ndarray | np.generic) else import_module("torch")


def to_tensor(values: Piece, device: "torch.device") -> "torch.Tensor":
    """A copy of an array, made without another on the host. What repeats crosses to the device once."""
    import torch

    if isinstance(values, torch.Tensor):
        return values.to(device)
    if values.ndim and len(values) > 1 and values.strides[0] == 0:
        return to_tensor(values[0, ...], device).expand(values.shape)
    if values.ndim == 2 and len(values) <= _FEW_ROWS and not values.flags.c_contiguous:
        return torch.stack([to_tensor(row, device) for row in values])
    return torch.tensor(values, device=device)


def workspace_for(run: RunRecord) -> Workspace:
    """Very many modes are analysed where they were simulated."""
    return workspace_on(run.device) if run.moments.mean.size > POOLED_ABOVE else HOST
