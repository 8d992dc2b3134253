"""A lesson: sliders, and the numbers and pictures that follow them.

A slider moves between listed values, called its *stops*, so that an exercise can name one and a student can reach it.
A lesson can also be loaded from its notebook without a kernel, for its still picture and its tests.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from pathlib import Path

import ipywidgets as widgets
from IPython.display import HTML, display

from . import rendering
from .view import View

_CACHED_VIEWS = 64  # a student compares two settings by going back and forth between them


class Lesson:
    """Sliders under the view that `show` returns. `show` takes each slider's value by the slider's name.

    The view is drawn into HTML widgets, because Voilà can hang on an Output widget.
    """

    def __init__(self, show: Callable[..., View], **sliders: widgets.SelectionSlider) -> None:
        self.show = show
        self.sliders = sliders
        self._initial_settings = self.settings
        self._resetting = False
        self._draw_cached = lru_cache(_CACHED_VIEWS)(self._draw)
        self._numbers = widgets.HTML().add_class("lesson-numbers")
        self._pictures = widgets.HTML().add_class("lesson-pictures")
        self._link = widgets.HTML().add_class("lesson-link")
        reset = widgets.Button(description="Reset the sliders")
        reset.on_click(lambda _: self.reset())
        self._buttons = widgets.Box([reset]).add_class("lesson-buttons")
        controls = widgets.VBox([*sliders.values(), self._buttons]).add_class("lesson-controls")
        self._box = widgets.Box([self._pictures, controls, self._numbers]).add_class("lesson")
        for slider in sliders.values():
            # The index changes last, when the label and the value are both new.
            slider.observe(lambda _: self._redraw(), "index")
        self._redraw()

    @property
    def settings(self) -> dict[str, object]:
        return {name: slider.value for name, slider in self.sliders.items()}

    def reset(self) -> None:
        self._resetting = True
        for name, value in self._initial_settings.items():
            self.sliders[name].value = value
        self._resetting = False
        self._redraw()

    def animation(self, over: str) -> bytes:
        """Return a GIF of the whole range of the slider named `over`, with the others as they stand."""
        views = (self.show(**self.settings | {over: value}) for _, value in self.sliders[over].options)
        return rendering.encode_gif(views)

    def offer_animation(self, name: str, *, over: str) -> None:
        """Add a button that makes that GIF, and offers it for download as `name`."""
        button = widgets.Button(description="Make the animation")

        def make(_: widgets.Button) -> None:
            self._link.value = "Drawing the frames…"
            self._link.value = rendering.download_link(name, self.animation(over))

        button.on_click(make)
        self._buttons.children += (button, self._link)

    def _draw(self, stops: tuple[str, ...]) -> tuple[str, str]:
        """Return the HTML of the numbers and of the pictures, with the sliders at these stops."""
        pairs = zip(self.sliders.items(), stops, strict=True)
        view = self.show(**{name: dict(slider.options)[stop] for (name, slider), stop in pairs})
        return rendering.numbers_html(view), rendering.pictures_html(view, stops)

    def _redraw(self) -> None:
        if self._resetting:
            return
        self._link.value = ""  # the animation showed the earlier settings
        stops = tuple(slider.label for slider in self.sliders.values())
        self._numbers.value, self._pictures.value = self._draw_cached(stops)

    def _ipython_display_(self) -> None:
        display(HTML(rendering.style_and_script()), self._box)


def slider(label: str, stops: Iterable[float] | Mapping[str, object], *, start: object) -> widgets.SelectionSlider:
    """Return a slider that opens at the value `start`. `stops` are numbers, or a mapping from labels to values."""
    named = stops if isinstance(stops, Mapping) else {f"{stop:,g}": stop for stop in stops}
    (start_label,) = (name for name, value in named.items() if value == start)
    # Given only the value, a slider that opens at its first stop has no label.
    return widgets.SelectionSlider(
        description=label, options=list(named.items()), value=start, label=start_label, continuous_update=False
    )


def read_cells(path: Path, cell_type: str) -> str:
    """Return the text of a notebook's "code" or "markdown" cells."""
    cells = json.loads(path.read_text("utf-8"))["cells"]
    return "\n\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == cell_type)


def run_notebook(path: Path) -> Lesson:
    """Run a notebook's code, and return the Lesson that it names `lesson`."""
    names: dict[str, Lesson] = {}
    exec(compile(read_cells(path, "code"), path.name, "exec"), names)
    return names["lesson"]
