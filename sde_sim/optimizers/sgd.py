"""Stochastic gradient descent with heavy-ball momentum."""

from dataclasses import dataclass

from .. import _checks as check
from .base import Optimizer


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """`torch.optim.SGD`: m ← momentum·m + g + weight_decay·x, then x ← x − lr·m.

    >>> SGD(lr=0.1, momentum=0.9, batch_size=8).momentum
    0.9
    """

    name = "sgd"
    label = "SGD"
    adaptive = False

    momentum: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(momentum=check.number("momentum", self.momentum, least=0, below=1))

    @property
    def _gain(self) -> float:
        return 1 / (1 - self.momentum)
