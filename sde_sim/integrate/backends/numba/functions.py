"""Compiling the two things that the Numba ensemble is given as Python: a user's terms, and a solver's step.

A term becomes a loop over one tile, which the kernel calls through a C pointer. So only that loop is compiled for each
new function, and the kernel stays in the cache.

A solver's `step` is called once, on symbols that record its arithmetic as text. That text becomes a function of one
tile, with one fused loop before each call of a term and no temporary arrays.
"""

import math
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numba
import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.code import converted, fingerprint, plain_function
from sde_sim._support.jit import Kernel
from sde_sim.integrate.sde import SDE, UserTerm
from sde_sim.integrate.solvers import Solver

from .compiler import inlined, prefer_wide_vectors
from .noise import LANES

# A ctypes function of (t, x, out, coordinates), where x and out are (coordinates, LANES). It returns 0 if it raised.
Pointer: TypeAlias = Any
FINITE, RAISED, NOT_FINITE = range(3)  # the outcomes of a step

_DOUBLES = numba.types.CPointer(numba.float64)
_SIGNATURE = numba.int64(numba.float64, _DOUBLES, _DOUBLES, numba.int64)
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}}
_compiled_terms: dict[str, Kernel] = {}  # by fingerprint; None for a function that does not compile


def compile_term(term: UserTerm) -> Pointer | None:
    """Return a pointer to the compiled term, or None if Numba cannot compile its function."""
    given = term.function
    function = plain_function(given) or (lambda x: given(x))
    try:
        key = fingerprint(function, term.convention)  # This covers the values that it reads, which Numba freezes.
    except Exception:  # It reads something that cannot even be pickled.
        return None
    if key not in _compiled_terms:
        _compiled_terms[key] = _c_function(function, term.is_coupled)
    return _compiled_terms[key] and _compiled_terms[key].ctypes


def _c_function(function: Callable[..., object], takes_a_point: bool) -> Kernel:
    try:
        with warnings.catch_warnings(action="ignore"):
            compiled = converted(function, numba.njit(boundscheck=True, **_OPTIONS))
            loop = numba.njit(**_OPTIONS)(
                _loop_over_points(compiled) if takes_a_point else _loop_over_entries(compiled)
            )

            def guarded(t: float, x: Any, out: Any, coordinates: int) -> int:
                shape = coordinates, LANES
                try:  # An exception cannot pass through a C function.
                    loop(numba.carray(x, shape), numba.carray(out, shape))
                except Exception:
                    return 0
                return 1

            return numba.cfunc(_SIGNATURE, **_OPTIONS)(guarded)
    except Exception:  # Numba's errors have no common base.
        return None


def _loop_over_entries(function: Kernel) -> Callable[[Array, Array], None]:
    def loop(x: Array, out: Array) -> None:
        prefer_wide_vectors()
        for j in range(len(x)):
            for lane in range(LANES):
                out[j, lane] = function(x[j, lane])

    return loop


def _loop_over_points(function: Kernel) -> Callable[[Array, Array], None]:
    def loop(x: Array, out: Array) -> None:
        point = np.empty(len(x))
        for lane in range(LANES):
            for j in range(len(x)):
                point[j] = x[j, lane]
            value = np.asarray(function(point)).ravel()
            if value.size != 1 and value.size != len(x):
                raise ValueError
            for j in range(len(x)):
                out[j, lane] = value[min(j, value.size - 1)]

    return loop


class CompiledStep(NamedTuple):
    function: Kernel  # with the signature and the outcomes that `_STEP` shows
    buffers: int  # the number of rows that `drifts` and `diffusions` need
    source: str


# `drifts` and `diffusions` get a row for each call of that term. A diffusion that is constant is never called, so its
# rows must already hold its values. A path that has stopped may run away without harm.
_STEP = """
def step(drift, diffusion, varies, t, dt, x, normals, draw, drifts, diffusions, survival_weights, moved):
    prefer_wide_vectors()
    root_dt = math.sqrt(dt)
{calls}
    finite = True
    for j in range(len(x)):
        for lane in range(LANES):
            value = {result}
            moved[j, lane] = value
            finite &= (abs(value) < 1e150) | (survival_weights[lane] < 1)
    return FINITE if finite else NOT_FINITE
"""
_STORE_POINT = """
    for j in range(len(x)):
        for lane in range(LANES):
            moved[j, lane] = {point}
"""
_CALL_TERM = """
    if {needed} and not {term}({time}, {array}.ctypes, {term}s[{row}].ctypes, len(x)):
        return RAISED
"""
_OPERATORS = {np.add: "+", np.subtract: "-", np.multiply: "*", np.true_divide: "/", np.power: "**"}


class _Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """A number in the generated code. Arithmetic on it builds the source text of the result."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: "_Symbol | float", out: object = None
    ) -> "_Symbol":
        operands = [_text(operand) for operand in inputs]
        if ufunc in _OPERATORS:
            return _Symbol(f"({operands[0]} {_OPERATORS[ufunc]} {operands[1]})")
        return _Symbol(f"np.{ufunc.__name__}({', '.join(operands)})")


def _text(value: _Symbol | float) -> str:
    return value.text if isinstance(value, _Symbol) else f"({float(value)!r})"


@cache
def compile_step(solver: type[Solver]) -> CompiledStep:
    """Trace a solver's `step`, and compile the code that the trace leaves."""
    x = _Symbol("x[j, lane]")
    calls: list[str] = []
    rows = {"drift": 0, "diffusion": 0}

    def symbolic_term(term: str, needed: str) -> Callable[..., Any]:
        def call(t: _Symbol, point: _Symbol) -> _Symbol:
            if point is not x:
                calls.append(_STORE_POINT.format(point=_text(point)))
            array = "x" if point is x else "moved"
            row = rows[term]
            rows[term] += 1
            calls.append(_CALL_TERM.format(needed=needed, term=term, time=_text(t), array=array, row=row))
            return _Symbol(f"{term}s[{row}, j, lane]")

        return call

    drift = symbolic_term("drift", needed="True")
    diffusion = symbolic_term("diffusion", needed="varies")
    sde = SDE(drift=drift, diffusion=diffusion, noise=solver.noises[0], coupled=True)
    symbols: list[Any] = [_Symbol("dt"), _Symbol("t"), x, _Symbol("(root_dt * normals[j, draw, lane])")]
    dt, *arguments = symbols
    result: Any = solver(sde, dt).step(*arguments)
    source = _STEP.format(calls="".join(calls), result=_text(result))
    scope = {**globals(), "math": math}
    exec(source, scope)
    return CompiledStep(inlined(scope["step"]), max(rows.values()), source)
