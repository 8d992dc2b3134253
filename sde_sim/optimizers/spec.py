"""What the kernels need to know of a rule's run, beyond its gradients."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.errors import DivergenceError

from .groups import require_size
from .rule import Rule, Values, as_table
from .schedule import Schedule

_LONGEST_TABLE = 2**13  # steps


@dataclass(frozen=True, kw_only=True, eq=False)
class OptimizerSpec:
    rule: Rule
    coefficients: Callable[[int, int], Values]  # from (steps done, steps to take); one row may serve for all
    steps: int  # in the whole run
    scale: float | Array  # each coordinate's lr_scale and weight_decay, which only a grouped rule reads
    decay: float | Array
    runaway: float = np.inf  # a path that moves this far has diverged
    cause: str = ""  # of a divergence, should one come

    @classmethod
    def of(cls, schedule: Schedule, steps: int, runaway: float = np.inf, cause: str = "") -> Self:
        optimizer = schedule.optimizer
        return cls(
            rule=optimizer.rule(),
            coefficients=schedule.coefficients,
            steps=steps,
            scale=optimizer.lr_scale,
            decay=optimizer.weight_decay,
            runaway=runaway,
            cause=cause,
        )

    def require_size(self, weights: int) -> None:
        require_size(self.scale, self.decay, weights, "model", "trainable weight")

    def groups(self, modes: slice) -> Array:
        """(2, coordinates): the scales, then the decays."""
        size = modes.stop - modes.start
        parts = (setting[modes] if isinstance(setting, np.ndarray) else setting for setting in (self.scale, self.decay))
        return np.array([np.broadcast_to(part, size) for part in parts])


class CoefficientTable:
    """One ensemble's place in the tables of coefficients."""

    def __init__(self, training: OptimizerSpec, dtype: str = "float64") -> None:
        self._training = training
        self._dtype = dtype
        self._done = 0
        self._table = np.empty((0, 0))
        self._covered = range(0)  # the steps that the table is for
        self.runaway = np.dtype(dtype).type(min(training.runaway, float(np.finfo(dtype).max)))

    def tables(self, steps: int) -> Iterator[tuple[Array, int]]:
        """The next steps in stretches: a table with a row for each, or one row for all, and how many they are."""
        end = self._done + steps
        while self._done < end:
            if self._done not in self._covered:
                self._covered = range(self._done, min(self._done + _LONGEST_TABLE, self._training.steps))
                self._table = as_table(self._training.coefficients(self._done, len(self._covered)), self._dtype)
            taken = min(end, self._covered.stop) - self._done
            yield self._table[min(self._done - self._covered.start, len(self._table) - 1) :], taken
            self._done += taken

    def advance(self, steps: int, kernel: Callable[[Array, int], int]) -> None:
        """`kernel` takes a table and a number of steps, and returns how many of them kept every path finite."""
        for table, taken in self.tables(steps):
            if (sound := kernel(table, taken)) < taken:
                raise DivergenceError(f"The run diverged at step {self._done + sound + 1:,}. {self._training.cause}")
