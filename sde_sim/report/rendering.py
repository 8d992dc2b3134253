"""Showing a page: in a terminal, as a figure, or as one self-contained HTML report.

No text of a page is read as markup. Each library is imported where it is used, so that a command that only prints
does not wait for Matplotlib or Jinja.
"""

from __future__ import annotations

import base64
import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from sde_sim._version import __version__
from sde_sim.verdict.evidence import AGREE, DISAGREE, INCONCLUSIVE

from .figures import plain
from .page import Page, Panel

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_VERDICT_STYLES = {AGREE: "bold green", DISAGREE: "bold red", INCONCLUSIVE: "bold yellow"}
_LONGEST_UNBROKEN_WORD = 30  # characters, in a terminal's table
_PANEL_WIDTH, _PANEL_HEIGHT = 4.8, 3.5  # inches


def print_page(page: Page) -> None:
    """Print the page's answer, lines, table and notes on standard output."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for column, title in enumerate(page.header):
        words = [word for row in (page.header, *page.rows) for word in row[column].split()]
        width = min(max(map(len, words), default=0), _LONGEST_UNBROKEN_WORD)
        table.add_column(Text(title), justify="right" if column else "left", overflow="fold", min_width=width)
    for row in page.rows:
        table.add_row(*(Text(cell, style=_VERDICT_STYLES.get(cell, "")) for cell in row))

    console = Console(highlight=False)
    console.print(Text(page.answer, "bold"), soft_wrap=True)
    for line in (*page.lines, ""):
        console.print(Text(line), soft_wrap=True)
    console.print(table, crop=False)
    if page.notes:
        for note in ("", *page.notes):
            console.print(Text(note), soft_wrap=True)


def draw_panels(panels: Sequence[Panel]) -> Figure:
    """Return a figure of the panels, two to a row. It is made without pyplot, so no global state is touched."""
    from matplotlib.figure import Figure

    rows = math.ceil(len(panels) / 2)
    columns = min(len(panels), 2)
    figure = Figure(figsize=(columns * _PANEL_WIDTH, rows * _PANEL_HEIGHT), layout="constrained")
    for number, panel in enumerate(panels, 1):
        ax = figure.add_subplot(rows, columns, number)
        panel.draw(ax)
        ax.set_title(plain(textwrap.fill(panel.title, 50)), fontsize="medium")
    return figure


def html_report(page: Page, settings: Mapping[str, object], command: str) -> str:
    """Return the page as HTML, with the settings and the command that reproduces it.

    Each panel is an image of its own, so that they stack on a phone.
    """
    import jinja2

    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    return environment.get_template("report.html").render(
        page=page,
        images=[_embedded_image(panel) for panel in page.panels],
        settings={name: value for name, value in settings.items() if value is not None},
        command=command,
        version=__version__,
    )


def _embedded_image(panel: Panel) -> tuple[str, str]:
    """Return the panel as a PNG in base 64, and its alternative text."""
    figure = draw_panels([panel])
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=180)
    ax = figure.axes[0]
    return base64.b64encode(png.getvalue()).decode(), f"{ax.get_ylabel() or 'each row'} against {ax.get_xlabel()}"
