"""From random bits to normal draws: Box and Muller's (1958) transform, without branches so that LLVM vectorises it.

It works in float32 whatever the state's precision. The radius holds only 32 random bits, so float64 would double the
cost and move a draw by about 1e-7.

Gaussian noise in a form that LLVM vectorises: a tile of xoshiro256++ streams, advanced together.

One stream serves one coordinate of two neighbouring paths, and gives each a draw per step. The
radius comes from 32 bits, so no draw exceeds 6.77 standard deviations.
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

from .compiler import Kernel, inlined, kernel, prefer_wide_vectors


def _bit_cast(source: types.Type, target: types.Type) -> Kernel:
    def cast(context: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(target))

        return target(source), emit

    return intrinsic(cast)


def _fit(function: Callable[[Array], Array], limit: float, degree: int) -> tuple[f32, ...]:
    """Near-minimax coefficients in x^2 of an even function on |x| <= limit, highest first."""
    series = np.polynomial.Chebyshev.interpolate(lambda w: function(np.sqrt(w)), degree, (0, limit**2))
    return tuple(map(f32, series.convert(kind=np.polynomial.Polynomial).coef[::-1]))


_bits = _bit_cast(types.float32, types.uint32)
_float = _bit_cast(types.uint32, types.float32)
_LOG = _fit(lambda s: -4 * np.arctanh(s) / s, 3 - math.sqrt(8), 2)
# The angle t is in [-1/2, 1/2] quarter turns; sqrt(2) is folded in for the double angle.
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
    """-2 ln u for u = (high + 1/2) / 2^32, through u = m 2^e with m near 1."""
    bits = _bits(f32(high) + f32(0.5))
    exponent = np.int32(np.int32(bits - _ROOT_HALF) >> 23)
    mantissa = _float(u32(bits - u32(exponent << 23)))
    s: f32 = (mantissa - f32(1)) / (mantissa + f32(1))
    series: f32 = s * _horner(_LOG, s * s)
    return (f32(32) - f32(exponent)) * _TWO_LN2 + series


@inlined
def normal_pair(squared: f32, low: u32) -> tuple[f32, f32]:
    """31 bits pick an angle in a half turn, and the lowest bit the radius's sign."""
    radius = _float(u32(_bits(np.sqrt(squared)) | u32(low << u32(31))))
    t = f32(np.int32((low | u32(1)) ^ u32(0x80000000))) * f32(2.0**-32)
    sine = t * _horner(_SINE, t * t)
    cosine = _horner(_COSINE, t * t)
    return radius * (f32(1) - sine * sine), radius * (sine * cosine)


LANES = 128  # streams in a tile; a tile's working set stays in L1
WIDTH = 2 * LANES  # draws in a tile
BURST = 4  # steps that a state stays in registers for; storing it after each would bound the speed
_LOW = u64(0xFFFFFFFF)
State = tuple[u64, u64, u64, u64]


@inlined
def _aligned(size: int, dtype: type[np.generic]) -> Array:
    """Starting on a cache line."""
    raw = np.empty(size + 16, dtype)
    skipped = (64 - np.int64(raw.ctypes.data) % 64) % 64 // raw.itemsize
    return raw[skipped : skipped + size]


@inlined
def scratch() -> tuple[Array, Array]:
    """The `halves` and `normals` that drawing needs."""
    return _aligned(BURST * WIDTH, np.uint32), _aligned(BURST * WIDTH, np.float32)


@inlined
def _rotate(word: Any, count: int) -> Any:
    return (word << u64(count)) | (word >> u64(64 - count))


@inlined
def philox(counter: Any, key: Any) -> Any:
    """Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011) on 32-bit words held in uint64."""
    c0, c1, c2, c3 = counter
    k0, k1 = key
    for _ in range(10):
        first = u64(0xD2511F53) * c0
        second = u64(0xCD9E8D57) * c2
        c0 = (second >> u64(32)) ^ c1 ^ k0
        c1 = second & _LOW
        c2 = (first >> u64(32)) ^ c3 ^ k1
        c3 = first & _LOW
        k0 = (k0 + u64(0x9E3779B9)) & _LOW
        k1 = (k1 + u64(0xBB67AE85)) & _LOW
    return c0, c1, c2, c3


@inlined
def _load(streams: Array, lane: int) -> State:
    return streams[lane], streams[LANES + lane], streams[2 * LANES + lane], streams[3 * LANES + lane]


@inlined
def _store(streams: Array, lane: int, state: State) -> None:
    streams[lane], streams[LANES + lane], streams[2 * LANES + lane], streams[3 * LANES + lane] = state


@inlined
def _xoshiro(state: State) -> tuple[u64, State]:
    """One step of xoshiro256++ (Blackman and Vigna, 2021)."""
    s0, s1, s2, s3 = state
    word = _rotate(s0 + s3, 23) + s0
    s2 ^= s0
    s3 ^= s1
    return word, (s0 ^ s3, s1 ^ s2, s2 ^ (s1 << u64(17)), _rotate(s3, 45))


@inlined
def next_word(streams: Array, lane: int) -> u64:
    """From a flat tile of 4 * LANES words."""
    word: u64
    word, state = _xoshiro(_load(streams, lane))
    _store(streams, lane, state)
    return word


def _drawing(steps: int) -> Kernel:
    """The count is compiled in, so that LLVM unrolls the steps and vectorises the lanes."""
    pairs = steps * LANES

    def draw(streams: Array, halves: Array, normals: Array) -> None:
        """`normals` gets LANES draws for each step of the even paths, and then those of the odd paths."""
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
        for i in range(pairs):
            normals[i] = squared_radius(halves[i])
        for i in range(pairs):
            normals[i], normals[pairs + i] = normal_pair(normals[i], halves[pairs + i])

    return inlined(draw)


draw_tile = _drawing(1)
draw_burst = _drawing(BURST)


@inlined
def draw_flat(streams: Array, halves: Array, normals: Array, out: Array) -> None:
    """Fill out[0] for the even paths and out[1] for the odd ones, tile by tile."""
    prefer_wide_vectors()
    for tile in range(len(streams)):
        draw_tile(streams[tile], halves, normals)
        for parity in range(2):
            target = out[parity, tile * LANES : (tile + 1) * LANES]
            source = normals[parity * LANES :]
            for lane in range(target.size):
                target[lane] = source[lane]


@inlined
def stretch_at(tile: int, lane: int, size: int) -> tuple[int, int, int]:
    """A lane's pair and coordinate, and how many lanes of its tile, from it on, belong to that pair."""
    pair, coordinate = divmod(tile * LANES + lane, size)
    return pair, coordinate, min(LANES - lane, size - coordinate)


@inlined
def _seed(streams: Array, key: tuple[u64, u64], pair: u64, first_coordinate: int, count: int) -> None:
    prefer_wide_vectors()
    for half in range(2):
        for lane in range(count):
            coordinate = u64(first_coordinate + lane)
            a, b, c, d = philox((coordinate & _LOW, coordinate >> u64(32), pair & _LOW, u64(half)), key)
            streams[2 * half * LANES + lane] = (a << u64(32)) | b
            streams[(2 * half + 1) * LANES + lane] = (c << u64(32)) | d


@kernel
def seed_streams(key: Any, first_pair: int, pairs: int, first_coordinate: int, coordinates: int) -> Any:
    """Tiles of xoshiro states, pair by pair and within a pair coordinate by coordinate."""
    tiles = -(-pairs * coordinates // LANES)
    streams = _aligned(tiles * 4 * LANES, np.uint64).reshape(tiles, 4 * LANES)
    key_halves = (key & _LOW, key >> u64(32))
    for tile in range(tiles):
        lane = 0
        while lane < LANES:
            pair, first, count = stretch_at(tile, lane, coordinates)
            _seed(streams[tile, lane:], key_halves, u64(first_pair + pair), first_coordinate + first, count)
            lane += count
    return streams


@kernel
def fill_normals(streams: Array, out: Array) -> None:
    """`draw_flat` for callers outside a kernel."""
    halves, normals = scratch()
    draw_flat(streams, halves, normals, out)
