"""The Numba ensemble, which repeats a traced step in one compiled kernel.

The kernel draws the noise, calls the step's machine code through a pointer, and then deals with any event and with the
sums. So it is compiled once, whatever the SDE, the solver or the optimizer.

The paths are laid out in tiles of LANES, so that the innermost loops run across paths and vectorise. Each noise of each
path has a stream of random numbers of its own, so the paths do not depend on the threads.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.backends.protocol import Capacity, Launcher
from sde_sim.integrate.driver import Block
from sde_sim.integrate.events import Ball, Box, Exits, Stopping, bridge_survival
from sde_sim.integrate.moments import pool_paths
from sde_sim.integrate.solvers import Stepper
from sde_sim.integrate.traced_steps import DRAWS, TracedStep
from sde_sim.tracing.machine_code import Layout, MachineCode, compile_program
from sde_sim.tracing.program import Untraceable

from .compiler import announcing_compilation, inlined, kernel, prefer_wide_vectors
from .layout import aligned_zeros
from .noise import LANES, draw_burst, next_word, scratch, seed_streams

_LARGEST_BLOCK = 2**13  # paths × coordinates
_MOST_COUPLED = 128  # coordinates whose products each path sums for itself; for more, BLAS does better
_FAR = 8  # Where the product of the distances exceeds this many variances, the chance of a crossing is below e⁻¹⁶.
_bridge_survival = inlined(bridge_survival)


class _Tiles(NamedTuple):
    """The state of the paths. In each array the first axis counts the tiles, and the last the paths of a tile."""

    states: Array  # (tiles, units · states of a unit, LANES), in which x comes first in each unit
    streams: Array  # (tiles, streams, 4, LANES)
    draws: Array  # (tiles, streams, DRAWS, LANES)
    survival_weights: Array  # (tiles, LANES); a path with a weight below 1 stands still
    latest_step: Array  # (tiles, LANES); with an event, the last step that each path began
    boundary: Array  # (tiles, LANES); the one at which each path stopped


class _Step(NamedTuple):
    """What the kernel needs to call a `TracedStep`'s machine code, and to find its way in the rows."""

    shared: Array
    columns: Array
    outputs: Array  # (units · outputs of a unit, LANES)
    next_rows: Array  # for each row of the states, the row of the outputs that replaces it
    x_rows: Array  # for each coordinate, its row of the states
    diffusion_rows: Array  # (coordinates, columns): the rows of the outputs that hold the diffusion
    has_matrix: bool
    uniform_streams: Array
    draws: int
    units: int
    dt: float


class _Sums(NamedTuple):
    """Each path's sums of its deviations from its origin, and of their products for some pairs of coordinates."""

    origins: Array
    totals: Array
    products: Array
    pairs: Array  # (2, pairs)
    thinning: int
    first_step: int


@inlined
def _draw_uniform(streams: Array, draws: Array) -> None:
    for draw in range(DRAWS):
        for lane in range(LANES):
            draws[draw * LANES + lane] = (np.float32(next_word(streams, lane) >> np.uint64(41)) + 0.5) * 2.0**-23


@inlined
def _weigh_survival(boundary: int, work: Array, weights: Array, boundaries: Array) -> None:
    """Multiply in the chance of not having met one boundary. `work` has the distances' products and the variances."""
    for lane in range(LANES):
        if work[0, lane] <= _FAR * work[1, lane] and weights[lane] >= 1:
            weights[lane] *= _bridge_survival(work[0, lane], work[1, lane])
            boundaries[lane] = boundary


@inlined
def _meet_box(box: Box, step: _Step, states: Array, work: Array, weights: Array, boundaries: Array) -> None:
    prefer_wide_vectors()
    outputs = step.outputs
    for boundary in range(len(box.axes)):
        j = box.axes[boundary]
        old = step.x_rows[j]
        new = step.next_rows[old]
        level = box.levels[boundary]
        for lane in range(LANES):
            work[0, lane] = (states[old, lane] - level) * (outputs[new, lane] - level)
            work[1, lane] = 0
        for column in range(step.diffusion_rows.shape[1]):
            row = step.diffusion_rows[j, column]
            for lane in range(LANES):
                work[1, lane] += step.dt * outputs[row, lane] ** 2
        _weigh_survival(boundary, work, weights, boundaries)


@inlined
def _meet_ball(ball: Ball, step: _Step, states: Array, work: Array, weights: Array, boundaries: Array) -> None:
    """Take the noise along the radius through the middle of the step."""
    prefer_wide_vectors()
    outputs = step.outputs
    old_squares, new_squares, middle_squares, along_radius = 2, 3, 4, 5  # rows of `work`
    work[:] = 0
    for j in range(len(step.x_rows)):
        old = step.x_rows[j]
        new = step.next_rows[old]
        for lane in range(LANES):
            before = states[old, lane] - ball.centre[j]
            after = outputs[new, lane] - ball.centre[j]
            work[old_squares, lane] += before * before
            work[new_squares, lane] += after * after
            work[middle_squares, lane] += (before + after) ** 2
    for column in range(step.diffusion_rows.shape[1]):
        for j in range(len(step.x_rows)):
            old = step.x_rows[j]
            new = step.next_rows[old]
            row = step.diffusion_rows[j, column]
            for lane in range(LANES):
                radial = states[old, lane] + outputs[new, lane] - 2 * ball.centre[j]
                work[along_radius, lane] += radial * outputs[row, lane]
            if j == len(step.x_rows) - 1 or not step.has_matrix:  # One Brownian motion's part is complete.
                for lane in range(LANES):
                    work[1, lane] += work[along_radius, lane] ** 2
                    work[along_radius, lane] = 0
    for lane in range(LANES):
        work[1, lane] *= step.dt / (work[middle_squares, lane] + 1e-300)
        old_distance = ball.radius - math.sqrt(work[old_squares, lane])
        work[0, lane] = old_distance * (ball.radius - math.sqrt(work[new_squares, lane]))
    _weigh_survival(0, work, weights, boundaries)


@inlined
def _add_to_sums(sums: _Sums, tile: int, states: Array, x_rows: Array) -> None:
    prefer_wide_vectors()
    origins = sums.origins[tile]
    totals = sums.totals[tile]
    products = sums.products[tile]
    for j in range(len(x_rows)):
        row = x_rows[j]
        for lane in range(LANES):
            totals[j, lane] += states[row, lane] - origins[j, lane]
    for pair in range(len(products)):
        i = sums.pairs[0, pair]
        j = sums.pairs[1, pair]
        first = x_rows[i]
        second = x_rows[j]
        for lane in range(LANES):
            products[pair, lane] += (states[first, lane] - origins[i, lane]) * (states[second, lane] - origins[j, lane])


@kernel
def _advance(
    tiles: _Tiles,
    machine_code: Any,
    step: _Step,
    table: Array,
    box: Box | None,
    ball: Ball | None,
    sums: _Sums | None,
    first_step: int,
    steps: int,
) -> tuple[int, int]:
    """Take the steps, tile by tile. Return the tile and the step at which a path was not finite, or else (−1, −1).

    `table` has the shared inputs of each step, or one row for all. Numba leaves out the branches for what is None.
    """
    prefer_wide_vectors()
    halves = scratch()[0]
    work = np.empty((6, LANES))
    shared = step.shared
    outputs = step.outputs
    next_rows = step.next_rows
    for tile in range(len(tiles.states)):
        states = tiles.states[tile]
        draws = tiles.draws[tile]
        weights = tiles.survival_weights[tile]
        latest_step = tiles.latest_step[tile]
        boundaries = tiles.boundary[tile]
        for number in range(first_step, first_step + steps):
            draw = number * step.draws % DRAWS
            if draw == 0:
                for stream in range(len(draws)):
                    if step.uniform_streams[stream]:
                        _draw_uniform(tiles.streams[tile, stream].ravel(), draws[stream].ravel())
                    else:
                        draw_burst(tiles.streams[tile, stream].ravel(), halves, draws[stream].ravel())
            for column in range(table.shape[1]):
                shared[column] = table[min(number - first_step, len(table) - 1), column]
            machine_code(
                shared.ctypes.data,
                step.columns.ctypes.data,
                states.ctypes.data,
                draws.ctypes.data + np.uint64(draw * LANES * draws.itemsize),
                outputs.ctypes.data,
                step.units,
            )

            finite = True  # A path that has stopped may run away without harm.
            for row in range(len(states)):
                new = next_rows[row]
                for lane in range(LANES):
                    finite &= (abs(outputs[new, lane]) < 1e150) | (weights[lane] < 1)
            if not finite:
                return tile, number
            if box is not None or ball is not None:
                for lane in range(LANES):
                    latest_step[lane] = number if weights[lane] >= 1 else latest_step[lane]
            if box is not None:
                _meet_box(box, step, states, work, weights, boundaries)
            if ball is not None:
                _meet_ball(ball, step, states, work, weights, boundaries)
            for row in range(len(states)):
                new = next_rows[row]
                for lane in range(LANES):
                    states[row, lane] = outputs[new, lane] if weights[lane] >= 1 else states[row, lane]
            if sums is not None and (number + 1 - sums.first_step) % sums.thinning == 0:
                _add_to_sums(sums, tile, states, step.x_rows)
    return -1, -1


@dataclass(frozen=True, eq=False)
class _CompiledStepper:
    stepper: Stepper
    traced: TracedStep
    code: MachineCode
    layout: Layout

    def step_for(self, block: Block) -> _Step:
        """Return the step for a block's coordinates, with working arrays of its own."""
        traced = self.traced
        size = block.shape[1]
        units = size if traced.entrywise else 1
        width = size // units  # the coordinates in a unit
        states = self.layout.states
        outputs = len(traced.program.outputs)
        first_outputs = outputs * np.arange(units)[:, None]
        return _Step(
            shared=self.code.shared.copy(),
            columns=self.code.columns[block.coordinates].copy() if traced.entrywise else self.code.columns,
            outputs=aligned_zeros((units * outputs, LANES)),
            next_rows=(first_outputs + np.arange(states)).ravel(),
            x_rows=(states * np.arange(units)[:, None] + np.arange(width)).ravel(),
            diffusion_rows=(first_outputs + np.arange(states, outputs)).reshape(size, traced.diffusion_columns),
            has_matrix=traced.has_matrix,
            uniform_streams=np.tile(traced.uniform_streams, units),
            draws=traced.draws,
            units=units,
            dt=self.stepper.dt,
        )


class NumbaEnsemble:
    def __init__(
        self, compiled: _CompiledStepper, start: Array, block: Block, key: int, thinning: int, stopping: Stopping | None
    ) -> None:
        paths = block.shape[0]
        traced = compiled.traced
        self.exits = Exits(paths)
        self._compiled = compiled
        self._step = step = compiled.step_for(block)
        self._tables = traced.tables()
        event = stopping and stopping.event
        self._box = event if isinstance(event, Box) else None
        self._ball = event if isinstance(event, Ball) else None
        self._edges = block.edges
        self._thinning = thinning
        self._sums: _Sums | None = None
        self._steps_done = 0
        self._active = np.arange(paths)  # the index of each lane's path

        by_unit = start.reshape(paths, step.units, -1)
        states = np.concatenate([by_unit, *(np.full(by_unit.shape, value) for value in traced.initial_state)], axis=2)
        count = len(step.uniform_streams)
        first_stream = block.coordinates.start * len(traced.uniform_streams)
        streams = seed_streams(np.uint64(key), block.paths.start, paths, first_stream, count)
        rows = _Tiles(
            states=states.reshape(paths, -1),
            streams=_to_rows(streams.reshape(-1, 4, LANES), paths * count).reshape(paths, count, 4),
            draws=np.zeros((paths, count, DRAWS), np.float32),
            survival_weights=np.ones(paths) if stopping is None else stopping.survival_weights[block.paths],
            latest_step=np.zeros(paths),
            boundary=np.zeros(paths, np.int64),
        )
        self._load(rows)

    def _load(self, rows: _Tiles) -> None:
        """Lay out a state whose arrays have a row for each path. The lanes that pad the last tile stand still."""
        self._tiles = _Tiles(*map(_to_tiles, rows))
        self._tiles.survival_weights.ravel()[len(rows.states) :] = 0

    def advance(self, steps: int) -> None:
        if not self._active.size:
            return
        function = self._compiled.code.function
        for table, taken in self._tables(steps):
            tile, step = _advance(
                self._tiles, function, self._step, table, self._box, self._ball, self._sums, self._steps_done, taken
            )
            if tile >= 0:
                moving = self._tiles.survival_weights[tile] >= 1
                raise self._compiled.stepper.divergence(step + 1, self._tiles.states[tile, self._step.x_rows].T[moving])
            self._steps_done += taken
        self.exits.path_steps += steps * self._active.size

    def positions(self) -> Array:
        return _to_rows(self._tiles.states[:, self._step.x_rows], self._active.size)

    def begin_observing(self) -> None:
        x = np.ascontiguousarray(self._tiles.states[:, self._step.x_rows])
        size = x.shape[1]
        pairs = np.array(np.diag_indices(size) if self._compiled.traced.entrywise else np.triu_indices(size))
        products = aligned_zeros((len(x), pairs.shape[1], LANES))
        self._sums = _Sums(x, aligned_zeros(x.shape), products, pairs, self._thinning, self._steps_done)

    def moments(self, last: bool = True) -> tuple[Array, Array]:
        sums = self._sums
        assert sums is not None
        count = (self._steps_done - sums.first_step) // sums.thinning
        paths = self._active.size
        rows, columns = sums.pairs
        shifts = _to_rows(sums.totals, paths) / count
        means = _to_rows(sums.origins, paths) + shifts
        within_paths = _to_rows(sums.products, paths) / count - shifts[:, rows] * shifts[:, columns]
        if self._compiled.traced.entrywise:
            return pool_paths(means, within_paths, self._edges)
        first_paths = self._edges[:-1] - self._edges[0]
        sizes = np.diff(self._edges)
        group_means = np.add.reduceat(means, first_paths) / sizes[:, None]
        offsets = means - np.repeat(group_means, sizes, axis=0)
        pooled = np.add.reduceat(within_paths + offsets[:, rows] * offsets[:, columns], first_paths) / sizes[:, None]
        covariances = np.empty((*group_means.shape, group_means.shape[1]))
        covariances[:, rows, columns] = covariances[:, columns, rows] = pooled
        return group_means, covariances

    def count_active(self) -> int:
        lanes = self._active.size
        inside = _to_rows(self._tiles.survival_weights, lanes) >= 1
        stopped = self._active[~inside]
        self.exits.exit_step[stopped] = _to_rows(self._tiles.latest_step, lanes)[~inside]
        self.exits.boundary[stopped] = _to_rows(self._tiles.boundary, lanes)[~inside]
        remaining = int(inside.sum())
        frees_a_tile = remaining <= (len(self._tiles.states) - 1) * LANES
        if frees_a_tile:  # The paths that have stopped then give up their lanes.
            self._active = self._active[inside]
            self._load(_Tiles(*(_to_rows(array, lanes)[inside] for array in self._tiles)))
        return remaining


def numba_launcher(
    stepper: Stepper,
    traced: TracedStep | None,
    size: int,
    threads: int,
    *,
    thinning: int = 1,
    stopping: Stopping | None = None,
) -> Launcher[NumbaEnsemble] | None:
    """Return a launcher for points of `size` coordinates, or None if the kernel cannot do the run."""
    if traced is None or (stopping is not None and not isinstance(stopping.event, Box | Ball)):
        return None
    if not traced.entrywise and stopping is None and size > _MOST_COUPLED:
        return None
    units = size if traced.entrywise else 1
    states = size // units * (1 + len(traced.initial_state))
    layout = Layout(LANES, traced.shared, states, DRAWS * len(traced.uniform_streams))
    try:
        compiled = _CompiledStepper(stepper, traced, compile_program(traced.program, layout, units), layout)
    except Untraceable:
        return None
    tile = LANES * size // units
    return Launcher(
        launch=lambda block, start, key: NumbaEnsemble(compiled, start, block, key, thinning, stopping),
        backend="numba",
        coupled=not traced.entrywise,
        capacity=Capacity(workers=threads, smallest_block=tile, largest_block=max(tile, _LARGEST_BLOCK)),
        session=announcing_compilation,
    )


def _to_tiles(rows: Array) -> Array:
    """Move the paths from the first axis to the last, LANES to a tile. Copies of the last path pad the last tile."""
    count = -(-len(rows) // LANES)
    padded = rows[np.minimum(np.arange(count * LANES), len(rows) - 1)]
    tiles = aligned_zeros((count, *rows.shape[1:], LANES), rows.dtype)
    tiles[:] = np.moveaxis(padded.reshape(count, LANES, *rows.shape[1:]), 1, -1)
    return tiles


def _to_rows(tiles: Array, paths: int) -> Array:
    return np.moveaxis(tiles, -1, 1).reshape(-1, *tiles.shape[1:-1])[:paths]
