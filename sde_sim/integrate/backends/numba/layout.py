"""Convert between arrays with a row for each path and the two orders in which the kernels store paths.

As *rows*, the even paths come first and the odd ones after them. As *tiles*, the entries of the even paths are laid end
to end and cut every LANES, and each cut is followed by the matching cut of the odd paths.
"""

import math

import numpy as np
from numpy.typing import DTypeLike

from sde_sim._support.checks import Array
from sde_sim.integrate.driver import Block

from .noise import LANES, seed_streams


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> Array:
    """Return an empty array that starts on a cache line.

    NumPy aligns to only 16 bytes, and loads that straddle two lines cost a kernel a quarter of its speed.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    skipped = -raw.ctypes.data % 64
    return raw[skipped : skipped + size].view(dtype).reshape(shape)


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> Array:
    array = aligned_empty(shape, dtype)
    array.fill(0)
    return array


class PairLayout:
    """A block widened to whole pairs of paths. `skipped` is 1 if that adds a path in front, and otherwise 0."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.paths, self.size = block.shape
        self.first_pair, self.skipped = divmod(block.paths.start, 2)
        self.pairs = (self.skipped + self.paths + 1) // 2
        self.tiles = -(-self.pairs * self.size // LANES)

    def streams(self, key: int, width: int | None = None) -> Array:
        """Seed `width` streams for each pair, or by default one for each coordinate."""
        first = self.block.coordinates.start
        streams: Array = seed_streams(np.uint64(key), self.first_pair, self.pairs, first, width or self.size)
        return streams

    def to_rows(self, values: Array) -> Array:
        """Return (2 · pairs, coordinates) rows, from one row or one for each path. Added paths copy a neighbour."""
        rows = np.broadcast_to(values, (self.paths, self.size))
        order = np.arange(2 * self.pairs).reshape(-1, 2).T.ravel()
        return rows[np.clip(order - self.skipped, 0, self.paths - 1)]

    def from_rows(self, rows: Array) -> Array:
        paths = rows.reshape(2, self.pairs, self.size).transpose(1, 0, 2).reshape(-1, self.size)
        return paths[self.skipped : self.skipped + self.paths]

    def to_tiles(self, values: Array, dtype: DTypeLike = np.float64) -> Array:
        """Return (tiles, WIDTH) tiles, from one row or one for each path. Lanes that are left over get zeros."""
        flat = np.zeros((2, self.tiles * LANES), dtype)
        flat[:, : self.pairs * self.size] = self.to_rows(values).reshape(2, -1)
        return flat.reshape(2, self.tiles, LANES).transpose(1, 0, 2).reshape(self.tiles, 2 * LANES)

    def from_tiles(self, tiles: Array) -> Array:
        flat = tiles.reshape(self.tiles, 2, LANES).transpose(1, 0, 2).reshape(2, -1)
        return self.from_rows(flat[:, : self.pairs * self.size])
