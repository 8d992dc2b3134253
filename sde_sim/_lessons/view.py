"""What a lesson shows for one setting of its sliders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

_FIGURE_INCHES = (3.7, 2.3)  # A phone shows two of these, at about their true size, above the sliders.
_AXES_BOX = (0.205, 0.18, 0.755, 0.71)  # fixed, so that nothing shifts between redraws
_DPI = 170


@dataclass(frozen=True)
class View:
    """Plots side by side, with labelled numbers."""

    panels: Sequence[Axes]
    numbers: Mapping[str, float | str]

    @property
    def readings(self) -> dict[str, str]:
        """The numbers, formatted as the page prints them."""
        return {label: _format_number(value) for label, value in self.numbers.items()}

    def pictures(self, dpi: float = _DPI) -> list[Image.Image]:
        return [_render(ax, dpi) for ax in self.panels]

    def side_by_side(self, dpi: float = _DPI) -> Image.Image:
        pictures = self.pictures(dpi)
        width, height = pictures[0].size
        row = Image.new("RGB", (width * len(pictures), height))
        for index, picture in enumerate(pictures):
            row.paste(picture, (index * width, 0))
        return row


def panel(
    title: str,
    *,
    x: tuple[str, float, float],
    y: tuple[str, float, float],
    log: Literal["", "x", "y", "xy"] = "",
) -> Axes:
    """Return empty axes in a figure of their own, so that a narrow page can stack the panels.

    `x` and `y` are a label and two limits. Limits that followed the data would hide what a slider does.
    """
    ax = Figure(figsize=_FIGURE_INCHES).add_axes(_AXES_BOX)
    ax.set_title(title, fontsize=10, y=1)
    ax.tick_params(labelsize=8.5, pad=2)
    for name, axis, (label, low, high) in (("x", ax.xaxis, x), ("y", ax.yaxis, y)):
        ax.set(**{f"{name}scale": "log" if name in log else "linear"})
        ax.set(**{f"{name}lim": (low, high)})
        axis.set_label_text(label, fontsize=9)
        # Ticks and typeset powers of ten would take most of a redraw's time.
        axis.set_major_locator(ticker.LogLocator(numticks=6) if name in log else ticker.MaxNLocator(5, steps=[1, 2, 5]))
        axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        axis.set_minor_locator(ticker.NullLocator())
    return ax


def legend(
    ax: Axes, place: Literal["upper left", "upper right", "lower left", "lower right"], columns: int = 1
) -> None:
    ax.legend(loc=place, ncols=columns, fontsize=8, handlelength=1.5, columnspacing=1, labelspacing=0.2)


def _format_number(value: float | str) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _render(ax: Axes, dpi: float) -> Image.Image:
    figure = ax.figure.figure
    figure.set_dpi(dpi)
    pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    return Image.frombytes("RGBA", size, pixels).convert("RGB")
