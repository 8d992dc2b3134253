"""Stochastic gradient descent with heavy-ball or Nesterov momentum."""

import math
from dataclasses import dataclass

from sde_sim._support import checks as check

from .base import Optimizer
from .rule import Coefficients, MomentCoefficients, Number, Theory


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """`torch.optim.SGD`: m ← momentum·m + g + weight_decay·x, then x ← x − lr·m.

    `nesterov` steps along g + weight_decay·x + momentum·m instead.

    >>> SGD(lr=0.1, momentum=0.9, batch_size=8).momentum
    0.9
    """

    name = "sgd"
    label = "SGD"
    adaptive = False
    _torch_name = "SGD"
    _schedulable = ("lr", "momentum")

    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            momentum=check.number("momentum", self.momentum, least=0, below=1),
            nesterov=check.flag("nesterov", self.nesterov),
        )

    @staticmethod
    def update(c: Coefficients, x: Number, gradient: Number, m: Number) -> tuple[Number, Number]:
        new = c.momentum * m + (gradient + c.weight_decay * x)
        return -c.lr * (new + c.nesterov * c.momentum * (new - m)), new

    def _moment_coefficients(self, count: Number = math.inf) -> MomentCoefficients:
        lookahead = self.nesterov * self.momentum
        return MomentCoefficients(beta1=self.momentum, lookahead=lookahead, v_scale=0.0, eps_outside=1.0)

    @property
    def _theories(self) -> frozenset[Theory]:
        return frozenset({Theory.SDE, Theory.PREDICTION})

    @property
    def _title(self) -> str:
        return f"{self.label} with nesterov" if self.nesterov else self.label
