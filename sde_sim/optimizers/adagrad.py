"""Adagrad (Duchi, Hazan and Singer, 2011)."""

import math
from dataclasses import dataclass

from sde_sim._support import checks as check

from .base import Adaptive, denominator
from .rule import Coefficients, MomentCoefficients, Number, Theory


@dataclass(frozen=True, kw_only=True)
class Adagrad(Adaptive):
    """`torch.optim.Adagrad`: v ← v + g², and then x ← x − lr·g / ((1 + lr_decay·k)(√v + eps)) at step k from 0.

    g includes weight_decay·x.

    Parameters
    ----------
    lr : float, default 0.01
        The learning rate.
    eps : float, default 1e-10
        Keeps the denominator from zero.
    lr_decay : float, default 0
        How fast the rate falls with the step.
    initial_accumulator_value : float, default 0
        Where v starts.
    convention : {"torch", "paper"}, default "torch"
        "paper" takes √(v + eps).
    weight_decay, lr_scale, batch_size, sampling
        See `Optimizer`. Only `batch_size` has no default.

    Examples
    --------
    >>> Adagrad(batch_size=8).lr
    0.01
    """

    name = "adagrad"
    label = "Adagrad"
    _torch_name = "Adagrad"
    never_settles = "Adagrad's steps shrink for ever, so it has no stationary law."

    lr: float = 1e-2
    eps: float = 1e-10
    lr_decay: float = 0.0
    initial_accumulator_value: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("lr_decay", "initial_accumulator_value"):
            self._set(**{name: check.number(name, getattr(self, name), least=0)})

    @staticmethod
    def update(c: Coefficients, x: Number, gradient: Number, v: Number) -> tuple[Number, Number]:
        gradient = gradient + c.weight_decay * x
        v = v + gradient * gradient
        return -c.lr * c.m_scale * (gradient / denominator(c, v)), v

    def moment_coefficients(self, count: Number = math.inf) -> MomentCoefficients:
        return MomentCoefficients(
            m_scale=1 / (1 + (count - 1) * self.lr_decay),
            beta2=1.0,
            square_weight=1.0,
            eps_inside=self._eps_inside + self.initial_accumulator_value,  # v never forgets where it started
            eps_outside=self._eps_outside,
        )

    @property
    def theories(self) -> frozenset[Theory]:
        return frozenset({Theory.FULL_MATRIX})
