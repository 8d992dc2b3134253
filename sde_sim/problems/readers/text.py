"""Tables of numbers in .csv, .tsv and .txt files, as people and spreadsheets save them."""

from functools import partial
from pathlib import Path

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError

from .contents import UNNAMED, Contents, Entry, loaded
from .names import CURVATURE_ROLES, role_of
from .text_grid import Grid, Row, counting, read_grid
from .text_table import Table

_MOST_COLUMNS = 1000  # that are offered by name


def read_text(path: Path) -> Contents:
    require_memory(8 * path.stat().st_size, "this much text", "Save it as .npy")
    with path.open(encoding="utf-8-sig", errors="replace") as stream:
        grid = read_grid(stream)
        table = Table(grid)
    header = grid.header
    top = 0
    if not header and _first_row_counts_columns(grid, table.values):
        header = grid.first_rows[0]
        top = 1
    header = [name.strip() for name in header]
    left = _label_columns(grid, header, table.values[top:])
    names = header[left:]
    labels = grid.first_cells(left - 1) if left else []
    height, width = table.values[top:, left:].shape
    whole = Entry((height, width), partial(table.take, top, range(left, grid.width)))

    if height == width and len(labels) > 1 and labels == names[: len(labels)]:
        return {UNNAMED: whole}  # the same labels on both sides name parameters, whatever else they may mean
    if len(labels) == height and _names_a_list(labels):
        return {label: loaded(row) for label, row in zip(labels, whole.load(), strict=True)}
    if len(names) > _MOST_COLUMNS or all(map(str.isdigit, names)):
        return {UNNAMED: whole}
    contents = _named_columns(table, names, top, left)
    if _may_be_read_whole(names, height == width):
        contents[UNNAMED] = whole
    return contents


def _names_a_list(names: Row) -> bool:
    return any(role_of(name) in ("diagonal", "spectrum", "values") for name in names)


def _may_be_read_whole(names: Row, square: bool) -> bool:
    """One column under an unknown name is a list, and a square under such names a matrix."""
    if len(names) == 1:
        return role_of(names[0]) not in CURVATURE_ROLES
    return square and not _names_a_list(names)


def _named_columns(table: Table, names: Row, top: int, left: int) -> Contents:
    if len(set(names)) < len(names):
        raise InputError(f"the column {max(names, key=names.count)!r} appears twice. Remove or rename one.")
    columns = {}
    for index, name in enumerate(names, left):
        values = table.values[top:, index]
        columns[name] = Entry(values.shape if _has_numbers(values) else None, partial(table.column, top, index))
    return columns


def _has_numbers(column: Array) -> bool:
    return not np.isnan(column).all()


def _is_symmetric(values: Array) -> bool:
    return values.shape[0] == values.shape[1] and np.allclose(values, values.T, rtol=1e-3, atol=0)


def _first_row_counts_columns(grid: Grid, values: Array) -> bool:
    """Whether it is 0, 1, 2 and so on, as pandas heads columns that have no names."""
    first, *rest = grid.first_rows
    if not rest or first != counting(len(first)) or _is_symmetric(values):
        return False
    if len(first) > 1:
        return True
    whole = [row[0].strip().lstrip("-").isdigit() for row in rest]
    if any(whole) and not all(whole):
        return False  # pandas writes a column as whole numbers or as decimals, never both
    raise InputError(
        f"line {grid.first_line}: '0' may be pandas' header or an eigenvalue. Delete the line, or write 0.0."
    )


def _label_columns(grid: Grid, header: Row, values: Array) -> int:
    """How many columns at the left are blank, labels or an index. The last column never is."""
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
        is_index = _counts_rows(values[:, column:]) and all(map(str.isdigit, grid.first_cells(column)))
    return column + 1 if is_index else column


def _counts_rows(values: Array) -> bool:
    """Whether the first column runs from 0 or 1 in steps of 1, and is neither nodes nor part of a matrix."""
    index = values[:, 0]
    rest = values[:, 1:]
    if len(index) < 2 or index[0] not in (0, 1) or not (np.diff(index) == 1).all():
        return False
    beside_weights = rest.shape[1] == 1 and abs(rest.sum() - 1) < 1e-3
    return not beside_weights and not _is_symmetric(values)
