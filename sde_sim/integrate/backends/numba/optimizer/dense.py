"""What control variates observe: each path's point at its last observation, beside the noise that it has met since.

A rule on coupled coordinates: all of a block's paths share the matrix products of a step.
"""

from typing import Any, NamedTuple

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.backends.numba.compiler import inlined, kernel, prefer_wide_vectors
from sde_sim.integrate.backends.numba.cross_moments import CrossSums, cross_sums, observe
from sde_sim.integrate.backends.numba.dense import DenseEnsemble, DenseState, fold, multiply
from sde_sim.integrate.backends.numba.layout import aligned_zeros
from sde_sim.integrate.backends.numba.noise import WIDTH, draw_flat
from sde_sim.integrate.backends.protocol import AffineStep
from sde_sim.integrate.driver import Block
from sde_sim.optimizers.spec import CoefficientTable, OptimizerSpec

from . import full_matrix
from .least_squares import Data, GradientNoise, data_for, diffusion_gradients, minibatch_gradients, shuffled_gradients
from .rules import move_all, moving_with


class NoiseSums(NamedTuple):
    totals: Array  # (paths, d)
    joint: Array  # (paths, 2 d)


def noise_sums(rows: int, size: int, dtype: str) -> NoiseSums:
    return NoiseSums(aligned_zeros((rows, size), dtype), np.zeros((rows, 2 * size)))


@kernel
def add_noise(met: NoiseSums, kicks: Array) -> None:
    prefer_wide_vectors()
    totals = met.totals.ravel()
    flat = kicks.ravel()
    for i in range(totals.size):
        totals[i] += flat[i]


@kernel
def begin_stretch(met: NoiseSums, anchor: Array, shifts: Array) -> None:
    for row in range(len(met.totals)):
        for j in range(anchor.size):
            met.joint[row, j] = anchor[j] + shifts[row, j]
            met.totals[row, j] = 0


@kernel
def observe_stretch(sums: CrossSums, met: NoiseSums, anchor: Array, shifts: Array) -> None:
    for row in range(len(met.totals)):
        for j in range(anchor.size):
            met.joint[row, anchor.size + j] = met.totals[row, j]
    observe(sums, np.zeros(2 * anchor.size), met.joint)
    begin_stretch(met, anchor, shifts)


MOVE_ALL: Any = None  # see moves.py


class _Rows(NamedTuple):
    """Each has a row for each path, so that a small d still fills the vector lanes."""

    anchors: Array
    anchor_gradients: Array
    sizes: Array  # of a minibatch's noise
    halves: Array  # scratch for one tile of noise, as is the next
    normals: Array


@inlined
def _repeat(vector: Array, rows: Array) -> None:
    for row in range(len(rows)):
        for j in range(vector.size):
            rows[row, j] = vector[j]


@kernel
def _gradients(streams: Array, state: DenseState, own: _Rows, data: Data | None, refold: bool) -> None:
    """Into `state.pulls`. Numba compiles only the branch that `data` leaves open."""
    prefer_wide_vectors()
    shifts = state.shifts
    if refold:
        fold(state.exact_change, state.offset, state.anchor, shifts, state.pushes)
        _repeat(state.anchor, own.anchors)
        _repeat(state.pushes[0], own.anchor_gradients)
    if data is None:
        multiply(state.change, shifts, state.pulls)
        draw_flat(streams, own.halves, own.normals, state.draws.reshape(2, -1))
        multiply(state.mixing, state.draws, state.kicks)
        gradients = state.pulls.ravel()
        pushes = own.anchor_gradients.ravel()
        kicks = state.kicks.ravel()
        for i in range(gradients.size):
            gradients[i] = gradients[i] + pushes[i] + kicks[i]
    else:
        anchor = state.anchor
        points = data.points
        for row in range(len(shifts)):
            for j in range(anchor.size):
                points[row, j] = anchor[j] + shifts[row, j]
        if data.sde_length:
            diffusion_gradients(data, state.pulls, own.sizes)
        elif data.orders.size:
            shuffled_gradients(data, state.pulls)
        else:
            minibatch_gradients(data, state.pulls)


def _advance(
    streams: Array,
    state: DenseState,
    own: _Rows,
    sums: CrossSums,
    met: NoiseSums | None,
    data: Data | None,
    groups: Array,
    held: Any,
    table: Array,
    timing: tuple[int, int, int, int],
    limit: float,
) -> int:
    steps, clock, period, thinning = timing
    flat = own.anchors.ravel(), state.shifts.ravel(), state.pulls.ravel(), own.sizes.ravel()
    for step in range(steps):
        _gradients(streams, state, own, data, (clock + step) % period == 0)
        if not MOVE_ALL(table, step, groups, *flat, held, limit):
            return step
        observing = thinning > 0 and (clock + step + 1) % thinning == 0
        if met is not None:
            add_noise(met, state.kicks)
            if observing:
                observe_stretch(sums, met, state.anchor, state.shifts)
        elif observing:
            observe(sums, state.anchor, state.shifts)
    return steps


class DenseTraining(DenseEnsemble):
    def __init__(
        self,
        step: AffineStep,
        start: Array,
        block: Block,
        key: int,
        dtype: str,
        training: OptimizerSpec,
        noise: GradientNoise,
        matrix_form: bool,
    ) -> None:
        super().__init__(step, start, block, key, dtype)
        rows, size = shape = self._state.shifts.shape
        self._stepper = CoefficientTable(training, dtype)
        self._data = data_for(noise, self._layout, key)
        self._groups = np.tile(training.groups(block.coordinates), rows).astype(dtype)
        self._own = _Rows(
            anchors=aligned_zeros(shape, dtype),
            anchor_gradients=aligned_zeros(shape, dtype),
            sizes=aligned_zeros(shape, dtype),
            halves=aligned_zeros((WIDTH,), np.uint32),
            normals=aligned_zeros((WIDTH,), np.float32),
        )
        self._own.sizes[:] = np.linalg.norm(step.spread, axis=1) * np.sqrt(noise.sde_length)
        self._met = None
        if noise.summed:
            self._met = noise_sums(rows, size, dtype)
            self._sums = cross_sums(self._layout, 2 * size)
        self._held: Array | full_matrix.Moments
        if matrix_form:
            self._kernel = moving_with(_advance, full_matrix.move_all)
            self._held = full_matrix.fresh_moments(rows, size)
        else:
            self._kernel = moving_with(_advance, move_all(training.rule))
            self._held = training.rule.initial_state(rows * size, dtype).ravel()

    def advance(self, steps: int) -> None:
        self._stepper.advance(steps, self.take)

    def begin_observing(self) -> None:
        super().begin_observing()
        if self._met is not None:
            begin_stretch(self._met, self._state.anchor, self._state.shifts)

    def take(self, table: Array, steps: int) -> int:
        timing = steps, self._clock, self._period, self._thinning
        self._clock += steps
        state = self._streams, self._state, self._own, self._sums, self._met, self._data, self._groups, self._held
        return int(self._kernel(*state, table, timing, self._stepper.runaway))
