"""What both kernels share: the compiled update rule, its table of coefficients, and the watch for divergence."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.errors import DivergenceError
from sde_sim.optimizers import rule
from sde_sim.optimizers.rule import Coefficients
from sde_sim.simulation.backends.numba.compiler import inlined
from sde_sim.simulation.backends.training_protocol import Training

decayed_gradient, displacement = inlined(rule.decayed_gradient), inlined(rule.displacement)
first_moment, second_moment = inlined(rule.first_moment), inlined(rule.second_moment)
denominator = inlined(rule.denominator)
_LONGEST_TABLE = 2**13


def as_table(coefficients: Coefficients, dtype: str) -> Array:
    return np.ascontiguousarray(np.column_stack(np.broadcast_arrays(*coefficients)), dtype)


@inlined
def coefficients_at(table: Any, step: int) -> Any:
    row = table[min(step, len(table) - 1)]
    return Coefficients(row[0], row[1], row[2], row[3], row[4], row[5], row[6], row[7], row[8], row[9])


class Stepper:
    def __init__(self, training: Training, dtype: str) -> None:
        self._training, self._dtype, self._done = training, dtype, 0
        self.runaway = np.dtype(dtype).type(min(training.runaway, float(np.finfo(dtype).max)))

    def advance(self, steps: int, kernel: Callable[[Array, int], int]) -> None:
        """`kernel` takes a table and a number of steps, and returns how many of them kept every path finite."""
        while steps:
            taken = min(steps, _LONGEST_TABLE)
            sound = kernel(as_table(self._training.coefficients(self._done, taken), self._dtype), taken)
            if sound < taken:
                raise DivergenceError(f"The run diverged at step {self._done + sound + 1:,}. {self._training.cause}")
            self._done, steps = self._done + taken, steps - taken
