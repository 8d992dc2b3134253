"""What optimizers that divide by the root of a second moment have in common."""

from dataclasses import dataclass

import numpy as np

from sde_sim._support import checks as check

from .base import Optimizer
from .rule import Coefficients, Number, Values


@dataclass(frozen=True, kw_only=True)
class Adaptive(Optimizer):
    eps: float = 1e-8
    convention: str = "torch"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(eps=check.number("eps", self.eps, least=0))
        check.choice("convention", self.convention, ("torch", "paper"))

    @property
    def _eps_inside(self) -> float:
        return self.eps if self.convention == "paper" else 0.0

    @property
    def _eps_outside(self) -> float:
        return self.eps - self._eps_inside

    def _coefficients(self, count: Number) -> Values:
        return self._rates() | self._moment_coefficients(count)._asdict()


def denominator(c: Coefficients, v: Number) -> Number:
    return np.sqrt(c.v_scale * v + c.eps_inside) + c.eps_outside
