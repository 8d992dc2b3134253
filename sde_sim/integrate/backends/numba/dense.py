"""Multiplying every path by one matrix.

On AVX-512, OpenBLAS skips its packing for a small product that transposes nothing, which is a quarter faster.
So a small matrix is stored transposed, and its paths are taken a few at a time.

Coupled coordinates: all of a block's paths share one matrix product a step.
"""

from typing import NamedTuple

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.backends.protocol import BURN_IN_PERIOD, SAMPLING_PERIOD, AffineStep
from sde_sim.integrate.driver import Block

from .compiler import inlined, kernel, prefer_wide_vectors
from .cross_moments import CrossSums, cross_sums, moments_so_far, observe
from .layout import PairLayout, aligned_zeros
from .noise import LANES, draw_flat, draw_tile, scratch

_SMALL_PRODUCT = 10**6  # multiplications; OpenBLAS's own limit
_SMALL_MATRIX = _SMALL_PRODUCT // 32  # entries


def laid_out(matrix: Array, dtype: str) -> Array:
    return np.require(matrix.T if matrix.size <= _SMALL_MATRIX else matrix, dtype, ["C", "W"])


@kernel
def multiply(matrix: Array, rows: Array, out: Array) -> None:
    """`matrix` is `laid_out`."""
    if matrix.size > _SMALL_MATRIX:
        np.dot(rows, matrix.T, out)
        return
    together = _SMALL_PRODUCT // matrix.size // 32 * 32
    for first in range(0, len(rows), together):
        np.dot(rows[first : first + together], matrix, out[first : first + together])


class DenseState(NamedTuple):
    """A point is the anchor plus its row of `shifts`. Only the first three are always float64."""

    exact_change: Array
    offset: Array
    anchor: Array
    change: Array
    mixing: Array  # of the noise; empty if each coordinate has its own,
    scale: Array  # which is then of this size
    shifts: Array
    pushes: Array  # the drift at the anchor
    pulls: Array  # scratch, as are the next two
    draws: Array
    kicks: Array


@inlined
def fold(exact_change: Array, offset: Array, anchor: Array, shifts: Array, pushes: Array) -> None:
    """Move the anchor to the first path, and work out the drift there in float64."""
    first = shifts[0].copy()
    for j in range(anchor.size):
        anchor[j] += first[j]
    push = np.dot(exact_change, anchor)
    for row in range(len(shifts)):
        for j in range(anchor.size):
            shifts[row, j] -= first[j]
    for row in range(len(pushes)):
        for j in range(anchor.size):
            pushes[row, j] = push[j] + offset[j]


@inlined
def _move_with_own_noise(
    streams: Array, halves: Array, normals: Array, shifts: Array, pulls: Array, push: Array, scale: Array
) -> None:
    """Each coordinate has noise of its own, so it is drawn and used while in L1."""
    prefer_wide_vectors()
    half = push.size
    for tile in range(len(streams)):
        draw_tile(streams[tile], halves, normals)
        begin = np.uint64(tile * LANES)
        lanes = np.uint64(min(LANES, half - tile * LANES))
        for parity in range(2):
            place = np.uint64(parity * half) + begin
            source = np.uint64(parity * LANES)
            for i in range(lanes):
                shifts[place + i] += pulls[place + i] + (scale[begin + i] * normals[source + i] + push[begin + i])


@kernel
def _advance(
    streams: Array, state: DenseState, sums: CrossSums, steps: int, clock: int, period: int, thinning: int
) -> None:
    exact_change, offset, anchor, change, mixing, scale, shifts, pushes, pulls, draws, kicks = state
    prefer_wide_vectors()
    halves, normals = scratch()
    flat_shifts = shifts.ravel()
    flat_pulls = pulls.ravel()
    flat_kicks = kicks.ravel()
    push = pushes.ravel()
    for now in range(clock, clock + steps):
        if now % period == 0:
            fold(exact_change, offset, anchor, shifts, pushes)
        multiply(change, shifts, pulls)
        if mixing.size == 0:
            _move_with_own_noise(streams, halves, normals, flat_shifts, flat_pulls, push, scale)
        else:
            draw_flat(streams, halves, normals, draws.reshape(2, -1))
            multiply(mixing, draws, kicks)
            for parity in range(2):
                place = np.uint64(parity * push.size)
                for i in range(np.uint64(push.size)):
                    flat_shifts[place + i] += flat_pulls[place + i] + (flat_kicks[place + i] + push[i])
        if thinning > 0 and (now + 1) % thinning == 0:
            observe(sums, anchor, shifts)


class DenseEnsemble:
    def __init__(self, step: AffineStep, start: Array, block: Block, key: int, dtype: str) -> None:
        self._layout = layout = PairLayout(block)
        mixed = step.spread.ndim == 2
        sources = step.spread.shape[-1]
        rows = 2 * layout.pairs
        self._streams = layout.streams(key, sources)
        self._state = DenseState(
            exact_change=np.require(step.change, np.float64, ["C", "W"]),
            offset=np.require(step.offset, np.float64, ["C", "W"]),
            anchor=start[0].copy(),
            change=laid_out(step.change, dtype),
            mixing=laid_out(step.spread if mixed else np.empty((0, 0)), dtype),
            scale=np.tile(np.empty(0) if mixed else step.spread, layout.pairs).astype(dtype),
            shifts=aligned_zeros((rows, layout.size), dtype),
            pushes=aligned_zeros((layout.pairs, layout.size), dtype),
            pulls=aligned_zeros((rows, layout.size), dtype),
            draws=aligned_zeros((rows * mixed, sources), dtype),
            kicks=aligned_zeros((rows * mixed, layout.size), dtype),
        )
        self._state.shifts[:] = layout.to_rows(start - start[0])
        self._sums = cross_sums(layout, layout.size)
        self._sampling_stride = step.thinning
        self._clock = 0
        self._period = BURN_IN_PERIOD
        self._thinning = 0

    def advance(self, steps: int) -> None:
        _advance(self._streams, self._state, self._sums, steps, self._clock, self._period, self._thinning)
        self._clock += steps

    def begin_observing(self) -> None:
        self._sums.origin[: self._layout.size] = self._state.anchor + self._state.shifts[0]
        self._clock = 0
        self._period = SAMPLING_PERIOD
        self._thinning = self._sampling_stride

    def positions(self) -> Array:
        return self._layout.from_rows(self._state.anchor + self._state.shifts)

    def moments(self, last: bool = True) -> tuple[Array, Array]:
        return moments_so_far(self._sums, last)
