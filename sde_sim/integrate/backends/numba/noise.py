"""Gaussian noise, a tile at a time, without branches so that LLVM vectorises it.

Each stream is a xoshiro256++ generator that Philox seeds. Box and Muller's (1958) transform turns each 64-bit word into
two normal draws: the high half gives their radius, and the low half their angle. So no draw exceeds 6.77 standard
deviations. The transform works in float32 whatever the working precision, since float64 would double the cost and move
a draw by about 1e-7.

A tile of streams is a flat array of 4 · LANES words: the first word of every lane's state, then the second, and so on.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy import float32 as f32
from numpy import uint32 as u32
from numpy import uint64 as u64

from sde_sim._support.checks import Array

from .compiler import Kernel, in_place_kernel, inlined, kernel, prefer_wide_vectors

LANES = 128  # streams in a tile
WIDTH = 2 * LANES  # draws that a tile gives in a step
BURST = 4  # steps that a state stays in registers for; storing it after each would bound the speed
LOW_HALF = u64(0xFFFFFFFF)
_State = tuple[u64, u64, u64, u64]


def _bit_cast(source: types.Type, target: types.Type) -> Kernel:
    def cast(context: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(target))

        return target(source), emit

    return intrinsic(cast)


def _fit(function: Callable[[Array], Array], limit: float, degree: int) -> tuple[f32, ...]:
    """Return a near-minimax polynomial in x² for an even function on |x| ≤ limit, highest coefficient first."""
    series = np.polynomial.Chebyshev.interpolate(lambda w: function(np.sqrt(w)), degree, (0, limit**2))
    return tuple(map(f32, series.convert(kind=np.polynomial.Polynomial).coef[::-1]))


_to_bits = _bit_cast(types.float32, types.uint32)
_from_bits = _bit_cast(types.uint32, types.float32)
_LOG = _fit(lambda s: -4 * np.arctanh(s) / s, 3 - math.sqrt(8), 2)
# The angle t is in [-1/2, 1/2] quarter turns; the factor √2 serves the double-angle formulas.
_SINE = _fit(lambda t: math.sqrt(2) * np.sin(t * math.pi / 2) / t, 0.5, 3)
_COSINE = _fit(lambda t: math.sqrt(2) * np.cos(t * math.pi / 2), 0.5, 3)
_ROOT_HALF = f32(math.sqrt(0.5)).view(u32)
_TWO_LN2 = f32(2 * math.log(2))


@inlined
def _horner(coefficients: tuple[f32, ...], x: f32) -> f32:
    total = coefficients[0]
    for index in range(1, len(coefficients)):
        total = total * x + coefficients[index]
    return total


@inlined
def squared_radius(high: u32) -> f32:
    """Return −2 ln u for u = (high + 1/2) / 2³², by writing u as a power of two times a mantissa near 1."""
    bits = _to_bits(f32(high) + f32(0.5))
    exponent = np.int32(np.int32(bits - _ROOT_HALF) >> 23)
    mantissa = _from_bits(u32(bits - u32(exponent << 23)))
    s: f32 = (mantissa - f32(1)) / (mantissa + f32(1))
    series: f32 = s * _horner(_LOG, s * s)
    return (f32(32) - f32(exponent)) * _TWO_LN2 + series


@inlined
def normal_pair(squared: f32, low: u32) -> tuple[f32, f32]:
    """Return two draws of this squared radius. 31 bits pick an angle in a half turn, and the lowest bit a sign."""
    radius = _from_bits(u32(_to_bits(np.sqrt(squared)) | u32(low << u32(31))))
    t = f32(np.int32((low | u32(1)) ^ u32(0x80000000))) * f32(2.0**-32)
    sine = t * _horner(_SINE, t * t)
    cosine = _horner(_COSINE, t * t)
    return radius * (f32(1) - sine * sine), radius * (sine * cosine)


@inlined
def _aligned(size: int, dtype: type[np.generic]) -> Array:
    """Return an empty vector that starts on a cache line."""
    raw = np.empty(size + 16, dtype)
    skipped = (64 - np.int64(raw.ctypes.data) % 64) % 64 // raw.itemsize
    return raw[skipped : skipped + size]


@inlined
def scratch() -> tuple[Array, Array]:
    """Return the two arrays that drawing works in: `halves`, for the halves of random words, and `normals`."""
    return _aligned(BURST * WIDTH, np.uint32), _aligned(BURST * WIDTH, np.float32)


@inlined
def _rotate(word: Any, count: int) -> Any:
    return (word << u64(count)) | (word >> u64(64 - count))


@inlined
def philox(counter: Any, key: Any) -> Any:
    """Apply Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011) to 32-bit words that are stored as uint64."""
    c0, c1, c2, c3 = counter
    k0, k1 = key
    for _ in range(10):
        first = u64(0xD2511F53) * c0
        second = u64(0xCD9E8D57) * c2
        c0 = (second >> u64(32)) ^ c1 ^ k0
        c1 = second & LOW_HALF
        c2 = (first >> u64(32)) ^ c3 ^ k1
        c3 = first & LOW_HALF
        k0 = (k0 + u64(0x9E3779B9)) & LOW_HALF
        k1 = (k1 + u64(0xBB67AE85)) & LOW_HALF
    return c0, c1, c2, c3


@inlined
def _load(streams: Array, lane: int) -> _State:
    return streams[lane], streams[LANES + lane], streams[2 * LANES + lane], streams[3 * LANES + lane]


@inlined
def _store(streams: Array, lane: int, state: _State) -> None:
    streams[lane], streams[LANES + lane], streams[2 * LANES + lane], streams[3 * LANES + lane] = state


@inlined
def _xoshiro(state: _State) -> tuple[u64, _State]:
    """Return the next word and state of xoshiro256++ (Blackman and Vigna, 2021)."""
    s0, s1, s2, s3 = state
    word = _rotate(s0 + s3, 23) + s0
    s2 ^= s0
    s3 ^= s1
    return word, (s0 ^ s3, s1 ^ s2, s2 ^ (s1 << u64(17)), _rotate(s3, 45))


@inlined
def next_word(streams: Array, lane: int) -> u64:
    """Advance one stream of a tile, and return its 64 random bits."""
    word: u64
    word, state = _xoshiro(_load(streams, lane))
    _store(streams, lane, state)
    return word


def _drawing(steps: int) -> Kernel:
    """Return a helper that draws for a fixed number of steps, which LLVM can unroll to vectorise over the lanes."""
    pairs = steps * LANES

    def draw(streams: Array, halves: Array, normals: Array) -> None:
        """Fill `normals` with WIDTH draws for each step: those of the even paths, and then those of the odd paths."""
        prefer_wide_vectors()
        # A 64-bit value in the float32 loops would halve their vector width, so split the words here.
        for lane in range(LANES):
            state = _load(streams, lane)
            for step in range(steps):
                word, state = _xoshiro(state)
                halves[step * LANES + lane] = u32(word >> u64(32))
                halves[pairs + step * LANES + lane] = u32(word)
            _store(streams, lane, state)
        # Two short loops overlap in the processor better than one long dependency chain.
        for step in range(steps):
            for lane in range(LANES):
                normals[step * WIDTH + lane] = squared_radius(halves[step * LANES + lane])
        for step in range(steps):
            for lane in range(LANES):
                even = step * WIDTH + lane
                normals[even], normals[even + LANES] = normal_pair(normals[even], halves[pairs + step * LANES + lane])

    return inlined(draw)


draw_tile = _drawing(1)
draw_burst = _drawing(BURST)


@inlined
def copy_tile(normals: Array, tile: int, out: Array) -> None:
    """Copy one step's draws to their tile's place in out[0], for the even paths, and in out[1], for the odd ones."""
    first = u64(tile * LANES)
    lanes = u64(min(LANES, out.shape[1] - tile * LANES))
    for parity in range(len(out)):
        for lane in range(lanes):
            out[parity, first + lane] = normals[u64(parity * LANES) + lane]


@inlined
def draw_all_tiles(streams: Array, halves: Array, normals: Array, out: Array) -> None:
    """Fill out[0] with one step's draws for the even paths, and out[1] with those for the odd ones."""
    for tile in range(len(streams)):
        draw_tile(streams[tile], halves, normals)
        copy_tile(normals, tile, out)


@kernel
def fill_normals(streams: Array, out: Array) -> None:
    """Do as `draw_all_tiles`, for a caller outside a kernel."""
    halves, normals = scratch()
    draw_all_tiles(streams, halves, normals, out)


@inlined
def locate_lane(tile: int, lane: int, size: int) -> tuple[int, int, int]:
    """Return a lane's pair, its coordinate, and how many lanes of the tile, from this one on, belong to that pair."""
    index = tile * LANES + lane
    pair = index // size
    coordinate = index - pair * size
    return pair, coordinate, min(LANES - lane, size - coordinate)


def seed_streams(key: Any, first_pair: int, pairs: int, first_coordinate: int, coordinates: int) -> Any:
    """Return tiles of streams, in order of pair and, within a pair, of coordinate. `key` is a uint64."""
    tiles = -(-pairs * coordinates // LANES)
    streams = _aligned(tiles * 4 * LANES, np.uint64).reshape(tiles, 4 * LANES)
    _seed(streams, key, first_pair, first_coordinate, coordinates)
    return streams


@in_place_kernel
def _seed(streams: Array, key: u64, first_pair: int, first_coordinate: int, coordinates: int) -> None:
    """Set each half of each stream's state to Philox of its coordinate, its pair and which half it is."""
    prefer_wide_vectors()
    key_halves = (key & LOW_HALF, key >> u64(32))
    for tile in range(len(streams)):
        lane = 0
        while lane < LANES:
            pair, first, count = locate_lane(tile, lane, coordinates)
            pair_word = u64(first_pair + pair) & LOW_HALF
            words = streams[tile, lane:]
            for half in range(2):
                for i in range(count):
                    coordinate = u64(first_coordinate + first + i)
                    counter = (coordinate & LOW_HALF, coordinate >> u64(32), pair_word, u64(half))
                    a, b, c, d = philox(counter, key_halves)
                    words[2 * half * LANES + i] = (a << u64(32)) | b
                    words[(2 * half + 1) * LANES + i] = (c << u64(32)) | d
            lane += count
