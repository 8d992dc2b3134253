"""Running averages of the weights: the exponential one, and the uniform one (Polyak and Juditsky, 1992)."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim.errors import InputError


@dataclass(frozen=True)
class Average:
    """An average that starts at x0. After each step, average ← average + weight · (x − average)."""

    decay: float | None  # None for the uniform average

    @classmethod
    def checked(cls, average: float | str | None) -> Self | None:
        if average is None:
            return None
        if not isinstance(average, str):
            return cls(check.number("average", average, least=0, below=1))
        if average != "uniform":
            raise InputError(f'average must be a decay such as 0.99, or "uniform", got {average!r}.')
        return cls(None)

    def weight(self, count: Array | int) -> Array | float:
        """Return the weight of the point that step number `count` reaches. The steps count from 1."""
        return 1 / np.add(count, 1) if self.decay is None else 1 - self.decay

    @property
    def given(self) -> float | str:
        """The argument that asks for this average."""
        return "uniform" if self.decay is None else self.decay
