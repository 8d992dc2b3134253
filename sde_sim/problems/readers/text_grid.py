"""Finding the table in a text: its delimiter, its first row, its width and its header.

The first lines of the file, called the *sample*, decide all four. `text.py` then reads the numbers. The rules here are
the documented ones, and a new case should be refused with a clear message, not added to them.
"""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from sde_sim.errors import InputError

from .contents import find_role

Line = tuple[int, str]  # its number in the file, and its text
Row = list[str]  # the cells of a line
Delimiter = str | None  # None stands for runs of spaces, as in str.split

_SAMPLE_LINES = 100
_SAMPLE_CELLS = 64  # of each line

_COMMENT = re.compile(r'"?(#(?!N/A|[A-Z/0]+[!?])|%|//)')  # a spreadsheet's #N/A and #DIV/0! are cells
_TRAILING_COMMENT = re.compile(r"\s#(?![A-Z]).*")
_QUOTED = re.compile(r'"[^"]*"')
_NUMBER_START = re.compile(r'(^|[,;\s"])[-+−(.]*\d')
_LETTER_OTHER_THAN_E = re.compile(r"[^\W\deE]")
_COMMA_NUMBER = re.compile(r"[+-]?\d+(,\d+([eE][+-]?\d+)?)?")  # such as 12, 0,25 or 1,5e-3
_FRACTIONAL_PART = re.compile(r"0\d|.*[eE]")  # nobody writes a whole number as 05 or 5e-3
_DECIMAL = re.compile(r"\d[.,]\d")
_MATLAB_COMMON_FACTOR = re.compile(r"\s*1\.0*e[+-]\d+\s*\*\s*")
_MISSING_VALUE = re.compile(r"|n/?a|null|none|[+-]?(nan|inf|infinity)|#.*|[-?]+", re.IGNORECASE)
_WORD = re.compile(r"^\D*$|[^\W\d]{2}|^[^\W\d_]_?\d+$")  # no digit, two letters in a row, or a name like w1


@dataclass(frozen=True)
class Grid:
    """A table whose header has been read, and whose rows are still text."""

    delimiter: Delimiter
    header: Row  # empty if there is none
    width: int
    first_line_number: int  # of the first row under the header
    sample_rows: list[Row]  # the first rows under the header
    lines: Iterator[Line]  # every line under the header, the sample's included

    def sample_column(self, column: int) -> list[str]:
        return [row[column].strip() if column < len(row) else "" for row in self.sample_rows]


def read_grid(stream: Iterable[str]) -> Grid:
    """Read the start of a text, and work out where its table is."""
    opening_comments = [""]
    lines = _content_lines(stream, opening_comments)
    sample = list(islice(lines, _SAMPLE_LINES))
    if not sample:
        raise InputError("it holds no numbers.")
    for number, text in sample:
        if _MATLAB_COMMON_FACTOR.fullmatch(text):
            raise InputError(f"line {number}: MATLAB's display has taken out a common factor. Save with writematrix.")

    delimiter = _find_delimiter(sample)
    rows = [split_cells(text, delimiter) for _, text in sample]
    widths = Counter(len(row) for row in reversed(rows) if _has_number(row, delimiter))  # later rows win a tie
    if not widths:
        number, text = sample[0]
        raise InputError(f"line {number}: {text[:40]!r} is not a number. No line is, read as UTF-8.")
    width = max(widths, key=widths.__getitem__)

    start = _find_first_data_row(rows, width, delimiter)
    row_above = rows[start - 1] if start else []
    header = _find_header(row_above, opening_comments[-1], width)
    header, width = _reconcile_header(header, width, rows[start:], delimiter)
    if not header and _begins_with_pandas_header(rows[start:]):
        header = rows[start]
        start += 1
    first_line_number, _ = sample[start]
    return Grid(delimiter, header, width, first_line_number, rows[start:], chain(sample[start:], lines))


# Lines and cells


def _content_lines(stream: Iterable[str], opening_comments: list[str]) -> Iterator[Line]:
    """Yield the lines that are neither blank nor comments. Append the comments above the numbers to the given list."""
    numbers_began = False
    for number, line in enumerate(stream, 1):
        text = line.strip()
        if _COMMENT.match(text):
            if not numbers_began:
                opening_comments.append(text)
        elif text.strip(",; \t"):
            numbers_began = numbers_began or not text[0].isalpha()
            line = line.rstrip("\n")
            yield number, _TRAILING_COMMENT.sub("", line) if "#" in line else line


def split_cells(text: str, delimiter: Delimiter) -> Row:
    """Return a line's cells, without the empty ones at its end. A quote never runs on into the next line."""
    if '"' not in text:
        cells = text.split(delimiter)
    elif delimiter:
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    else:
        cells = next(csv.reader([text.strip()], delimiter=" ", skipinitialspace=True))
    while len(cells) > 1 and not cells[-1].strip():
        cells.pop()
    return cells or [""]


def parse_number(cell: str, delimiter: Delimiter) -> float:
    """Return the real number in a cell, or NaN if it has none. Lanczos codes may write one as (1.5+0j)."""
    text = cell.replace("−", "-").strip()
    if delimiter != ",":
        text = text.replace(",", ".")
    # Python would read 1_0, a bare j, and a spreadsheet's negative (0.25) as positive.
    if "_" in text or not any(map(str.isdigit, text)) or ("(" in text and "j" not in text):
        return math.nan
    try:
        value = complex(text)
    except ValueError:
        return math.nan
    return value.real if abs(value.imag) <= 1e-6 * max(abs(value.real), 1) else math.nan


def index_labels(length: int, start: int = 0) -> Row:
    """Return "0", "1", "2" and so on, as pandas labels rows and columns that have no names."""
    return [str(start + index) for index in range(length)]


def _has_number(row: Row, delimiter: Delimiter) -> bool:
    return any(not math.isnan(parse_number(cell, delimiter)) for cell in row[:_SAMPLE_CELLS])


def _has_word(row: Row) -> bool:
    cells = map(str.strip, row[:_SAMPLE_CELLS])
    return any(_WORD.search(cell) and not _MISSING_VALUE.fullmatch(cell) for cell in cells)


# The delimiter


def _find_delimiter(sample: list[Line]) -> Delimiter:
    """Choose the delimiter by a vote of the lines with numbers. csv.Sniffer would choose a decimal comma."""
    numeric = [(number, text) for number, text in sample if _NUMBER_START.search(text)]
    votes = Counter(_guess_delimiter(text) for _, text in reversed(numeric or sample))  # later lines win a tie
    delimiter = max(votes, key=votes.__getitem__)
    if delimiter is None and "," not in votes:
        # Most rows may lack their last cells, so one tab or semicolon outweighs them.
        return next(filter(None, votes), None)
    if delimiter == "," and _commas_are_decimal(sample, numeric):
        return None
    return delimiter


def _guess_delimiter(text: str) -> Delimiter:
    text = _QUOTED.sub("0", text[:2000].strip())
    if ";" in text:
        return ";"
    if "\t" in text and ",\t" not in text:
        return "\t"
    words = text.split()[:20]
    if len(words) > 1 and all(map(_COMMA_NUMBER.fullmatch, words)):
        return None
    return "," if "," in text else None


def _commas_are_decimal(sample: list[Line], numeric: list[Line]) -> bool:
    """Return whether lines like 0,25 are one column with decimal commas, and not two columns of whole numbers."""
    wordless = [(number, text.strip()) for number, text in numeric if not _LETTER_OTHER_THAN_E.search(text)]
    if len(wordless) < 2 or not all(_COMMA_NUMBER.fullmatch(text) for _, text in wordless):
        return False
    first_number, first_text = wordless[0]
    above = [text for number, text in sample if number < first_number]
    headings = above[-1].split(",") if above else [""]
    if len(headings) == 2:
        return False
    rows = [text.split(",") for _, text in wordless]
    if find_role(headings[0]) or any(len(row) == 1 or _FRACTIONAL_PART.match(row[1]) for row in rows):
        return True
    if len(rows) == 2 and rows[0][1] == rows[1][0]:  # a symmetric 2 x 2 matrix
        return False
    raise InputError(
        f"line {first_number}: {first_text!r} may be one number with a decimal comma, or two columns. "
        "Add a header that names the columns, or use decimal points."
    )


# The header


def _find_first_data_row(rows: list[Row], width: int, delimiter: Delimiter) -> int:
    """Return the index of the first row under any titles and header. A damaged row must not pass for one of those."""
    start = 0
    for start, row in enumerate(rows):
        below = rows[start + 1] if start + 1 < len(rows) else []
        if row == [""] and any(map(find_role, below)):
            continue  # just above a header, this is a blank line and not a missing number
        if not _has_word(row) or (len(row) == width and _has_number(row, delimiter)):
            break
    if start > 1 and all(map(find_role, rows[start - 2])) and _DECIMAL.search(" ".join(rows[start - 1])):
        start -= 1  # under a known header, a line with a decimal is a damaged row
    # A printed DataFrame is headed 0, 1, 2 and so on, one cell short for its index.
    is_printed_header = delimiter is None and width > 2 and rows[start] == index_labels(width - 1)
    if is_printed_header and _lacks_index_heading(rows[start], rows[start + 1 :]):
        start += 1
    return start


def _find_header(row_above: Row, last_comment: str, width: int) -> Row:
    """Return the row above the numbers unless it is a title, or else the comment in which np.savetxt puts a header."""
    if len(row_above) == width or any(map(find_role, row_above)):
        return row_above
    comment_words = re.split(r"[\s,;]+", last_comment.strip('#%/" '))
    if len(comment_words) == width and any(map(find_role, comment_words)):
        return comment_words
    return row_above if width > 2 and len(row_above) == width - 1 else []


def _reconcile_header(header: Row, width: int, rows: list[Row], delimiter: Delimiter) -> tuple[Row, int]:
    """Return a header and a width that agree. A header that cannot be made to agree is dropped."""
    if not header:
        return header, width
    if (delimiter and len(header) == width - 1) or _lacks_index_heading(header, rows):
        return ["", *header], width  # R, and a printed DataFrame, leave the index without a heading
    if len(header) == width or (delimiter and all(map(find_role, header))):
        return header, len(header)  # known names count for more than rows that lack cells
    return [], width


def _lacks_index_heading(header: Row, rows: list[Row]) -> bool:
    """Return whether the rows have one more cell than the header, which numbers them or repeats the header's words."""
    if not rows or len(rows[0]) != len(header) + 1:
        return False
    labels = [row[0] for row in rows]
    return labels in (header[: len(rows)], index_labels(len(rows)), index_labels(len(rows), start=1))


def _begins_with_pandas_header(rows: list[Row]) -> bool:
    """Return whether the first row is pandas' default: an empty cell or the index's name, then 0, 1, 2 and so on."""
    if len(rows) < 2 or len(rows[0]) < 2:
        return False
    corner, *headings = map(str.strip, rows[0])
    first_label = rows[1][0].strip()
    if not first_label or not all(map(str.isdigit, headings)):
        return False
    return not corner or (corner[0].isalpha() and headings[0] == first_label == "0")
