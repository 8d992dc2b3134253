"""An optimizer on coupled coordinates. All of a block's paths share the matrix products of a step.

The kernel calls the rule's machine code, and a least-squares gradient, by address. So it is compiled once for all
rules and all ways to draw a minibatch.
"""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from numba import types

from sde_sim._support.checks import Array
from sde_sim.integrate.backends.numba.compiler import (
    address_of,
    call_at,
    call_machine_code,
    in_place_kernel,
    inlined,
    prefer_wide_vectors,
)
from sde_sim.integrate.backends.numba.cross_moments import CrossSums, empty_sums, observe
from sde_sim.integrate.backends.numba.dense import DenseEnsemble, DenseState, multiply, recentre, repeat_in_rows
from sde_sim.integrate.backends.numba.layout import aligned_zeros
from sde_sim.integrate.backends.numba.noise import draw_all_tiles
from sde_sim.integrate.backends.protocol import AffineStep
from sde_sim.integrate.driver import Block
from sde_sim.optimizers.schedule import AVERAGE_WEIGHT, CoefficientTable, OptimizerSpec
from sde_sim.tracing.program import Value

from . import full_matrix
from .least_squares import GradientNoise, Minibatches, gradient_kernel, prepare_minibatches
from .rules import ROW, Entry, RuleCode


class _Optimizer(NamedTuple):
    """What the rule's step needs. Each (paths, d) array repeats a vector, so that a small d still fills the vectors."""

    code: int  # the address of the rule's machine code
    addresses: Array
    groups: Array
    state: Array
    average: Array  # (paths, d), the running average less the anchor; it has no rows if there is none
    anchors: Array  # (paths, d)
    anchor_gradients: Array  # (paths, d)
    noise_sizes: Array  # (paths, d), the standard deviations of a minibatch's gradient


class _NoiseSums(NamedTuple):
    """What control variates observe: a path's point at its last observation, beside the sum of its noise since."""

    totals: Array  # (paths, d)
    point_and_noise: Array  # (paths, 2 d)
    zero_anchor: Array  # (2 d,)


def _move(entry: Entry) -> Mapping[str, Value]:
    return entry.moved(entry["shift"], entry["anchor"] + entry["shift"], entry["gradient"], entry["noise size"])[1]


class DenseOptimizerEnsemble(DenseEnsemble):
    """A block of an optimizer's paths with coupled coordinates. The state's `drift` holds their gradients."""

    def __init__(
        self,
        step: AffineStep,
        start: Array,
        block: Block,
        key: int,
        dtype: str,
        spec: OptimizerSpec,
        noise: GradientNoise,
        is_full_matrix: bool,
    ) -> None:
        super().__init__(step, start, block, key, dtype)
        rows, size = shape = self._state.shifts.shape
        groups = np.tile(spec.groups(block.coordinates), rows).astype(dtype)
        noise_sizes = aligned_zeros(shape, dtype)
        noise_sizes[:] = np.linalg.norm(step.noise_factor, axis=1) * np.sqrt(noise.sde_length)

        anchors = aligned_zeros(shape, dtype)
        rule_state = spec.rule.initial_state(rows * size, dtype)
        self._full_moments = full_matrix.initial_moments(rows, size) if is_full_matrix else None
        self._code = code = RuleCode(spec.rule, _move, dtype)
        self._coefficients = CoefficientTable(spec, partial(np.asarray, dtype=dtype) if is_full_matrix else code.table)
        arrays = {
            "shift": self._state.shifts,
            "anchor": anchors,
            "gradient": self._state.drift,
            "noise size": noise_sizes,
        }
        arrays |= dict(zip(["scale", "decay", *spec.rule.state_names], [*groups, *rule_state], strict=True))
        self._optimizer = _Optimizer(
            code=code.address,
            addresses=code.addresses(arrays),
            groups=groups,
            state=rule_state,
            average=self._state.shifts[: rows if spec.average else 0].copy(),
            anchors=anchors,
            anchor_gradients=aligned_zeros(shape, dtype),
            noise_sizes=noise_sizes,
        )

        self._minibatches = prepare_minibatches(noise, self._layout, key)
        self._gradient_address = 0
        if self._minibatches is not None:
            self._gradient_address = address_of(
                gradient_kernel(noise), self._minibatches, self._state.drift, noise_sizes
            )

        self._noise_sums = None
        if noise.summed:
            self._noise_sums = _NoiseSums(aligned_zeros(shape, dtype), np.zeros((rows, 2 * size)), np.zeros(2 * size))
            self._sums = empty_sums(self._layout, 2 * size)

    def advance(self, steps: int) -> None:
        self._coefficients.advance(steps, self.take_steps)

    def positions(self) -> Array:
        average = self._optimizer.average
        return self._layout.from_rows(self._state.anchor + average) if len(average) else super().positions()

    def begin_observing(self) -> None:
        super().begin_observing()
        if self._noise_sums is not None:
            self._noise_sums.point_and_noise[:, : self._layout.size] = self._state.anchor + self._state.shifts
            self._noise_sums.totals[:] = 0

    def take_steps(self, table: Array, steps: int) -> int:
        """Take steps with these coefficients, and return how many of them kept every path finite."""
        timing = steps, self._clock, self._period, self._thinning
        self._clock += steps
        finite_steps = _advance(
            self._streams,
            self._state,
            self._optimizer,
            self._full_moments,
            self._minibatches,
            self._gradient_address,
            self._sums,
            self._noise_sums,
            table,
            timing,
        )
        return int(finite_steps)


@in_place_kernel
def _advance(
    streams: Array,
    state: DenseState,
    optimizer: _Optimizer,
    full_moments: full_matrix.Moments | None,
    minibatches: Minibatches | None,
    gradient_address: int,
    sums: CrossSums,
    noise_sums: _NoiseSums | None,
    table: Array,
    timing: tuple[int, int, int, int],
) -> int:
    """Return how many steps kept every path finite. Numba compiles only the branches that a None leaves open."""
    prefer_wide_vectors()
    steps, clock, period, thinning = timing
    entries = state.shifts.size
    anchors = optimizer.anchors.reshape(entries)
    anchor_gradients = optimizer.anchor_gradients.reshape(entries)
    shifts = state.shifts.reshape(entries)
    gradients = state.drift.reshape(entries)
    average = optimizer.average.reshape(optimizer.average.size)
    reported = optimizer.average if average.size else state.shifts
    for step in range(steps):
        if (clock + step) % period == 0:
            for i in range(average.size):
                average[i] -= shifts[i % len(state.anchor)]  # by which the anchor is about to move
            recentre(
                state.exact_change,
                state.offset,
                state.anchor,
                state.exact_forcing,
                state.shifts,
                optimizer.anchor_gradients,
            )
            repeat_in_rows(state.anchor, optimizer.anchors)

        if minibatches is None:
            multiply(state.change, state.shifts, state.drift)
            draw_all_tiles(streams, state.halves, state.normals, state.draws.reshape(2, state.draws.size // 2))
            multiply(state.noise_matrix, state.draws, state.noise_increments)
            noise = state.noise_increments.reshape(entries)
            for i in range(entries):
                gradients[i] = gradients[i] + anchor_gradients[i] + noise[i]
        else:
            _write_points(state.anchor, state.shifts, minibatches.points)
            call_at(gradient_address, (minibatches, state.drift, optimizer.noise_sizes), types.none)

        row = table[min(step, len(table) - 1)]
        if full_moments is None:
            optimizer.addresses[ROW] = row.ctypes.data
            if call_machine_code(optimizer.code, optimizer.addresses.ctypes.data, entries):
                return step
        if full_moments is not None and not full_matrix.move_all(
            row, optimizer.groups, anchors, shifts, gradients, full_moments
        ):
            return step
        for i in range(average.size):
            average[i] += row[AVERAGE_WEIGHT] * (shifts[i] - average[i])

        observing = thinning > 0 and (clock + step + 1) % thinning == 0
        if noise_sums is not None:
            _add_noise(noise_sums.totals, state.noise_increments)
            if observing:
                _observe_with_noise(sums, noise_sums, state.anchor, state.shifts)
        elif observing:
            observe(sums, state.anchor, reported)
    return steps


@inlined
def _write_points(anchor: Array, shifts: Array, points: Array) -> None:
    for row in range(len(shifts)):
        for j in range(len(anchor)):
            points[row, j] = anchor[j] + shifts[row, j]


@inlined
def _add_noise(totals: Array, noise_increments: Array) -> None:
    flat_totals = totals.reshape(totals.size)
    flat_increments = noise_increments.reshape(totals.size)
    for i in range(totals.size):
        flat_totals[i] += flat_increments[i]


@inlined
def _observe_with_noise(sums: CrossSums, noise_sums: _NoiseSums, anchor: Array, shifts: Array) -> None:
    """Observe the last points beside the noise since, and start again from the present points."""
    totals, point_and_noise, zero_anchor = noise_sums
    size = len(anchor)
    for row in range(len(totals)):
        for j in range(size):
            point_and_noise[row, size + j] = totals[row, j]
            totals[row, j] = 0
    observe(sums, zero_anchor, point_and_noise)
    _write_points(anchor, shifts, point_and_noise)
