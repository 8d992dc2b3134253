"""Counter-based noise for traced steps: draw k of path p is a function of the run's key, p and k alone.

So a path's noise depends on neither the threads, nor the other paths, nor the way that the step is run, and a run with
longer steps can follow the same Brownian path. Nothing is seeded or carried along.

Philox gives four words for each counter, so draw 4 c + r comes from word r of the counter c. Draws are made in
*batches* of 32 counters: one for each path of the widest tile, or several for each path of a narrower one.
"""

from typing import NamedTuple

import numpy as np
from numpy import uint32 as u32
from numpy import uint64 as u64

from sde_sim._support.checks import Array
from sde_sim.tracing.machine_code import UNIFORM_DIGITS

from .compiler import copy_items, in_place_kernel, inlined, prefer_wide_vectors
from .layout import aligned_empty
from .noise import LOW_HALF, normal_pair, philox, squared_radius

WORDS = 4  # of one counter
_COUNTERS = 32
BATCH = WORDS * _COUNTERS  # draws
_MOST_BATCHES = 8  # at once, which is enough work for the processor to overlap


class Scratch(NamedTuple):
    paths: Array  # the path of each of a batch's counters
    counters: Array  # each counter, less the batch's first
    high: Array  # words 0 and 1 of each batch, which give the radii of normal draws
    low: Array  # words 2 and 3, which give their angles
    squares: Array
    first: Array  # the normal draws 0 and 1 of each batch
    second: Array  # and 2 and 3


def new_scratch() -> Scratch:
    words = aligned_empty((5, _MOST_BATCHES * BATCH // 2), u32)
    paths, counters = aligned_empty((2, _COUNTERS), u64)
    squares, first, second = words[2:].view(np.float32)
    return Scratch(paths, counters, words[0], words[1], squares, first, second)


@inlined
def set_paths(scratch: Scratch, paths: Array) -> None:
    """Choose the tile's paths, whose number is a power of two up to 32."""
    lanes = len(paths)
    for counter in range(_COUNTERS // lanes):
        for lane in range(lanes):
            scratch.paths[counter * lanes + lane] = paths[lane]
            scratch.counters[counter * lanes + lane] = counter


@in_place_kernel
def draw(
    key: u64, first_counter: int, batches: int, lanes: int, is_uniform: bool, scratch: Scratch, out: Array
) -> None:
    """Write the bits of some batches of draws, as rows of `lanes`. Those of a normal draw are a float32's."""
    prefer_wide_vectors()
    paths, counters, high, low, squares, first, second = scratch
    half = u64(BATCH // 2)
    key_words = key & LOW_HALF, key >> u64(32)
    for begin in range(0, batches, _MOST_BATCHES):
        count = u64(min(batches - begin, _MOST_BATCHES))
        for batch in range(count):
            base = u64(first_counter) + (u64(begin) + batch) * u64(_COUNTERS // lanes)
            for i in range(u64(_COUNTERS)):
                counter = base + counters[i]
                # The linear kernels seed their streams with 0 and 1 in the last word.
                a, b, c, d = philox(
                    (counter & LOW_HALF, counter >> u64(32), paths[i] & LOW_HALF, u64(2 + is_uniform)), key_words
                )
                at = batch * half + i
                high[at], high[at + u64(_COUNTERS)], low[at], low[at + u64(_COUNTERS)] = u32(a), u32(b), u32(c), u32(d)
        rows = out[begin * BATCH :]
        if is_uniform:
            _into_rows(high, low, count, u64(lanes), rows)
            continue
        for i in range(count * half):
            squares[i] = squared_radius(high[i])
        for i in range(count * half):
            first[i], second[i] = normal_pair(squares[i], low[i])
        _into_rows(first, second, count, u64(lanes), rows)


@inlined
def _into_rows(first: Array, second: Array, batches: u64, lanes: u64, out: Array) -> None:
    """Put the draws in order. `first` has words 0 and 1 of each batch, and `second` words 2 and 3."""
    # LLVM writes fast code for each width only if it knows the width.
    if lanes == 32:
        _into_rows_of(first, second, batches, u64(32), out)
    elif lanes == 16:
        _into_rows_of(first, second, batches, u64(16), out)
    elif lanes == 8:
        _into_rows_of(first, second, batches, u64(8), out)
    elif lanes == 4:
        _into_rows_of(first, second, batches, u64(4), out)
    elif lanes == 2:
        _into_rows_of(first, second, batches, u64(2), out)
    else:
        _into_rows_of(first, second, batches, u64(1), out)


@inlined
def _into_rows_of(first: Array, second: Array, batches: u64, lanes: u64, out: Array) -> None:
    for batch in range(batches):
        for start in range(u64(0), u64(_COUNTERS), lanes):
            at, to = batch * u64(BATCH // 2) + start, batch * u64(BATCH) + u64(WORDS) * start
            copy_items(first, at, out, to, lanes)
            copy_items(first, at + u64(_COUNTERS), out, to + lanes, lanes)
            copy_items(second, at, out, to + u64(2) * lanes, lanes)
            copy_items(second, at + u64(_COUNTERS), out, to + u64(3) * lanes, lanes)


@in_place_kernel
def _draw_tiles(key: u64, paths: Array, first_counter: int, is_uniform: bool, scratch: Scratch, out: Array) -> None:
    for tile in range(len(paths)):
        set_paths(scratch, paths[tile])
        draw(key, first_counter, out.shape[1] // BATCH, paths.shape[1], is_uniform, scratch, out[tile])


def draws_of_paths(key: int, paths: Array, kind: str, first: int, count: int, dtype: str) -> Array:
    """Return `count` draws of each path from draw `first` on, as (count, paths). `kind` is "normal" or "uniform"."""
    lanes = min(1 << (len(paths) - 1).bit_length(), _COUNTERS)
    tiles = np.resize(paths, (-(-len(paths) // lanes), lanes)).astype(u64)
    first_counter, skipped = divmod(first, WORDS)
    bits = np.empty((len(tiles), -(-(skipped + count) * lanes // BATCH) * BATCH), u32)
    _draw_tiles(u64(key), tiles, first_counter, kind == "uniform", new_scratch(), bits)
    bits = bits.reshape(len(tiles), -1, lanes)[:, skipped : skipped + count].swapaxes(0, 1)
    bits = bits.reshape(count, -1)[:, : len(paths)]
    if kind == "normal":
        return bits.view(np.float32)
    digits = UNIFORM_DIGITS[dtype]
    return np.asarray(((bits >> (32 - digits)) + 0.5) * 2.0**-digits)
