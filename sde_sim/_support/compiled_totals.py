"""A formula's sums and maxima over many modes, compiled into one loop that LLVM vectorises."""

from collections.abc import Callable
from functools import cache
from typing import TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic
from numpy.typing import ArrayLike

from .checks import Array
from .code import converted, fingerprint, rebound
from .jit import Kernel, compiled

Floats: TypeAlias = tuple[float, ...]
FORMULA: Callable[..., tuple[Floats, Floats]]  # see `_compiled_loop`


def _entry_by_entry(combine: Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]) -> Kernel:
    """A function of two tuples. A loop over their entries would keep them out of registers."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, tuples: list[ir.Value]) -> ir.Value:
        kind = signature.return_type
        entries = [combine(builder, *(builder.extract_value(each, k) for each in tuples)) for k in range(len(kind))]
        return context.make_tuple(builder, kind, entries)

    return intrinsic(lambda context, first, second: (first(first, second), emit))


@_entry_by_entry
def _added(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.fadd(a, b, flags=["reassoc"])


@_entry_by_entry
def _larger(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Right unless both are negative. A float's maximum vectorises only if NaN is ruled out, so compare the bits."""
    left, right = (builder.bitcast(each, ir.IntType(64)) for each in (a, b))
    return builder.bitcast(builder.select(builder.icmp_signed(">", left, right), left, right), a.type)


def _loop(arguments: tuple[Array, ...]) -> tuple[Floats, Floats]:
    sums, maxima = FORMULA(0, *arguments)  # noqa: F821
    for mode in range(1, len(arguments[0])):
        summed, compared = FORMULA(mode, *arguments)  # noqa: F821
        sums = _added(sums, summed)
        maxima = _larger(maxima, compared)
    return sums, maxima


@cache
def _compiled_loop(formula: Callable[..., object], dimensions: tuple[int, ...]) -> Kernel:
    """`_loop` for this formula. One signature serves read-only arrays too, so it is compiled once."""
    real = numba.float64
    kinds = [numba.types.Array(real, count, "C", readonly=True) if count else real for count in dimensions]
    inlined = converted(formula, numba.njit(forceinline=True, error_model="numpy"))
    # Numba's cache sees an edit only in this file, so the loop's name carries a digest of the formula.
    loop = compiled(rebound(_loop, {"FORMULA": inlined}, fingerprint(formula)), nogil=True, error_model="numpy")
    loop.compile((numba.types.Tuple(kinds),))
    loop.disable_compile()
    return loop


def compiled_totals(
    formula: Callable[..., object], example: tuple[Array | float, ...]
) -> Callable[[tuple[Array | float, ...]], tuple[ArrayLike, ArrayLike]]:
    """From arguments like `example` to the sums, and to the maxima where those are positive."""
    loop = _compiled_loop(formula, tuple(map(np.ndim, example)))
    return lambda arguments: loop(tuple(np.ascontiguousarray(each) if np.ndim(each) else each for each in arguments))
