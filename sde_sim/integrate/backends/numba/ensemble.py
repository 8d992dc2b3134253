"""The Numba ensemble, which runs a solver on a user's SDE in one compiled kernel.

The paths are laid out in tiles of LANES, so that the innermost loops run across paths and vectorise. Each coordinate
of each path has a stream of random numbers of its own, so the paths do not depend on the threads.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.code import fingerprint, rebound
from sde_sim._support.jit import Kernel
from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError
from sde_sim.integrate.backends.protocol import Capacity, Launcher
from sde_sim.integrate.driver import Block
from sde_sim.integrate.events import Ball, Box, Exits, Stopping, bridge_survival
from sde_sim.integrate.moments import pool_paths
from sde_sim.integrate.sde import ConstantTerm
from sde_sim.integrate.solvers import Solver, divergence

from .compiler import announcing_compilation, inlined, kernel, prefer_wide_vectors
from .functions import FINITE, NOT_FINITE, RAISED, Pointer, compile_step, compile_term
from .layout import aligned_zeros
from .noise import BURST, LANES, draw_burst, scratch, seed_streams

_DRAWS = 2 * BURST  # the number of steps that one burst of noise serves
_LARGEST_BLOCK = 2**13  # paths × coordinates
_FAR = 8  # Where the product of the distances exceeds this many variances, the chance of a crossing is below e⁻¹⁶.
_STEP: Kernel = None  # Each solver gets a copy of `_advance` in which this is its compiled step.
_bridge_survival = inlined(bridge_survival)


class _Tiles(NamedTuple):
    """The state of the paths. In each array the first axis counts the tiles, and the last the paths of a tile."""

    x: Array  # (tiles, d, LANES)
    streams: Array  # (tiles, d, 4, LANES)
    normals: Array  # (tiles, d, _DRAWS, LANES)
    survival_weights: Array  # (tiles, LANES); a path with a weight below 1 stands still
    latest_step: Array  # (tiles, LANES); with an event, the last step that each path began


class _Coefficients(NamedTuple):
    dt: float
    varies: bool  # whether the diffusion is a function
    constant_diffusion: Array  # (d,), if it is not
    buffers: int  # how often the solver calls a term in one step, at most


class _Sums(NamedTuple):
    """Each path's sums of its deviations from its origin, and of their products for some pairs of coordinates."""

    origins: Array
    totals: Array
    products: Array
    pairs: Array  # (2, pairs)
    thinning: int
    first_step: int


@inlined
def _weigh_survival(distance_products: Array, variances: Array, survival_weights: Array) -> None:
    for lane in range(LANES):
        if distance_products[lane] <= _FAR * variances[lane] and survival_weights[lane] >= 1:
            survival_weights[lane] *= _bridge_survival(distance_products[lane], variances[lane])


@inlined
def _meet_box(box: Box, x: Array, moved: Array, diffusion: Array, dt: float, work: Array, weights: Array) -> None:
    prefer_wide_vectors()
    distance_products = work[0]
    variances = work[1]
    for boundary in range(len(box.axes)):
        j = box.axes[boundary]
        level = box.levels[boundary]
        for lane in range(LANES):
            distance_products[lane] = (x[j, lane] - level) * (moved[j, lane] - level)
            variances[lane] = dt * diffusion[j, lane] ** 2
        _weigh_survival(distance_products, variances, weights)


@inlined
def _meet_ball(ball: Ball, x: Array, moved: Array, diffusion: Array, dt: float, work: Array, weights: Array) -> None:
    prefer_wide_vectors()
    distance_products = work[0]
    variances = work[1]
    old_squares = work[2]
    new_squares = work[3]
    for lane in range(LANES):
        variances[lane] = old_squares[lane] = new_squares[lane] = 0
    for j in range(len(x)):
        for lane in range(LANES):
            old = x[j, lane] - ball.centre[j]
            new = moved[j, lane] - ball.centre[j]
            old_squares[lane] += old * old
            new_squares[lane] += new * new
            variances[lane] += (old * old + new * new) * diffusion[j, lane] ** 2
    for lane in range(LANES):
        variances[lane] *= dt / (old_squares[lane] + new_squares[lane] + 1e-300)
        old_distance = ball.radius - math.sqrt(old_squares[lane])
        distance_products[lane] = old_distance * (ball.radius - math.sqrt(new_squares[lane]))
    _weigh_survival(distance_products, variances, weights)


@inlined
def _add_to_sums(sums: _Sums, tile: int, x: Array) -> None:
    prefer_wide_vectors()
    origins = sums.origins[tile]
    totals = sums.totals[tile]
    products = sums.products[tile]
    for j in range(len(x)):
        for lane in range(LANES):
            totals[j, lane] += x[j, lane] - origins[j, lane]
    for pair in range(len(products)):
        i = sums.pairs[0, pair]
        j = sums.pairs[1, pair]
        for lane in range(LANES):
            products[pair, lane] += (x[i, lane] - origins[i, lane]) * (x[j, lane] - origins[j, lane])


def _advance(
    tiles: _Tiles,
    drift: Pointer,
    diffusion: Pointer,
    coefficients: _Coefficients,
    box: Box | None,
    ball: Ball | None,
    sums: _Sums | None,
    first_step: int,
    steps: int,
) -> tuple[int, int]:
    """Take the steps, tile by tile. Return the outcome, and the tile that failed if one did.

    Numba leaves out the branches for the arguments that are None.
    """
    prefer_wide_vectors()
    dt, varies, constant_diffusion, buffers = coefficients
    size = tiles.x.shape[1]
    halves = scratch()[0]
    moved = np.empty((size, LANES))
    drifts = np.empty((buffers, size, LANES))
    diffusions = np.empty((buffers, size, LANES))
    work = np.empty((4, LANES))
    for row in range(buffers):
        for j in range(size):
            for lane in range(LANES):
                diffusions[row, j, lane] = constant_diffusion[j]
    first_diffusion = diffusions[0]
    for tile in range(len(tiles.x)):
        x = tiles.x[tile]
        normals = tiles.normals[tile]
        weights = tiles.survival_weights[tile]
        latest_step = tiles.latest_step[tile]
        for step in range(first_step, first_step + steps):
            draw = step % _DRAWS
            if draw == 0:
                for j in range(size):
                    draw_burst(tiles.streams[tile, j].ravel(), halves, normals[j].ravel())
            t = step * dt
            outcome = _STEP(drift, diffusion, varies, t, dt, x, normals, draw, drifts, diffusions, weights, moved)
            if outcome != FINITE:
                return outcome, tile
            if sums is None:
                for lane in range(LANES):
                    latest_step[lane] = step if weights[lane] >= 1 else latest_step[lane]
            if box is not None:
                _meet_box(box, x, moved, first_diffusion, dt, work, weights)
            if ball is not None:
                _meet_ball(ball, x, moved, first_diffusion, dt, work, weights)
            for j in range(size):
                for lane in range(LANES):
                    x[j, lane] = moved[j, lane] if weights[lane] >= 1 else x[j, lane]
            if sums is not None and (step + 1 - sums.first_step) % sums.thinning == 0:
                _add_to_sums(sums, tile, x)
    return FINITE, 0


@cache
def _kernel_for(solver: type[Solver]) -> Callable[..., tuple[int, int]]:
    step = compile_step(solver)
    return kernel(rebound(_advance, {"_STEP": step.function}, fingerprint(step.source)))


class NumbaEnsemble:
    def __init__(
        self,
        solver: Solver,
        pointers: list[Pointer],
        start: Array,
        block: Block,
        key: int,
        thinning: int,
        stopping: Stopping | None,
    ) -> None:
        """`pointers` has the compiled drift, and then the compiled diffusion unless that is constant."""
        paths, size = block.shape
        self.exits = Exits(start)
        self._sde = solver.sde
        self._kernel = _kernel_for(type(solver))
        self._pointers = pointers[0], pointers[-1]
        diffusion = solver.sde.diffusion
        is_constant = isinstance(diffusion, ConstantTerm)
        constant = (
            np.array(diffusion.values[block.coordinates]) if isinstance(diffusion, ConstantTerm) else np.zeros(size)
        )
        self._coefficients = _Coefficients(solver.dt, not is_constant, constant, compile_step(type(solver)).buffers)
        event = stopping and stopping.event
        self._box = event if isinstance(event, Box) else None
        self._ball = event if isinstance(event, Ball) else None
        self._edges = block.edges
        self._thinning = thinning
        self._sums: _Sums | None = None
        self._steps_done = 0
        self._active = np.arange(paths)  # the index of each lane's path
        streams = seed_streams(np.uint64(key), block.paths.start, paths, block.coordinates.start, size)
        rows = _Tiles(
            x=start,
            streams=_to_rows(streams.reshape(-1, 4, LANES), paths * size).reshape(paths, size, 4),
            normals=np.zeros((paths, size, _DRAWS), np.float32),
            survival_weights=np.ones(paths) if stopping is None else stopping.survival_weights[block.paths],
            latest_step=np.zeros(paths),
        )
        self._load(rows)

    def _load(self, rows: _Tiles) -> None:
        """Lay out a state whose arrays have a row for each path. The lanes that pad the last tile stand still."""
        self._tiles = _Tiles(*map(_to_tiles, rows))
        self._tiles.survival_weights.ravel()[len(rows.x) :] = 0

    def advance(self, steps: int) -> None:
        if not self._active.size:
            return
        outcome, tile = self._kernel(
            self._tiles, *self._pointers, self._coefficients, self._box, self._ball, self._sums, self._steps_done, steps
        )
        self._steps_done += steps
        self.exits.path_steps += steps * self._active.size
        if outcome == RAISED:
            for term in self._sde.user_terms:  # Call them again in Python, where the error can be seen.
                term(self._steps_done * self._coefficients.dt, self._tiles.x[tile].T)
            raise InputError("drift or diffusion raised an error once Numba had compiled it, though not in Python.")
        if outcome == NOT_FINITE:
            raise divergence(self._steps_done)

    def positions(self) -> Array:
        return _to_rows(self._tiles.x, self._active.size)

    def begin_observing(self) -> None:
        x = self._tiles.x
        size = x.shape[1]
        pairs = np.array(np.triu_indices(size) if self._sde.coupled else np.diag_indices(size))
        products = aligned_zeros((len(x), pairs.shape[1], LANES))
        self._sums = _Sums(x.copy(), aligned_zeros(x.shape), products, pairs, self._thinning, self._steps_done)

    def moments(self, last: bool = True) -> tuple[Array, Array]:
        sums = self._sums
        assert sums is not None
        count = (self._steps_done - sums.first_step) // sums.thinning
        paths = self._active.size
        rows, columns = sums.pairs
        shifts = _to_rows(sums.totals, paths) / count
        means = _to_rows(sums.origins, paths) + shifts
        within_paths = _to_rows(sums.products, paths) / count - shifts[:, rows] * shifts[:, columns]
        if not self._sde.coupled:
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
        self.exits.exit_step[self._active[~inside]] = _to_rows(self._tiles.latest_step, lanes)[~inside]
        self.exits.last_inside[self._active] = self.positions()
        remaining = int(inside.sum())
        if (
            remaining <= (len(self._tiles.x) - 1) * LANES
        ):  # The stopped paths give up their lanes once that frees a tile.
            self._active = self._active[inside]
            self._load(_Tiles(*(_to_rows(array, lanes)[inside] for array in self._tiles)))
        return remaining


def numba_launcher(
    solver: Solver, shape: tuple[int, int], threads: int, *, thinning: int = 1, stopping: Stopping | None = None
) -> Launcher[NumbaEnsemble] | None:
    """Return a launcher for a run of this shape, (paths, d), or None if the kernel cannot do the run."""
    sde = solver.sde
    if sde.mixing is not None or (stopping is not None and not isinstance(stopping.event, Box | Ball)):
        return None
    pointers = [compile_term(term) for term in sde.user_terms]
    if not all(pointers):
        return None
    paths, size = shape
    if sde.coupled and stopping is None:
        lanes = max(min(paths, threads * LANES), LANES)
        require_memory(16 * lanes * size**2, f"Each path's covariance in d = {size:,}", "Lower dim")
    tile = LANES * size if sde.coupled else LANES
    return Launcher(
        launch=lambda block, start, key: NumbaEnsemble(solver, pointers, start, block, key, thinning, stopping),
        backend="numba",
        coupled=sde.coupled,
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
