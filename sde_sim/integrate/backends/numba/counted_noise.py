"""Counter-based noise for traced steps: draw k of path p is a function of the run's key, p and k alone.

So a path's noise depends on neither the threads, nor the other paths, nor the way that the step is run, and a run with
longer steps can follow the same Brownian path. Nothing is seeded or carried along.

Philox gives four words for each counter. A path's draws come in *blocks* of 32, from eight counters: draw 32 b + 8 r + c
is word r of the counter 8 b + c. That order lets a tile of any width make its draws in whole vectors.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint32 as u32
from numpy import uint64 as u64

from sde_sim._support.checks import Array

from .compiler import in_place_kernel, inlined, prefer_wide_vectors
from .layout import aligned_empty
from .noise import box_muller_burst, philox

BLOCK = 32  # draws of one path
BATCH = 1024  # draws that are made at once, for all the paths of a tile together
_COUNTERS = BATCH // 4
_LOW_HALF = u64(0xFFFFFFFF)


class Scratch(NamedTuple):
    paths: Array  # the path of each of a batch's counters
    words: Array
    normals: Array
    normal_bits: Array  # the same memory as `normals`


def new_scratch() -> Scratch:
    normals = aligned_empty((BATCH,), np.float32)
    return Scratch(aligned_empty((_COUNTERS,), u64), aligned_empty((BATCH,), u32), normals, normals.view(u32))


@inlined
def set_paths(scratch: Scratch, paths: Array) -> None:
    """Choose the tile's paths, whose number is a power of two up to 32."""
    for i in range(_COUNTERS):
        scratch.paths[i] = paths[i & (len(paths) - 1)]


@in_place_kernel
def draw_batch(key: u64, first_block: int, lanes: int, is_uniform: bool, scratch: Scratch, out: Array) -> None:
    """Write the bits of the next BATCH / lanes draws of each path, as rows of `lanes`. Normal ones are float32."""
    prefer_wide_vectors()
    paths, words, normals, normal_bits = scratch
    shift = u64(0)
    while (1 << shift) < lanes:
        shift += u64(1)
    for i in range(_COUNTERS):
        counter = u64(8 * first_block) + (u64(i) >> shift)
        a, b, c, d = philox(
            (counter & _LOW_HALF, counter >> u64(32), paths[i] & _LOW_HALF, u64(2 + is_uniform)),
            (key & _LOW_HALF, key >> u64(32)),
        )
        words[i], words[_COUNTERS + i], words[2 * _COUNTERS + i], words[3 * _COUNTERS + i] = (
            u32(a),
            u32(b),
            u32(c),
            u32(d),
        )
    if not is_uniform:
        box_muller_burst(words, normals)
    source = words if is_uniform else normal_bits
    run = u64(8 * lanes)
    for block in range(_COUNTERS // run):
        for word in range(4):
            for i in range(run):
                out[u64(4 * block + word) * run + i] = source[u64(word * _COUNTERS) + u64(block) * run + i]


@in_place_kernel
def _draw_tiles(key: u64, paths: Array, first_block: int, is_uniform: bool, scratch: Scratch, out: Array) -> None:
    lanes = paths.shape[1]
    for tile in range(len(paths)):
        set_paths(scratch, paths[tile])
        for batch in range(out.shape[1] // BATCH):
            block = first_block + batch * (BATCH // BLOCK // lanes)
            draw_batch(key, block, lanes, is_uniform, scratch, out[tile, batch * BATCH :])


def draws_of_paths(key: int, paths: Array, kind: str, first: int, count: int, dtype: str) -> Array:
    """Return `count` draws of each path from draw `first` on, as (count, paths). `kind` is "normal" or "uniform"."""
    lanes = min(1 << (len(paths) - 1).bit_length(), BLOCK)
    tiles = np.resize(paths, (-(-len(paths) // lanes), lanes)).astype(u64)
    first_block, skipped = divmod(first, BLOCK)
    bits = np.empty((len(tiles), -(-(skipped + count) * lanes // BATCH) * BATCH), u32)
    _draw_tiles(u64(key), tiles, first_block, kind == "uniform", new_scratch(), bits)
    bits = bits.reshape(len(tiles), -1, lanes)[:, skipped : skipped + count].swapaxes(0, 1)
    bits = bits.reshape(count, -1)[:, : len(paths)]
    if kind == "normal":
        return bits.view(np.float32)
    digits = 31 if dtype == "float64" else 23  # as the machine code reads them
    return np.asarray(((bits >> (32 - digits)) + 0.5) * 2.0**-digits)
