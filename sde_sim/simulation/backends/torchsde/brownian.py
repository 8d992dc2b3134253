"""Brownian increments for a solver that asks once for each unit step, in order."""

from typing import Any

import torch
import torchsde


class FreshIncrements(torchsde.BaseBrownian):
    """Draws from a private generator. torchsde's own motion keeps a tree, which is slow and grows.

    With `mixing`, the motion is correlated: its increments are mixing z.
    """

    levy_area_approximation = "none"

    def __init__(self, like: torch.Tensor, mixing: torch.Tensor | None, seed: int) -> None:
        self._mixing, self._shape = mixing, tuple(like.shape)
        self._draws = like.new_empty((len(like), like.shape[1] if mixing is None else mixing.shape[1]))
        self._generator = torch.Generator(like.device).manual_seed(seed)

    def __call__(self, ta: Any, tb: Any = None, return_U: bool = False, return_A: bool = False) -> torch.Tensor:
        draws = self._draws.normal_(generator=self._generator)
        return draws if self._mixing is None else draws @ self._mixing.T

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
