"""Adam, with either kind of weight decay."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.warning import warn
from sde_sim.errors import ConventionWarning, InputError

from .base import Adaptive
from .rule import Coefficients


@dataclass(frozen=True, kw_only=True)
class Adam(Adaptive):
    _schedulable = ("lr", "betas")

    betas: tuple[float, float] = (0.9, 0.999)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not hasattr(self.betas, "__len__") or len(self.betas) != 2:
            raise InputError(f"betas must be a pair such as (0.9, 0.999), got {self.betas!r}.")
        first, second = (check.number(f"betas[{i}]", beta, least=0, below=1) for i, beta in enumerate(self.betas))
        self._set(betas=(first, second))
        if first < 0.5 and second <= 0.2:
            warn(
                f"betas = {self.betas} look like the AdamW paper's convention, whose betas are one minus PyTorch's. "
                f"Here they are always PyTorch's: you may mean ({1 - first if first else 0:g}, {1 - second:g}).",
                ConventionWarning,
            )

    def _coefficients(self, count: Any, **scheduled: Any) -> Coefficients:
        lr, (first, second) = scheduled.get("lr", self.lr), scheduled.get("betas", self.betas)
        if self.convention == "paper":
            # The first step's moments are the gradient and its square.
            first, second, step, scale = np.where(count > 1, first, 0.0), np.where(count > 1, second, 0.0), lr, 1.0
        else:
            step, scale = lr / (1 - first**count), 1 / (1 - second**count)
        decay = {"shrink": lr * self.weight_decay} if self.decoupled else {"l2": self.weight_decay}
        moments = {"m_keep": first, "m_take": 1 - first, "v_keep": second, "v_take": 1 - second}
        return self._placed_eps(Coefficients(step=step, v_scale=scale, **moments, **decay))


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """`torch.optim.AdamW`: x ← (1 − lr·weight_decay) x − lr·m / (√v + eps).

    m and v are bias-corrected running means of the gradient and its square, with PyTorch's `betas`.
    `convention="paper"` takes √(v + eps) and no bias correction, and starts m and v from the first
    gradient. The betas are PyTorch's in either convention.

    >>> AdamW(batch_size=64).weight_decay
    0.01
    """

    name = "adamw"
    label = "AdamW"
    decoupled = True
    _torch_name = "AdamW"

    weight_decay: float = 1e-2


@dataclass(frozen=True, kw_only=True)
class AdamL2(Adam):
    """`torch.optim.Adam`: weight_decay·x joins the gradient, then x ← x − lr·m / (√v + eps).

    `betas` and `convention` are as in `AdamW`.

    >>> AdamL2(weight_decay=0.1, batch_size=64).betas
    (0.9, 0.999)
    """

    name = "adam-l2"
    label = "Adam+L2"
    _torch_name = "Adam"
