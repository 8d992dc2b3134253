"""Brownian increments for a solver that asks once for each unit step, in order."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torchsde

Source = tuple[torch.Tensor, Callable[[], object]]  # a buffer, and the call that fills it with fresh normals


def _on_device(like: torch.Tensor, shape: tuple[int, int], seed: int) -> Source:
    draws = like.new_empty(shape)
    generator = torch.Generator(like.device).manual_seed(seed)
    return draws, lambda: draws.normal_(generator=generator)


def _on_cpu(like: torch.Tensor, shape: tuple[int, int], seed: int) -> Source:
    """torch's CPU generator would take most of a step's time, and keeps only 32 bits of a seed."""
    from sde_sim.simulation.backends.numba.noise import fill_normals, seed_streams

    size = shape[0] * shape[1]
    halves = like.new_empty((2, (size + 1) // 2))
    streams = seed_streams(np.uint64(seed), 0, 1, 0, halves.shape[1])
    target = halves.numpy()
    return halves.view(-1)[:size].view(shape), lambda: fill_normals(streams, target)


class FreshIncrements(torchsde.BaseBrownian):
    """Draws from a private generator. torchsde's own motion keeps a tree, which is slow and grows.

    With `mixing`, the motion is correlated: its increments are mixing z.
    """

    levy_area_approximation = "none"

    def __init__(self, like: torch.Tensor, mixing: torch.Tensor | None, seed: int) -> None:
        self._mixing = mixing
        self._shape = tuple(like.shape)
        shape = (len(like), like.shape[1] if mixing is None else mixing.shape[1])
        self._draws, self._refill = (_on_cpu if like.device.type == "cpu" else _on_device)(like, shape, seed)

    def __call__(self, ta: Any, tb: Any = None, return_U: bool = False, return_A: bool = False) -> torch.Tensor:
        self._refill()
        return self._draws if self._mixing is None else self._draws @ self._mixing.T

    @property
    def dtype(self) -> torch.dtype:
        return self._draws.dtype

    @property
    def device(self) -> torch.device:
        return self._draws.device

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    def __repr__(self) -> str:
        return f"FreshIncrements(shape={self._shape})"
