"""Text that pdfLaTeX prints as it was written, and tables of it."""

import re
import unicodedata
from collections.abc import Sequence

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
    if character in _ESCAPES:
        return _ESCAPES[character]
    if character in _SYMBOLS:
        return f"${_SYMBOLS[character]}$"
    if unicodedata.category(character) in ("Cc", "Zl", "Zp"):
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
    def line(cells: Sequence[str]) -> str:
        escaped = ("".join(map(_escaped, cell.replace("+/-", "±"))) for cell in cells)
        return " & ".join(re.sub("^  ", r"\\quad ", cell) for cell in escaped) + r" \\"

    top = [rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}", r"\toprule", line(header), r"\midrule"]
    return "\n".join([*top, *map(line, rows), r"\bottomrule", r"\end{tabular}", ""])
