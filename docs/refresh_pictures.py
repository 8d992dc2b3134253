"""Redraw the README's animation, and the still picture and numbers that make each lesson readable without running."""

import base64
import io
from pathlib import Path

import nbformat
from PIL import Image

from sde_sim._lessons.lesson import Lesson, run_notebook

DOCS = Path(__file__).parent
EXAMPLES = DOCS.parent / "examples"


def still_outputs(lesson: Lesson) -> list[nbformat.NotebookNode]:
    view = lesson.show(**lesson.settings)
    stream = io.BytesIO()
    view.side_by_side(dpi=110).quantize(128, Image.Quantize.FASTOCTREE).save(stream, "png", optimize=True)
    settings = [f"{slider.description} = {slider.label}" for slider in lesson.sliders.values()]
    readings = [f"{label}: {text}" for label, text in view.readings.items()]
    return [
        nbformat.v4.new_output("display_data", {"text/plain": "\n".join([*settings, "", *readings])}),
        nbformat.v4.new_output("display_data", {"image/png": base64.b64encode(stream.getvalue()).decode()}),
    ]


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for cell in cells:
        cell.outputs = []
        cell.execution_count = None
    cells[-1].outputs = still_outputs(run_notebook(path))
    notebook.metadata.pop("widgets", None)
    notebook.metadata.language_info = {"name": "python"}
    nbformat.write(notebook, path)


def main() -> None:
    for path in sorted(EXAMPLES.glob("[1-9]_*.ipynb")):
        refresh(path)
    relaxation = run_notebook(EXAMPLES / "2_lemma4_ellipse.ipynb").animation("time")
    (DOCS / "relaxation.gif").write_bytes(relaxation)


if __name__ == "__main__":
    main()
