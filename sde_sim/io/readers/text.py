"""Tables of numbers in .csv, .tsv and .txt files, as people and spreadsheets save them."""

import math
import re
from array import array
from functools import partial
from pathlib import Path

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError

from .contents import UNNAMED, Contents, Entry, loaded
from .names import CURVATURE_ROLES, role_of
from .text_grid import Grid, number_in, read_grid

_MOST_COLUMNS = 1000  # that are offered by name
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


class _Table:
    """A cell that is not a number is an error only if its column is used."""

    def __init__(self, grid: Grid) -> None:
        self.faults: dict[int, tuple[int, str]] = {}  # by column: the first bad line, and what is wrong there
        self._marks: dict[str, tuple[int, str]] = {}
        self._comma_is_decimal = not grid.grouping_comma
        cells, width, comma = array("d"), grid.width, grid.decimal_comma
        for line, row in grid.rows:
            if len(row) > width:
                raise InputError(f"line {line}: it has {len(row)} cells, where the other rows have {width}.")
            try:
                values = [*map(float, row)]
                plain = len(row) == width and math.isfinite(sum(values)) and "_" not in "".join(row)
            except ValueError:
                plain = False
            if plain and comma and "." not in self._marks:
                self._note_marks(line, row)
            cells.extend(values if plain else self._careful(line, row + [""] * (width - len(row)), comma))
        if len(self._marks) == 2:
            (first, a), (second, b) = sorted(self._marks.values())
            raise InputError(
                f"line {first} has {a!r} and line {second} has {b!r}, so a comma or a point may be a thousands "
                "separator. Use one decimal mark and no separators."
            )
        if "," in self._marks and not self._comma_is_decimal:
            line, cell = self._marks[","]
            raise InputError(f"line {line}: the comma in {cell!r} may mark decimals or thousands. Use decimal points.")
        self.values: Array = np.frombuffer(cells).reshape(-1, width)

    def _note_marks(self, line: int, cells: list[str]) -> None:
        for cell in cells:
            for mark in ".,":
                if mark in cell:
                    self._marks.setdefault(mark, (line, cell.strip()))
            self._comma_is_decimal |= "," in cell and not _GROUPED.fullmatch(cell.strip())

    def _careful(self, line: int, row: list[str], comma: bool) -> list[float]:
        values = [number_in(cell, comma) for cell in row]
        for column, (cell, value) in enumerate(zip(row, values, strict=True)):
            if not math.isfinite(value):
                cause = f"{cell.strip()[:40]!r} is not a finite number" if cell.strip() else "the cell is empty"
                self.faults.setdefault(column, (line, cause))
            elif comma:
                self._note_marks(line, [cell])
        return values

    def take(self, rows: slice | int, columns: slice | int) -> Array:
        used = range(self.values.shape[1])[columns if isinstance(columns, slice) else slice(columns, columns + 1)]
        if found := [(line, column, cause) for column, (line, cause) in self.faults.items() if column in used]:
            line, column, cause = min(found)
            raise InputError(f"line {line}, column {column + 1}: {cause}.")
        return self.values[rows, columns]


def read_text(path: Path) -> Contents:
    require_memory(8 * path.stat().st_size, "this much text", "Save it as .npy")
    with path.open(encoding="utf-8-sig", errors="replace") as stream:
        grid = read_grid(stream)
        header = grid.header or _pandas_header(grid)
        table = _Table(grid)
    values, every = table.values, slice(None)
    if header is None and _counts_columns(grid, values):
        header, every = grid.first_rows[0][1], slice(1, None)
    skipped = _label_columns(grid, header, values[every])
    body = values[every, skipped:]
    names = [name.strip() for name in (header or [])][skipped:]
    labels = [cells[skipped - 1].strip() for _, cells in grid.first_rows] if skipped else []
    contents = {UNNAMED: Entry(body.shape, partial(table.take, every, slice(skipped, None)))}
    if len(labels) > 1 and labels == names[: len(labels)] and body.shape[0] == body.shape[1]:
        return contents  # the same labels on both sides: they name parameters, whatever else they may mean
    if any(role_of(label) in CURVATURE_ROLES[1:] for label in labels) and len(labels) == len(body):
        return {label: loaded(row) for label, row in zip(labels, contents[UNNAMED].load(), strict=True)}
    if len(names) > _MOST_COLUMNS or not names or all(name.isdigit() for name in names):
        return contents
    if len(set(names)) < len(names):
        raise InputError(f"the column {max(names, key=names.count)!r} appears twice. Remove or rename one.")
    columns = {
        name: Entry(None if np.isnan(body[:, i]).all() else (len(body),), partial(table.take, every, skipped + i))
        for i, name in enumerate(names)
    }
    if len(names) == 1:
        return columns if role_of(names[0]) in CURVATURE_ROLES else columns | contents
    is_matrix = body.shape[0] == body.shape[1] and not any(role_of(name) in CURVATURE_ROLES[1:] for name in names)
    return columns | contents if is_matrix else columns


def _pandas_header(grid: Grid) -> list[str] | None:
    """Its default header over an index: an empty cell or the index's name, then 0, 1, 2 and so on."""
    cells = [cell.strip() for cell in grid.first_rows[0][1]]
    if len(cells) < 2 or len(grid.first_rows) < 2 or not grid.first_rows[1][1][0].strip():
        return None
    if cells[0] and not (cells[0][0].isalpha() and cells[1] == grid.first_rows[1][1][0].strip() == "0"):
        return None
    if not all(cell.isdigit() for cell in cells[1:]):
        return None
    next(grid.rows)
    return grid.first_rows.pop(0)[1]


def _is_symmetric(values: Array) -> bool:
    return values.shape[0] == values.shape[1] and np.allclose(values, values.T, rtol=1e-3, atol=0)


def _counts_columns(grid: Grid, values: Array) -> bool:
    """Whether the first row is 0, 1, 2 and so on, as pandas heads columns that have no names."""
    (line, first), *rest = grid.first_rows
    if not rest or first[0] != "0" or first != [*map(str, range(len(first)))] or _is_symmetric(values):
        return False
    if len(first) > 1:
        return True
    if len({cells[0].strip().lstrip("-").isdigit() for _, cells in rest}) == 2:
        return False  # pandas writes a column as whole numbers or as decimals, never both
    raise InputError(f"line {line}: '0' may be pandas' header or an eigenvalue. Delete the line, or write 0.0.")


def _label_columns(grid: Grid, header: list[str] | None, values: Array) -> int:
    """How many columns at the left are blank, labels or an index."""
    count, last = 0, values.shape[1] - 1
    while count < last and np.isnan(values[:, count]).all() and not (header and header[count].strip()):
        count += 1
    if count == last:
        return count
    if header is not None:
        heading = header[count].strip()
        labels_a_matrix = last - count > 1 and _is_symmetric(values[:, count + 1 :])
        return count + (heading in ("", "Unnamed: 0") or labels_a_matrix)
    index, rest = values[:, count], values[:, count + 1 :]
    counting = len(index) > 1 and index[0] in (0, 1) and (np.diff(index) == 1).all()
    written_whole = all(cells[count].strip().isdigit() for _, cells in grid.first_rows)
    could_be_weights = rest.shape[1] == 1 and abs(rest.sum() - 1) < 1e-3
    return count + bool(counting and written_whole and not could_be_weights and not _is_symmetric(values[:, count:]))
