"""Gaussian noise in a form that LLVM vectorises: xoshiro256++ and a branch-free Box-Muller.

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

from .compiler import inlined, kernel

LANES = 128  # streams in a tile; a tile's working set stays in L1
WIDTH = 2 * LANES  # draws in a tile
_LOW = u64(0xFFFFFFFF)


def _bit_cast(source: Any, target: Any) -> Any:
    def cast(context: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(target))

        return target(source), emit

    return intrinsic(cast)


_bits64 = _bit_cast(types.float64, types.uint64)
_float64 = _bit_cast(types.uint64, types.float64)
_bits32 = _bit_cast(types.float32, types.uint32)
_float32 = _bit_cast(types.uint32, types.float32)


def _fit(function: Callable[[Any], Any], limit: float, degree: int, dtype: Any) -> tuple[Any, ...]:
    """Near-minimax coefficients in x^2 of an even function on |x| <= limit, highest first."""
    series = np.polynomial.Chebyshev.interpolate(lambda w: function(np.sqrt(w)), degree, (0, limit**2))
    return tuple(dtype(c) for c in series.convert(kind=np.polynomial.Polynomial).coef[::-1])


def _polynomials(dtype: Any, log: int, sine: int, cosine: int) -> tuple[tuple[Any, ...], ...]:
    # The angle t is in [-1/2, 1/2] quarter turns; sqrt(2) is folded in for the double angle.
    return (
        _fit(lambda s: -4 * np.arctanh(s) / s, 3 - math.sqrt(8), log, dtype),
        _fit(lambda t: math.sqrt(2) * np.sin(t * math.pi / 2) / t, 0.5, sine, dtype),
        _fit(lambda t: math.sqrt(2) * np.cos(t * math.pi / 2), 0.5, cosine, dtype),
    )


_LOG64, _SINE64, _COSINE64 = _polynomials(np.float64, 6, 5, 6)
_LOG32, _SINE32, _COSINE32 = _polynomials(np.float32, 2, 3, 3)
_ROOT_HALF64 = np.float64(math.sqrt(0.5)).view(u64)
_ROOT_HALF32 = f32(math.sqrt(0.5)).view(u32)
_TWO_LN2 = 2 * math.log(2)


@inlined
def _horner(coefficients: Any, x: Any) -> Any:
    total = coefficients[0]
    for index in range(1, len(coefficients)):
        total = total * x + coefficients[index]
    return total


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
def next_word(streams: Array, lane: int) -> Any:
    """One step of xoshiro256++ (Blackman and Vigna, 2021) in a flat tile of 4 * LANES words."""
    s0 = streams[lane]
    s1 = streams[LANES + lane]
    s2 = streams[2 * LANES + lane]
    s3 = streams[3 * LANES + lane]
    word = _rotate(s0 + s3, 23) + s0
    s2 ^= s0
    s3 ^= s1
    streams[lane] = s0 ^ s3
    streams[LANES + lane] = s1 ^ s2
    streams[2 * LANES + lane] = s2 ^ (s1 << u64(17))
    streams[3 * LANES + lane] = _rotate(s3, 45)
    return word


@inlined
def _squared_radius64(high: Any) -> Any:
    """-2 ln u for u = (high + 1/2) / 2^32, through u = m 2^e with m near 1."""
    # Or-ing an integer into the mantissa of 2^52 converts it; AVX2 has no such instruction.
    two52 = u64(0x4330000000000000)
    bits = _bits64(_float64(two52 | u64(high)) - (2.0**52 - 0.5))
    exponent = (bits - _ROOT_HALF64 + (u64(1) << u64(52))) >> u64(52)
    mantissa = _float64(bits - (exponent << u64(52)) + (u64(1) << u64(52)))
    s = (mantissa - 1.0) / (mantissa + 1.0)
    return ((2.0**52 + 33) - _float64(two52 | exponent)) * _TWO_LN2 + s * _horner(_LOG64, s * s)


@inlined
def _squared_radius32(high: Any) -> Any:
    bits = _bits32(f32(high) + f32(0.5))
    exponent = np.int32(np.int32(bits - _ROOT_HALF32) >> 23)
    mantissa = _float32(u32(bits - u32(exponent << 23)))
    s = (mantissa - f32(1)) / (mantissa + f32(1))
    return (f32(32) - f32(exponent)) * f32(_TWO_LN2) + s * _horner(_LOG32, s * s)


@inlined
def _pair64(squared_radius: Any, low: Any) -> Any:
    """31 bits pick an angle in a half turn, and the lowest bit the radius's sign."""
    radius = _float64(_bits64(math.sqrt(squared_radius)) | (u64(low) << u64(63)))
    t = _float64(u64(0x3FF0000000000000) | ((u64(low) | u64(1)) << u64(20))) - 1.5
    sine = t * _horner(_SINE64, t * t)
    cosine = _horner(_COSINE64, t * t)
    return radius * (1.0 - sine * sine), radius * (sine * cosine)


@inlined
def _pair32(squared_radius: Any, low: Any) -> Any:
    radius = _float32(u32(_bits32(np.sqrt(squared_radius)) | u32(low << u32(31))))
    t = f32(np.int32((low | u32(1)) ^ u32(0x80000000))) * f32(2.0**-32)
    sine = t * _horner(_SINE32, t * t)
    cosine = _horner(_COSINE32, t * t)
    return radius * (f32(1) - sine * sine), radius * (sine * cosine)


@inlined
def box_muller(halves: Array, normals: Array) -> None:
    """Turn LANES high halves, then LANES low halves, into the even paths' normals, then the odd paths'."""
    # Two short loops overlap in the processor better than one long dependency chain.
    if normals.itemsize == 8:
        for lane in range(LANES):
            normals[lane] = _squared_radius64(halves[lane])
        for lane in range(LANES):
            normals[lane], normals[LANES + lane] = _pair64(normals[lane], halves[LANES + lane])
    else:
        for lane in range(LANES):
            normals[lane] = _squared_radius32(halves[lane])
        for lane in range(LANES):
            normals[lane], normals[LANES + lane] = _pair32(f32(normals[lane]), halves[LANES + lane])


@inlined
def draw_tile(streams: Array, halves: Array, normals: Array) -> None:
    """Advance a tile of streams by one step. `halves` is uint32 scratch of size WIDTH."""
    # A 64-bit value in the float32 loops would halve their vector width, so split the words here.
    for lane in range(LANES):
        word = next_word(streams, lane)
        halves[lane] = u32(word >> u64(32))
        halves[LANES + lane] = u32(word)
    box_muller(halves, normals)


@inlined
def draw_flat(streams: Array, halves: Array, normals: Array, out: Array) -> None:
    """Fill out[0] for the even paths and out[1] for the odd ones, tile by tile."""
    for tile in range(len(streams)):
        draw_tile(streams[tile], halves, normals)
        for parity in range(2):
            target = out[parity, tile * LANES : (tile + 1) * LANES]
            source = normals[parity * LANES :]
            for lane in range(target.size):
                target[lane] = source[lane]


@kernel
def seed_streams(key: Any, first_pair: int, pairs: int, first_coordinate: int, coordinates: int) -> Any:
    """Tiles of xoshiro states, pair by pair and within a pair coordinate by coordinate."""
    tiles = -(-pairs * coordinates // LANES)
    streams = np.empty((tiles, 4 * LANES), np.uint64)
    key_halves = (key & _LOW, key >> u64(32))
    for index in range(tiles * LANES):
        tile, lane = divmod(index, LANES)
        pair = u64(first_pair + index // coordinates)
        coordinate = u64(first_coordinate + index % coordinates)
        for half in range(2):
            a, b, c, d = philox((coordinate & _LOW, coordinate >> u64(32), pair & _LOW, u64(half)), key_halves)
            streams[tile, 2 * half * LANES + lane] = (a << u64(32)) | b
            streams[tile, (2 * half + 1) * LANES + lane] = (c << u64(32)) | d
    return streams


@kernel
def fill_normals(streams: Array, out: Array) -> None:
    """`draw_flat` for callers outside a kernel."""
    draw_flat(streams, np.empty(WIDTH, np.uint32), np.empty(WIDTH, out.dtype), out)
