"""What all plots share: the optimizers' colours, plain text, log axes, and the data behind each artist.

Writing a figure at a chosen width, with its data beside it.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.archive import replacing
from sde_sim.errors import InputError
from sde_sim.optimizers import OPTIMIZERS

from .tables import write_csv

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colour-blind-safe colours. Markers tell them apart in greyscale.
_STYLES = {"adamw": ("#0072B2", "o"), "adam-l2": ("#D55E00", "s"), "sgd": ("#009E73", "^")}
_STYLES |= {"rmsprop": ("#CC79A7", "D"), "adagrad": ("#E69F00", "v")}
_STYLES |= {"lion": ("#56B4E9", "X"), "sign-sgd": ("#000000", "<")}
PALETTE = list(_STYLES.values())
DASHES = ("-", "--", ":", "-.", (0, (6, 1.5, 1, 1.5, 1, 1.5)), (0, (9, 2)))
DATA = "_sde_sim_data"


def style_of(optimizer: str | None) -> dict[str, Any]:
    return dict(zip(("color", "marker"), _STYLES.get(optimizer or "", ("#333333", "P")), strict=True))


def text_of(name: str, value: Any) -> str:
    """A setting and its value, as a label shows them."""
    if name == "optimizer":
        return OPTIMIZERS[value].label if value in OPTIMIZERS else value or ""
    if name in ("problem", "model"):
        return str(value)
    return f"{name.replace('_', ' ')} {value:.3g}" if isinstance(value, float) else f"{name.replace('_', ' ')} {value}"


def plain(text: str) -> str:
    """Matplotlib reads $...$ as mathematics, and hides a label that starts with an underscore."""
    return " " * text.startswith("_") + text.replace("$", r"\$")


def axes_or_new(ax: "Axes | None") -> "Axes":
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(5, 3.5), layout="constrained")[1]
    return ax


def remember(artist: Any, series: str, **columns: Any) -> None:
    """Keep the numbers that an artist shows, for the CSV beside a saved figure."""
    arrays = np.broadcast_arrays(*columns.values())
    vars(artist)[DATA] = {"series": series} | {name: part.ravel() for name, part in zip(columns, arrays, strict=True)}


def legend(ax: "Axes", **options: Any) -> None:
    if ax.get_legend_handles_labels()[0]:
        ax.legend(edgecolor="none", fontsize="small", **options)


def legend_below(ax: "Axes") -> None:
    """Off the data. It needs a constrained layout, as a report's figures have."""
    legend(ax, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, handlelength=3.5)


def label_log_axes(ax: "Axes") -> None:
    """Matplotlib's own labels overlap on an axis of about one decade."""
    from matplotlib import ticker

    for axis in (ax.xaxis, ax.yaxis):
        low, high = axis.get_view_interval()
        if axis.get_scale() == "log":
            axis.set_minor_formatter(ticker.NullFormatter())
        if axis.get_scale() == "log" and high / low < 100:
            axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)) if high / low > 5 else ticker.MaxNLocator(4))
            axis.set_major_formatter(ticker.StrMethodFormatter("{x:.3g}"))
        elif axis.get_scale() == "log":
            axis.set_major_locator(ticker.LogLocator())
            axis.set_major_formatter(ticker.LogFormatterSciNotation())


def some_by_rank(values: Any, most: int = 60) -> Any:
    return np.argsort(values)[np.unique(np.linspace(0, values.size - 1, most).astype(int))]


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
