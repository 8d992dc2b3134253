"""Sliders, and the numbers and pictures that follow them."""

from collections.abc import Callable
from functools import lru_cache

import ipywidgets as widgets
from IPython.display import HTML, display

from . import markup
from .animation import gif
from .view import View

_REMEMBERED = 64  # settings; going back and forth between two is how a student compares them


class Lesson:
    """`show` takes each slider's value by its name. It draws into HTML, as Voilà can hang on an Output widget."""

    def __init__(self, show: Callable[..., View], **sliders: widgets.SelectionSlider) -> None:
        self.show = show
        self.sliders = sliders
        self._opening = self.settings
        self._resetting = False
        self._drawn = lru_cache(_REMEMBERED)(self._draw)
        self._numbers = widgets.HTML().add_class("lesson-numbers")
        self._pictures = widgets.HTML().add_class("lesson-pictures")
        self._link = widgets.HTML().add_class("lesson-link")
        reset = widgets.Button(description="Reset the sliders")
        reset.on_click(lambda _: self.reset())
        self._buttons = widgets.Box([reset]).add_class("lesson-buttons")
        controls = widgets.VBox([*sliders.values(), self._buttons]).add_class("lesson-controls")
        self._box = widgets.Box([controls, self._numbers, self._pictures]).add_class("lesson")
        for slider in sliders.values():
            # The index changes last, when the label and the value are both new.
            slider.observe(lambda _: self._redraw(), "index")
        self._redraw()

    @property
    def settings(self) -> dict[str, object]:
        return {name: slider.value for name, slider in self.sliders.items()}

    def reset(self) -> None:
        self._resetting = True
        for name, value in self._opening.items():
            self.sliders[name].value = value
        self._resetting = False
        self._redraw()

    def animation(self, over: str) -> bytes:
        """A GIF of one slider's whole range, with the others as they stand."""
        return gif(self.show(**self.settings | {over: value}) for _, value in self.sliders[over].options)

    def offer_animation(self, name: str, *, over: str) -> None:
        button = widgets.Button(description="Make the animation")

        def make(_: widgets.Button) -> None:
            self._link.value = "Drawing the frames…"
            self._link.value = markup.download(name, self.animation(over))

        button.on_click(make)
        self._buttons.children += (button, self._link)

    def _draw(self, stops: tuple[str, ...]) -> tuple[str, str]:
        pairs = zip(self.sliders.items(), stops, strict=True)
        view = self.show(**{name: dict(slider.options)[stop] for (name, slider), stop in pairs})
        return markup.numbers(view), markup.pictures(view, stops)

    def _redraw(self) -> None:
        if self._resetting:
            return
        self._link.value = ""  # it was of other settings
        stops = tuple(slider.label for slider in self.sliders.values())
        self._numbers.value, self._pictures.value = self._drawn(stops)

    def _ipython_display_(self) -> None:
        display(HTML(markup.style_and_script()), self._box)
