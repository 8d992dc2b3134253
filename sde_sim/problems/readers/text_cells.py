"""From text to cells: comments, the delimiter, and what counts as a number."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from sde_sim.errors import InputError

from .names import role_of

Line = tuple[int, str]  # its number in the file, and its text
Delimiter = str | None  # None stands for runs of spaces, as in str.split

_COMMENT = re.compile(r'"?(#(?!N/A|[A-Z/0]+[!?])|%|//)')  # a spreadsheet's #N/A and #DIV/0! are cells
_TRAILING_COMMENT = re.compile(r"\s#(?![A-Z]).*")
_QUOTED = re.compile(r'"[^"]*"')
_NUMBER_START = re.compile(r'(^|[,;\s"])[-+−(.]*\d')
_LETTER_BUT_E = re.compile(r"[^\W\deE]")
_COMMA_NUMBER = re.compile(r"[+-]?\d+(,\d+([eE][+-]?\d+)?)?")
_ONLY_A_FRACTION = re.compile(r"0\d|.*[eE]")  # nobody writes a whole number as 05 or 5e-3


def content_lines(stream: Iterable[str], opening_comments: list[str]) -> Iterator[Line]:
    """The lines that hold something. Comments before the first number go to `opening_comments`."""
    began = False
    for number, line in enumerate(stream, 1):
        text = line.strip()
        if _COMMENT.match(text):
            if not began:
                opening_comments.append(text)
        elif text.strip(",; \t"):
            began = began or not text[0].isalpha()
            line = line.rstrip("\n")
            yield number, _TRAILING_COMMENT.sub("", line) if "#" in line else line


def split(line: str, delimiter: Delimiter) -> list[str]:
    """The cells, without the empty ones at the end. A quote never runs on into the next line."""
    if '"' not in line:
        cells = line.split(delimiter)
    elif delimiter:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    else:
        cells = next(csv.reader([line.strip()], delimiter=" ", skipinitialspace=True))
    while len(cells) > 1 and not cells[-1].strip():
        cells.pop()
    return cells or [""]


def number_in(cell: str, delimiter: Delimiter) -> float:
    """NaN for anything but a real number, which Lanczos codes may save as a complex one."""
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


def find_delimiter(sample: list[Line]) -> Delimiter:
    """By a vote of the lines with numbers. csv.Sniffer would take decimal commas for delimiters."""
    numeric = [(number, line) for number, line in sample if _NUMBER_START.search(line)]
    votes = Counter(_delimiter_of(line) for _, line in reversed(numeric or sample))  # later lines win a tie
    delimiter = votes.most_common(1)[0][0]
    if delimiter is None and "," not in votes:
        return next(filter(None, votes), None)  # most rows may lack their last cells
    if delimiter == "," and _commas_are_decimal(sample, numeric):
        return None
    return delimiter


def _delimiter_of(line: str) -> Delimiter:
    line = _QUOTED.sub("0", line[:2000].strip())
    if ";" in line:
        return ";"
    if "\t" in line and ",\t" not in line:
        return "\t"
    words = line.split()[:20]
    if len(words) > 1 and all(map(_COMMA_NUMBER.fullmatch, words)):
        return None
    return "," if "," in line else None


def _commas_are_decimal(sample: list[Line], numeric: list[Line]) -> bool:
    """Lines that are all like 0,25 are one column with decimal commas, or two columns of whole numbers."""
    wordless = [(number, line.strip()) for number, line in numeric if not _LETTER_BUT_E.search(line)]
    if len(wordless) < 2 or not all(_COMMA_NUMBER.fullmatch(line) for _, line in wordless):
        return False
    first_number, first_line = wordless[0]
    above = [line for number, line in sample if number < first_number]
    headings = above[-1].split(",") if above else [""]
    if len(headings) == 2:
        return False
    pairs = [line.split(",") for _, line in wordless]
    if role_of(headings[0]) or any(len(pair) == 1 or _ONLY_A_FRACTION.match(pair[1]) for pair in pairs):
        return True
    if len(pairs) == 2 and pairs[0][1] == pairs[1][0]:  # a symmetric 2 x 2 matrix
        return False
    raise InputError(
        f"line {first_number}: {first_line!r} may be one number with a decimal comma, or two columns. "
        "Add a header that names the columns, or use decimal points."
    )
