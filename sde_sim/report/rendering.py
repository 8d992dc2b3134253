"""A page as text. Nothing in it is read as markup.

A page as a figure, and as one self-contained HTML report.
"""

import base64
import io
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from matplotlib.figure import Figure

from sde_sim._version import __version__
from sde_sim.verdict.evidence import AGREE, DISAGREE, INCONCLUSIVE

from .figures import plain
from .page import Page, Panel

_STYLES = {AGREE: "bold green", DISAGREE: "bold red", INCONCLUSIVE: "bold yellow"}


def print_page(page: Page) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(page.header):
        longest = max((len(word) for row in (page.header, *page.rows) for word in row[index].split()), default=0)
        table.add_column(Text(title), justify="right" if index else "left", overflow="fold", min_width=min(longest, 30))
    for row in page.rows:
        table.add_row(*(Text(cell, style=_STYLES.get(cell, "")) for cell in row))
    console = Console(highlight=False)
    for part in (
        Text(page.answer, "bold"),
        *map(Text, page.lines),
        "",
        table,
        *[""] * bool(page.notes),
        *map(Text, page.notes),
    ):
        console.print(part, soft_wrap=part is not table, crop=False)


_PANEL_INCHES = 4.8, 3.5


def figure_of(panels: Sequence[Panel]) -> Figure:
    """Two to a row, and without pyplot, so that no global state is touched."""
    rows = -(-len(panels) // 2)
    columns = min(len(panels), 2)
    figure = Figure(figsize=(columns * _PANEL_INCHES[0], rows * _PANEL_INCHES[1]), layout="constrained")
    for index, panel in enumerate(panels):
        panel.draw(ax := figure.add_subplot(rows, columns, index + 1))
        ax.set_title(plain(textwrap.fill(panel.title, 50)), fontsize="medium")
    return figure


def html_report(page: Page, settings: Mapping[str, Any], command: str) -> str:
    """Each panel is an image of its own, so that they stack on a phone."""
    images = []
    for panel in page.panels:
        (figure := figure_of([panel])).savefig(stream := io.BytesIO(), format="png", dpi=180)
        words = f"{figure.axes[0].get_ylabel() or 'each row'} against {figure.axes[0].get_xlabel()}"
        images.append((base64.b64encode(stream.getvalue()).decode(), words))
    template = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True).get_template("report.html")
    shown = {name: value for name, value in settings.items() if value is not None}
    return template.render(page=page, images=images, settings=shown, command=command, version=__version__)
