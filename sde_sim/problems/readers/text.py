"""Tables of numbers in .csv, .tsv and .txt files, as people and spreadsheets save them.

`text_grid.py` finds the table. This module reads its numbers, sets aside the columns of labels at its left, and names
what remains. The cases handled are those in docs/problems.md: a new one should be refused with a clear message, not
added.
"""

import math
import re
from array import array
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError

from .contents import CURVATURE_ROLES, UNNAMED, Contents, Entry, as_entry, find_role
from .text_grid import Grid, Line, Row, index_labels, parse_number, read_grid, split_cells

_MAX_NAMED_COLUMNS = 1000
_BATCH_CELLS = 4096
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")  # a number like 1,234, whose comma may separate thousands


def read_text(path: Path) -> Contents:
    """Read a table, as one unnamed array or as named columns or rows. Some tables are offered in both ways."""
    require_memory(8 * path.stat().st_size, "this much text", "Save it as .npy")
    with path.open(encoding="utf-8-sig", errors="replace") as stream:
        grid = read_grid(stream)
        table = _Table(grid)
    header = grid.header
    first_row = 0
    if not header and _first_row_numbers_columns(grid, table.values):
        header = grid.sample_rows[0]
        first_row = 1
    header = [name.strip() for name in header]
    first_column = _count_label_columns(grid, header, table.values[first_row:])
    column_names = header[first_column:]
    row_names = grid.sample_column(first_column - 1) if first_column else []
    height, width = table.values[first_row:, first_column:].shape
    whole = Entry((height, width), partial(table.take, first_row, range(first_column, grid.width)))

    if height == width and len(row_names) > 1 and row_names == column_names[: len(row_names)]:
        return {UNNAMED: whole}  # the same labels on both sides name parameters, whatever else they may mean
    if len(row_names) == height and _names_a_list(row_names):
        return {name: as_entry(row) for name, row in zip(row_names, whole.load(), strict=True)}
    if len(column_names) > _MAX_NAMED_COLUMNS or all(map(str.isdigit, column_names)):
        return {UNNAMED: whole}
    contents = _named_columns(table, column_names, first_row, first_column)
    if _may_be_read_whole(column_names, square=height == width):
        contents[UNNAMED] = whole
    return contents


# The numbers


class _BadCell(NamedTuple):
    line_number: int
    column: int
    reason: str


class _Cell(NamedTuple):
    line_number: int
    text: str


class _Table:
    """The numbers in a grid. A cell without one is NaN in `values`, and is an error only if its column is taken."""

    def __init__(self, grid: Grid) -> None:
        self._delimiter = grid.delimiter
        self._width = grid.width
        self._first_bad_cell: dict[int, _BadCell] = {}  # of each column
        self._first_cell_with: dict[str, _Cell] = {}  # "." and ","
        self._comma_is_decimal = grid.delimiter == ";"
        numbers = array("d")  # grows in place, where joining batches would need the memory twice
        while batch := list(islice(grid.lines, 1 + _BATCH_CELLS // grid.width)):
            numbers.frombytes(self._read_batch(batch).tobytes())
        self._refuse_ambiguous_decimal_marks()
        self.values: Array = np.frombuffer(numbers).reshape(-1, grid.width)

    def take(self, first_row: int, columns: range) -> Array:
        """Return the values in these columns, or raise an error that names the first bad cell among them."""
        bad_cells = [cell for cell in self._first_bad_cell.values() if cell.column in columns]
        if bad_cells:
            first = min(bad_cells)
            raise InputError(f"line {first.line_number}, column {first.column + 1}: {first.reason}.")
        return self.values[first_row:, columns.start : columns.stop]

    def take_column(self, first_row: int, column: int) -> Array:
        return self.take(first_row, range(column, column + 1))[:, 0]

    def _read_batch(self, batch: list[Line]) -> Array:
        """Read lines of nothing but finite numbers with NumPy, for speed. Read any other batch cell by cell."""
        texts = [text.rstrip(self._delimiter) for _, text in batch]
        try:
            values = np.loadtxt(texts, delimiter=self._delimiter, comments=None, ndmin=2)
        except ValueError:
            values = np.empty(0)
        if values.shape != (len(batch), self._width) or not np.isfinite(values).all():
            return np.array([self._read_line(number, text) for number, text in batch])
        for number, text in batch:
            if "." in self._first_cell_with:
                break
            if "." in text:
                self._read_line(number, text)  # to note where the first decimal point is
        return values

    def _read_line(self, line_number: int, text: str) -> list[float]:
        cells = split_cells(text, self._delimiter)
        if len(cells) > self._width:
            raise InputError(f"line {line_number}: it has {len(cells)} cells, where the other rows have {self._width}.")
        cells += [""] * (self._width - len(cells))
        return [self._read_cell(line_number, column, cell.strip()) for column, cell in enumerate(cells)]

    def _read_cell(self, line_number: int, column: int, text: str) -> float:
        value = parse_number(text, self._delimiter)
        if not math.isfinite(value):
            if column not in self._first_bad_cell:
                reason = f"{text[:40]!r} is not a finite number" if text else "the cell is empty"
                self._first_bad_cell[column] = _BadCell(line_number, column, reason)
            return value
        if "." in text and "." not in self._first_cell_with:
            self._first_cell_with["."] = _Cell(line_number, text)
        if "," in text:
            if "," not in self._first_cell_with:
                self._first_cell_with[","] = _Cell(line_number, text)
            self._comma_is_decimal = self._comma_is_decimal or not _THOUSANDS.fullmatch(text)
        return value

    def _refuse_ambiguous_decimal_marks(self) -> None:
        if len(self._first_cell_with) == 2:
            first, second = sorted(self._first_cell_with.values())
            raise InputError(
                f"line {first.line_number} has {first.text!r} and line {second.line_number} has {second.text!r}, so a "
                "comma or a point may be a thousands separator. Use one decimal mark and no separators."
            )
        if "," in self._first_cell_with and not self._comma_is_decimal:
            cell = self._first_cell_with[","]
            raise InputError(
                f"line {cell.line_number}: the comma in {cell.text!r} may mark decimals or thousands. "
                "Use decimal points."
            )


# The labels around them


def _first_row_numbers_columns(grid: Grid, values: Array) -> bool:
    """Return whether the first row is 0, 1, 2 and so on, as pandas heads columns that have no names."""
    first, *rest = grid.sample_rows
    if not rest or first != index_labels(len(first)) or _is_symmetric(values):
        return False
    if len(first) > 1:
        return True
    is_integer = [row[0].strip().lstrip("-").isdigit() for row in rest]
    if any(is_integer) and not all(is_integer):
        return False  # pandas writes a column as whole numbers or as decimals, never both
    raise InputError(
        f"line {grid.first_line_number}: '0' may be pandas' header or an eigenvalue. Delete the line, or write 0.0."
    )


def _count_label_columns(grid: Grid, header: Row, values: Array) -> int:
    """Return how many columns at the left are blank, labels or an index. The last column never is."""
    for column in range(grid.width - 1):
        heading = header[column] if column < len(header) else ""
        if heading or _has_numbers(values[:, column]):
            break
    else:
        return grid.width - 1
    if header:
        rest = values[:, column + 1 :]
        is_index = heading in ("", "Unnamed: 0") or (len(rest) > 1 and _is_symmetric(rest))
    else:
        is_index = _first_column_numbers_rows(values[:, column:]) and all(map(str.isdigit, grid.sample_column(column)))
    return column + 1 if is_index else column


def _first_column_numbers_rows(values: Array) -> bool:
    """Return whether the first column runs from 0 or 1 in steps of 1, and is neither nodes nor part of a matrix."""
    index = values[:, 0]
    rest = values[:, 1:]
    if len(index) < 2 or index[0] not in (0, 1) or not (np.diff(index) == 1).all():
        return False
    beside_weights = rest.shape[1] == 1 and abs(rest.sum() - 1) < 1e-3
    return not beside_weights and not _is_symmetric(values)


def _named_columns(table: _Table, names: Row, first_row: int, first_column: int) -> Contents:
    if len(set(names)) < len(names):
        raise InputError(f"the column {max(names, key=names.count)!r} appears twice. Remove or rename one.")
    contents = {}
    for column, name in enumerate(names, first_column):
        values = table.values[first_row:, column]
        shape = values.shape if _has_numbers(values) else None
        contents[name] = Entry(shape, partial(table.take_column, first_row, column))
    return contents


def _may_be_read_whole(column_names: Row, square: bool) -> bool:
    """Return whether the names can be ignored: one column under an unknown name is a list, and a square a matrix."""
    if len(column_names) == 1:
        return find_role(column_names[0]) not in CURVATURE_ROLES
    return square and not _names_a_list(column_names)


def _names_a_list(names: Row) -> bool:
    """Return whether any of the names stands for a diagonal or for eigenvalues."""
    return any(find_role(name) in ("diagonal", "spectrum", "values") for name in names)


def _has_numbers(column: Array) -> bool:
    return not np.isnan(column).all()


def _is_symmetric(values: Array) -> bool:
    return values.shape[0] == values.shape[1] and np.allclose(values, values.T, rtol=1e-3, atol=0)
