"""Independent coordinates, O(d) a step. A tile runs all its steps while it is in L1."""

from typing import Any

import numpy as np

from ...._checks import Array
from ...moments import pool_paths
from ..protocol import BURN_IN_PERIOD, SAMPLING_PERIOD, Block, Step
from .compiler import inlined, kernel
from .layout import PairLayout, aligned_zeros
from .noise import WIDTH, draw_tile

# Rows of a tile. Their constant offsets let LLVM prove that they do not overlap.
_CHANGE, _SPREAD, _PUSH, _SHIFT, _SUM, _SQUARES, _WORKING = range(0, 7 * WIDTH, WIDTH)  # working precision
_EXACT_CHANGE, _OFFSET, _ANCHOR, _ORIGIN, _TOTAL, _TOTAL_SQUARES, _EXACT = range(0, 7 * WIDTH, WIDTH)  # float64


@inlined
def _fold(working: Any, exact: Any, steps: int) -> None:
    """Move the last `steps` steps' displacement and sums into float64."""
    for i in range(WIDTH):
        gap, partial = exact[_ANCHOR + i] - exact[_ORIGIN + i], np.float64(working[_SUM + i])
        exact[_TOTAL + i] += steps * gap + partial
        exact[_TOTAL_SQUARES + i] += gap * (steps * gap + 2 * partial) + working[_SQUARES + i]
        exact[_ANCHOR + i] += working[_SHIFT + i]
        working[_PUSH + i] = exact[_EXACT_CHANGE + i] * exact[_ANCHOR + i] + exact[_OFFSET + i]
        working[_SHIFT + i] = working[_SUM + i] = working[_SQUARES + i] = 0


@kernel
def _advance(streams: Any, tiles: Any, exact_tiles: Any, steps: int, phase: int, period: int) -> None:
    halves, normals = np.empty(WIDTH, np.uint32), np.empty(WIDTH, tiles.dtype)
    for tile in range(len(tiles)):
        stream, working, exact, since_fold = streams[tile], tiles[tile], exact_tiles[tile], phase
        for _ in range(steps):
            draw_tile(stream, halves, normals)
            for i in range(WIDTH):
                shift = working[_SHIFT + i]
                shift += working[_CHANGE + i] * shift + (working[_SPREAD + i] * normals[i] + working[_PUSH + i])
                working[_SHIFT + i] = shift
                working[_SUM + i] += shift
                working[_SQUARES + i] += shift * shift
            since_fold += 1
            if since_fold == period:
                _fold(working, exact, period)
                since_fold = 0


@kernel
def _fold_all(tiles: Any, exact_tiles: Any, steps: int) -> None:
    for tile in range(len(tiles)):
        _fold(tiles[tile], exact_tiles[tile], steps)


def _row(tiles: Array, offset: int) -> Array:
    return tiles[:, offset : offset + WIDTH]


class DiagonalEnsemble:
    def __init__(self, step: Step, start: Array, block: Block, key: int, dtype: str) -> None:
        self._layout = layout = PairLayout(block)
        self._streams = layout.streams(key)
        self._working = aligned_zeros((layout.tiles, _WORKING), dtype)
        self._exact = aligned_zeros((layout.tiles, _EXACT))
        _row(self._working, _CHANGE)[:] = _row(self._exact, _EXACT_CHANGE)[:] = layout.to_tiles(step.change)
        _row(self._working, _SPREAD)[:] = layout.to_tiles(step.spread)
        _row(self._exact, _OFFSET)[:] = layout.to_tiles(step.offset)
        _row(self._exact, _ANCHOR)[:] = layout.to_tiles(start)
        self._clock, self._period = 0, BURN_IN_PERIOD
        self._fold()

    def _fold(self) -> None:
        _fold_all(self._working, self._exact, self._clock % self._period)

    def advance(self, steps: int) -> None:
        _advance(self._streams, self._working, self._exact, steps, self._clock % self._period, self._period)
        self._clock += steps

    def begin_observing(self) -> None:
        self._fold()
        _row(self._exact, _ORIGIN)[:] = _row(self._exact, _ANCHOR)
        _row(self._exact, _TOTAL)[:] = _row(self._exact, _TOTAL_SQUARES)[:] = 0
        self._clock, self._period = 0, SAMPLING_PERIOD

    def positions(self) -> Array:
        return self._layout.from_tiles(_row(self._exact, _ANCHOR) + _row(self._working, _SHIFT))

    def moments(self) -> tuple[Array, Array]:
        self._fold()
        shift = _row(self._exact, _TOTAL) / self._clock
        means = self._layout.from_tiles(_row(self._exact, _ORIGIN) + shift)
        variances = self._layout.from_tiles(_row(self._exact, _TOTAL_SQUARES) / self._clock - shift**2)
        return pool_paths(means, variances, self._layout.block.edges)
