"""Sums and maxima over independent modes, from one formula for any workspace.

A formula takes an index and some arguments, and returns two tuples of floats for the modes at that index: terms to sum,
and terms whose largest is wanted, which counts from zero. It holds only arithmetic. So it runs on whole pieces, with
NumPy or torch, and for very many modes on the host it is compiled, to run on one mode at a time with no temporaries.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.options import core_count

from .workspace import HOST, Piece, Workspace, library, workspace_of

Index: TypeAlias = int | slice
Terms: TypeAlias = tuple[Piece, ...]
Formula: TypeAlias = Callable[..., tuple[Terms, Terms]]
Arguments: TypeAlias = tuple[Piece | float, ...]  # the first has an entry for each mode

_COMPILED_ABOVE = 2**19  # modes; for fewer, loading a compiled loop takes longer than it saves
_MOST_THREADS = 8  # more only wait for memory


def totals(
    formula: Formula, arguments: Callable[[slice], Arguments], size: int, workspace: Workspace
) -> tuple[Array, Array]:
    """The sums and the maxima. `arguments` gives the formula's for a piece of the modes."""
    pieces = workspace.pieces(size)
    if workspace is HOST and size > _COMPILED_ABOVE:
        from sde_sim._support.compiled_totals import compiled_totals  # imports Numba

        evaluate = compiled_totals(formula, arguments(slice(0, 1)))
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
