"""RMSprop."""

from dataclasses import dataclass
from typing import Any

from sde_sim._support import checks as check

from .base import Adaptive
from .rule import Coefficients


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

    def _coefficients(self, count: Any, **scheduled: Any) -> Coefficients:
        lr, alpha = scheduled.get("lr", self.lr), scheduled.get("alpha", self.alpha)
        return self._placed_eps(Coefficients(step=lr, l2=self.weight_decay, v_keep=alpha, v_take=1 - alpha))
