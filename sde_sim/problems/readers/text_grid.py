"""Where the table in a text begins, how wide it is, and what its header says."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from sde_sim.errors import InputError

from .names import role_of
from .text_cells import Delimiter, Line, content_lines, find_delimiter, number_in, split

Row = list[str]

_SAMPLE_LINES, _SAMPLE_CELLS = 100, 64  # that decide the layout
_COMMON_FACTOR = re.compile(r"\s*1\.0*e[+-]\d+\s*\*\s*")
_MISSING = re.compile(r"|n/?a|null|none|[+-]?(nan|inf|infinity)|#.*|[-?]+", re.IGNORECASE)
_WORD = re.compile(r"^\D*$|[^\W\d]{2}|^[^\W\d_]_?\d+$")  # no digit, two letters in a row, or a name like w1
_DECIMAL = re.compile(r"\d[.,]\d")


@dataclass(frozen=True)
class Grid:
    delimiter: Delimiter
    header: Row  # empty if there is none
    width: int
    first_line: int
    first_rows: list[Row]
    lines: Iterator[Line]  # of all the rows, the first ones included

    def first_cells(self, column: int) -> list[str]:
        return [row[column].strip() if column < len(row) else "" for row in self.first_rows]


def read_grid(stream: Iterable[str]) -> Grid:
    comments = [""]
    lines = content_lines(stream, comments)
    sample = list(islice(lines, _SAMPLE_LINES))
    _refuse_common_factor(sample)
    if not sample:
        raise InputError("it holds no numbers.")
    delimiter = find_delimiter(sample)
    rows = [split(line, delimiter) for _, line in sample]
    widths = Counter(len(row) for row in reversed(rows) if _has_number(row, delimiter))  # later rows win a tie
    if not widths:
        number, line = sample[0]
        raise InputError(f"line {number}: {line[:40]!r} is not a number. No line is, read as UTF-8.")
    width = widths.most_common(1)[0][0]
    start = _first_data_row(rows, width, delimiter)
    header = _header(rows[start - 1] if start else [], comments[-1], width)
    header, width = _aligned(header, width, rows[start:], delimiter)
    if not header and _begins_with_pandas_header(rows[start:]):
        header = rows[start]
        start = start + 1
    return Grid(delimiter, header, width, sample[start][0], rows[start:], chain(sample[start:], lines))


def counting(length: int, start: int = 0) -> Row:
    return [str(start + index) for index in range(length)]


def _refuse_common_factor(sample: list[Line]) -> None:
    for number, line in sample:
        if _COMMON_FACTOR.fullmatch(line):
            raise InputError(f"line {number}: MATLAB's display has taken out a common factor. Save with writematrix.")


def _has_number(row: Row, delimiter: Delimiter) -> bool:
    return any(not math.isnan(number_in(cell, delimiter)) for cell in row[:_SAMPLE_CELLS])


def _has_word(row: Row) -> bool:
    cells = map(str.strip, row[:_SAMPLE_CELLS])
    return any(_WORD.search(cell) and not _MISSING.fullmatch(cell) for cell in cells)


def _first_data_row(rows: list[Row], width: int, delimiter: Delimiter) -> int:
    """Titles and headers are made of words. A damaged first row must not pass for one."""
    start = 0
    for start, row in enumerate(rows):
        below = rows[start + 1] if start + 1 < len(rows) else []
        if row == [""] and any(map(role_of, below)):
            continue  # just above a header, this is a blank line and not a missing number
        if not _has_word(row) or (len(row) == width and _has_number(row, delimiter)):
            break
    if start > 1 and all(map(role_of, rows[start - 2])) and _DECIMAL.search(" ".join(rows[start - 1])):
        start -= 1  # under a known header, a line with a decimal is a damaged row
    # A printed DataFrame is headed 0, 1, 2 and so on, one cell short for its index.
    printed = delimiter is None and width > 2 and rows[start] == counting(width - 1)
    return start + 1 if printed and _lacks_index_heading(rows[start], rows[start + 1 :]) else start


def _header(above: Row, comment: str, width: int) -> Row:
    """The row above the numbers unless it is a title, or the comment in which np.savetxt writes a header."""
    if len(above) == width or any(map(role_of, above)):
        return above
    commented = re.split(r"[\s,;]+", comment.strip('#%/" '))
    if len(commented) == width and any(map(role_of, commented)):
        return commented
    return above if width > 2 and len(above) == width - 1 else []


def _aligned(header: Row, width: int, rows: list[Row], delimiter: Delimiter) -> tuple[Row, int]:
    """The header and the width, made to agree."""
    if not header:
        return header, width
    if (delimiter and len(header) == width - 1) or _lacks_index_heading(header, rows):
        return ["", *header], width  # R, and a printed DataFrame, leave the index without a heading
    if len(header) == width or (delimiter and all(map(role_of, header))):
        return header, len(header)  # known names count for more than rows that lack cells
    return [], width


def _lacks_index_heading(header: Row, rows: list[Row]) -> bool:
    """Whether the rows have one more cell, which counts them or repeats the header's words."""
    if not rows or len(rows[0]) != len(header) + 1:
        return False
    labels = [row[0] for row in rows]
    return labels in (header[: len(rows)], counting(len(rows)), counting(len(rows), start=1))


def _begins_with_pandas_header(rows: list[Row]) -> bool:
    """Its default over an index: an empty cell or the index's name, then 0, 1, 2 and so on."""
    if len(rows) < 2 or len(rows[0]) < 2:
        return False
    corner, *headings = map(str.strip, rows[0])
    label = rows[1][0].strip()
    if not label or not all(map(str.isdigit, headings)):
        return False
    return not corner or (corner[0].isalpha() and headings[0] == label == "0")
