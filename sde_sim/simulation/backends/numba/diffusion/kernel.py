"""Euler-Maruyama steps for tiles of LANES paths. Each coordinate of each path has a stream of its own."""

import math
from typing import NamedTuple

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.simulation.backends.numba.compiler import inlined, kernel, prefer_wide_vectors
from sde_sim.simulation.backends.numba.noise import BURST, LANES, draw_burst, scratch

from .functions import Pointer

DRAWS = 2 * BURST  # steps that one burst of noise serves
SOUND, RAISED, NOT_FINITE = range(3)
_NEAR = 8  # further from a wall than this, a step touches it with a chance below exp(−16)
_LARGEST = 1e150


class Lanes(NamedTuple):
    """The first axis counts tiles, and the last the paths in a tile."""

    x: Array  # (tiles, d, LANES)
    streams: Array  # (tiles, d, 4, LANES)
    normals: Array  # (tiles, d, DRAWS, LANES)
    margins: Array  # (tiles, LANES); a path stops once its margin is below 1
    stopped_at: Array  # (tiles, LANES), the step in which it did


class Motion(NamedTuple):
    dt: float
    spread: Array  # (d,), unless it varies
    varies: bool


class Walls(NamedTuple):
    """Wall w is where coordinate `axes[w]` equals `levels[w]`. With a radius there is a sphere instead."""

    axes: Array
    levels: Array
    centre: Array
    radius: float


class Sums(NamedTuple):
    """Of each path's deviations from its origin, and of their products in the `pairs` of coordinates."""

    origins: Array
    totals: Array
    products: Array
    pairs: Array
    stride: int


@inlined
def _weigh_crossings(gaps: Array, variances: Array, margins: Array) -> None:
    """A Brownian bridge whose ends are a and b from a wall touches it with the chance exp(−2ab / variance).

    `gaps` holds ab. A margin starts at 1 / uniform, so that one random number serves all of a path's steps.
    """
    for lane in range(LANES):
        if gaps[lane] <= _NEAR * variances[lane] and margins[lane] >= 1:
            margins[lane] *= 1 - math.exp(-2 * gaps[lane] / variances[lane]) if gaps[lane] > 0 else 0.0


@inlined
def _meet_planes(walls: Walls, x: Array, moved: Array, spreads: Array, dt: float, work: Array, margins: Array) -> None:
    prefer_wide_vectors()
    gaps = work[0]
    variances = work[1]
    for wall in range(len(walls.axes)):
        j = walls.axes[wall]
        level = walls.levels[wall]
        for lane in range(LANES):
            gaps[lane] = (x[j, lane] - level) * (moved[j, lane] - level)
            variances[lane] = dt * spreads[j, lane] ** 2
        _weigh_crossings(gaps, variances, margins)


@inlined
def _meet_sphere(walls: Walls, x: Array, moved: Array, spreads: Array, dt: float, work: Array, margins: Array) -> None:
    prefer_wide_vectors()
    work[:] = 0
    before = work[0]
    variances = work[1]
    after = work[2]
    for j in range(len(x)):
        for lane in range(LANES):
            old = x[j, lane] - walls.centre[j]
            new = moved[j, lane] - walls.centre[j]
            before[lane] += old * old
            after[lane] += new * new
            variances[lane] += (old * old + new * new) * spreads[j, lane] ** 2
    for lane in range(LANES):
        variances[lane] *= dt / (before[lane] + after[lane] + 1e-300)
        before[lane] = (walls.radius - math.sqrt(before[lane])) * (walls.radius - math.sqrt(after[lane]))
    _weigh_crossings(before, variances, margins)


@inlined
def _add(sums: Sums, tile: int, x: Array) -> None:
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


@kernel
def advance(
    lanes: Lanes,
    drift: Pointer,
    diffusion: Pointer,
    motion: Motion,
    walls: Walls | None,
    sums: Sums | None,
    clock: tuple[int, int, int],
) -> tuple[int, int]:
    """`clock` is the steps done, the steps to take, and those done when `sums` began. Returns a status and its tile."""
    prefer_wide_vectors()
    first, steps, began = clock
    size = lanes.x.shape[1]
    halves = scratch()[0]
    moved = np.empty((size, LANES))
    spreads = np.empty((size, LANES))
    work = np.empty((3, LANES))
    for j in range(size):
        spreads[j] = motion.spread[j]
    dt = motion.dt
    root = math.sqrt(dt)
    for tile in range(len(lanes.x)):
        x = lanes.x[tile]
        normals = lanes.normals[tile]
        margins = lanes.margins[tile]
        stopped_at = lanes.stopped_at[tile]
        for step in range(first, first + steps):
            draw = step % DRAWS
            if draw == 0:
                for j in range(size):
                    draw_burst(lanes.streams[tile, j].ravel(), halves, normals[j].ravel())
            if not drift(x.ctypes, moved.ctypes, size):
                return RAISED, tile
            if motion.varies and not diffusion(x.ctypes, spreads.ctypes, size):
                return RAISED, tile
            sound = True
            for j in range(size):
                for lane in range(LANES):
                    new = x[j, lane] + dt * moved[j, lane] + root * spreads[j, lane] * normals[j, draw, lane]
                    moved[j, lane] = new
                    sound &= (abs(new) < _LARGEST) | (margins[lane] < 1)
            if not sound:
                return NOT_FINITE, tile
            if walls is not None:
                for lane in range(LANES):
                    stopped_at[lane] = step if margins[lane] >= 1 else stopped_at[lane]
                if walls.radius:
                    _meet_sphere(walls, x, moved, spreads, dt, work, margins)
                else:
                    _meet_planes(walls, x, moved, spreads, dt, work, margins)
            for j in range(size):
                for lane in range(LANES):
                    x[j, lane] = moved[j, lane] if margins[lane] >= 1 else x[j, lane]
            if sums is not None and (step + 1 - began) % sums.stride == 0:
                _add(sums, tile, x)
    return SOUND, 0
