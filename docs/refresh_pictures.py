"""Redraw the README's animation, and the still picture that makes each notebook readable without running."""

import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image, ImageSequence

DOCS = Path(__file__).parent
WIDGET_STATE = "application/vnd.jupyter.widget-state+json"


def refresh(path: Path, folder: str) -> None:
    notebook = nbformat.read(path, 4)
    notebook.cells.append(nbformat.v4.new_code_cell('if "button" in globals(): button.click()'))
    NotebookClient(notebook, timeout=120, record_timing=False, resources={"metadata": {"path": folder}}).execute()
    notebook.cells.pop()
    states = notebook.metadata.pop("widgets")[WIDGET_STATE]["state"].values()
    (picture,) = [state["buffers"][0]["data"] for state in states if state["model_name"] == "ImageModel"]
    for cell in notebook.cells:
        if cell.cell_type == "code":
            still = nbformat.v4.new_output("display_data", {"image/png": picture})
            cell.outputs, cell.execution_count = [still] * ("\nlesson(" in cell.source), None
    notebook.metadata.language_info = {"name": "python"}
    nbformat.write(notebook, path)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for path in sorted((DOCS.parent / "examples").glob("*.ipynb")):
            refresh(path, folder)
        with Image.open(Path(folder, "relaxation.gif")) as movie:
            frames = [frame.convert("RGB") for frame in ImageSequence.Iterator(movie)]
        palette = frames[-1].quantize(16, Image.Quantize.FASTOCTREE)
        first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
        pauses = [200] * len(rest) + [1500]
        first.save(DOCS / "relaxation.gif", save_all=True, append_images=rest, duration=pauses, loop=0, optimize=True)


if __name__ == "__main__":
    main()
