"""An optimizer's coefficients over a run, with any schedules."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError

from .base import Optimizer
from .rule import Coefficients

_FORGOTTEN = 40  # after this many time constants a bias correction is 1 to rounding


class Timetable:
    """A schedule's functions are called here, once for each step and in order, and never during the run."""

    def __init__(self, optimizer: Optimizer, schedule: Mapping[str, Any] | None = None, length: int = 0) -> None:
        if not isinstance(schedule, Mapping | None):
            raise InputError(f'schedule must be a dict such as {{"lr": function_of_the_step}}, got {schedule!r}.')
        self.optimizer = optimizer
        self._values = {name: self._evaluate(name, source, length) for name, source in (schedule or {}).items()}
        changes = [np.flatnonzero((np.atleast_2d(v) != v[..., -1:]).any(axis=0)) for v in self._values.values()]
        self.last_change = max((int(steps[-1]) + 1 for steps in changes if steps.size), default=0)
        self._steady_from = np.inf
        if not optimizer._never_settles:
            settled = self.final._coefficients(np.inf)
            self._steady_from = self.last_change + _FORGOTTEN / (1 - max(settled.m_keep, settled.v_keep))
        if self.final is optimizer and self._values:
            self._steady_from = np.inf

    def _evaluate(self, name: str, source: Any, length: int) -> Array:
        check.choice(f"A schedule's key for {self.optimizer.label}", name, self.optimizer._schedulable)
        label, shape = f"schedule[{name!r}]", (length, *np.shape(getattr(self.optimizer, name)))
        require_memory(128 * length, f"A schedule of {length:,} steps")
        values = check.real_array(label, [source(step) for step in range(length)] if callable(source) else source)
        if values.shape != shape:
            raise InputError(f"{label} gives shape {values.shape}, but burn_in + steps = {length} needs {shape}.")
        if (wrong := np.argwhere((values < 0) | ((values >= 1) & (name != "lr")))).size:
            allowed = "at least 0" if name == "lr" else "from 0 to below 1"
            raise InputError(f"{label} must be {allowed}, but is {values[wrong[0][0]]} at step {wrong[0][0]}.")
        return values.T

    @property
    def final(self) -> Optimizer:
        """The settings at the last step; the optimizer's own if its learning rate ends at zero."""
        last = {name: values[..., -1].tolist() for name, values in self._values.items()}
        return replace(self.optimizer, **last) if last and last.get("lr") != 0 else self.optimizer

    @property
    def highest_lr(self) -> float:
        return float(np.max(self._values.get("lr", 0.0))) or self.optimizer.lr

    def coefficients(self, first: int, steps: int) -> Coefficients:
        """For the steps that follow `first` earlier ones. Where they are all alike, for one of them."""
        steps = 1 if first >= self._steady_from else steps
        scheduled = {name: values[..., first : first + steps] for name, values in self._values.items()}
        return self.optimizer._coefficients(np.arange(first + 1.0, first + steps + 1), **scheduled)
