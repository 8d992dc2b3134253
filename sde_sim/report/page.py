"""A command's result as a page, and the forms that it takes: terminal text, a figure, HTML and JSON.

No text of a page is read as markup, and the package's own words are ASCII, so that any console shows them.
Each library is imported where it is used, so that a command that only prints does not wait for Matplotlib or Jinja.
"""

from __future__ import annotations

import base64
import io
import json
import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import numpy as np

from sde_sim._version import __version__
from sde_sim.optimizers import Optimizer
from sde_sim.problems import Quadratic
from sde_sim.verdict.evidence import AGREE, DISAGREE, INCONCLUSIVE

from .figures import plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SCHEMA = 1  # the version of the JSON documents' format
_VERDICT_STYLES = {AGREE: "bold green", DISAGREE: "bold red", INCONCLUSIVE: "bold yellow"}
_LONGEST_UNBROKEN_WORD = 30  # characters, in a terminal's table
_PANEL_WIDTH, _PANEL_HEIGHT = 4.8, 3.5  # inches


@dataclass(frozen=True)
class Panel:
    """One plot of a page's figure. It is drawn only if a report is written."""

    draw: Callable[[Axes], object]
    title: str = ""


@dataclass(frozen=True, kw_only=True)
class Page:
    """A result as a reader sees it: the answer, what was studied, a table, notes and a figure."""

    answer: str
    lines: Sequence[str]  # what was studied
    header: Sequence[str]
    rows: Sequence[Sequence[str]]  # The first cell of each row is its label.
    notes: Sequence[str] = ()
    panels: Sequence[Panel] = ()
    caption: str = ""


def describe(source: str, problem: Quadratic) -> list[str]:
    """Return the lines that say where a Hessian came from, and what was done to its curvatures."""
    lines = [f"Hessian: {source}, d = {problem.dim:,}"]
    if policy := str(problem.policy):
        lines.append(f"Curvatures: {policy}")
    return lines


def describe_settings(optimizer: Optimizer, seed: int | None) -> str:
    """Return the line that gives an optimizer's main settings, and the seed if there is one."""
    settings = [
        f"lr {optimizer.lr:g}",
        f"weight decay {optimizer.weight_decay:g}",
        f"batch size {optimizer.batch_size}",
    ]
    if optimizer.sampling == "shuffle":
        settings.append("shuffled epochs")
    if seed is not None:
        settings.append(f"seed {seed}")
    return f"Settings: {', '.join(settings)}"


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


def plain_document(command: str, settings: Mapping[str, object], results: Sequence[object], **subject: object) -> str:
    """Return a command's JSON document. `subject` holds the entries that describe what was studied."""
    entries = {
        "schema": SCHEMA,
        "command": command,
        "version": __version__,
        **subject,
        "seed": settings.get("seed"),
        "settings": settings,
        "results": results,
    }
    return json.dumps(_strict_json(entries), indent=2, allow_nan=False)


def document(command: str, problem: Quadratic, settings: Mapping[str, object], results: Sequence[object]) -> str:
    """Return the JSON document of a command that studies one quadratic."""
    return plain_document(command, settings, results, **problem_record(problem))


def problem_record(problem: Quadratic) -> dict[str, object]:
    """Return the entries that describe a quadratic in a JSON document."""
    return {"dim": problem.dim, "curvature": {"kind": problem.kind, **asdict(problem.policy)}}


def _strict_json(value: object) -> object:
    """Convert a value to JSON's own types. NaN becomes null, and an infinity or any other object becomes text."""
    if isinstance(value, dict):
        return {key: _strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict_json(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value if isinstance(value, bool | int | float | None) else str(value)
