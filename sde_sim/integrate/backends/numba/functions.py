"""Compiling a user's function into a loop over a tile.

The kernel calls it through a pointer. So only this loop is compiled for each function, and the kernel stays cached.
"""

import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import numba
import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.code import converted, fingerprint, plain_function
from sde_sim.integrate.sde import Field, Takes

from .compiler import Kernel, prefer_wide_vectors
from .noise import LANES

Pointer: TypeAlias = Any  # a ctypes function of (x, out, coordinates), both (coordinates, LANES); 0 if it raised
_SIGNATURE = numba.int64(numba.types.CPointer(numba.float64), numba.types.CPointer(numba.float64), numba.int64)
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}}
_loops: dict[str, Kernel] = {}  # None for a function that does not compile


def pointer_to(field: Field) -> Pointer | None:
    """None if Numba cannot compile it."""
    given = field.function
    function = plain_function(given) or (lambda x: given(x))
    try:
        # With the values that it reads, as Numba freezes them.
        key = fingerprint(function, field.takes)
    except Exception:  # it reads something that cannot even be pickled
        return None
    if key not in _loops:
        _loops[key] = _compiled(function, field.takes)
    return _loops[key] and _loops[key].ctypes


def _compiled(function: Callable[..., Any], takes: Takes) -> Kernel:
    try:
        with warnings.catch_warnings(action="ignore"):
            inner = converted(function, numba.njit(boundscheck=True, **_OPTIONS))
            loop = numba.njit(**_OPTIONS)(_by_point(inner) if takes is Takes.POINT else _by_entry(inner))

            def guarded(x: Any, out: Any, coordinates: int) -> int:
                shape = coordinates, LANES
                try:  # an exception cannot pass through a C function
                    loop(numba.carray(x, shape), numba.carray(out, shape))
                except Exception:
                    return 0
                return 1

            return numba.cfunc(_SIGNATURE, **_OPTIONS)(guarded)
    except Exception:  # Numba's errors have no common base
        return None


def _by_entry(function: Kernel) -> Callable[[Array, Array], None]:
    def loop(x: Array, out: Array) -> None:
        prefer_wide_vectors()
        for j in range(len(x)):
            for lane in range(LANES):
                out[j, lane] = function(x[j, lane])

    return loop


def _by_point(function: Kernel) -> Callable[[Array, Array], None]:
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
