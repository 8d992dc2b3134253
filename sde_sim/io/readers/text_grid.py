"""Delimited text as a grid of cells: comments, the delimiter, the decimal mark, titles and the header."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from sde_sim.errors import InputError

from .names import role_of

Line = tuple[int, str]
Row = tuple[int, list[str]]

_SAMPLE = 100  # lines that decide the layout
_COMMENT = re.compile(r'"?(#(?!N/A|[A-Z/0]+[!?])|%|//)')  # a spreadsheet's #N/A and #DIV/0! are cells
_MISSING = re.compile(r"|n/?a|null|none|[+-]?(nan|inf|infinity)|#.*|[-?]+", re.IGNORECASE)
_COMMON_FACTOR = re.compile(r"\s*1\.0*e[+-]\d+\s*\*\s*")
_ONE_DECIMAL = re.compile(r"[+-]?\d+(,\d+([eE][+-]?\d+)?)?")


@dataclass
class Grid:
    header: list[str] | None
    width: int
    first_rows: list[Row]
    rows: Iterator[Row]  # all of them, the first ones included
    decimal_comma: bool  # whether a comma may be a decimal mark
    grouping_comma: bool  # whether it may instead separate thousands


def number_in(cell: str, decimal_comma: bool) -> float:
    """NaN for anything else. Lanczos codes save real numbers as complex ones."""
    text = (cell.replace(",", ".") if decimal_comma else cell).replace("−", "-").strip()
    try:
        value = complex(text)
    except ValueError:
        return math.nan
    # A spreadsheet's (0.25) is negative, and Python would read it as positive.
    written = "_" not in text and any(map(str.isdigit, text)) and ("j" in text or "(" not in text)
    return value.real if written and abs(value.imag) <= 1e-6 * max(abs(value.real), 1) else math.nan


def read_grid(stream: Iterable[str]) -> Grid:
    comments: list[str] = []
    lines = _content(stream, comments)
    sample = list(islice(lines, _SAMPLE))
    if not sample:
        raise InputError("it holds no numbers.")
    for number, line in sample:
        if _COMMON_FACTOR.fullmatch(line):
            raise InputError(f"line {number}: MATLAB's display has taken out a common factor. Save with writematrix.")
    delimiter = _delimiter(sample)
    comma = delimiter != ","
    rows = list(_split(sample, delimiter))
    counted = [row for row in rows if any(not math.isnan(number_in(cell, comma)) for cell in row[1][:64])]
    if not counted:
        raise InputError(f"line {sample[0][0]}: {sample[0][1][:40]!r} is not a number. No line is, read as UTF-8.")
    width = Counter(len(cells) for _, cells in reversed(counted)).most_common(1)[0][0]
    start = _first_data_row([cells for _, cells in rows], width, comma)
    if delimiter is None and _has_printed_header(rows[start:], width):
        start += 1
    header = rows[start - 1][1] if start else None
    if header is None or not (len(header) == width or any(map(role_of, header))):
        # np.savetxt writes its header as a comment.
        spoken = [re.split(r"[\s,;]+", comment.strip('#%/" ')) for comment in comments[-1:]]
        named = [cells for cells in spoken if len(cells) == width and any(map(role_of, cells))]
        header = named[0] if named else header if header and len(header) == width - 1 > 1 else None
    if (header is not None and len(header) == width - 1 and delimiter is not None) or _labels_its_rows(
        header, rows[start:]
    ):
        header = ["", *(header or [])]  # R, and a printed DataFrame, leave the index without a heading
    elif header is not None and len(header) != width:
        width, header = (len(header), header) if delimiter and all(map(role_of, header)) else (width, None)
    return Grid(header, width, rows[start:], chain(rows[start:], _split(lines, delimiter)), comma, delimiter != ";")


def _first_data_row(rows: list[list[str]], width: int, decimal_comma: bool) -> int:
    data = [_is_data(cells, width, decimal_comma) for cells in rows]
    # An empty cell just above a header is a blank line, and not a missing number.
    blank = [cells == [""] and any(map(role_of, below)) for cells, below in zip(rows, [*rows[1:], []], strict=True)]
    start = next((index for index in range(len(rows)) if data[index] and not blank[index]), len(rows) - 1)
    # Under a known header, a line with a decimal is a damaged row.
    damaged = start > 1 and all(map(role_of, rows[start - 2])) and re.search(r"\d[.,]\d", " ".join(rows[start - 1]))
    return start - bool(damaged)


def _has_printed_header(rows: list[Row], width: int) -> bool:
    """A printed DataFrame's 0, 1, 2 and so on, one cell short for its index."""
    header = rows[0][1]
    return (
        width > 2 and len(rows) > 1 and header == [*map(str, range(width - 1))] and _labels_its_rows(header, rows[1:])
    )


def _labels_its_rows(header: list[str] | None, rows: list[Row]) -> bool:
    """By counting them, or with the header's own words."""
    if header is None or len(header) != len(rows[0][1]) - 1:
        return False
    first = [cells[0] for _, cells in rows]
    return first in (header[: len(first)], *([str(i + base) for i in range(len(first))] for base in (0, 1)))


def _content(stream: Iterable[str], comments: list[str]) -> Iterator[Line]:
    """The lines that hold something. `comments` collects those that come before the first number."""
    began = False
    for number, line in enumerate(stream, 1):
        text = line.strip()
        if text[:1] in '#%/"' and _COMMENT.match(text):
            comments += [] if began else [text]
        elif text.strip(",; \t"):
            began = began or not text[0].isalpha()
            yield (
                number,
                re.split(r"\s#(?![A-Z])", line.rstrip("\r\n"), maxsplit=1)[0] if "#" in line else line.rstrip("\r\n"),
            )


def _delimiter(sample: list[Line]) -> str | None:
    """None stands for runs of spaces."""

    def own(line: str) -> str | None:
        line = re.sub(r'"[^"]*"', "0", line[:2000].strip())
        if ";" in line or ("\t" in line and ",\t" not in line):
            return ";" if ";" in line else "\t"
        words = line.split()[:20]
        return "," if "," in line and not (len(words) > 1 and all(map(_ONE_DECIMAL.fullmatch, words))) else None

    numeric = [(number, line) for number, line in sample if re.search(r'(^|[,;\s"])[-+−(.]*\d', line)]
    votes = Counter(own(line) for _, line in reversed(numeric or sample))
    delimiter = votes.most_common(1)[0][0]
    if delimiter is None and len(votes) > 1 and "," not in votes:  # rows that lack their last cells
        return next(found for found in votes if found)
    plain = [(number, line.strip()) for number, line in numeric if not re.search(r"[^\W\deE]", line)]
    if delimiter != "," or not plain or not all(_ONE_DECIMAL.fullmatch(line) for _, line in plain):
        return delimiter
    # Every line is like 0,25: one column with decimal commas, or two of whole numbers.
    above = [line.split(",") for number, line in sample if number < plain[0][0]][-1:]
    pairs = [line.split(",") for _, line in plain]
    if (above and len(above[0]) == 2) or len(pairs) == 1:
        return ","
    if any(len(pair) == 1 or re.match(r"0\d|.*[eE]", pair[1]) for pair in pairs) or (above and role_of(above[0][0])):
        return None
    if len(pairs) == 2 and pairs[0][1] == pairs[1][0]:
        return ","
    raise InputError(
        f"line {plain[0][0]}: {plain[0][1]!r} may be one number with a decimal comma, or two columns. "
        "Add a header that names the columns, or use decimal points."
    )


def _split(lines: Iterable[Line], delimiter: str | None) -> Iterator[Row]:
    for number, line in lines:
        if '"' in line:
            cells = next(
                csv.reader([line if delimiter else line.strip()], delimiter=delimiter or " ", skipinitialspace=True)
            )
        else:
            cells = line.split(delimiter)
        while len(cells) > 1 and not cells[-1].strip():
            cells.pop()
        yield number, cells


def _is_data(cells: list[str], width: int, decimal_comma: bool) -> bool:
    """Titles and headers are made of words. A damaged first row must not pass for one."""
    shown = [cell.strip() for cell in cells[:64]]
    words = [
        cell
        for cell in shown
        if not _MISSING.fullmatch(cell)
        and (not re.search(r"\d", cell) or re.search(r"[^\W\d]{2}|^[^\W\d_]_?\d+$", cell))
    ]
    numbers = any(not math.isnan(number_in(cell, decimal_comma)) for cell in shown)
    return not words or (numbers and len(cells) == width)
