"""Lion (Chen and others, 2023, "Symbolic Discovery of Optimization Algorithms")."""

from dataclasses import dataclass

import numpy as np

from .base import Optimizer, checked_betas
from .rule import Coefficients, Number


@dataclass(frozen=True, kw_only=True)
class Lion(Optimizer):
    """Lion: x ← x − lr (sign(β₁ m + (1 − β₁) g) + weight_decay·x), and then m ← β₂ m + (1 − β₂) g.

    Parameters
    ----------
    lr : float, default 0.0001
        The learning rate.
    betas : (float, float), default (0.9, 0.99)
        β₁ and β₂.
    weight_decay, lr_scale, batch_size, sampling
        See `Optimizer`. Only `batch_size` has no default.

    Examples
    --------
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
        beta1, beta2 = c.betas
        direction = np.sign(gradient + beta1 * (m - gradient))
        return -c.lr * (direction + c.weight_decay * x), gradient + beta2 * (m - gradient)
