"""Tables as CSV, netCDF and LaTeX. Users' text stays text in each."""

import csv
import os
import re
from typing import Any

import numpy as np

from sde_sim._support.archive import replacing
from sde_sim.errors import InputError

from .latex import latex_table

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
