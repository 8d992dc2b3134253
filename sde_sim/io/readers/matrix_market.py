"""Matrix Market (.mtx) files."""

from pathlib import Path

import scipy

from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError

from .contents import UNNAMED, Contents, Entry


def read_mtx(path: Path) -> Contents:
    rows, columns, entries, _, field, _ = scipy.io.mminfo(path)
    if field == "pattern":
        raise InputError("it is a pattern file: it marks the non-zero entries but holds no values.")
    if rows * columns == 0:
        raise InputError(f"the matrix is empty ({rows} x {columns}).")
    require_memory(32 * max(entries, rows, columns), f"the declared {rows:,} x {columns:,} matrix")
    return {UNNAMED: Entry((rows, columns), lambda: scipy.io.mmread(path))}
