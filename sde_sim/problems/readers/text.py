"""Tables of numbers in .csv, .tsv and .txt files, as people and spreadsheets save them.

The first lines decide the separator and where the titles end, NumPy reads the rest, and the columns of labels at the
left are set aside. The forms that are read are those in docs/problems.md. Refuse a new one clearly; do not add it.
"""

import csv
import math
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError

from .contents import CURVATURE_ROLES, UNNAMED, Contents, Entry, as_entry, find_role

Line = tuple[int, str]  # its number in the file, and its text

_SAMPLE_LINES = 100
_SAMPLE_CELLS = 64  # of each line
_BLOCK_CELLS = 4096
_MAX_NAMED_COLUMNS = 1000

_COMMENT = re.compile(r'\s*"?(#(?!N/A|[A-Z/0]+[!?])|%|//)')  # a spreadsheet's #N/A and #DIV/0! are cells
_TRAILING_COMMENT = re.compile(r"\s#(?![A-Z]).*")
_NUMBER_START = re.compile(r'(^|[,;\s"])[-+(.]*\d')
_COMMA_NUMBER = re.compile(r"[+-]?\d+(,\d+([eE][+-]?\d+)?)?")  # such as 12, 0,25 or 1,5e-3
_MISSING_VALUE = re.compile(r"|n/?a|null|none|[+-]?(nan|inf|infinity)|#.*|[-?]+", re.IGNORECASE)
_WORD = re.compile(r"^\D*$|[^\W\d]{2}|^[^\W\d_]_?\d+$")  # no digit, two letters in a row, or a name like w1


@dataclass(frozen=True)
class _Table:
    path: Path
    sample: list[Line]  # its first rows
    separator: str
    values: Array  # NaN for a cell without a number, which is an error only if its column is taken

    def take(self, columns: int | slice) -> Array:
        """Return the values in these columns, or raise an error that names the first bad cell among them."""
        indices = np.atleast_1d(np.arange(self.values.shape[1])[columns])
        bad = ~np.isfinite(self.values[:, columns])
        if not bad.any():
            return self.values[:, columns]
        row, place = divmod(int(bad.argmax()), len(indices))
        number, line = next(islice(_content(_lines(self.path, self.sample[0][0])), row, None))
        text = _cells(line, self.separator, self.values.shape[1])[indices[place]]
        reason = f"{text[:40]!r} is not a finite number" if text else "the cell is empty"
        raise InputError(f"line {number}, column {indices[place] + 1}: {reason}.")

    def cell(self, row: int, column: int) -> str:
        return _cells(self.sample[row][1], self.separator, self.values.shape[1])[column]


def read_text(path: Path) -> Contents:
    """Read a table, as one unnamed array or as named columns or rows. Some tables are offered in both ways."""
    require_memory(8 * path.stat().st_size, "this much text", "Save it as .npy")
    sample = list(islice(_content(_lines(path)), _SAMPLE_LINES))
    if not sample:
        raise InputError("it holds no numbers.")
    for number, text in sample:
        if re.fullmatch(r"\s*1\.0*e[+-]\d+\s*\*", text):
            raise InputError(f"line {number}: MATLAB's display has taken out a common factor. Save with writematrix.")
    separator = _choose_separator(sample)
    start, header, width = _find_table(sample, separator)
    first, text = sample[start]
    header = header or _header_in_comment(path, first, width)
    table = _Table(path, sample[start:], separator, _read_numbers(path, first, separator, width))
    if not header and _has_pandas_header(table):
        header = _cells(text, separator)
        table = replace(table, sample=table.sample[1:], values=table.values[1:])
    return _name_contents(table, header)


def _lines(path: Path, first: int = 1) -> Iterator[Line]:
    """Yield the lines from this number on. They are never all held, as they take far more memory than their numbers."""
    with path.open(encoding="utf-8-sig", errors="replace") as stream:
        yield from islice(enumerate(stream, 1), first - 1, None)


def _content(lines: Iterable[Line]) -> Iterator[Line]:
    """Yield the lines that are neither blank nor comments, without any comment at their end."""
    for number, raw in lines:
        text = raw.rstrip().replace("−", "-")
        if text.strip(",; \t") and not _COMMENT.match(text):
            yield number, _TRAILING_COMMENT.sub("", text) if "#" in text else text


def _cells(text: str, separator: str, least: int = 1) -> list[str]:
    """Return a line's cells, with empty ones at its end only up to `least`. A space stands for any run of blanks."""
    text = text.replace("\t", " ") if separator == " " else text
    is_simple = separator != " " and '"' not in text  # Then str.split does the same, in far less time.
    parts = text.split(separator) if is_simple else next(csv.reader([text], delimiter=separator, skipinitialspace=True))
    cells = [*map(str.strip, parts)]
    while cells and not cells[-1]:
        cells.pop()
    return cells + [""] * (least - len(cells))


# Finding the table


def _choose_separator(sample: list[Line]) -> str:
    """Choose by a vote of the lines with numbers. csv.Sniffer would split 1.5 at the point."""
    votes = Counter(_separator_in(text) for _, text in reversed(sample) if _NUMBER_START.search(text))
    if "," not in votes:  # Most rows may lack their last cells, so one tab or semicolon outweighs them.
        return next((separator for separator in votes if separator != " "), " ")
    winner = max(votes, key=votes.__getitem__)  # the later lines win a tie, so titles lose it
    return " " if winner == "," and _is_one_column_with_commas(sample) else winner


def _separator_in(text: str) -> str:
    text = re.sub(r'"[^"]*"', "0", text[:2000].strip())
    if ";" in text:
        return ";"
    if "\t" in text and ",\t" not in text:
        return "\t"
    words = text.split()[:20]
    has_decimal_commas = len(words) > 1 and all(map(_COMMA_NUMBER.fullmatch, words))
    return "," if "," in text and not has_decimal_commas else " "


def _is_one_column_with_commas(sample: list[Line]) -> bool:
    """Return whether lines like 0,25 are one column with decimal commas, and not two columns of whole numbers."""
    body = [(number, text) for number, text in sample if not _has_word(_cells(text, ","))]
    if len(body) < 2 or not all(_COMMA_NUMBER.fullmatch(text.strip()) for _, text in body):
        return False
    start = sample.index(body[0])
    headings = _cells(sample[start - 1][1], ",") if start else []
    rows = [_cells(text, ",") for _, text in body]
    if len(headings) == 2:
        return False
    # Nobody writes a whole number as 05 or 5e-3.
    if _names_a_list(headings) or any(len(row) == 1 or re.match(r"0\d|.*[eE]", row[1]) for row in rows):
        return True
    if len(rows) == 2 and rows[0][1] == rows[1][0]:  # a symmetric 2 x 2 matrix
        return False
    number, text = body[0]
    raise InputError(
        f"line {number}: {text!r} may be one number with a decimal comma, or two columns. "
        "Add a header that names the columns, or use decimal points."
    )


def _find_table(sample: list[Line], separator: str) -> tuple[int, list[str], int]:
    """Return the index of the first row of numbers, the header above it if there is one, and the number of columns."""
    rows = [_cells(text, separator) for _, text in sample]
    widths = Counter(len(row) for row in reversed(rows) if _has_number(row))
    if not widths:
        number, text = sample[0]
        raise InputError(f"line {number}: {text[:40]!r} is not a number. No line is, read as UTF-8.")
    width = max(widths, key=widths.__getitem__)
    start = next(index for index in range(len(rows)) if _is_data(rows, index, width))
    above = rows[start - 1] if start else []
    # Known names count for more than rows that lack their last cells.
    if len(above) == width or (separator != " " and len(above) > width and all(map(find_role, above[:width]))):
        return start, above, len(above)
    number, text = sample[start]
    if above and len(above) == width - 1 and re.match(r' .*\n0 |".*\n"1"', f"{sample[start - 1][1]}\n{text}"):
        raise InputError(
            f"line {number}: the header above it has no cell for the index, as in a printed DataFrame or R's "
            "write.table. Save the table with to_csv or write.csv."
        )
    return start, [], width


def _header_in_comment(path: Path, first: int, width: int) -> list[str]:
    """Return the names in the last comment above the line `first`, which is where np.savetxt writes its header."""
    comments = [text for _, text in islice(_lines(path), first - 1) if _COMMENT.match(text)]
    words = re.split(r"[\s,;]+", comments[-1].strip().strip('#%/" ')) if comments else []
    return words if len(words) == width and any(map(find_role, words)) else []


def _is_data(rows: list[list[str]], index: int, width: int) -> bool:
    """Tell a row of numbers from a title or a header. A damaged row must count, or it would be lost in silence."""
    row = rows[index]
    if row == [""]:  # Just above a header, this is a blank line and not a missing number.
        return not any(map(find_role, rows[index + 1]))
    if not _has_word(row) or (len(row) == width and _has_number(row)):
        return True
    # A title may hold a decimal, but it does not begin with one, or stand under a known header.
    decimal = re.search(r"[+-]?\d+([.,]|e-?)\d", " ".join(row))
    return decimal is not None and (decimal.start() == 0 or (index > 0 and all(map(find_role, rows[index - 1]))))


def _has_number(row: list[str]) -> bool:
    return any(not math.isnan(_parse_number(cell.replace(",", "."))) for cell in row)


def _has_word(row: list[str]) -> bool:
    return any(_WORD.search(cell) and not _MISSING_VALUE.fullmatch(cell) for cell in row[:_SAMPLE_CELLS])


# Reading its numbers


def _read_numbers(path: Path, first: int, separator: str, width: int) -> Array:
    """Read from the line `first` on, in blocks, so that an unusual cell slows only the lines near it."""
    numbers = array("d")  # It grows in place, where joining the blocks would need the memory twice.
    lines = _lines(path, first)
    if separator != "," and _has_decimal_commas(path, first, separator):
        lines = ((number, text.replace(",", ".")) for number, text in _content(lines))
    while block := list(islice(lines, 1 + _BLOCK_CELLS // width)):
        numbers.frombytes(_read_block(block, separator, width).tobytes())
    return np.frombuffer(numbers).reshape(-1, width)


def _read_block(lines: list[Line], separator: str, width: int) -> Array:
    """Read lines of nothing but numbers with NumPy, and any others cell by cell."""
    ending = separator + " \t\n"
    if texts := [text for _, raw in lines if (text := raw.rstrip(ending))]:
        with suppress(ValueError):
            return np.loadtxt(texts, delimiter=separator.strip(" ") or None, comments=None).reshape(len(texts), width)
    return np.array([_read_row(number, text, separator, width) for number, text in _content(lines)])


def _read_row(number: int, text: str, separator: str, width: int) -> list[float]:
    if text.count('"') % 2 and re.search(f'(^|{separator}) *"', text):
        raise InputError(f"line {number}: a quotation mark is not closed on its line. Close it, or remove it.")
    cells = _cells(text, separator, width)
    if len(cells) > width:
        raise InputError(f"line {number}: it has {len(cells)} cells, where the other rows have {width}.")
    return [*map(_parse_number, cells)]


def _has_decimal_commas(path: Path, first: int, separator: str) -> bool:
    """Return whether any number has a comma. Refuse a table in which a comma or a point may separate thousands."""

    def numbers_with(mark: str) -> Iterator[Line]:
        for number, text in _content(line for line in _lines(path, first) if mark in line[1]):
            yield from ((number, cell) for cell in _cells(text, separator) if mark in cell and _has_number([cell]))

    comma = next(numbers_with(","), None)
    if comma is None:
        return False
    if point := next(numbers_with("."), None):
        one, other = (f"line {number} has {text!r}" for number, text in sorted([comma, point]))
        raise InputError(
            f"{one} and {other}, so a comma or a point may be a thousands separator. "
            "Use one decimal mark and no separators."
        )
    if separator != ";" and all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text) for _, text in numbers_with(",")):
        number, text = comma
        raise InputError(f"line {number}: the comma in {text!r} may mark decimals or thousands. Use decimal points.")
    return True


def _parse_number(cell: str) -> float:
    """Return the real number in a cell, or NaN if it has none. np.savetxt writes np.linalg.eig's as (1.5+0j)."""
    # Python would read 1_0, a bare j, and a spreadsheet's negative (0.25) as positive.
    if "_" in cell or not any(map(str.isdigit, cell)) or ("(" in cell and "j" not in cell):
        return math.nan
    try:
        value = complex(cell)
    except ValueError:
        return math.nan
    return value.real if abs(value.imag) <= 1e-6 * max(abs(value.real), 1) else math.nan


# Naming what it holds


def _has_pandas_header(table: _Table) -> bool:
    """Return whether the first row is 0, 1, 2 and so on, as pandas heads columns that have no names."""
    number, text = table.sample[0]
    first = _cells(text, table.separator)
    height, width = len(table.sample), table.values.shape[1]
    if height < 2 or len(first) != width:
        return False
    corner, *headings = first
    label = table.cell(1, 0)
    if headings and label and all(map(str.isdigit, headings)) and not corner[:1].isdigit():
        return not corner or (corner[0].isalpha() and headings[0] == label == "0")  # the corner is above an index
    if first != [str(column) for column in range(width)] or _is_symmetric(table.values):
        return False
    # pandas writes a column as whole numbers or as decimals, never both.
    if width == 1 and len({table.cell(row, 0).lstrip("-").isdigit() for row in range(1, height)}) == 1:
        raise InputError(f"line {number}: '0' may be pandas' header or an eigenvalue. Delete the line, or write 0.0.")
    return width > 1


def _name_contents(table: _Table, header: list[str]) -> Contents:
    labels = _count_label_columns(table, header)
    height, width = table.values[:, labels:].shape
    whole = Entry((height, width), partial(table.take, slice(labels, None)))
    names = header[labels:]
    row_names = [table.cell(row, labels - 1) for row in range(len(table.sample))] if labels else []

    if height == width and len(row_names) > 1 and row_names == names[: len(row_names)]:
        return {UNNAMED: whole}  # the same labels on both sides name parameters, whatever else they may mean
    if len(row_names) == height and _names_a_list(row_names):
        return {name: as_entry(row) for name, row in zip(row_names, whole.load(), strict=True)}
    if len(names) > _MAX_NAMED_COLUMNS or all(map(str.isdigit, names)):
        return {UNNAMED: whole}
    if len(set(names)) < len(names):
        raise InputError(f"the column {max(names, key=names.count)!r} appears twice. Remove or rename one.")
    contents = {
        name: Entry(None if np.isnan(table.values[:, column]).all() else (height,), partial(table.take, column))
        for column, name in enumerate(names, labels)
    }
    # One column under an unknown name is a list, and a square under unknown names is a matrix.
    is_list = width == 1 and find_role(names[0]) not in CURVATURE_ROLES
    if is_list or (height == width > 1 and not _names_a_list(names)):
        contents[UNNAMED] = whole
    return contents


def _count_label_columns(table: _Table, header: list[str]) -> int:
    """Return how many columns at the left are blank, labels or an index. The last column never is."""
    values = table.values
    for column in range(values.shape[1] - 1):
        if (header and header[column]) or not np.isnan(values[:, column]).all():
            break
    else:
        return values.shape[1] - 1
    first, rest = values[:, column], values[:, column + 1 :]
    if header:
        return column + (header[column] in ("", "Unnamed: 0") or (len(rest) > 1 and _is_symmetric(rest)))
    # With no header, an index runs 0, 1, 2 or 1, 2, 3, and is neither Lanczos nodes nor part of a matrix.
    counts_up = len(table.sample) > 1 and table.cell(0, column) in ("0", "1") and table.cell(1, column).isdigit()
    beside_weights = rest.shape[1] == 1 and abs(rest.sum() - 1) < 1e-3
    is_index = counts_up and (np.diff(first) == 1).all() and not beside_weights
    return column + bool(is_index and not _is_symmetric(values[:, column:]))


def _names_a_list(names: list[str]) -> bool:
    """Return whether any of the names stands for a diagonal or for eigenvalues."""
    return any(find_role(name) in ("diagonal", "spectrum", "values") for name in names)


def _is_symmetric(values: Array) -> bool:
    return values.shape[0] == values.shape[1] and np.allclose(values, values.T, rtol=1e-3, atol=0)
