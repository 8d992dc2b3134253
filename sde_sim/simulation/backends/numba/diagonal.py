"""Independent coordinates, O(d) a step. A tile runs all its steps while it is in L1."""

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.simulation.backends.protocol import BURN_IN_PERIOD, SAMPLING_PERIOD, Step
from sde_sim.simulation.moments import pool_paths
from sde_sim.simulation.protocols import Block

from .compiler import Kernel, inlined, kernel, prefer_wide_vectors
from .layout import PairLayout, aligned_zeros
from .noise import BURST, LANES, WIDTH, draw_burst, draw_tile, scratch

# Rows of a tile. Their constant offsets let LLVM prove that they do not overlap.
CHANGE, SPREAD, PUSH, SHIFT, SUM, SQUARES, WORKING = range(0, 7 * WIDTH, WIDTH)  # working precision
_EXACT_CHANGE, _OFFSET, ANCHOR, _ORIGIN, _TOTAL, _TOTAL_SQUARES, _EXACT = range(0, 7 * WIDTH, WIDTH)  # float64


@inlined
def fold(working: Array, exact: Array, steps: int) -> None:
    """Move the last `steps` steps' displacement and sums into float64."""
    prefer_wide_vectors()
    for i in range(WIDTH):
        gap = exact[ANCHOR + i] - exact[_ORIGIN + i]
        partial = np.float64(working[SUM + i])
        exact[_TOTAL + i] += steps * gap + partial
        exact[_TOTAL_SQUARES + i] += gap * (steps * gap + 2 * partial) + working[SQUARES + i]
        exact[ANCHOR + i] += working[SHIFT + i]
        working[PUSH + i] = exact[_EXACT_CHANGE + i] * exact[ANCHOR + i] + exact[_OFFSET + i]
        working[SHIFT + i] = working[SUM + i] = working[SQUARES + i] = 0


def _stepping(steps: int) -> Kernel:
    def take(working: Array, normals: Array) -> None:
        prefer_wide_vectors()
        for parity in range(2):
            for lane in range(LANES):
                i = parity * LANES + lane
                shift = working[SHIFT + i]
                total = working[SUM + i]
                squares = working[SQUARES + i]
                for step in range(steps):
                    kick = working[SPREAD + i] * normals[(parity * steps + step) * LANES + lane]
                    shift += working[CHANGE + i] * shift + (kick + working[PUSH + i])
                    total += shift
                    squares += shift * shift
                working[SHIFT + i] = shift
                working[SUM + i] = total
                working[SQUARES + i] = squares

    return inlined(take)


_take_step = _stepping(1)
_take_burst = _stepping(BURST)


@kernel
def _advance(streams: Array, tiles: Array, exact_tiles: Array, steps: int, phase: int, period: int) -> None:
    halves, normals = scratch()
    for tile in range(len(tiles)):
        stream = streams[tile]
        working = tiles[tile]
        exact = exact_tiles[tile]
        since_fold = phase
        left = steps
        while left:
            taken = BURST if min(left, period - since_fold) >= BURST else 1
            if taken == BURST:
                draw_burst(stream, halves, normals)
                _take_burst(working, normals)
            else:
                draw_tile(stream, halves, normals)
                _take_step(working, normals)
            left -= taken
            since_fold += taken
            if since_fold == period:
                fold(working, exact, period)
                since_fold = 0


@kernel
def _fold_all(tiles: Array, exact_tiles: Array, steps: int) -> None:
    for tile in range(len(tiles)):
        fold(tiles[tile], exact_tiles[tile], steps)


def row(tiles: Array, offset: int) -> Array:
    return tiles[:, offset : offset + WIDTH]


class DiagonalEnsemble:
    def __init__(self, step: Step, start: Array, block: Block, key: int, dtype: str, width: int = WORKING) -> None:
        """`width` is that of a tile in the working precision."""
        self._layout = layout = PairLayout(block)
        self._streams = layout.streams(key)
        self._working = aligned_zeros((layout.tiles, width), dtype)
        self._exact = aligned_zeros((layout.tiles, _EXACT))
        row(self._working, CHANGE)[:] = row(self._exact, _EXACT_CHANGE)[:] = layout.to_tiles(step.change)
        row(self._working, SPREAD)[:] = layout.to_tiles(step.spread)
        row(self._exact, _OFFSET)[:] = layout.to_tiles(step.offset)
        row(self._exact, ANCHOR)[:] = layout.to_tiles(start)
        self._clock = 0
        self._period = BURN_IN_PERIOD
        self._fold()

    def _fold(self) -> None:
        _fold_all(self._working, self._exact, self._clock % self._period)

    def advance(self, steps: int) -> None:
        _advance(self._streams, self._working, self._exact, steps, self._clock % self._period, self._period)
        self._clock += steps

    def begin_observing(self) -> None:
        self._fold()
        row(self._exact, _ORIGIN)[:] = row(self._exact, ANCHOR)
        row(self._exact, _TOTAL)[:] = row(self._exact, _TOTAL_SQUARES)[:] = 0
        self._clock = 0
        self._period = SAMPLING_PERIOD

    def positions(self) -> Array:
        return self._layout.from_tiles(row(self._exact, ANCHOR) + row(self._working, SHIFT))

    def moments(self, last: bool = True) -> tuple[Array, Array]:
        working, exact = (self._working, self._exact) if last else (self._working.copy(), self._exact.copy())
        _fold_all(working, exact, self._clock % self._period)
        shift = row(exact, _TOTAL) / self._clock
        means = self._layout.from_tiles(row(exact, _ORIGIN) + shift)
        variances = self._layout.from_tiles(row(exact, _TOTAL_SQUARES) / self._clock - shift**2)
        return pool_paths(means, variances, self._layout.block.edges)
