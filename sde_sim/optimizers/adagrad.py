"""Adagrad."""

from dataclasses import dataclass
from typing import Any

from sde_sim._support import checks as check

from .base import Adaptive
from .rule import Coefficients


@dataclass(frozen=True, kw_only=True)
class Adagrad(Adaptive):
    """`torch.optim.Adagrad`: v ← v + g², then x ← x − lr·g / ((1 + lr_decay·k)(√v + eps)) at step k from 0.

    g includes weight_decay·x. `convention="paper"` takes √(v + eps).

    >>> Adagrad(batch_size=8).lr
    0.01
    """

    name = "adagrad"
    label = "Adagrad"
    _torch_name = "Adagrad"
    _never_settles = "Adagrad's steps shrink for ever, so it has no stationary law."

    lr: float = 1e-2
    eps: float = 1e-10
    lr_decay: float = 0.0
    initial_accumulator_value: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("lr_decay", "initial_accumulator_value"):
            self._set(**{name: check.number(name, getattr(self, name), least=0)})

    def _coefficients(self, count: Any, **scheduled: Any) -> Coefficients:
        step = scheduled.get("lr", self.lr) / (1 + (count - 1) * self.lr_decay)
        start = self.initial_accumulator_value  # v never forgets it, so it is a constant under the root
        return self._placed_eps(Coefficients(step=step, l2=self.weight_decay, v_keep=1.0, v_take=1.0, eps_inside=start))
