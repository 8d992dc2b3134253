"""An optimizer's settings over a run."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim._support.memory import require_memory
from sde_sim.errors import DivergenceError, InputError

from .base import OptimizerSettings
from .rule import Rule, Values, as_table
from .settings import require_size

Changes = Mapping[str, Callable[[int], ArrayLike] | ArrayLike]  # what users pass as `schedule`


class Schedule:
    """The user's functions are called here, once for each step and in order, and never during the run."""

    def __init__(self, optimizer: OptimizerSettings, changes: Changes | None = None, length: int = 0) -> None:
        if not isinstance(changes, Mapping | None):
            raise InputError(f'schedule must be a dict such as {{"lr": function_of_the_step}}, got {changes!r}.')
        self.optimizer = optimizer
        self._values = {name: self._evaluate(name, source, length) for name, source in (changes or {}).items()}
        self.final = self._final()
        self.last_change = max(map(_last_change, self._values.values()), default=0)
        self._steady_from = self.last_change + self.final.steady_after
        if self.final is optimizer and self._values:
            self._steady_from = math.inf

    def _evaluate(self, name: str, source: Callable[[int], ArrayLike] | ArrayLike, length: int) -> Array:
        """With the steps along the last axis."""
        check.choice(f"A schedule's key for {self.optimizer.label}", name, self.optimizer.schedulable)
        label = f"schedule[{name!r}]"
        shape = (length, *np.shape(getattr(self.optimizer.given, name)))
        require_memory(128 * length, f"A schedule of {length:,} steps")
        values = check.real_array(label, [source(step) for step in range(length)] if callable(source) else source)
        if values.shape != shape:
            raise InputError(f"{label} gives shape {values.shape}, but burn_in + steps = {length} needs {shape}.")
        is_share = name != "lr" and self.optimizer.is_builtin
        if (wrong := np.argwhere(((values < 0) & (is_share or name == "lr")) | ((values >= 1) & is_share))).size:
            allowed = "at least 0" if name == "lr" else "from 0 to below 1"
            raise InputError(f"{label} must be {allowed}, but is {values[wrong[0][0]]} at step {wrong[0][0]}.")
        return values.T

    def _final(self) -> OptimizerSettings:
        """The settings at the last step; the optimizer's own if its learning rate ends at zero."""
        last = {name: values[..., -1].tolist() for name, values in self._values.items()}
        if not last or last.get("lr") == 0:
            return self.optimizer
        return self.optimizer.with_settings(**last)

    @property
    def highest_lr(self) -> float:
        return float(np.max(self._values.get("lr", 0.0))) or self.optimizer.lr

    def settings_over(self, first: int, steps: int) -> tuple[OptimizerSettings, Array]:
        """The steps that follow `first` earlier ones, or where they are all alike, one of them.

        Returns a copy of the optimizer whose scheduled settings are arrays over those steps, and their counts.
        """
        steps = 1 if first >= self._steady_from else steps
        changes = {}
        for name, values in self._values.items():
            part = values[..., first : first + steps]
            changes[name] = part if part.ndim == 1 else tuple(part)
        return self.optimizer.with_arrays(changes), np.arange(first + 1.0, first + steps + 1)

    def coefficients(self, first: int, steps: int) -> Values:
        varying, counts = self.settings_over(first, steps)
        return varying.coefficients(counts)


def _last_change(values: Array) -> int:
    differing = np.flatnonzero((np.atleast_2d(values) != values[..., -1:]).any(axis=0))
    return int(differing[-1]) + 1 if differing.size else 0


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
    def from_schedule(cls, schedule: Schedule, steps: int, runaway: float = np.inf, cause: str = "") -> Self:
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
