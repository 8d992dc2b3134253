"""Matrix Market files, plain or gzipped. scipy.io.mmread is not used: it reads 2.5D+02 and 2,5 up to the junk."""

import gzip
import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import scipy

from sde_sim._support.checks import ROUNDING_ALLOWANCE, Array
from sde_sim._support.memory import require_memory
from sde_sim._support.text import warn
from sde_sim.errors import CurvatureWarning, InputError

from .contents import UNNAMED, Contents, loaded
from .text_cells import Line


def read_mtx(path: Path) -> Contents:
    opened = gzip.open if path.suffix.lower() == ".gz" else open
    with opened(path, "rt", encoding="utf-8-sig", errors="replace") as stream:
        banner = stream.readline()
        lines = _content(enumerate(stream, 2))
        _, sizes = next(lines, (0, ""))
        rows, columns, entries, layout, field, symmetry = scipy.io.mminfo(io.BytesIO(f"{banner}{sizes}\n".encode()))
        _check_header(rows, columns, field, symmetry)
        indices = 2 if layout == "coordinate" else 0  # on each line
        size = 32 * max((indices + 1) * entries, rows, columns)
        require_memory(size, f"the declared {rows:,} x {columns:,} matrix")
        table = _numbers(islice(lines, entries + 1), indices + (2 if field == "complex" else 1))
    values = table[:, -2] + 1j * table[:, -1] if field == "complex" else table[:, -1]
    symmetric = symmetry != "general"
    if not indices:
        return {UNNAMED: loaded(_dense(values, rows, columns, symmetric))}
    _require_count(len(values), entries)
    matrix = _sparse(table[:, :2], values, rows, columns)
    if not symmetric and rows == columns:
        _refuse_one_triangle(matrix)
    return {UNNAMED: loaded(_mirrored(matrix) if symmetric else matrix)}


def _content(lines: Iterator[Line]) -> Iterator[Line]:
    for number, line in lines:
        if text := line.partition("%")[0].partition("#")[0].strip():
            yield number, text


def _check_header(rows: int, columns: int, field: str, symmetry: str) -> None:
    if field == "pattern":
        raise InputError("it is a pattern file: it marks the non-zero entries but holds no values.")
    if rows * columns == 0:
        raise InputError(f"the matrix is empty ({rows} x {columns}).")
    if symmetry == "skew-symmetric":
        raise InputError("line 1 says skew-symmetric, which no Hessian is. If it is one, write symmetric there.")
    if symmetry != "general" and rows != columns:
        raise InputError(f"line 1 says {symmetry}, but the matrix is {rows} x {columns}. Write general there.")


def _numbers(lines: Iterator[Line], width: int) -> Array:
    number = 0
    text = ""

    def texts() -> Iterator[str]:
        nonlocal number, text  # NumPy stops at the first bad line, so these are left at it
        yield "0 " * width  # holds every line to this width
        for number, text in lines:  # noqa: B007
            yield text.replace("D", "e").replace("d", "e")  # Fortran's exponents

    try:
        return np.loadtxt(texts(), comments=None, ndmin=2)[1:]
    except ValueError as error:
        raise InputError(
            f"line {number}: {text[:60]!r} is not {'one number' if width == 1 else f'{width} numbers'}. "
            "Write one entry a line, with numbers like 2.5e+02 or 2.5D+02."
        ) from error


def _require_count(found: int, declared: int) -> None:
    if found != declared:
        raise InputError(
            f"its header calls for {declared:,} entries, but it has {'more' if found > declared else f'{found:,}'}. "
            "Correct the header, or copy the file again if it is cut short."
        )


def _dense(values: Array, rows: int, columns: int, symmetric: bool) -> Array:
    """Values run down the columns: of the lower triangle if it is symmetric, unless all of them are there."""
    if not symmetric or len(values) == rows * columns:
        _require_count(len(values), rows * columns)
        return values.reshape(columns, rows).T
    _require_count(len(values), rows * (rows + 1) // 2)
    matrix = np.empty((rows, rows), values.dtype)
    column, row = np.triu_indices(rows)
    matrix[column, row] = values.conj()
    matrix[row, column] = values
    return matrix


def _sparse(places: Array, values: Array, rows: int, columns: int) -> "scipy.sparse.csr_array":
    inside = (places >= 1) & (places <= (rows, columns)) & (places == places.round())
    if not inside.all():
        row, column = places[inside.all(axis=1).argmin()]
        raise InputError(
            f"({row:.15g}, {column:.15g}) is no place in a {rows} x {columns} matrix. Count rows and columns from 1."
        )
    matrix = scipy.sparse.csr_array((values, tuple(places.T.astype(np.int64) - 1)), shape=(rows, columns))
    if matrix.nnz < len(values):
        distinct, counts = np.unique(places, axis=0, return_counts=True)
        row, column = distinct[counts.argmax()]
        warn(
            f"Entry ({row:.0f}, {column:.0f}) is listed {counts.max()} times. Repeated entries were added up, as in "
            "finite-element assembly; if they are copies, remove them from the file.",
            CurvatureWarning,
        )
    return matrix


def _refuse_one_triangle(matrix: "scipy.sparse.csr_array") -> None:
    """The usual remedy for asymmetry, (M + M.T) / 2, would halve its entries."""
    smaller, larger = sorted(abs(part).max() for part in (scipy.sparse.tril(matrix, -1), scipy.sparse.triu(matrix, 1)))
    if smaller == 0 and larger > ROUNDING_ALLOWANCE * abs(matrix).max():
        raise InputError("line 1 says general, but only one triangle is listed. Write symmetric there.")


def _mirrored(matrix: "scipy.sparse.csr_array") -> "scipy.sparse.csr_array":
    """An entry may be given below the diagonal, above it, or in both places with one value."""
    mirror = matrix.T.conj().tocsr()
    twice = mirror.multiply(matrix.astype(bool))
    gaps = abs(twice - twice.T.conj()).tocoo()
    if gaps.nnz and gaps.data.max() > ROUNDING_ALLOWANCE * abs(matrix).max():
        row = gaps.row[gaps.data.argmax()]
        column = gaps.col[gaps.data.argmax()]
        raise InputError(
            f"line 1 says that it is symmetric, but entry ({row + 1}, {column + 1}) is {matrix[row, column]:g} and "
            f"({column + 1}, {row + 1}) is {matrix[column, row]:g}. List one triangle only."
        )
    return matrix + (mirror - twice)
