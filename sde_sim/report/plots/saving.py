"""Writing a figure at a chosen width, with its data beside it."""

import os
from pathlib import Path
from typing import Any

from sde_sim._support import checks as check
from sde_sim._support.archive import replacing
from sde_sim.errors import InputError
from sde_sim.report.export import write_csv

from .style import DATA

FORMATS = ("png", "pdf", "svg")
_FIRST_COLUMNS = b"panel,x_label,y_label,"


def require_free_for_data(path: Path) -> None:
    """Nobody named this file, so it may replace only an earlier figure's data."""
    if path.exists():
        with path.open("rb") as stream:
            if stream.read(len(_FIRST_COLUMNS)) != _FIRST_COLUMNS:
                raise InputError(f"The figure's data would overwrite {path}. Move that file, or write elsewhere.")


def save(figure: Any, path: str | os.PathLike[str], *, width: float | None = None, dpi: int = 200) -> None:
    """Write a figure, or the figure of some axes, as PDF, SVG or PNG, and its data as a CSV of the same name.

    `width` is in inches. Text keeps its size, so the figure can go into a paper unscaled.
    A CSV of that name that holds something else is refused, not overwritten.

    >>> import tempfile
    >>> from sde_sim import Quadratic, plot
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(plot.spectrum(Quadratic.from_spectrum([1, 2])), f"{folder}/spectrum.pdf", width=3.3)
    ...     sorted(os.listdir(folder))
    ['spectrum.csv', 'spectrum.pdf']
    """
    import matplotlib
    import pandas

    figure = figure.figure.figure
    target = Path(path)
    kind = check.choice("A figure's file type", target.suffix.lower().removeprefix("."), FORMATS)
    require_free_for_data(target.with_suffix(".csv"))
    size = figure.get_size_inches()
    scale = 1 if width is None else check.number("width", width, least=1, most=50) / size[0]
    # Journals refuse the Type 3 fonts that Matplotlib embeds by default.
    with replacing(target) as draft, matplotlib.rc_context({"pdf.fonttype": 42}):
        try:
            figure.set_size_inches(scale * size, forward=False)
            figure.savefig(draft, format=kind, dpi=check.count("dpi", dpi))
        finally:
            figure.set_size_inches(size, forward=False)
    frames = [
        pandas.DataFrame({"panel": index, "x_label": ax.get_xlabel(), "y_label": ax.get_ylabel(), **vars(artist)[DATA]})
        for index, ax in enumerate(ax for ax in figure.axes if ax.get_label() != "<colorbar>")
        for artist in ax.get_children()
        if DATA in vars(artist)
    ]
    if frames:
        write_csv(pandas.concat(frames), target.with_suffix(".csv"))
