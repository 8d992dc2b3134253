"""Stochastic gradient descent with heavy-ball momentum."""

from dataclasses import dataclass
from typing import Any

from sde_sim._support import checks as check

from .base import Optimizer
from .rule import Coefficients


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """`torch.optim.SGD`: m ← momentum·m + g + weight_decay·x, then x ← x − lr·m.

    >>> SGD(lr=0.1, momentum=0.9, batch_size=8).momentum
    0.9
    """

    name = "sgd"
    label = "SGD"
    adaptive = False
    _torch_name = "SGD"
    _schedulable = ("lr", "momentum")

    momentum: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(momentum=check.number("momentum", self.momentum, least=0, below=1))

    def _coefficients(self, count: Any, **scheduled: Any) -> Coefficients:
        lr, momentum = scheduled.get("lr", self.lr), scheduled.get("momentum", self.momentum)
        return Coefficients(step=lr, l2=self.weight_decay, m_keep=momentum, v_scale=0.0, eps_outside=1.0)

    @property
    def _gain(self) -> float:
        return 1 / (1 - self.momentum)
