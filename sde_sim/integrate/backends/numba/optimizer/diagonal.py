"""A rule on independent coordinates. A tile runs all its steps while it is in L1."""

from typing import Any

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.backends.numba.compiler import prefer_wide_vectors
from sde_sim.integrate.backends.numba.diagonal import (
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
    row,
)
from sde_sim.integrate.backends.numba.noise import WIDTH, draw_tile, scratch
from sde_sim.integrate.backends.protocol import AffineStep
from sde_sim.integrate.driver import Block
from sde_sim.optimizers.spec import CoefficientTable, OptimizerSpec

from .least_squares import GradientNoise
from .rules import specialised

RULE: Any = None  # see rules.py
# Further rows of a tile. CHANGE holds the curvature, and PUSH the gradient at the anchor.
_ROUNDED_ANCHOR, _SCALE, _DECAY, _STATE = range(WORKING, WORKING + 4 * WIDTH, WIDTH)


def _advance(
    streams: Array,
    tiles: Array,
    exact_tiles: Array,
    table: Array,
    steps: int,
    phase: int,
    period: int,
    to_size: float,
    limit: float,
) -> int:
    """`to_size` turns a step's noise into one minibatch's, for a rule that sees it."""
    prefer_wide_vectors()
    halves, normals = scratch()
    for tile in range(len(tiles)):
        stream = streams[tile]
        working = tiles[tile]
        exact = exact_tiles[tile]
        since_fold = phase
        for step in range(steps):
            if step == 0 or since_fold == 0:
                for i in range(WIDTH):
                    working[_ROUNDED_ANCHOR + i] = exact[ANCHOR + i]
            draw_tile(stream, halves, normals)
            numbers = RULE.numbers_at(table, step)
            sound = True
            for i in range(WIDTH):
                shift = working[SHIFT + i]
                spread = working[SPREAD + i]
                x = working[_ROUNDED_ANCHOR + i] + shift
                gradient = working[CHANGE + i] * shift + working[PUSH + i] + spread * normals[i]
                held = RULE.load(working, _STATE + i, WIDTH)
                move, held, overflow = RULE.step(
                    numbers, working[_SCALE + i], working[_DECAY + i], x, gradient, spread * to_size, held
                )
                RULE.store(working, _STATE + i, WIDTH, held)
                moved = shift + move
                working[SHIFT + i] = moved
                working[SUM + i] += moved
                working[SQUARES + i] += moved * moved
                sound &= abs(moved) + overflow < limit
            if not sound:
                steps = step
                break
            since_fold += 1
            if since_fold == period:
                fold(working, exact, period)
                since_fold = 0
    return steps


class DiagonalTraining(DiagonalEnsemble):
    def __init__(
        self,
        step: AffineStep,
        start: Array,
        block: Block,
        key: int,
        dtype: str,
        training: OptimizerSpec,
        noise: GradientNoise,
    ) -> None:
        rule = training.rule
        super().__init__(step, start, block, key, dtype, _STATE + len(rule.state) * WIDTH)
        self._kernel = specialised(_advance, rule)
        self._stepper = CoefficientTable(training, dtype)
        self._to_size = np.dtype(dtype).type(np.sqrt(noise.sde_length))
        for index, value in enumerate(rule.state.values()):
            row(self._working, _STATE + index * WIDTH)[:] = value
        # The lanes that fill up the last tile must not divide 0 by 0, so they get noise and a rate.
        padding = self._layout.to_tiles(np.ones(1)) == 0
        row(self._working, SPREAD)[padding] = 1
        if rule.grouped:
            scales, decays = map(self._layout.to_tiles, training.groups(block.coordinates))
            row(self._working, _SCALE)[:] = np.where(padding, scales[0, 0], scales)
            row(self._working, _DECAY)[:] = decays

    def advance(self, steps: int) -> None:
        self._stepper.advance(steps, self.take)

    def take(self, table: Array, steps: int) -> int:
        phase = self._clock % self._period
        self._clock += steps
        state = self._streams, self._working, self._exact
        return int(self._kernel(*state, table, steps, phase, self._period, self._to_size, self._stepper.runaway))
