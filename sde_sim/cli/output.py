"""Printing a result, and writing it into a folder."""

import shlex
import sys
import tempfile
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from sde_sim._support import checks as check
from sde_sim._support.archive import replacing
from sde_sim.errors import InputError
from sde_sim.integrate.options import fresh_seed
from sde_sim.report.figures import FORMATS, require_free_for_data, save
from sde_sim.report.page import Page
from sde_sim.report.rendering import draw_panels, html_report, print_page
from sde_sim.report.tables import latex_table


@dataclass
class Output:
    seed: Annotated[int | None, Option(help="Repeats a run. By default a fresh one, which is reported.")] = None
    json: Annotated[bool, Option("--json", help="Print JSON alone.")] = False
    out: Annotated[Path | None, Option(metavar="DIR", help="Write the JSON, figure and HTML report here.")] = None
    figure_format: Annotated[str, Option(metavar="|".join(FORMATS), help="Of the figure in --out.")] = "png"
    figure_width: Annotated[float | None, Option(help="Of that figure, in inches.")] = None

    def prepare(self, name: str, *inputs: Path | None) -> None:
        """Check first, so that a bad option does not cost a run, nor the output an input."""
        check.choice("--figure-format", self.figure_format, FORMATS)
        if self.figure_width is not None:
            check.number("--figure-width", self.figure_width, least=3, most=50)
        if self.out is not None:
            try:
                self.out.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self.out).close()
            except OSError as error:
                raise InputError(f"--out {self.out} cannot be used as a folder: {error.strerror}.") from error
            stem = _figure_stem(name)
            outputs = [
                *(f"{name}.{end}" for end in ("json", "tex", "html", "csv", "nc")),
                f"{stem}.{self.figure_format}",
            ]
            for output in outputs:
                if (self.out / output).is_dir():
                    raise InputError(f"--out {self.out} has a folder where {output} is to go. Name another folder.")
            for file, suffix in product(filter(None, inputs), ("json", "csv")):
                if (target := self.out / f"{name}.{suffix}").exists() and target.samefile(file):
                    raise InputError(f"--out {self.out} would overwrite the input {file}. Name another folder.")
            require_free_for_data(self.out / f"{stem}.csv")

    def chosen_seed(self) -> int:
        return fresh_seed() if self.seed is None else check.count("--seed", self.seed, least=0)

    def deliver(self, name: str, page: Page, record: str, settings: dict[str, Any]) -> None:
        """`record` is the JSON document."""
        try:
            if self.out is not None:
                self._write(self.out, name, page, record, settings)
        finally:  # the result is shown even if it cannot be written, and written even if the pipe is closed
            print(record) if self.json else print_page(page)
        if self.out is not None:
            print(f"Wrote {self.out / name}.html, and its data and figure beside it.", file=sys.stderr)
        elif page.panels and not self.json:
            print("Add --out DIR for the figure and an HTML report.", file=sys.stderr)

    def _write(self, folder: Path, name: str, page: Page, record: str, settings: dict[str, Any]) -> None:
        seed = ["--seed", str(settings["seed"])] if self.seed is None and settings.get("seed") is not None else []
        texts = {
            "json": record + "\n",
            "tex": latex_table(page.header, page.rows),
            "html": html_report(page, settings, shlex.join(["sde-sim", *sys.argv[1:], *seed])),
        }
        for suffix, text in texts.items():
            with replacing(folder / f"{name}.{suffix}") as draft:
                draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        if page.panels:
            target = folder / f"{_figure_stem(name)}.{self.figure_format}"
            save(draw_panels(page.panels), target, width=self.figure_width, dpi=150)


def _figure_stem(name: str) -> str:
    """A sweep's own CSV has the command's name, and a figure's data go beside the figure."""
    return f"{name}-figure" if name == "sweep" else name
