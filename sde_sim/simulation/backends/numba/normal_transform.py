"""From random bits to normal draws: Box and Muller's (1958) transform, without branches so that LLVM vectorises it.

It works in float32 whatever the state's precision. The radius holds only 32 random bits, so float64 would double the
cost and move a draw by about 1e-7.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy import float32 as f32
from numpy import uint32 as u32

from sde_sim._support.checks import Array

from .compiler import Kernel, inlined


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
