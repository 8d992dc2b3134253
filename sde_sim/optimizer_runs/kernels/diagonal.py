"""An optimizer on independent coordinates. The rule is compiled into the loop, and a tile takes all its steps in L1.

The tiles are those of the linear kernel, with further fields. CHANGE holds the curvature, and FORCING the gradient at
the anchor.
"""

from typing import Any

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.backends.numba.compiler import prefer_wide_vectors
from sde_sim.integrate.backends.numba.diagonal import (
    ANCHOR,
    CHANGE,
    FORCING,
    SHIFT,
    SPREAD,
    SQUARES,
    SUM,
    WORKING_SIZE,
    DiagonalEnsemble,
    field,
    recentre,
)
from sde_sim.integrate.backends.numba.noise import WIDTH, draw_tile
from sde_sim.integrate.backends.protocol import AffineStep
from sde_sim.integrate.driver import Block
from sde_sim.optimizers.schedule import CoefficientTable, OptimizerSpec

from .least_squares import GradientNoise
from .rules import specialised

RULE: Any = None  # `specialised` replaces it
# The anchor in the working precision, lr_scale, weight_decay, and then a field for each number that the rule keeps.
_ROUNDED_ANCHOR, _SCALE, _DECAY, _STATE = range(WORKING_SIZE, WORKING_SIZE + 4 * WIDTH, WIDTH)


class DiagonalOptimizerEnsemble(DiagonalEnsemble):
    """A block of an optimizer's paths with independent coordinates."""

    def __init__(
        self,
        step: AffineStep,
        start: Array,
        block: Block,
        key: int,
        dtype: str,
        spec: OptimizerSpec,
        noise: GradientNoise,
    ) -> None:
        rule = spec.rule
        super().__init__(step, start, block, key, dtype, _STATE + len(rule.state) * WIDTH)
        self._kernel = specialised(_advance, rule)
        self._coefficients = CoefficientTable(spec, dtype)
        self._minibatch_factor = np.dtype(dtype).type(np.sqrt(noise.sde_length))
        for index, value in enumerate(rule.state.values()):
            field(self._working, _STATE + index * WIDTH)[:] = value
        # The lanes that fill up the last tile must not divide 0 by 0, so they get noise and a rate.
        padding = self._layout.to_tiles(np.ones(1)) == 0
        field(self._working, SPREAD)[padding] = 1
        if rule.grouped:
            scales, decays = map(self._layout.to_tiles, spec.groups(block.coordinates))
            field(self._working, _SCALE)[:] = np.where(padding, scales[0, 0], scales)
            field(self._working, _DECAY)[:] = decays

    def advance(self, steps: int) -> None:
        self._coefficients.advance(steps, self.take_steps)

    def take_steps(self, table: Array, steps: int) -> int:
        """Take steps with these coefficients, and return how many of them kept every path finite."""
        timing = steps, self._clock % self._period, self._period
        self._clock += steps
        arrays = self._streams, self._working, self._exact, *self._scratch
        return int(
            self._kernel(*arrays, table, *timing, self._minibatch_factor, self._coefficients.divergence_distance)
        )


def _advance(
    streams: Array,
    tiles: Array,
    exact_tiles: Array,
    halves: Array,
    normals: Array,
    table: Array,
    steps: int,
    phase: int,
    period: int,
    minibatch_factor: float,
    limit: float,
) -> int:
    """Return how many steps kept every path finite.

    `minibatch_factor` turns the size of a step's noise into that of one minibatch, for a rule that is given it.
    """
    prefer_wide_vectors()
    for tile in range(len(tiles)):
        stream = streams[tile]
        working = tiles[tile]
        exact = exact_tiles[tile]
        since_recentring = phase
        for step in range(steps):
            if step == 0 or since_recentring == 0:
                for i in range(WIDTH):
                    working[_ROUNDED_ANCHOR + i] = exact[ANCHOR + i]
            draw_tile(stream, halves, normals)
            coefficients = RULE.coefficients_at(table, step)
            finite = True
            for i in range(WIDTH):
                shift = working[SHIFT + i]
                spread = working[SPREAD + i]
                x = working[_ROUNDED_ANCHOR + i] + shift
                gradient = working[CHANGE + i] * shift + working[FORCING + i] + spread * normals[i]
                kept = RULE.load(working, _STATE + i, WIDTH)
                move, kept, overflow = RULE.step(
                    coefficients, working[_SCALE + i], working[_DECAY + i], x, gradient, spread * minibatch_factor, kept
                )
                RULE.store(working, _STATE + i, WIDTH, kept)
                new_shift = shift + move
                working[SHIFT + i] = new_shift
                working[SUM + i] += new_shift
                working[SQUARES + i] += new_shift * new_shift
                finite &= abs(new_shift) + overflow < limit
            if not finite:
                steps = step  # the other tiles go no further either
                break
            since_recentring += 1
            if since_recentring == period:
                recentre(working, exact, period)
                since_recentring = 0
    return steps
