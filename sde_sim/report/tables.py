"""Text that pdfLaTeX prints as it was written, and tables of it.

Tables as CSV, netCDF and LaTeX. Users' text stays text in each.
"""

import csv
import os
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from sde_sim._support.archive import replacing
from sde_sim.errors import InputError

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


_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def tidy(table: Any) -> Any:
    """One row for each cell of a Dataset, with its settings first."""
    if hasattr(table, "coords"):
        dataset = table if hasattr(table, "data_vars") else table.to_dataset(name=table.name or "value")
        frame = dataset.to_dataframe().reset_index() if dataset.dims else dataset.expand_dims("cell").to_dataframe()
        return frame[[*dict.fromkeys([*dataset.dims, *dataset.coords]), *dataset.data_vars]]
    if hasattr(table, "to_csv"):
        return table.reset_index(drop=table.index.names == [None])
    raise InputError(f"Expected a sweep's Dataset or a pandas DataFrame, got a {type(table).__name__}.")


def write_csv(frame: Any, path: str | os.PathLike[str]) -> None:
    def as_text(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell

    texts = {name: frame[name].map(as_text) for name in frame if frame[name].dtype.kind not in "biuf"}
    # The csv module does not quote a lone carriage return, at which a spreadsheet starts a new row.
    has_return = any("\r" in str(cell) for cells in (frame.columns, *texts.values()) for cell in cells)
    quoting = csv.QUOTE_NONNUMERIC if has_return else csv.QUOTE_MINIMAL
    with replacing(path) as draft:
        frame.assign(**texts).rename(columns=as_text).to_csv(draft, index=False, quoting=quoting)


def to_csv(table: Any, path: str | os.PathLike[str]) -> None:
    """A tidy CSV: a row for each cell, and columns for the settings, the seed and the versions.

    Text that a spreadsheet would run as a formula gets a leading apostrophe.

    >>> import pathlib, tempfile, pandas
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     to_csv(pandas.DataFrame({"label": ["=1+1"], "kl": [-2.5]}), path := pathlib.Path(folder, "table.csv"))
    ...     path.read_text().split()
    ['label,kl', "'=1+1,-2.5"]
    """
    names = {
        "seed": "sweep_seed",
        "simulate": "simulate",
        "sde_sim_version": "sde_sim_version",
        "format_version": "format_version",
    }
    write_csv(tidy(table).assign(**{names[key]: value for key, value in table.attrs.items() if key in names}), path)


def to_netcdf(dataset: Any, path: str | os.PathLike[str]) -> None:
    """A sweep as classic netCDF, which `xarray.load_dataset` reads with no further library.

    >>> import tempfile, xarray
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     to_netcdf(xarray.Dataset({"kl": ("lr", [1.5])}), path := f"{folder}/sweep.nc")
    ...     xarray.load_dataset(path).kl.item()
    1.5
    """
    too_wide = [name for name, part in dataset.coords.items() if part.dtype.kind == "i" and part.values.max() >= 2**31]
    with replacing(path) as draft:
        dataset.assign_coords({name: dataset[name].astype(float) for name in too_wide}).to_netcdf(draft, engine="scipy")


def to_latex(table: Any, *, digits: int = 4) -> str:
    r"""A Dataset, one of its variables or a DataFrame as a booktabs table. Settings that never change are left out.

    >>> import pandas
    >>> print(to_latex(pandas.DataFrame({"run_1": [2 / 3]})).splitlines()[2::2])
    ['run\\_1 \\\\', '0.6667 \\\\', '\\end{tabular}']
    """
    fixed = [name for name, part in getattr(table, "coords", {}).items() if part.ndim == 0]
    frame = tidy(table).drop(columns=fixed)

    def shown(cell: Any) -> str:
        return ("--" if np.isnan(cell) else f"{cell:.{digits}g}") if isinstance(cell, float) else str(cell)

    return latex_table([*map(str, frame)], [[*map(shown, row)] for row in frame.itertuples(index=False)])
