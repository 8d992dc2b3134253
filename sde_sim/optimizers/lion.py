"""Lion (Chen and others, 2023, "Symbolic Discovery of Optimization Algorithms")."""

from dataclasses import dataclass

import numpy as np

from .base import Optimizer, checked_betas
from .rule import Coefficients, Number


@dataclass(frozen=True, kw_only=True)
class Lion(Optimizer):
    """x ← x − lr (sign(β₁ m + (1 − β₁) g) + weight_decay·x), then m ← β₂ m + (1 − β₂) g.

    >>> Lion(batch_size=64).betas
    (0.9, 0.99)
    """

    name = "lion"
    label = "Lion"
    decoupled = True
    _schedulable = ("lr", "betas")

    lr: float = 1e-4
    betas: tuple[float, float] = (0.9, 0.99)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(betas=checked_betas(self.betas))

    @staticmethod
    def update(c: Coefficients, x: Number, gradient: Number, m: Number) -> tuple[Number, Number]:
        first, second = c.betas
        direction = np.sign(gradient + first * (m - gradient))
        return -c.lr * (direction + c.weight_decay * x), gradient + second * (m - gradient)
