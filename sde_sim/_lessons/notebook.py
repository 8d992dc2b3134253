"""A notebook's lesson without a kernel, for its still picture and its tests."""

import json
from pathlib import Path

from .lesson import Lesson


def source_of(path: Path, cell_type: str) -> str:
    cells = json.loads(path.read_text("utf-8"))["cells"]
    return "\n\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == cell_type)


def lesson_of(path: Path) -> Lesson:
    """Runs the notebook's code, which names its Lesson `lesson`."""
    names: dict[str, Lesson] = {}
    exec(compile(source_of(path, "code"), path.name, "exec"), names)
    return names["lesson"]
