"""What every optimizer's settings have in common."""

from dataclasses import dataclass
from typing import Any, ClassVar

from .. import _checks as check
from ..errors import InputError


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    """Settings named as in `torch.optim`, and the batch size, which sets the gradient noise."""

    name: ClassVar[str]  # on the command line and in JSON
    label: ClassVar[str]  # in tables and figures
    adaptive: ClassVar[bool] = True  # divides by the root of a second moment
    decoupled: ClassVar[bool] = False  # decays the weights directly, not through the gradient

    lr: float = 1e-3
    weight_decay: float = 0.0
    batch_size: int

    def __post_init__(self) -> None:
        self._set(
            lr=check.number("lr", self.lr, above=0),
            weight_decay=check.number("weight_decay", self.weight_decay, least=0),
            batch_size=check.count("batch_size", self.batch_size),
        )

    def _set(self, **checked: Any) -> None:
        vars(self).update(checked)

    @property
    def _gain(self) -> float:
        """How far, in units of lr, a steady preconditioned gradient of 1 moves x in a step."""
        return 1.0


def require_optimizer(optimizer: Any) -> None:
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"Expected an optimizer such as sde_sim.AdamW(batch_size=64), got {optimizer!r}.")
