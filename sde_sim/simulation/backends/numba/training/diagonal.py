"""An optimizer on independent coordinates. A tile runs all its steps while it is in L1."""

from typing import Any

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.simulation.backends.numba.compiler import kernel
from sde_sim.simulation.backends.numba.diagonal import (
    ANCHOR,
    CHANGE,
    PUSH,
    SHIFT,
    SPREAD,
    SQUARES,
    SUM,
    WORKING,
    DiagonalEnsemble,
    fold,
)
from sde_sim.simulation.backends.numba.noise import WIDTH, draw_tile
from sde_sim.simulation.backends.protocol import Block, Step
from sde_sim.simulation.backends.training_protocol import Training

from .stepping import Stepper, coefficients_at, decayed_gradient, denominator, displacement, first_moment, second_moment

# Further rows of a tile. CHANGE holds the curvature, and PUSH the gradient at the anchor.
_M, _V, _ROUNDED_ANCHOR, _END = range(WORKING, WORKING + 4 * WIDTH, WIDTH)


@kernel
def _advance(
    streams: Any, tiles: Any, exact_tiles: Any, table: Any, steps: int, phase: int, period: int, to_sd: Any, limit: Any
) -> int:
    """`to_sd` is zero for an optimizer. For the SDE it turns a step's noise into one minibatch's."""
    halves, normals = np.empty(WIDTH, np.uint32), np.empty(WIDTH, tiles.dtype)
    for tile in range(len(tiles)):
        stream, working, exact, since_fold = streams[tile], tiles[tile], exact_tiles[tile], phase
        for step in range(steps):
            if step == 0 or since_fold == 0:
                for i in range(WIDTH):
                    working[_ROUNDED_ANCHOR + i] = exact[ANCHOR + i]
            draw_tile(stream, halves, normals)
            c, sound = coefficients_at(table, step), True
            for i in range(WIDTH):
                shift, spread = working[SHIFT + i], working[SPREAD + i]
                x = working[_ROUNDED_ANCHOR + i] + shift
                gradient = decayed_gradient(c, x, working[CHANGE + i] * shift + working[PUSH + i]) + spread * normals[i]
                size = spread * to_sd if to_sd else gradient
                m = working[_M + i] = first_moment(c, working[_M + i], gradient)
                v = working[_V + i] = second_moment(c, working[_V + i], size, size)
                shift += displacement(c, x, m / denominator(c, v))
                working[SHIFT + i] = shift
                working[SUM + i] += shift
                working[SQUARES + i] += shift * shift
                sound &= abs(shift) + (v - v) < limit  # v - v is NaN if v has overflowed
            if not sound:
                steps = step
                break
            since_fold += 1
            if since_fold == period:
                fold(working, exact, period)
                since_fold = 0
    return steps


class DiagonalTraining(DiagonalEnsemble):
    _width = _END

    def __init__(self, step: Step, start: Array, block: Block, key: int, dtype: str, training: Training) -> None:
        super().__init__(step, start, block, key, dtype)
        self._stepper = Stepper(training, dtype)
        self._to_sd = np.dtype(dtype).type(np.sqrt(training.sde_length or 0.0))
        # With eps = 0 the padding would divide 0 by 0.
        padding = self._layout.to_tiles(np.ones(1)) == 0
        self._working[:, SPREAD : SPREAD + WIDTH][padding] = 1

    def advance(self, steps: int) -> None:
        self._stepper.advance(steps, self._take)

    def _take(self, table: Array, steps: int) -> int:
        phase, self._clock = self._clock % self._period, self._clock + steps
        state = self._streams, self._working, self._exact
        return int(_advance(*state, table, steps, phase, self._period, self._to_sd, self._stepper.runaway))
