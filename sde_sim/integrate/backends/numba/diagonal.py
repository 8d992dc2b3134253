"""A linear SDE on independent coordinates, at a cost of O(d) a step. A tile takes all its steps while it is in L1.

A tile's state is two flat arrays, `working` in the working precision and `exact` in float64. Each is a series of
*fields* of WIDTH entries, at fixed offsets, which lets LLVM prove that the fields do not overlap. The *phase* is the
number of steps since the last recentring.
"""

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.backends.protocol import BURN_IN_PERIOD, SAMPLING_PERIOD, AffineStep
from sde_sim.integrate.driver import Block, FusedEnsemble
from sde_sim.integrate.moments import pool_paths

from .compiler import Kernel, in_place_kernel, inlined, prefer_wide_vectors
from .layout import PairLayout, aligned_empty
from .noise import BURST, LANES, WIDTH, draw_burst, draw_tile, locate_lane, scratch

# The fields of `working`. SUM and SQUARES add up the shift and its square since the last recentring.
CHANGE, SPREAD, FORCING, SHIFT, SUM, SQUARES, WORKING_SIZE = range(0, 7 * WIDTH, WIDTH)
# The fields of `exact`. The totals add up the distance from the origin, where observing began, and its square.
_EXACT_CHANGE, _OFFSET, ANCHOR, _ORIGIN, _TOTAL, _TOTAL_SQUARES, _EXACT_SIZE = range(0, 7 * WIDTH, WIDTH)


class DiagonalEnsemble(FusedEnsemble):
    """A block of paths of a linear SDE with independent coordinates. A subclass may ask for more working fields."""

    def __init__(
        self, step: AffineStep, start: Array, block: Block, key: int, dtype: str, working_size: int = WORKING_SIZE
    ) -> None:
        self._layout = layout = PairLayout(block)
        self._streams = layout.streams(key)
        self._scratch = scratch()
        self._working = aligned_empty((layout.tiles, working_size), dtype)
        self._exact = aligned_empty((layout.tiles, _EXACT_SIZE))
        # Copies have one type, so the kernel is compiled once.
        coefficients = np.array([step.change, step.offset, step.noise_factor], np.float64)
        starts = np.array(start[:1] if start.strides[0] == 0 else start, np.float64, order="C")
        _load(self._working, self._exact, coefficients, starts, layout.skipped, layout.pairs)
        self._clock = 0
        self._period = BURN_IN_PERIOD

    def advance(self, steps: int) -> None:
        phase = self._clock % self._period
        _advance(self._streams, self._working, self._exact, *self._scratch, steps, phase, self._period)
        self._clock += steps

    def begin_observing(self) -> None:
        _restart_sums(self._working, self._exact, self._clock % self._period)
        self._clock = 0
        self._period = SAMPLING_PERIOD

    def positions(self) -> Array:
        return self._layout.from_tiles(field(self._exact, ANCHOR) + field(self._working, SHIFT))

    def moments(self, last: bool = True) -> tuple[Array, Array]:
        working, exact = (self._working, self._exact) if last else (self._working.copy(), self._exact.copy())
        layout = self._layout
        means, variances = np.empty((2, 2 * layout.pairs, layout.size))
        _read_moments(working, exact, self._clock % self._period, self._clock, means, variances)
        block_paths = slice(layout.skipped, layout.skipped + layout.paths)
        return pool_paths(means[block_paths], variances[block_paths], layout.block.edges)


@inlined
def recentre(working: Array, exact: Array, steps: int) -> None:
    """Add the shift to the anchor, and the sums of the last `steps` steps to the totals."""
    prefer_wide_vectors()
    for i in range(WIDTH):
        distance = exact[ANCHOR + i] - exact[_ORIGIN + i]
        shift_sum = np.float64(working[SUM + i])
        exact[_TOTAL + i] += steps * distance + shift_sum
        exact[_TOTAL_SQUARES + i] += distance * (steps * distance + 2 * shift_sum) + working[SQUARES + i]
        exact[ANCHOR + i] += working[SHIFT + i]
        working[FORCING + i] = exact[_EXACT_CHANGE + i] * exact[ANCHOR + i] + exact[_OFFSET + i]
        working[SHIFT + i] = working[SUM + i] = working[SQUARES + i] = 0


def _stepping(steps: int) -> Kernel:
    """Return a helper that takes a fixed number of steps on a tile, with the draws for as many."""

    def take(working: Array, normals: Array) -> None:
        prefer_wide_vectors()
        for i in range(WIDTH):
            shift = working[SHIFT + i]
            total = working[SUM + i]
            squares = working[SQUARES + i]
            for step in range(steps):
                noise_increment = working[SPREAD + i] * normals[step * WIDTH + i]
                shift += working[CHANGE + i] * shift + (noise_increment + working[FORCING + i])
                total += shift
                squares += shift * shift
            working[SHIFT + i] = shift
            working[SUM + i] = total
            working[SQUARES + i] = squares

    return inlined(take)


_take_step = _stepping(1)
_take_burst = _stepping(BURST)


@in_place_kernel
def _advance(
    streams: Array, tiles: Array, exact_tiles: Array, halves: Array, normals: Array, steps: int, phase: int, period: int
) -> None:
    for tile in range(len(tiles)):
        stream = streams[tile]
        working = tiles[tile]
        exact = exact_tiles[tile]
        since_recentring = phase
        steps_left = steps
        while steps_left:
            taken = BURST if min(steps_left, period - since_recentring) >= BURST else 1
            if taken == BURST:
                draw_burst(stream, halves, normals)
                _take_burst(working, normals)
            else:
                draw_tile(stream, halves, normals)
                _take_step(working, normals)
            steps_left -= taken
            since_recentring += taken
            if since_recentring == period:
                recentre(working, exact, period)
                since_recentring = 0


# The three kernels below each pass over a block once. At large d a run is short, and NumPy's many passes would show.


@in_place_kernel
def _load(tiles: Array, exact_tiles: Array, coefficients: Array, starts: Array, skipped: int, pairs: int) -> None:
    """Fill the tiles. `coefficients` has the change, offset and spread. Paths beyond `starts` take its nearest row."""
    for tile in range(len(tiles)):
        working = tiles[tile]
        exact = exact_tiles[tile]
        for i in range(len(working)):
            working[i] = 0
        for i in range(len(exact)):
            exact[i] = 0
        lane = 0
        while lane < LANES:
            pair, first, count = locate_lane(tile, lane, starts.shape[1])
            if pair == pairs:
                break
            for parity in range(2):
                path = min(max(2 * pair + parity - skipped, 0), len(starts) - 1)
                # Loops over slices vectorise, since their indices cannot be negative.
                working_lanes = working[parity * LANES + lane :]
                exact_lanes = exact[parity * LANES + lane :]
                change = coefficients[0, first:]
                offset = coefficients[1, first:]
                spread = coefficients[2, first:]
                start = starts[path, first:]
                for i in range(count):
                    working_lanes[CHANGE + i] = exact_lanes[_EXACT_CHANGE + i] = change[i]
                    working_lanes[SPREAD + i] = spread[i]
                    exact_lanes[_OFFSET + i] = offset[i]
                    exact_lanes[ANCHOR + i] = start[i]
            lane += count
        recentre(working, exact, 0)


@in_place_kernel
def _restart_sums(tiles: Array, exact_tiles: Array, phase: int) -> None:
    for tile in range(len(tiles)):
        exact = exact_tiles[tile]
        recentre(tiles[tile], exact, phase)
        for i in range(WIDTH):
            exact[_ORIGIN + i] = exact[ANCHOR + i]
            exact[_TOTAL + i] = exact[_TOTAL_SQUARES + i] = 0


@in_place_kernel
def _read_moments(tiles: Array, exact_tiles: Array, phase: int, steps: int, means: Array, variances: Array) -> None:
    """Write each path's mean and variance over the `steps` observed, into a row for each path of whole pairs."""
    weight = 1 / steps
    for tile in range(len(tiles)):
        exact = exact_tiles[tile]
        recentre(tiles[tile], exact, phase)
        lane = 0
        while lane < LANES:
            pair, first, count = locate_lane(tile, lane, means.shape[1])
            if 2 * pair == len(means):
                break
            for parity in range(2):
                exact_lanes = exact[parity * LANES + lane :]
                mean = means[2 * pair + parity, first:]
                variance = variances[2 * pair + parity, first:]
                for i in range(count):
                    shift = exact_lanes[_TOTAL + i] * weight
                    mean[i] = exact_lanes[_ORIGIN + i] + shift
                    variance[i] = exact_lanes[_TOTAL_SQUARES + i] * weight - shift * shift
            lane += count


def field(tiles: Array, offset: int) -> Array:
    """Return a view of one field of every tile."""
    return tiles[:, offset : offset + WIDTH]
