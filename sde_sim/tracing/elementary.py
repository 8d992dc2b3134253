"""exp, log, sin, cos, tanh and powers on vectors of float64, without branches.

NumPy's own loops for these are scalar on most processors, and no portable library offers vector ones to a JIT compiler.
Each function here reduces its argument to a short interval and sums a Taylor series, to within 4 units in the last
place. It also returns a mask of the lanes for which that holds. The others, such as infinities, are left to NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

Mask = Any  # an LLVM vector of bits
_ROUNDER = 1.5 * 2.0**52  # Adding this rounds a number to a whole one, which the sum's low bits then hold.
# Constants in parts whose last bits are zero, so that a whole multiple of each is exact (Cody and Waite, 1980).
_LN2 = (0.6931471803691238, 1.9082149292705877e-10)
_PI = (3.1415926534682512, 1.2154201012607932e-10, 4.044532497422333e-21, 1.6956855320737799e-31)


@dataclass(frozen=True)
class Vector:
    """An LLVM vector with Python's operators. `writer` is a `VectorWriter`."""

    writer: Any
    register: Any

    def _of(self, value: Vector | float) -> Any:
        return value.register if isinstance(value, Vector) else self.writer.constant(float(value))

    def _binary(self, name: str, other: Vector | float) -> Vector:
        return Vector(self.writer, getattr(self.writer.builder, name)(self.register, self._of(other)))

    def __add__(self, other: Vector | float) -> Vector:
        return self._binary("fadd", other)

    def __sub__(self, other: Vector | float) -> Vector:
        return self._binary("fsub", other)

    def __mul__(self, other: Vector | float) -> Vector:
        return self._binary("fmul", other)

    def __truediv__(self, other: Vector | float) -> Vector:
        return self._binary("fdiv", other)

    def __lt__(self, other: Vector | float) -> Mask:
        return self.writer.builder.fcmp_ordered("<", self.register, self._of(other))

    def __gt__(self, other: Vector | float) -> Mask:
        return self.writer.builder.fcmp_ordered(">", self.register, self._of(other))

    def call(self, intrinsic: str, *others: Vector | float) -> Vector:
        return Vector(self.writer, self.writer.intrinsic(intrinsic, self.register, *map(self._of, others)))

    def __abs__(self) -> Vector:
        return self.call("fabs")

    def times_plus(self, factor: Vector | float, term: Vector | float) -> Vector:
        return self.call("fmuladd", factor, term)

    def unless(self, mask: Mask, other: Vector | float) -> Vector:
        return Vector(self.writer, self.writer.builder.select(mask, self._of(other), self.register))

    def on_bits(self, name: str, other: Vector | int) -> Vector:
        """Apply an integer instruction to the bits of the numbers."""
        builder = self.writer.builder
        words = ir.VectorType(ir.IntType(64), self.writer.lanes)
        second = builder.bitcast(other.register, words) if isinstance(other, Vector) else words([other] * words.count)
        result = getattr(builder, name)(builder.bitcast(self.register, words), second)
        return Vector(self.writer, builder.bitcast(result, self.writer.type))

    def both(self, first: Mask, second: Mask) -> Mask:
        return self.writer.builder.and_(first, second)

    def either(self, first: Mask, second: Mask) -> Mask:
        return self.writer.builder.or_(first, second)


def _bits(value: float) -> int:
    return int(np.float64(value).view(np.int64))


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Sum the series by Horner's rule. The lowest coefficient comes first."""
    total = x.times_plus(coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        total = total.times_plus(x, coefficient)
    return total


def _less_multiples(x: Vector, count: Vector, parts: Sequence[float]) -> Vector:
    for part in parts:
        x = count.times_plus(-part, x)
    return x


def _exponential_parts(x: Vector) -> tuple[Vector, Vector]:
    """Return 2ᵏ and eʳ − 1, where x = k ln 2 + r and |r| ≤ ½ ln 2."""
    rounded = x.times_plus(1 / math.log(2), _ROUNDER)
    r = _less_multiples(x, rounded - _ROUNDER, _LN2)
    series = _polynomial(r, [1 / math.factorial(n) for n in range(2, 14)])
    return rounded.on_bits("shl", 52).on_bits("add", _bits(1.0)), (r * r).times_plus(series, r)


def _exp(x: Vector) -> tuple[Vector, Mask]:
    vanishes = x < -746
    scale, rest = _exponential_parts(x.unless(vanishes, 0.0))
    return scale.times_plus(rest, scale).unless(vanishes, 0.0), x.either(abs(x) < 700, vanishes)


def _expm1(x: Vector) -> tuple[Vector, Mask]:
    scale, rest = _exponential_parts(x.unless(x < -40, -40.0))
    return scale.times_plus(rest, scale - 1), x < 700


def _tanh(x: Vector) -> tuple[Vector, Mask]:
    """Use tanh |x| = e / (e + 2) for e = exp(2 |x|) − 1, which does not cancel near zero."""
    doubled = abs(x) * 2
    e, is_ordinary = _expm1(doubled.unless(doubled > 40, 40.0))
    return (e / (e + 2)).call("copysign", x), is_ordinary


def _log(x: Vector) -> tuple[Vector, Mask]:
    """Use ln x = k ln 2 + 2 artanh s, where x = 2ᵏ m with √½ ≤ m < √2, and s = (m − 1) / (m + 1)."""
    shifted = x.on_bits("add", _bits(1.0) - _bits(math.sqrt(0.5)))
    k = shifted.on_bits("lshr", 52).on_bits("or_", _bits(2.0**52)) - (2.0**52 + 1023)
    m = shifted.on_bits("and_", 2**52 - 1).on_bits("add", _bits(math.sqrt(0.5)))
    s = (m - 1) / (m + 1)
    square = s * s
    series = (s * square).times_plus(_polynomial(square, [2 / n for n in range(3, 23, 2)]), k * _LN2[1])
    return k.times_plus(_LN2[0], s.times_plus(2.0, series)), x.both(x > 1e-300, x < 1e300)


def _log1p(x: Vector) -> tuple[Vector, Mask]:
    """Correct ln(1 + x) for the rounding of the sum."""
    total = x + 1
    logarithm, is_ordinary = _log(total)
    return logarithm + (x - (total - 1)) / total, is_ordinary


def _power(x: Vector, y: Vector) -> tuple[Vector, Mask]:
    """Use exp(y ln x). Its error grows with |y ln x|, to about 1e-14 at the most that is allowed."""
    logarithm, is_positive = _log(x)
    exponent = y * logarithm
    scale, rest = _exponential_parts(exponent)
    return scale.times_plus(rest, scale), x.both(is_positive, abs(exponent) < 32)


def _sine(x: Vector, phase: float) -> tuple[Vector, Mask]:
    """Return sin(x + π · phase), as (−1)ᵏ sin r, where x + π · phase = k π + r and |r| ≤ π / 2."""
    rounded = x.times_plus(1 / math.pi, phase) + _ROUNDER
    r = _less_multiples(x, rounded - _ROUNDER - phase, _PI)
    square = r * r
    series = _polynomial(square, [(-1) ** (n // 2) / math.factorial(n) for n in range(3, 23, 2)])
    return (r * square).times_plus(series, r).on_bits("xor", rounded.on_bits("shl", 63)), abs(x) < 1e6


ELEMENTARY: dict[np.ufunc, Callable[..., tuple[Vector, Mask]]] = {
    np.exp: _exp,
    np.expm1: _expm1,
    np.tanh: _tanh,
    np.log: _log,
    np.log1p: _log1p,
    np.power: _power,
    np.sin: lambda x: _sine(x, 0.0),
    np.cos: lambda x: _sine(x, 0.5),
}
