"""Independent coordinates, O(d) a step. A tile runs all its steps while it is in L1."""

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.backends.protocol import BURN_IN_PERIOD, SAMPLING_PERIOD, AffineStep
from sde_sim.integrate.driver import Block
from sde_sim.integrate.moments import pool_paths

from .compiler import Kernel, inlined, kernel, prefer_wide_vectors
from .layout import PairLayout, aligned_empty
from .noise import BURST, LANES, WIDTH, draw_burst, draw_tile, scratch, stretch_at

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


# The three kernels below each pass over a block once. At large d a run is short, and NumPy's many passes would show.


@inlined
def _copy(source: Array, target: Array, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


@kernel
def _load(tiles: Array, exact_tiles: Array, coefficients: Array, starts: Array, skipped: int, pairs: int) -> None:
    """`coefficients` has the change, the offset and the spread. Paths beyond `starts` take its nearest row."""
    for tile in range(len(tiles)):
        working = tiles[tile]
        exact = exact_tiles[tile]
        working.fill(0)
        exact.fill(0)
        lane = 0
        while lane < LANES:
            pair, first, count = stretch_at(tile, lane, starts.shape[1])
            if pair == pairs:
                break
            for parity in range(2):
                path = min(max(2 * pair + parity - skipped, 0), len(starts) - 1)
                # Loops over slices vectorise, since their indices cannot be negative.
                narrow = working[parity * LANES + lane :]
                wide = exact[parity * LANES + lane :]
                _copy(coefficients[0, first:], narrow[CHANGE:], count)
                _copy(coefficients[0, first:], wide[_EXACT_CHANGE:], count)
                _copy(coefficients[1, first:], wide[_OFFSET:], count)
                _copy(coefficients[2, first:], narrow[SPREAD:], count)
                _copy(starts[path, first:], wide[ANCHOR:], count)
            lane += count
        fold(working, exact, 0)


@kernel
def _restart_sums(tiles: Array, exact_tiles: Array, unfolded: int) -> None:
    for tile in range(len(tiles)):
        exact = exact_tiles[tile]
        fold(tiles[tile], exact, unfolded)
        for i in range(WIDTH):
            exact[_ORIGIN + i] = exact[ANCHOR + i]
            exact[_TOTAL + i] = exact[_TOTAL_SQUARES + i] = 0


@kernel
def _read_moments(tiles: Array, exact_tiles: Array, unfolded: int, steps: int, means: Array, variances: Array) -> None:
    """Into a row for each path of whole pairs."""
    share = 1 / steps
    for tile in range(len(tiles)):
        exact = exact_tiles[tile]
        fold(tiles[tile], exact, unfolded)
        lane = 0
        while lane < LANES:
            pair, first, count = stretch_at(tile, lane, means.shape[1])
            if 2 * pair == len(means):
                break
            for parity in range(2):
                wide = exact[parity * LANES + lane :]
                mean = means[2 * pair + parity, first:]
                variance = variances[2 * pair + parity, first:]
                for i in range(count):
                    shift = wide[_TOTAL + i] * share
                    mean[i] = wide[_ORIGIN + i] + shift
                    variance[i] = wide[_TOTAL_SQUARES + i] * share - shift * shift
            lane += count


def row(tiles: Array, offset: int) -> Array:
    return tiles[:, offset : offset + WIDTH]


class DiagonalEnsemble:
    def __init__(
        self, step: AffineStep, start: Array, block: Block, key: int, dtype: str, width: int = WORKING
    ) -> None:
        """`width` is that of a tile in the working precision."""
        self._layout = layout = PairLayout(block)
        self._streams = layout.streams(key)
        self._working = aligned_empty((layout.tiles, width), dtype)
        self._exact = aligned_empty((layout.tiles, _EXACT))
        # Copies have one type, so the kernel is compiled once.
        coefficients = np.array([step.change, step.offset, step.spread], np.float64)
        starts = np.array(start[:1] if start.strides[0] == 0 else start, np.float64, order="C")
        _load(self._working, self._exact, coefficients, starts, layout.skipped, layout.pairs)
        self._clock = 0
        self._period = BURN_IN_PERIOD

    def advance(self, steps: int) -> None:
        _advance(self._streams, self._working, self._exact, steps, self._clock % self._period, self._period)
        self._clock += steps

    def begin_observing(self) -> None:
        _restart_sums(self._working, self._exact, self._clock % self._period)
        self._clock = 0
        self._period = SAMPLING_PERIOD

    def positions(self) -> Array:
        return self._layout.from_tiles(row(self._exact, ANCHOR) + row(self._working, SHIFT))

    def moments(self, last: bool = True) -> tuple[Array, Array]:
        working, exact = (self._working, self._exact) if last else (self._working.copy(), self._exact.copy())
        layout = self._layout
        means, variances = np.empty((2, 2 * layout.pairs, layout.size))
        _read_moments(working, exact, self._clock % self._period, self._clock, means, variances)
        own = slice(layout.skipped, layout.skipped + layout.paths)
        return pool_paths(means[own], variances[own], layout.block.edges)
