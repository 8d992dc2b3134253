"""Streamed means and covariances of coupled coordinates, for each group of paths."""

from typing import NamedTuple

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.driver import Block
from sde_sim.integrate.moments import centre_sums

from .compiler import inlined, kernel
from .layout import PairLayout

_ROWS_PER_PRODUCT = 128  # fewer leave a group's product bound by reading and writing its d × d sum


class CrossSums(NamedTuple):
    """Sums about an origin near the paths, fed from a buffer so that BLAS gets long products."""

    origin: Array
    buffer: Array  # (paths, depth, d)
    edges: Array
    totals: Array
    products: Array
    observed: Array  # one counter


def cross_sums(layout: PairLayout, size: int) -> CrossSums:
    edges = layout.block.edges - 2 * layout.first_pair
    groups = len(edges) - 1
    depth = -(-_ROWS_PER_PRODUCT * groups // layout.paths)
    return CrossSums(
        np.zeros(size),
        np.zeros((2 * layout.pairs, depth, size)),
        edges,
        np.zeros((groups, size)),
        np.zeros((groups, size, size)),
        np.zeros(1, np.int64),
    )


@kernel
def _flush(sums: CrossSums) -> None:
    size = sums.origin.size
    product = np.empty((size, size))
    for group in range(len(sums.totals)):
        rows = sums.buffer[sums.edges[group] : sums.edges[group + 1]].reshape(-1, size)
        np.dot(rows.T, rows, product)
        for i in range(size):
            for j in range(size):
                sums.products[group, i, j] += product[i, j]
        for row in range(len(rows)):
            for j in range(size):
                sums.totals[group, j] += rows[row, j]


@inlined
def observe(sums: CrossSums, anchor: Array, shifts: Array) -> None:
    """Add the states anchor + shifts, whose rows are the even paths and then the odd ones."""
    depth = sums.buffer.shape[1]
    pairs = len(shifts) // 2
    buffer = sums.buffer
    origin = sums.origin
    slot = sums.observed[0] % depth
    for parity in range(2):
        for pair in range(pairs):
            for j in range(anchor.size):
                buffer[2 * pair + parity, slot, j] = (anchor[j] - origin[j]) + shifts[parity * pairs + pair, j]
    sums.observed[0] += 1
    if slot == depth - 1:
        _flush(sums)


def moments_so_far(sums: CrossSums, last: bool) -> tuple[Array, Array]:
    if not last:
        sums = sums._replace(totals=sums.totals.copy(), products=sums.products.copy())
    observed = int(sums.observed[0])
    if waiting := observed % sums.buffer.shape[1]:
        _flush(sums._replace(buffer=sums.buffer[:, :waiting].copy()))
    return centre_sums(sums.origin, sums.totals, sums.products, observed * np.diff(sums.edges))


@kernel
def _observe_once(sums: CrossSums, anchor: Array, shifts: Array) -> None:
    observe(sums, anchor, shifts)


class RowSums:
    """The same sums, for points that are moved outside a kernel."""

    def __init__(self, block: Block, origin: Array) -> None:
        self._layout = PairLayout(block)
        self._sums = cross_sums(self._layout, origin.size)
        self._sums.origin[:] = origin
        self._zero = np.zeros(origin.size)

    def add(self, points: Array) -> None:
        _observe_once(self._sums, self._zero, self._layout.to_rows(points))

    def moments(self, last: bool = True) -> tuple[Array, Array]:
        return moments_so_far(self._sums, last)
