"""An optimizer on coupled coordinates: all of a block's paths share the matrix products of a step."""

from typing import Any

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.simulation.backends.numba.compiler import inlined, kernel
from sde_sim.simulation.backends.numba.cross_moments import observe
from sde_sim.simulation.backends.numba.dense import DenseEnsemble, fold
from sde_sim.simulation.backends.numba.layout import aligned_zeros
from sde_sim.simulation.backends.numba.noise import WIDTH, draw_flat
from sde_sim.simulation.backends.protocol import Block, Step
from sde_sim.simulation.backends.training_protocol import Training

from .full_matrix import precondition
from .least_squares import data_for, diffusion_gradients, minibatch_gradients
from .stepping import Stepper, coefficients_at, decayed_gradient, denominator, displacement, first_moment, second_moment


@inlined
def _repeat(vector: Any, rows: Any) -> None:
    for row in range(len(rows)):
        for j in range(vector.size):
            rows[row, j] = vector[j]


@kernel
def _advance(
    streams: Any, state: Any, own: Any, sums: Any, data: Any, matrices: Any, table: Any, timing: Any, limit: Any
) -> int:
    """Numba compiles only the branches that `data` and `matrices`, which may be None, leave open."""
    hessian, offset, anchor, change, mixing, _, shifts, pushes, gradients, draws, kicks = state
    (anchors, anchor_gradients, m, v, sizes, directions), (steps, clock, period, stride, is_sde) = own, timing
    halves, normals = np.empty(WIDTH, np.uint32), np.empty(WIDTH, shifts.dtype)
    # Flat views, so that a small d still fills the vector lanes.
    base, push, shift, g = anchors.ravel(), anchor_gradients.ravel(), shifts.ravel(), gradients.ravel()
    kick, ms, vs, size, direction = kicks.ravel(), m.ravel(), v.ravel(), sizes.ravel(), directions.ravel()
    for step in range(steps):
        if (clock + step) % period == 0:
            fold(hessian, offset, anchor, shifts, pushes)
            _repeat(anchor, anchors)
            _repeat(pushes[0], anchor_gradients)
        c, sound = coefficients_at(table, step), True
        if data is None:
            np.dot(shifts, change.T, gradients)
            draw_flat(streams, halves, normals, draws.reshape(2, -1))
            np.dot(draws, mixing.T, kicks)
        else:
            for row in range(len(shifts)):
                for j in range(anchor.size):
                    data.points[row, j] = anchor[j] + shifts[row, j]
            if is_sde:
                diffusion_gradients(data, gradients, sizes)
            else:
                minibatch_gradients(data, gradients)
        for i in range(shift.size):
            raw = g[i] + push[i] + kick[i] if data is None else g[i]
            g[i] = decayed_gradient(c, base[i] + shift[i], raw)
            ms[i] = first_moment(c, ms[i], g[i])
        if matrices is None:
            source = size if is_sde else g
            for i in range(shift.size):
                vs[i] = second_moment(c, vs[i], source[i], source[i])
                direction[i] = ms[i] / denominator(c, vs[i]) + (vs[i] - vs[i])  # NaN if v has overflowed
        else:
            precondition(c, matrices, gradients, m, directions)
        for i in range(shift.size):
            shift[i] += displacement(c, base[i] + shift[i], direction[i])
            sound &= abs(shift[i]) < limit
        if not sound:
            return step
        if stride > 0 and (clock + step + 1) % stride == 0:
            observe(sums, anchor, shifts)
    return int(steps)


class DenseTraining(DenseEnsemble):
    def __init__(self, step: Step, start: Array, block: Block, key: int, dtype: str, training: Training) -> None:
        super().__init__(step, start, block, key, dtype)
        self._stepper, self._is_sde = Stepper(training, dtype), training.sde_length is not None
        self._own = tuple(aligned_zeros(self._shifts.shape, dtype) for _ in range(6))
        self._own[4][:] = np.linalg.norm(step.spread, axis=1) * np.sqrt(training.sde_length or 0.0)
        self._data, self._matrices = data_for(training, self._layout, key), None
        if training.full_matrix:
            size = self._layout.size
            self._matrices = np.tile(np.stack([np.zeros((size, size)), np.eye(size)]), (len(self._shifts), 1, 1, 1))

    def advance(self, steps: int) -> None:
        self._stepper.advance(steps, self._take)

    def _take(self, table: Array, steps: int) -> int:
        timing, self._clock = (steps, self._clock, self._period, self._stride, self._is_sde), self._clock + steps
        state = self._streams, self._state, self._own, self._sums, self._data, self._matrices
        return int(_advance(*state, table, timing, self._stepper.runaway))
