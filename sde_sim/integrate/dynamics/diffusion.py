"""A user's own SDE, on the CPU: in the fused kernel if its functions compile, and otherwise in NumPy."""

import math
from contextlib import AbstractContextManager

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.memory import require_memory
from sde_sim.integrate.backends.numba.compiler import announcing_compilation
from sde_sim.integrate.backends.numba.cross_moments import RowSums
from sde_sim.integrate.backends.numba.ensemble import Compiled, FusedPaths
from sde_sim.integrate.backends.numba.noise import LANES
from sde_sim.integrate.backends.protocol import Capacity
from sde_sim.integrate.driver import Announce, Block, PathEnsemble
from sde_sim.integrate.planning.lengths import RunLength
from sde_sim.integrate.sde import Fields, diverged

from .paths import Description, PathDynamics

_BLOCK = 2**13  # paths × coordinates
_ANY_SIZE = 2**62


class FusedDiffusion(PathDynamics[PathEnsemble]):
    def __init__(self, compiled: Compiled, dt: float, start: Array, lengths: RunLength, threads: int) -> None:
        self._compiled = compiled
        self._thinning = lengths.thinning
        self.start = start
        self.coupled = compiled.fields.coupled
        self.workers = threads
        self.description = Description(method="euler", backend="numba", dtype="float64", dt=dt)
        if self.coupled:
            size = start.shape[-1]
            paths = min(lengths.paths, threads * LANES)
            require_memory(16 * max(paths, LANES) * size**2, f"Each path's covariance in d = {size:,}", "Lower dim")

    @property
    def capacity(self) -> Capacity:
        tile = LANES * (self.start.shape[-1] if self.coupled else 1)
        return Capacity(self.workers, tile, max(tile, _BLOCK))

    def session(self, announce: Announce) -> AbstractContextManager[None]:
        return announcing_compilation(announce)

    def launch(self, block: Block, key: int) -> PathEnsemble:
        return FusedPaths(self._compiled, self.description.dt, self.start_of(block), block, key, self._thinning)


class ArrayDiffusion(PathDynamics[PathEnsemble]):
    """One block in one thread, as its functions are Python."""

    coupled = True

    def __init__(self, fields: Fields, dt: float, start: Array) -> None:
        self._fields = fields
        self.start = start
        self.description = Description(method="euler", backend="arrays", dtype="float64", dt=dt)

    @property
    def capacity(self) -> Capacity:
        return Capacity(1, _ANY_SIZE, _ANY_SIZE)

    def launch(self, block: Block, key: int) -> PathEnsemble:
        return _ArrayPaths(self._fields, self.description.dt, self.start_of(block), block, np.random.default_rng(key))


class _ArrayPaths:
    def __init__(self, fields: Fields, dt: float, start: Array, block: Block, rng: np.random.Generator) -> None:
        self._fields = fields
        self._dt = dt
        self._x = start
        self._block = block
        self._rng = rng
        self._clock = 0
        self._sums: RowSums | None = None

    def advance(self, steps: int) -> None:
        for _ in range(steps):
            x = self._x
            kicks = self._fields.spreads(x) * self._rng.normal(0, math.sqrt(self._dt), x.shape)
            self._x = x + self._dt * self._fields.drift(x) + kicks
            self._clock += 1
            if not np.isfinite(self._x).all():
                raise diverged(self._clock)
            if self._sums is not None:
                self._sums.add(self._x)

    def begin_observing(self) -> None:
        self._sums = RowSums(self._block, self._x[0])

    def positions(self) -> Array:
        return self._x

    def moments(self, last: bool = True) -> tuple[Array, Array]:
        assert self._sums is not None
        return self._sums.moments(last)
