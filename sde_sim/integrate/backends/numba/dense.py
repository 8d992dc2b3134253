"""A linear SDE on coupled coordinates. All of a block's paths share one anchor, and one matrix product a step.

Arrays have a row for each path, with the even paths before the odd ones.
"""

from typing import NamedTuple

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.backends.protocol import BURN_IN_PERIOD, SAMPLING_PERIOD, AffineStep
from sde_sim.integrate.driver import Block, FusedEnsemble

from .compiler import dot_into, in_place_kernel, inlined, prefer_wide_vectors
from .cross_moments import CrossSums, empty_sums, moments_so_far, observe
from .layout import PairLayout, aligned_zeros
from .noise import LANES, copy_tile, draw_tile, scratch

# On AVX-512, OpenBLAS skips its packing for a small product that transposes nothing, which is a quarter faster.
# So a small matrix is stored transposed, and its paths are taken a few at a time.
_SMALL_PRODUCT = 10**6  # multiplications; OpenBLAS's own limit
_SMALL_MATRIX = _SMALL_PRODUCT // 32  # entries


class DenseState(NamedTuple):
    """The coefficients and the paths of one block. The first four are float64, whatever the working precision."""

    exact_change: Array  # (d, d)
    offset: Array  # (d,)
    anchor: Array  # (d,)
    exact_forcing: Array  # (d,)
    change: Array  # stored for `multiply`, as is the next
    noise_matrix: Array  # empty if each coordinate has noise of its own
    noise_scales: Array  # (pairs · d,), the size of that noise; empty if there is a noise matrix
    shifts: Array  # (paths, d)
    forcing: Array  # (pairs, d), the same in every row, so that a loop can run across rows
    drift: Array  # (paths, d), change·shift; scratch, as are all that follow
    draws: Array  # (paths, columns of the noise matrix)
    noise_increments: Array  # (paths, d), noise_matrix·draws
    halves: Array
    normals: Array


class DenseEnsemble(FusedEnsemble):
    """A block of paths of a linear SDE with coupled coordinates."""

    def __init__(self, step: AffineStep, start: Array, block: Block, key: int, dtype: str) -> None:
        self._layout = layout = PairLayout(block)
        rows = 2 * layout.pairs
        noise_sources = step.noise_factor.shape[-1]
        if step.noise_factor.ndim == 2:
            noise_matrix, noise_scales, noise_rows = step.noise_factor, np.empty(0), rows
        else:
            noise_matrix, noise_scales, noise_rows = np.empty((0, 0)), step.noise_factor, 0
        halves, normals = scratch()
        self._streams = layout.streams(key, noise_sources)
        self._state = DenseState(
            exact_change=np.require(step.change, np.float64, ["C", "W"]),
            offset=np.require(step.offset, np.float64, ["C", "W"]),
            anchor=start[0].copy(),
            exact_forcing=np.empty(layout.size),
            change=_stored_for_multiply(step.change, dtype),
            noise_matrix=_stored_for_multiply(noise_matrix, dtype),
            noise_scales=np.tile(noise_scales, layout.pairs).astype(dtype),
            shifts=aligned_zeros((rows, layout.size), dtype),
            forcing=aligned_zeros((layout.pairs, layout.size), dtype),
            drift=aligned_zeros((rows, layout.size), dtype),
            draws=aligned_zeros((noise_rows, noise_sources), dtype),
            noise_increments=aligned_zeros((noise_rows, layout.size), dtype),
            halves=halves,
            normals=normals,
        )
        self._state.shifts[:] = layout.to_rows(start - start[0])
        self._sums = empty_sums(layout, layout.size)
        self._sampling_thinning = step.thinning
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
        self._thinning = self._sampling_thinning

    def positions(self) -> Array:
        return self._layout.from_rows(self._state.anchor + self._state.shifts)

    def moments(self, last: bool = True) -> tuple[Array, Array]:
        return moments_so_far(self._sums, last)


@in_place_kernel
def _advance(
    streams: Array, state: DenseState, sums: CrossSums, steps: int, clock: int, period: int, thinning: int
) -> None:
    """Take steps, recentring every `period` of them and observing every `thinning`, or never if that is zero."""
    prefer_wide_vectors()
    # With a row for each parity, a small d still fills the vectors.
    shifts = state.shifts.reshape(2, state.shifts.size // 2)
    drift = state.drift.reshape(2, state.drift.size // 2)
    draws = state.draws.reshape(2, state.draws.size // 2)
    noise_increments = state.noise_increments.reshape(2, state.noise_increments.size // 2)
    forcing = state.forcing.reshape(state.forcing.size)
    has_noise_matrix = state.noise_matrix.size > 0
    for step in range(clock, clock + steps):
        if step % period == 0:
            recentre(state.exact_change, state.offset, state.anchor, state.exact_forcing, state.shifts, state.forcing)
        multiply(state.change, state.shifts, state.drift)
        for tile in range(len(streams)):
            draw_tile(streams[tile], state.halves, state.normals)
            if has_noise_matrix:
                copy_tile(state.normals, tile, draws)
            else:  # the draws are used while they are in the L1 cache
                _move_tile(tile, shifts, drift, forcing, state.noise_scales, state.normals)
        if has_noise_matrix:
            multiply(state.noise_matrix, state.draws, state.noise_increments)
            for parity in range(len(shifts)):
                for i in range(len(forcing)):
                    shifts[parity, i] += drift[parity, i] + (noise_increments[parity, i] + forcing[i])
        if thinning > 0 and (step + 1) % thinning == 0:
            observe(sums, state.anchor, state.shifts)


@inlined
def _move_tile(tile: int, shifts: Array, drift: Array, forcing: Array, scales: Array, normals: Array) -> None:
    """Step the entries that one tile of draws serves. The indices are unsigned, so that the loop vectorises."""
    first = np.uint64(tile * LANES)
    lanes = np.uint64(min(LANES, len(forcing) - tile * LANES))
    for parity in range(len(shifts)):  # LLVM would compile the inner loop twice for range(2)
        for lane in range(lanes):
            i = first + lane
            draw = normals[np.uint64(parity * LANES) + lane]
            shifts[parity, i] += drift[parity, i] + (scales[i] * draw + forcing[i])


@inlined
def recentre(
    exact_change: Array, offset: Array, anchor: Array, exact_forcing: Array, shifts: Array, forcing: Array
) -> None:
    """Move the anchor to the first path, and work out the forcing there in float64."""
    size = len(anchor)
    for row in range(1, len(shifts)):
        for j in range(size):
            shifts[row, j] -= shifts[0, j]
    for j in range(size):
        anchor[j] += shifts[0, j]
        shifts[0, j] = 0
    dot_into(exact_change, anchor, exact_forcing)
    for j in range(size):
        exact_forcing[j] += offset[j]
    repeat_in_rows(exact_forcing, forcing)


@inlined
def repeat_in_rows(vector: Array, rows: Array) -> None:
    for row in range(len(rows)):
        for j in range(len(vector)):
            rows[row, j] = vector[j]


def _stored_for_multiply(matrix: Array, dtype: str) -> Array:
    return np.require(matrix.T if matrix.size <= _SMALL_MATRIX else matrix, dtype, ["C", "W"])


@inlined
def multiply(matrix: Array, rows: Array, out: Array) -> None:
    """Apply a matrix, as `_stored_for_multiply` returns it, to each of the rows."""
    if matrix.size > _SMALL_MATRIX:
        dot_into(rows, matrix.T, out)
        return
    rows_at_once = _SMALL_PRODUCT // matrix.size // 32 * 32
    for first in range(0, len(rows), rows_at_once):
        dot_into(rows[first : first + rows_at_once], matrix, out[first : first + rows_at_once])
