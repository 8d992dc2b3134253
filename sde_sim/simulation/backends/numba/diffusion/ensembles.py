"""Blocks of paths in the fused kernel: those that sum their moments, and those that stop at a wall."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.simulation.backends.numba.layout import aligned_zeros
from sde_sim.simulation.backends.numba.noise import LANES, seed_streams
from sde_sim.simulation.fields import Field, Fields, diverged
from sde_sim.simulation.moments import pool_paths
from sde_sim.simulation.protocols import Block

from .functions import Pointer, pointer_to
from .kernel import DRAWS, NOT_FINITE, RAISED, Lanes, Motion, Sums, Walls, advance


@dataclass(frozen=True)
class Compiled:
    fields: Fields
    drift: Pointer
    diffusion: Pointer  # never called if the spread is constant

    @classmethod
    def of(cls, fields: Fields) -> Self | None:
        pointers = [pointer_to(field) for field in fields.varying]
        return cls(fields, pointers[0], pointers[-1]) if all(pointers) else None


def _to_tiles(rows: Array) -> Array:
    """The last tile is filled up with copies of the last path."""
    tiles = -(-len(rows) // LANES)
    padded = rows[np.minimum(np.arange(tiles * LANES), len(rows) - 1)]
    result = aligned_zeros((tiles, *rows.shape[1:], LANES), rows.dtype)
    result[:] = np.moveaxis(padded.reshape(tiles, LANES, *rows.shape[1:]), 1, -1)
    return result


def _to_rows(tiles: Array, count: int) -> Array:
    return np.moveaxis(tiles, -1, 1).reshape(-1, *tiles.shape[1:-1])[:count]


class _InLanes:
    def __init__(self, compiled: Compiled, dt: float, start: Array, block: Block, key: int, margins: Array) -> None:
        count, size = block.shape
        spread = compiled.fields.spread
        self._compiled = compiled
        self._motion = Motion(dt, np.zeros(size), True)
        if not isinstance(spread, Field):
            self._motion = Motion(dt, np.array(spread[block.coordinates]), False)
        streams = seed_streams(np.uint64(key), block.paths.start, count, block.coordinates.start, size)
        streams = _to_rows(streams.reshape(-1, 4, LANES), count * size).reshape(count, size, 4)
        self._fill(Lanes(start, streams, np.zeros((count, size, DRAWS), np.float32), margins, np.zeros(count)))
        self._clock = 0

    def _fill(self, rows: Lanes) -> None:
        self._count = len(rows.x)
        self._lanes = Lanes(*map(_to_tiles, rows))
        self._lanes.margins.ravel()[self._count :] = 0

    def _advance(self, steps: int, walls: Walls | None, sums: Sums | None, began: int = 0) -> None:
        functions = self._compiled.drift, self._compiled.diffusion
        status, tile = advance(self._lanes, *functions, self._motion, walls, sums, (self._clock, steps, began))
        self._clock += steps
        if status == RAISED:
            for field in self._compiled.fields.varying:  # in Python, where the error can be seen
                field(self._lanes.x[tile].T)
            raise InputError("drift or diffusion raised an error once Numba had compiled it, though not in Python.")
        if status == NOT_FINITE:
            raise diverged(self._clock)

    def positions(self) -> Array:
        return _to_rows(self._lanes.x, self._count)


class FusedPaths(_InLanes):
    def __init__(self, compiled: Compiled, dt: float, start: Array, block: Block, key: int, stride: int) -> None:
        super().__init__(compiled, dt, start, block, key, np.ones(len(start)))
        self._edges = block.edges
        self._stride = stride
        self._sums: Sums | None = None
        self._began = 0

    def advance(self, steps: int) -> None:
        self._advance(steps, None, self._sums, self._began)

    def begin_observing(self) -> None:
        x = self._lanes.x
        size = x.shape[1]
        pairs = np.array(np.triu_indices(size) if self._compiled.fields.coupled else np.diag_indices(size))
        products = aligned_zeros((len(x), pairs.shape[1], LANES))
        self._sums = Sums(x.copy(), aligned_zeros(x.shape), products, pairs, self._stride)
        self._began = self._clock

    def moments(self, last: bool = True) -> tuple[Array, Array]:
        assert self._sums is not None
        observed = (self._clock - self._began) // self._stride
        origins, totals, products = (_to_rows(part, self._count) for part in self._sums[:3])
        rows, columns = self._sums.pairs
        shifts = totals / observed
        means = origins + shifts
        within = products / observed - shifts[:, rows] * shifts[:, columns]
        if not self._compiled.fields.coupled:
            return pool_paths(means, within, self._edges)
        firsts = self._edges[:-1] - self._edges[0]
        sizes = np.diff(self._edges)
        centres = np.add.reduceat(means, firsts) / sizes[:, None]
        between = means - np.repeat(centres, sizes, axis=0)
        pooled = np.add.reduceat(within + between[:, rows] * between[:, columns], firsts) / sizes[:, None]
        covariances = np.empty((*centres.shape, centres.shape[1]))
        covariances[:, rows, columns] = covariances[:, columns, rows] = pooled
        return centres, covariances


class FusedLeavers(_InLanes):
    work = 0.0  # its cost is bounded ahead, through the steps

    def __init__(
        self, compiled: Compiled, dt: float, start: Array, block: Block, key: int, walls: Walls, margins: Array
    ) -> None:
        super().__init__(compiled, dt, start, block, key, margins)
        self._walls = walls
        self._who = np.arange(len(start))
        self.left_in = np.full(len(start), np.inf)
        self.last_inside = np.array(start)

    def advance(self, steps: int) -> None:
        if self._count:
            self._advance(steps, self._walls, None)

    def tally(self) -> int:
        """Paths that have left give up their lanes once that frees a tile."""
        inside = self._lanes.margins.ravel()[: self._count] >= 1
        self.left_in[self._who[~inside]] = self._lanes.stopped_at.ravel()[: self._count][~inside]
        self.last_inside[self._who] = self.positions()
        remaining = int(inside.sum())
        if remaining <= (len(self._lanes.x) - 1) * LANES:
            self._who = self._who[inside]
            self._fill(Lanes(*(_to_rows(part, self._count)[inside] for part in self._lanes)))
        return remaining
