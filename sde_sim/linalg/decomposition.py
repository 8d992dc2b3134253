"""Symmetric eigendecompositions, on a GPU where the caller chose one and the matrix is large."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.devices import cuda_if_present

_WORTH_MOVING = 512  # rows
_device: ContextVar[str | None] = ContextVar("decomposition device", default=None)


@contextmanager
def decomposing_on(device: Any) -> Iterator[None]:
    """Decompositions need float64, so only a CUDA device takes them over."""
    token = _device.set(str(device) if str(device).startswith("cuda") else None)
    try:
        yield
    finally:
        _device.reset(token)


def _moved(matrix: Array) -> Any:
    if len(matrix) < _WORTH_MOVING or (gpu := cuda_if_present(_device.get())) is None:
        return None
    import torch

    return torch.tensor(matrix, device=gpu)


def eigh(matrix: Array) -> tuple[Array, Array]:
    if (tensor := _moved(matrix)) is None:
        return np.linalg.eigh(matrix)
    import torch

    values, basis = torch.linalg.eigh(tensor)
    return values.cpu().numpy(), basis.cpu().numpy()


def eigvalsh(matrix: Array) -> Array:
    if (tensor := _moved(matrix)) is None:
        return np.linalg.eigvalsh(matrix)
    import torch

    return np.asarray(torch.linalg.eigvalsh(tensor).cpu())
