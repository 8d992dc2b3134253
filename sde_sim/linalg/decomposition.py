"""Symmetric eigendecompositions, on a GPU where the caller chose one and the matrix is large."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.devices import available_devices, installed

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
    if _device.get() is None or len(matrix) < _WORTH_MOVING:
        return None
    # A saved run may name a GPU that this machine lacks. One that was asked for has been checked by now.
    if not installed("torch") or not any(name.startswith(str(_device.get())) for name in available_devices()):
        return None
    import torch

    return torch.tensor(matrix, device=_device.get())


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
