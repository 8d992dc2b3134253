"""Euler-Maruyama steps for tiles of LANES paths. Each coordinate of each path has a stream of its own.

Blocks of paths in the fused kernel: those that sum their moments, and those that stop at a wall.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.integrate.driver import Block
from sde_sim.integrate.moments import pool_paths
from sde_sim.integrate.sde import Field, Fields, diverged

from .compiler import inlined, kernel, prefer_wide_vectors
from .functions import Pointer, pointer_to
from .layout import aligned_zeros
from .noise import BURST, LANES, draw_burst, scratch, seed_streams

DRAWS = 2 * BURST  # steps that one burst of noise serves
SOUND, RAISED, NOT_FINITE = range(3)
_NEAR = 8  # further from a wall than this, a step touches it with a chance below exp(−16)
_LARGEST = 1e150


class Lanes(NamedTuple):
    """The first axis counts tiles, and the last the paths in a tile."""

    x: Array  # (tiles, d, LANES)
    streams: Array  # (tiles, d, 4, LANES)
    normals: Array  # (tiles, d, DRAWS, LANES)
    margins: Array  # (tiles, LANES); a path stops once its margin is below 1
    stopped_at: Array  # (tiles, LANES), the step in which it did


class Motion(NamedTuple):
    dt: float
    spread: Array  # (d,), unless it varies
    varies: bool


class Walls(NamedTuple):
    """Wall w is where coordinate `axes[w]` equals `levels[w]`. With a radius there is a sphere instead."""

    axes: Array
    levels: Array
    centre: Array
    radius: float


class Sums(NamedTuple):
    """Of each path's deviations from its origin, and of their products in the `pairs` of coordinates."""

    origins: Array
    totals: Array
    products: Array
    pairs: Array
    thinning: int


@inlined
def _weigh_crossings(gaps: Array, variances: Array, margins: Array) -> None:
    """A Brownian bridge whose ends are a and b from a wall touches it with the chance exp(−2ab / variance).

    `gaps` holds ab. A margin starts at 1 / uniform, so that one random number serves all of a path's steps.
    """
    for lane in range(LANES):
        if gaps[lane] <= _NEAR * variances[lane] and margins[lane] >= 1:
            margins[lane] *= 1 - math.exp(-2 * gaps[lane] / variances[lane]) if gaps[lane] > 0 else 0.0


@inlined
def _meet_planes(walls: Walls, x: Array, moved: Array, spreads: Array, dt: float, work: Array, margins: Array) -> None:
    prefer_wide_vectors()
    gaps = work[0]
    variances = work[1]
    for wall in range(len(walls.axes)):
        j = walls.axes[wall]
        level = walls.levels[wall]
        for lane in range(LANES):
            gaps[lane] = (x[j, lane] - level) * (moved[j, lane] - level)
            variances[lane] = dt * spreads[j, lane] ** 2
        _weigh_crossings(gaps, variances, margins)


@inlined
def _meet_sphere(walls: Walls, x: Array, moved: Array, spreads: Array, dt: float, work: Array, margins: Array) -> None:
    prefer_wide_vectors()
    work[:] = 0
    before = work[0]
    variances = work[1]
    after = work[2]
    for j in range(len(x)):
        for lane in range(LANES):
            old = x[j, lane] - walls.centre[j]
            new = moved[j, lane] - walls.centre[j]
            before[lane] += old * old
            after[lane] += new * new
            variances[lane] += (old * old + new * new) * spreads[j, lane] ** 2
    for lane in range(LANES):
        variances[lane] *= dt / (before[lane] + after[lane] + 1e-300)
        before[lane] = (walls.radius - math.sqrt(before[lane])) * (walls.radius - math.sqrt(after[lane]))
    _weigh_crossings(before, variances, margins)


@inlined
def _add(sums: Sums, tile: int, x: Array) -> None:
    prefer_wide_vectors()
    origins = sums.origins[tile]
    totals = sums.totals[tile]
    products = sums.products[tile]
    for j in range(len(x)):
        for lane in range(LANES):
            totals[j, lane] += x[j, lane] - origins[j, lane]
    for pair in range(len(products)):
        i = sums.pairs[0, pair]
        j = sums.pairs[1, pair]
        for lane in range(LANES):
            products[pair, lane] += (x[i, lane] - origins[i, lane]) * (x[j, lane] - origins[j, lane])


@kernel
def advance(
    lanes: Lanes,
    drift: Pointer,
    diffusion: Pointer,
    motion: Motion,
    walls: Walls | None,
    sums: Sums | None,
    clock: tuple[int, int, int],
) -> tuple[int, int]:
    """`clock` is the steps done, the steps to take, and those done when `sums` began. Returns a status and its tile."""
    prefer_wide_vectors()
    first, steps, began = clock
    size = lanes.x.shape[1]
    halves = scratch()[0]
    moved = np.empty((size, LANES))
    spreads = np.empty((size, LANES))
    work = np.empty((3, LANES))
    for j in range(size):
        spreads[j] = motion.spread[j]
    dt = motion.dt
    root = math.sqrt(dt)
    for tile in range(len(lanes.x)):
        x = lanes.x[tile]
        normals = lanes.normals[tile]
        margins = lanes.margins[tile]
        stopped_at = lanes.stopped_at[tile]
        for step in range(first, first + steps):
            draw = step % DRAWS
            if draw == 0:
                for j in range(size):
                    draw_burst(lanes.streams[tile, j].ravel(), halves, normals[j].ravel())
            if not drift(x.ctypes, moved.ctypes, size):
                return RAISED, tile
            if motion.varies and not diffusion(x.ctypes, spreads.ctypes, size):
                return RAISED, tile
            sound = True
            for j in range(size):
                for lane in range(LANES):
                    new = x[j, lane] + dt * moved[j, lane] + root * spreads[j, lane] * normals[j, draw, lane]
                    moved[j, lane] = new
                    sound &= (abs(new) < _LARGEST) | (margins[lane] < 1)
            if not sound:
                return NOT_FINITE, tile
            if walls is not None:
                for lane in range(LANES):
                    stopped_at[lane] = step if margins[lane] >= 1 else stopped_at[lane]
                if walls.radius:
                    _meet_sphere(walls, x, moved, spreads, dt, work, margins)
                else:
                    _meet_planes(walls, x, moved, spreads, dt, work, margins)
            for j in range(size):
                for lane in range(LANES):
                    x[j, lane] = moved[j, lane] if margins[lane] >= 1 else x[j, lane]
            if sums is not None and (step + 1 - began) % sums.thinning == 0:
                _add(sums, tile, x)
    return SOUND, 0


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
    def __init__(self, compiled: Compiled, dt: float, start: Array, block: Block, key: int, thinning: int) -> None:
        super().__init__(compiled, dt, start, block, key, np.ones(len(start)))
        self._edges = block.edges
        self._thinning = thinning
        self._sums: Sums | None = None
        self._began = 0

    def advance(self, steps: int) -> None:
        self._advance(steps, None, self._sums, self._began)

    def begin_observing(self) -> None:
        x = self._lanes.x
        size = x.shape[1]
        pairs = np.array(np.triu_indices(size) if self._compiled.fields.coupled else np.diag_indices(size))
        products = aligned_zeros((len(x), pairs.shape[1], LANES))
        self._sums = Sums(x.copy(), aligned_zeros(x.shape), products, pairs, self._thinning)
        self._began = self._clock

    def moments(self, last: bool = True) -> tuple[Array, Array]:
        assert self._sums is not None
        observed = (self._clock - self._began) // self._thinning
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
