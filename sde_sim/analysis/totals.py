"""Sums and maxima over independent modes, from one formula for any workspace.

A formula takes an index and some arguments, and returns two tuples of floats for the modes at that index: terms to sum,
and terms whose largest is wanted, which counts from zero. It holds only arithmetic. So it runs on whole pieces, with
NumPy or torch, and for very many modes on the host it is compiled, to run on one mode at a time with no temporaries.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import TypeAlias

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.code import converted, fingerprint, rebound
from sde_sim._support.workspace import HOST, Piece, Workspace, library, workspace_of
from sde_sim.simulation.arguments import core_count

Index: TypeAlias = int | slice
Terms: TypeAlias = tuple[Piece, ...]
Formula: TypeAlias = Callable[..., tuple[Terms, Terms]]
Arguments: TypeAlias = tuple[Piece | float, ...]  # the first has an entry for each mode

_COMPILED_ABOVE = 2**19  # modes; for fewer, loading a compiled loop takes longer than it saves
_MOST_THREADS = 8  # more only wait for memory
FORMULA: Formula  # see `_compiled_loop`


def totals(
    formula: Formula, arguments: Callable[[slice], Arguments], size: int, workspace: Workspace
) -> tuple[Array, Array]:
    """The sums and the maxima. `arguments` gives the formula's for a piece of the modes."""
    pieces = workspace.pieces(size)
    if workspace is HOST and size > _COMPILED_ABOVE:
        evaluate = _mode_by_mode(formula, arguments(slice(0, 1)))
        with ThreadPoolExecutor(min(core_count(), _MOST_THREADS)) as pool:
            found = list(pool.map(lambda modes: evaluate(arguments(modes)), pieces))
    else:
        found = [_at_once(formula, arguments(modes)) for modes in pieces]
    sums, maxima = zip(*found, strict=True)
    return np.sum(sums, axis=0), np.max(maxima, axis=0, initial=0)


def _at_once(formula: Formula, arguments: Arguments) -> tuple[Array, Array]:
    summed, compared = formula(slice(None), *arguments)
    xp = library(summed[0])
    fetch = workspace_of(summed[0]).fetch
    return fetch(xp.stack([term.sum() for term in summed])), fetch(xp.stack([term.max() for term in compared]))


def _mode_by_mode(formula: Formula, example: Arguments) -> Callable[[Arguments], tuple[Array, Array]]:
    loop = _compiled_loop(formula, tuple(map(np.ndim, example)))
    return partial(_looped, loop, tuple(map(len, formula(slice(None), *example))))


def _looped(loop: Callable[..., None], counts: tuple[int, ...], arguments: Arguments) -> tuple[Array, Array]:
    sums, maxima = map(np.zeros, counts)
    loop(sums, maxima, arguments)
    return sums, maxima


def _loop(sums: Array, maxima: Array, arguments: Terms) -> None:
    for mode in range(len(arguments[0])):
        summed, compared = FORMULA(mode, *arguments)  # noqa: F821
        for k in range(len(summed)):
            sums[k] += summed[k]
        for k in range(len(compared)):
            maxima[k] = max(maxima[k], compared[k])


@cache
def _compiled_loop(formula: Formula, dimensions: tuple[int, ...]) -> Callable[..., None]:
    """`_loop` for this formula. One signature serves views of every layout, so it is compiled once."""
    import numba

    from sde_sim._support.jit import compiled

    real = numba.float64
    kinds = [numba.types.Array(real, count, "A", readonly=True) if count else real for count in dimensions]
    inlined = converted(formula, numba.njit(forceinline=True, error_model="numpy"))
    # Numba's cache sees an edit only in this file, so the loop's name carries a digest of the formula.
    loop = compiled(rebound(_loop, {"FORMULA": inlined}, fingerprint(formula)), nogil=True, error_model="numpy")
    loop.compile(numba.void(real[::1], real[::1], numba.types.Tuple(kinds)))
    loop.disable_compile()
    return loop
