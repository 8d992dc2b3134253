"""Adam, with either kind of weight decay."""

from dataclasses import dataclass

from .. import _checks as check
from ..errors import InputError
from .base import Optimizer


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        if not hasattr(self.betas, "__len__") or len(self.betas) != 2:
            raise InputError(f"betas must be a pair such as (0.9, 0.999), got {self.betas!r}.")
        self._set(
            betas=tuple(check.number(f"betas[{i}]", beta, least=0, below=1) for i, beta in enumerate(self.betas)),
            eps=check.number("eps", self.eps, least=0),
        )


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """`torch.optim.AdamW`: x ← (1 − lr·weight_decay) x − lr·m / (√v + eps).

    m and v are running means of the gradient and its square, with PyTorch's `betas`.

    >>> AdamW(batch_size=64).weight_decay
    0.01
    """

    name = "adamw"
    label = "AdamW"
    decoupled = True

    weight_decay: float = 1e-2


@dataclass(frozen=True, kw_only=True)
class AdamL2(Adam):
    """`torch.optim.Adam`: weight_decay·x joins the gradient, then x ← x − lr·m / (√v + eps).

    >>> AdamL2(weight_decay=0.1, batch_size=64).betas
    (0.9, 0.999)
    """

    name = "adam-l2"
    label = "Adam+L2"
