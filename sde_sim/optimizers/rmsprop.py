"""RMSprop."""

import math
from dataclasses import dataclass

from sde_sim._support import checks as check

from .base import Adaptive, denominator
from .rule import Coefficients, MomentCoefficients, Number, Theory


@dataclass(frozen=True, kw_only=True)
class RMSprop(Adaptive):
    """`torch.optim.RMSprop`: v ← alpha·v + (1 − alpha) g², then x ← x − lr·g / (√v + eps).

    g includes weight_decay·x, and v starts at zero. `convention="paper"` takes √(v + eps).

    >>> RMSprop(batch_size=8).alpha
    0.99
    """

    name = "rmsprop"
    label = "RMSprop"
    _torch_name = "RMSprop"
    _schedulable = ("lr", "alpha")

    lr: float = 1e-2
    alpha: float = 0.99

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(alpha=check.number("alpha", self.alpha, least=0, below=1))

    @staticmethod
    def update(c: Coefficients, x: Number, gradient: Number, v: Number) -> tuple[Number, Number]:
        gradient = gradient + c.weight_decay * x
        v = c.beta2 * v + c.square_weight * gradient * gradient
        return -c.lr * (gradient / denominator(c, v)), v

    def _moment_coefficients(self, count: Number = math.inf) -> MomentCoefficients:
        return MomentCoefficients(
            beta2=self.alpha, square_weight=1 - self.alpha, eps_inside=self._eps_inside, eps_outside=self._eps_outside
        )

    @property
    def _theories(self) -> frozenset[Theory]:
        return frozenset(Theory) - {Theory.NONLINEAR_SDE}
