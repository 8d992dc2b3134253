"""A page as text. Nothing in it is read as markup."""

from sde_sim.analysis.verdict.evidence import AGREE, DISAGREE, INCONCLUSIVE

from .pages.page import Page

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
