"""RMSprop (Tieleman and Hinton, 2012)."""

import math
from dataclasses import dataclass

from sde_sim._support import checks as check

from .base import Adaptive, denominator
from .rule import Coefficients, MomentCoefficients, Number, Theory


@dataclass(frozen=True, kw_only=True)
class RMSprop(Adaptive):
    """`torch.optim.RMSprop`: v ← alpha·v + (1 − alpha) g², and then x ← x − lr·g / (√v + eps).

    g includes weight_decay·x, and v starts at zero.

    Parameters
    ----------
    lr : float, default 0.01
        The learning rate.
    alpha : float, default 0.99
        The decay rate of v.
    eps : float, default 1e-8
        Keeps the denominator from zero.
    convention : {"torch", "paper"}, default "torch"
        "paper" takes √(v + eps).
    weight_decay, lr_scale, batch_size, sampling
        See `Optimizer`. Only `batch_size` has no default.

    Examples
    --------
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

    def moment_coefficients(self, count: Number = math.inf) -> MomentCoefficients:
        return MomentCoefficients(
            beta2=self.alpha, square_weight=1 - self.alpha, eps_inside=self._eps_inside, eps_outside=self._eps_outside
        )

    @property
    def theories(self) -> frozenset[Theory]:
        return frozenset(Theory) - {Theory.NONLINEAR_SDE}
