"""Paths that stop when they leave a region, stepped in NumPy."""

import math
from abc import ABC, abstractmethod
from typing import Protocol

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.integrate.array_paths import ArrayPaths
from sde_sim.integrate.driver import Ensemble
from sde_sim.integrate.events import Kicks, Region
from sde_sim.integrate.sde import Values, diverged

OVERHEAD = 4e4  # of a step in NumPy, in diagonal updates


class Leavers(Ensemble, Protocol):
    left_in: Array  # for each path, the step in which it left, from 0; infinite until then
    last_inside: Array  # (paths, d)
    work: float  # so far, in diagonal updates

    def tally(self) -> int:
        """Bring these up to date, and count the paths that are still inside."""


class ArrayLeavers(ABC):
    """Only the rows of the paths that are still inside are kept."""

    def __init__(self, region: Region, start: Array, cost: float) -> None:
        """`cost` is that of one path's step."""
        self._region = region
        self._cost = cost
        self._x = np.array(start)
        self._who = np.arange(len(start))
        self._clock = 0
        self.left_in = np.full(len(start), np.inf)
        self.last_inside = np.array(start)
        self.work = 0.0

    @abstractmethod
    def _step(self) -> tuple[Array, Array]:
        """The new points, and which of them have stayed inside."""

    @abstractmethod
    def _keep(self, inside: Array) -> None: ...

    def _gaps(self, points: Array) -> Array:
        gaps = self._region.gaps(points)
        if np.isnan(gaps).any():
            raise InputError(f"The loss was NaN in step {self._clock + 1:,}. Check the function, or shorten the step.")
        return gaps

    def advance(self, steps: int) -> None:
        for _ in range(steps):
            if not self._who.size:
                return
            self.work += OVERHEAD + self._cost * self._who.size
            moved, inside = self._step()
            if not inside.all():
                gone = self._who[~inside]
                self.left_in[gone] = self._clock
                self.last_inside[gone] = self._x[~inside]
                self._who = self._who[inside]
                self._keep(inside)
                moved = moved[inside]
            self._x = moved
            self._clock += 1

    def tally(self) -> int:
        self.last_inside[self._who] = self._x
        return self._who.size


class ProcessLeavers(ArrayLeavers):
    """Crossings between steps are weighed as in the fused kernel."""

    def __init__(
        self,
        region: Region,
        start: Array,
        cost: float,
        *,
        drift: Values,
        spreads: Values,
        mixing: Array | None,
        dt: float,
        margins: Array,
        rng: np.random.Generator,
    ) -> None:
        super().__init__(region, start, cost)
        self._drift = drift
        self._spreads = spreads
        self._mixing = mixing
        self._dt = dt
        self._margins = margins
        self._rng = rng
        self._before = self._gaps(self._x)

    def _step(self) -> tuple[Array, Array]:
        x = self._x
        kicks = Kicks(math.sqrt(self._dt) * self._spreads(x), self._mixing)
        draws = kicks.spreads * self._rng.standard_normal(kicks.spreads.shape)
        moved = x + self._dt * self._drift(x) + (draws if self._mixing is None else draws @ self._mixing.T)
        if not np.isfinite(moved).all():
            raise diverged(self._clock + 1)
        after = self._gaps(moved)
        variances = self._region.gap_variances((x + moved) / 2, kicks) + 1e-300
        missed = -np.expm1(-2 * self._before * np.maximum(after, 0) / variances)
        self._margins = self._margins * missed.prod(axis=1)
        self._before = after
        return moved, self._margins >= 1

    def _keep(self, inside: Array) -> None:
        self._margins = self._margins[inside]
        self._before = self._before[inside]


class OptimizerLeavers(ArrayLeavers):
    """An optimizer has no path between its steps."""

    def __init__(self, region: Region, paths: ArrayPaths, cost: float) -> None:
        super().__init__(region, paths.x, cost)
        self._paths = paths

    def _step(self) -> tuple[Array, Array]:
        self._paths.advance(1)
        moved = self._paths.x.copy()
        return moved, self._gaps(moved).min(axis=1) > 0

    def _keep(self, inside: Array) -> None:
        self._paths.keep(inside)
