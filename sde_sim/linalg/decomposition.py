"""Symmetric eigendecompositions, on a GPU where the caller chose one and the matrix is large."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.devices import Device, cuda_if_present

if TYPE_CHECKING:
    import torch

_WORTH_MOVING = 512  # the fewest rows for which a matrix is moved to the GPU
_device: ContextVar[str | None] = ContextVar("decomposition device", default=None)


@contextmanager
def decomposing_on(device: Device) -> Iterator[None]:
    """Use `device` for the decompositions inside the block. They need float64, so only a CUDA device is used."""
    token = _device.set(str(device) if str(device).startswith("cuda") else None)
    try:
        yield
    finally:
        _device.reset(token)


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Return the eigenvalues in ascending order, and the eigenvectors as columns."""
    if (tensor := _copy_to_gpu(matrix)) is None:
        return np.linalg.eigh(matrix)
    import torch

    values, basis = torch.linalg.eigh(tensor)
    return values.cpu().numpy(), basis.cpu().numpy()


def eigvalsh(matrix: Array) -> Array:
    """Return the eigenvalues in ascending order."""
    if (tensor := _copy_to_gpu(matrix)) is None:
        return np.linalg.eigvalsh(matrix)
    import torch

    return np.asarray(torch.linalg.eigvalsh(tensor).cpu())


def _copy_to_gpu(matrix: Array) -> "torch.Tensor | None":
    """Return the matrix on the chosen GPU, or None if it is to be decomposed on the CPU."""
    if len(matrix) < _WORTH_MOVING or (gpu := cuda_if_present(_device.get())) is None:
        return None
    import torch

    return torch.tensor(matrix, device=gpu)
