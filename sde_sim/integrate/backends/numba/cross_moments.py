"""Running means and covariances of coupled coordinates, for each group of paths."""

from typing import NamedTuple

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.moments import centred

from .compiler import dot_into, in_place_kernel, inlined, prefer_wide_vectors
from .layout import PairLayout

_ROWS_PER_PRODUCT = 128  # fewer leave a group's product bound by reading and writing its d × d sum


class CrossSums(NamedTuple):
    """Sums of deviations from an origin near the paths. They wait in a buffer, so that BLAS gets long products."""

    origin: Array  # (d,)
    buffer: Array  # (paths, depth, d)
    edges: Array  # group g has the paths from edges[g] up to edges[g + 1]
    totals: Array  # (groups, d)
    products: Array  # (groups, d, d)
    new_product: Array  # (d, d), scratch
    observed: Array  # one counter, of the steps observed


def empty_sums(layout: PairLayout, size: int) -> CrossSums:
    edges = layout.block.edges - 2 * layout.first_pair
    groups = len(edges) - 1
    depth = -(-_ROWS_PER_PRODUCT * groups // layout.paths)
    return CrossSums(
        origin=np.zeros(size),
        buffer=np.zeros((2 * layout.pairs, depth, size)),
        edges=edges,
        totals=np.zeros((groups, size)),
        products=np.zeros((groups, size, size)),
        new_product=np.empty((size, size)),
        observed=np.zeros(1, np.int64),
    )


@inlined
def observe(sums: CrossSums, anchor: Array, shifts: Array) -> None:
    """Add the points anchor + shifts, whose rows are the even paths and then the odd ones."""
    depth = sums.buffer.shape[1]
    pairs = len(shifts) // 2
    buffer = sums.buffer
    origin = sums.origin
    slot = sums.observed[0] % depth
    for row in range(len(shifts)):
        path = 2 * row if row < pairs else 2 * (row - pairs) + 1
        for j in range(len(anchor)):
            buffer[path, slot, j] = (anchor[j] - origin[j]) + shifts[row, j]
    sums.observed[0] += 1
    if slot == depth - 1:
        _flush(buffer, sums.edges, sums.totals, sums.products, sums.new_product)


@in_place_kernel
def _flush(buffer: Array, edges: Array, totals: Array, products: Array, new_product: Array) -> None:
    """Add the whole buffer to the totals and the products."""
    size = len(new_product)
    for group in range(len(totals)):
        rows = buffer[edges[group] : edges[group + 1]].reshape(-1, size)
        dot_into(rows.T, rows, new_product)
        for i in range(size):
            for j in range(size):
                products[group, i, j] += new_product[i, j]
        for row in range(len(rows)):
            for j in range(size):
                totals[group, j] += rows[row, j]


def moments_so_far(sums: CrossSums, last: bool) -> tuple[Array, Array]:
    """Return each group's mean and covariance. Unless this is the `last` reading, the sums can still be added to."""
    totals = sums.totals if last else sums.totals.copy()
    products = sums.products if last else sums.products.copy()
    observed = int(sums.observed[0])
    if waiting := observed % sums.buffer.shape[1]:
        _flush(sums.buffer[:, :waiting].copy(), sums.edges, totals, products, sums.new_product)
    return centred(sums.origin, totals, products, observed * np.diff(sums.edges))


@in_place_kernel
def _add_to_path_sums(points: Array, origin: Array, pairs: Array, totals: Array, products: Array) -> None:
    """The innermost loop runs over the paths, unless they are too few to fill a vector."""
    prefer_wide_vectors()
    times, size, paths = points.shape
    for pair in range(-size, len(products)):  # The first `size` of these are the totals.
        i, j = (pair + size, 0) if pair < 0 else (pairs[0, pair], pairs[1, pair])
        sums = totals[i] if pair < 0 else products[pair]
        first_origin, second_origin = origin[i], origin[j]
        if paths < 8:
            for path in range(paths):
                total = 0.0
                for time in range(times):
                    total += (points[time, i, path] - first_origin) * (
                        1.0 if pair < 0 else points[time, j, path] - second_origin
                    )
                sums[path] += total
            continue
        for time in range(times):
            first, second = points[time, i], points[time, j]
            for path in range(paths):
                sums[path] += (first[path] - first_origin) * (1.0 if pair < 0 else second[path] - second_origin)


def add_to_path_sums(points: Array, origin: Array, pairs: Array, totals: Array, products: Array) -> None:
    """Add points of the shape (times, coordinates, paths) to each path's own sums, for some pairs of coordinates."""
    _add_to_path_sums(np.require(points, float, ["C", "W"]), origin, pairs, totals, products)
