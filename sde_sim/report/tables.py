"""Tables as LaTeX and CSV, in which a user's text stays text: neither pdfLaTeX nor a spreadsheet runs it."""

from __future__ import annotations

import csv
import os
import re
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sde_sim._support.archive import replacing

if TYPE_CHECKING:
    import pandas

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")  # A spreadsheet runs a cell that starts like this.

_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"}
_ESCAPES |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_ESCAPES |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
_SYMBOLS = {"ℓ": r"\ell", "µ": r"\mu", "ε": r"\varepsilon", "ϵ": r"\epsilon", "ς": r"\varsigma", "ϕ": r"\phi"}
_SYMBOLS |= {"φ": r"\varphi", "ϑ": r"\vartheta", "ο": "o", "−": "-", "±": r"\pm", "×": r"\times", "·": r"\cdot"}
_SYMBOLS |= {"≤": r"\le", "≥": r"\ge", "≠": r"\ne", "≈": r"\approx", "∞": r"\infty", "√": r"\surd", "→": r"\to"}
_SYMBOLS |= {"∇": r"\nabla", "∂": r"\partial", "‖": r"\|", "′": "'", "∈": r"\in", "∝": r"\propto"}
# LaTeX has no command for a Greek capital that looks like a Latin one.
_SYMBOLS |= {greek: rf"\mathrm{{{latin}}}" for greek, latin in zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧ", "ABEZHIKMNOPTX", strict=True)}


def _escaped(character: str) -> str:
    """Return LaTeX that prints the character."""
    if character in _ESCAPES:
        return _ESCAPES[character]
    if character in _SYMBOLS:
        return f"${_SYMBOLS[character]}$"
    if unicodedata.category(character) in ("Cc", "Zl", "Zp"):  # control characters and line breaks
        return " "
    if greek := re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(character, "")):
        name = greek[2].lower().replace("lamda", "lambda")
        return f"$\\{name if greek[1] == 'SMALL' else name.capitalize()}$"
    kind = unicodedata.decomposition(character).partition(" ")[0]
    if kind in ("<sub>", "<super>"):
        plain = "".join(map(_escaped, unicodedata.normalize("NFKC", character)))
        return rf"\text{kind.strip('<>')}script{{{plain}}}"
    return character


def latex_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a booktabs table, with its first column aligned left and the others right."""
    alignment = "l" + "r" * (len(header) - 1)
    top = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", _latex_row(header), r"\midrule"]
    return "\n".join([*top, *map(_latex_row, rows), r"\bottomrule", r"\end{tabular}", ""])


def _latex_row(cells: Sequence[str]) -> str:
    escaped = ("".join(map(_escaped, cell.replace("+/-", "±"))) for cell in cells)
    indented = (re.sub("^  ", r"\\quad ", cell) for cell in escaped)
    return " & ".join(indented) + r" \\"


def write_csv(frame: pandas.DataFrame, path: str | os.PathLike[str]) -> None:
    """Write a CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    texts = {name: frame[name].map(_as_text) for name in frame if frame[name].dtype.kind not in "biuf"}
    # The csv module does not quote a lone carriage return, at which a spreadsheet starts a new row.
    has_return = any("\r" in str(cell) for cells in (frame.columns, *texts.values()) for cell in cells)
    quoting = csv.QUOTE_NONNUMERIC if has_return else csv.QUOTE_MINIMAL
    with replacing(path) as draft:
        frame.assign(**texts).rename(columns=_as_text).to_csv(draft, index=False, quoting=quoting)


def _as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
