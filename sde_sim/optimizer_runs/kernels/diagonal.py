"""An optimizer on independent coordinates. A tile takes all its steps while it is in the first cache.

The tiles are those of the linear kernel, with further fields. CHANGE holds the curvature, and FORCING the gradient at
the anchor.
"""

from collections.abc import Mapping
from functools import cache

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.backends.numba.compiler import call_machine_code, in_place_kernel, prefer_wide_vectors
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
from sde_sim.integrate.backends.numba.noise import BURST, WIDTH, draw_burst, draw_tile
from sde_sim.integrate.backends.protocol import AffineStep
from sde_sim.integrate.driver import Block
from sde_sim.optimizers.schedule import CoefficientTable, OptimizerSpec
from sde_sim.tracing.program import Value

from .least_squares import GradientNoise
from .rules import ROW, Body, Entry, RuleCode

_ROUNDED_ANCHOR = WORKING_SIZE  # the anchor in the working precision; the other new fields follow it
_FIELDS = {"curvature": CHANGE, "spread": SPREAD, "forcing": FORCING, "shift": SHIFT, "total": SUM, "squares": SQUARES}
_FIELDS |= {"anchor": _ROUNDED_ANCHOR}


@cache
def _body(is_averaged: bool) -> Body:
    def step(entry: Entry) -> Mapping[str, Value]:
        shift = entry["shift"]
        gradient = entry["curvature"] * shift + (entry["forcing"] + entry["spread"] * entry["normal"])
        change, outputs = entry.moved(shift, entry["anchor"] + shift, gradient, entry["noise size"])
        reported = outputs["shift"]
        if is_averaged:  # The lag is the average less x, so it is as small as a shift.
            outputs["lag"] = (1 - entry.average_weight) * (entry["lag"] - change)
            reported = reported + outputs["lag"]
        return outputs | {"total": entry["total"] + reported, "squares": entry["squares"] + reported * reported}

    return step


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
        self._code = code = RuleCode(spec.rule, _body(spec.average is not None), dtype)
        further = [name for name in code.arrays if name not in (*_FIELDS, "normal")]
        offsets = _FIELDS | {name: _ROUNDED_ANCHOR + index * WIDTH for index, name in enumerate(further, 1)}
        super().__init__(step, start, block, key, dtype, max(offsets.values()) + WIDTH)
        self._fields = fields = {name: field(self._working, offset) for name, offset in offsets.items()}
        self._addresses = code.addresses(fields | {"normal": self._scratch[1]})  # those of the first tile
        # The draws' place among the addresses. If the rule ignores its gradient, the row's address overwrites theirs.
        self._draws = ROW + 1 + code.arrays.index("normal") if "normal" in code.arrays else ROW
        self._coefficients = CoefficientTable(spec, code.table)
        # The lanes that fill up the last tile must not divide 0 by 0, so they get noise and a rate.
        used = self._layout.pairs * self._layout.size % (WIDTH // 2) or WIDTH // 2
        fields["spread"][-1].reshape(2, -1)[:, used:] = 1
        starts: dict[str, Value] = dict(zip(spec.rule.state_names, spec.rule.state.values(), strict=True))
        if spec.rule.grouped:
            starts["scale"], starts["decay"] = map(self._layout.to_tiles, spec.groups(block.coordinates))
            starts["scale"][-1].reshape(2, -1)[:, used:] = starts["scale"][0, 0]
        if spec.rule.sees_noise:  # that of one minibatch, where a step stands for many
            starts["noise size"] = fields["spread"] * np.sqrt(noise.sde_length)
        for name in starts.keys() & fields.keys():
            fields[name][:] = starts[name]

    def advance(self, steps: int) -> None:
        self._coefficients.advance(steps, self.take_steps)

    def take_steps(self, table: Array, steps: int) -> int:
        """Take steps with these coefficients, and return how many of them kept every path finite."""
        timing = steps, self._clock % self._period, self._period
        self._clock += steps
        arrays = self._streams, self._working, self._exact, *self._scratch
        return int(_advance(*arrays, self._code.address, self._addresses.copy(), self._draws, table, *timing))

    def positions(self) -> Array:
        lag = self._layout.from_tiles(self._fields["lag"]) if "lag" in self._fields else 0.0
        return super().positions() + lag


@in_place_kernel
def _advance(
    streams: Array,
    tiles: Array,
    exact_tiles: Array,
    halves: Array,
    normals: Array,
    code: int,
    addresses: Array,
    draws: int,
    table: Array,
    steps: int,
    phase: int,
    period: int,
) -> int:
    """Return how many steps kept every path finite. The addresses move on from tile to tile."""
    prefer_wide_vectors()
    for tile in range(len(tiles)):
        stream = streams[tile]
        working = tiles[tile]
        exact = exact_tiles[tile]
        since_recentring = phase
        in_bursts = steps - steps % BURST
        for step in range(steps):
            if step == 0 or since_recentring == 0:
                for i in range(WIDTH):
                    working[_ROUNDED_ANCHOR + i] = exact[ANCHOR + i]
            in_burst = step % BURST if step < in_bursts else 0
            if step >= in_bursts:
                draw_tile(stream, halves, normals)
            elif in_burst == 0:
                draw_burst(stream, halves, normals)
            addresses[draws] = normals.ctypes.data + in_burst * WIDTH * normals.itemsize
            addresses[ROW] = table[min(step, len(table) - 1)].ctypes.data
            if call_machine_code(code, addresses.ctypes.data, WIDTH):
                steps = step  # The other tiles go no further either.
                break
            since_recentring += 1
            if since_recentring == period:
                recentre(working, exact, period)
                since_recentring = 0
        for i in range(ROW + 1, len(addresses)):
            addresses[i] += tiles.strides[0]
    return steps
