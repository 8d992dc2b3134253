"""Compiling a user's function that cannot be traced, inside a loop that calls it for each path.

Numba does not always mean what Python does, so the callers check the results. Nothing is cached, since the function
may read values that have changed.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.code import converted, plain_function
from sde_sim._support.jit import Kernel


def _compiled(function: Callable[..., Any]) -> Kernel | None:
    plain = plain_function(function)
    return plain and converted(plain, numba.njit(boundscheck=True, error_model="numpy"))


@numba.njit
def _add_value(value: Any, total: Array) -> None:
    entries = np.asarray(value).ravel()
    if entries.size != 1 and entries.size != total.size:
        raise ValueError
    for index in range(total.size):
        total[index] += entries[min(index, entries.size - 1)]


def compile_term(function: Callable[..., Any], *, takes_time: bool, takes_a_number: bool) -> Kernel | None:
    """Return `loop(points, t, values)`, which fills a row of `values` for each point, and may overwrite the points."""
    call = _compiled(function)
    if call is None:
        return None

    def loop(points: Array, t: float, values: Array) -> None:
        values[:] = 0
        for path in range(len(points)):
            # Numba keeps only the branch that these constants choose.
            if takes_time and takes_a_number:
                _add_value(call(t, points[path, 0]), values[path])
            elif takes_time:
                _add_value(call(t, points[path]), values[path])
            elif takes_a_number:
                _add_value(call(points[path, 0]), values[path])
            else:
                _add_value(call(points[path]), values[path])

    return numba.njit(loop)


def compile_gradient(function: Callable[..., Any]) -> Kernel | None:
    """Return `loop(points, batch_size, rng)`, which gives each point the mean of that many stochastic gradients."""
    call = _compiled(function)
    if call is None:
        return None

    def loop(points: Array, batch_size: int, rng: np.random.Generator) -> Array:
        totals = np.zeros(points.shape)
        for _ in range(batch_size):
            for path in range(len(points)):
                _add_value(call(points[path].copy(), rng), totals[path])
        return totals / batch_size

    return numba.njit(loop)
