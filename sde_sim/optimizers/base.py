"""What every optimizer's settings have in common."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from sde_sim._support import checks as check
from sde_sim.errors import InputError

from .rule import Coefficients


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    """The base of all optimizers: settings named as in `torch.optim`, and the batch size, which sets the noise."""

    name: ClassVar[str]  # on the command line and in JSON
    label: ClassVar[str]  # in tables and figures
    adaptive: ClassVar[bool] = True  # divides by the root of a second moment
    decoupled: ClassVar[bool] = False  # decays the weights directly, not through the gradient
    _torch_name: ClassVar[str]
    _schedulable: ClassVar[tuple[str, ...]] = ("lr",)
    _never_settles: ClassVar[str | None] = None  # why it has no stationary law

    lr: float = 1e-3
    weight_decay: float = 0.0
    batch_size: int

    def __post_init__(self) -> None:
        self._set(
            lr=check.number("lr", self.lr, above=0),
            weight_decay=check.number("weight_decay", self.weight_decay, least=0),
            batch_size=check.count("batch_size", self.batch_size),
        )

    @classmethod
    def from_torch(cls, optimizer: Any, *, batch_size: int, group: int | None = None) -> Self:
        """The current settings of a `torch.optim` instance. Where its parameter groups differ, name one by `group`.

        Options that change the update and have no counterpart here, such as `amsgrad`, are refused.

        >>> import torch
        >>> Optimizer.from_torch(torch.optim.Adam([torch.zeros(1)]), batch_size=8).label
        'Adam+L2'
        """
        from .conversion import convert

        result = convert(optimizer, batch_size, group)
        if not isinstance(result, cls):
            raise InputError(f"This torch optimizer is {result.label}, not {cls.label}. Use Optimizer.from_torch.")
        return result

    def _set(self, **checked: Any) -> None:
        vars(self).update(checked)

    def _coefficients(self, count: Any, **scheduled: Any) -> Coefficients:
        """The rule for step number `count`, from 1. Arrays give many steps, and infinity the settled rule."""
        raise NotImplementedError

    @property
    def _gain(self) -> float:
        """How far, in units of lr, a steady preconditioned gradient of 1 moves x in a step."""
        return 1.0


@dataclass(frozen=True, kw_only=True)
class Adaptive(Optimizer):
    eps: float = 1e-8
    convention: str = "torch"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(eps=check.number("eps", self.eps, least=0))
        check.choice("convention", self.convention, ("torch", "paper"))

    def _placed_eps(self, coefficients: Coefficients) -> Coefficients:
        if self.convention == "paper":
            return coefficients._replace(eps_inside=coefficients.eps_inside + self.eps)
        return coefficients._replace(eps_outside=self.eps)


def require_optimizer(optimizer: Any, *, settling: bool = True) -> None:
    if not isinstance(optimizer, Optimizer):
        advice = " Convert it with sde_sim.Optimizer.from_torch." if hasattr(optimizer, "param_groups") else ""
        raise InputError(f"Expected an optimizer such as sde_sim.AdamW(batch_size=64), got {optimizer!r}.{advice}")
    if settling and optimizer._never_settles:
        raise InputError(f"{optimizer._never_settles} Use run_optimizer with steps.")
