"""Stochastic gradient descent with heavy-ball or Nesterov momentum."""

import math
from dataclasses import dataclass

from sde_sim._support import checks as check

from .base import Optimizer
from .rule import Coefficients, MomentCoefficients, Number, Theory


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """`torch.optim.SGD`: m ← momentum·m + g + weight_decay·x, and then x ← x − lr·m.

    Parameters
    ----------
    momentum : float, default 0
        The decay rate of m.
    nesterov : bool, default False
        Whether to step along g + weight_decay·x + momentum·m instead.
    lr, weight_decay, lr_scale, batch_size, sampling
        See `Optimizer`. Only `batch_size` has no default.

    Examples
    --------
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
        new_m = c.momentum * m + (gradient + c.weight_decay * x)
        # c.nesterov is 0 or 1, so that one compiled kernel serves both.
        return -c.lr * (new_m + c.nesterov * c.momentum * (new_m - m)), new_m

    def moment_coefficients(self, count: Number = math.inf) -> MomentCoefficients:
        lookahead = self.momentum if self.nesterov else 0.0
        return MomentCoefficients(beta1=self.momentum, lookahead=lookahead, v_scale=0.0, eps_outside=1.0)

    @property
    def theories(self) -> frozenset[Theory]:
        return frozenset({Theory.SDE, Theory.PREDICTION, Theory.EVOLUTION})

    @property
    def full_label(self) -> str:
        return f"{self.label} with nesterov" if self.nesterov else self.label
