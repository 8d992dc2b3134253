"""A view as HTML. lesson.css lays it out, and lesson.js marks it when it is out of date."""

import base64
import io
import json
from collections.abc import Sequence
from html import escape
from importlib.resources import files

from PIL import Image

from .view import View


def style_and_script() -> str:
    folder = files(__package__)
    style = folder.joinpath("lesson.css").read_text("utf-8")
    script = folder.joinpath("lesson.js").read_text("utf-8")
    return f"<style>{style}</style><script>{script}</script>"


def numbers(view: View) -> str:
    rows = [f"<tr><th>{escape(label)}</th><td>{escape(text)}</td></tr>" for label, text in view.readings.items()]
    pointer = '<p class="lesson-note">Read the notes under the pictures.</p>' if view.notes else ""
    return f"<table>{''.join(rows)}</table>{pointer}"


def pictures(view: View, stops: Sequence[str]) -> str:
    """`stops` are what the sliders read when it was drawn."""
    images = [
        f'<img alt="{escape(ax.get_title())}" src="{_address(png(picture), "image/png")}">'
        for ax, picture in zip(view.panels, view.pictures(), strict=True)
    ]
    notes = [f'<p class="lesson-note">Note: {escape(note)}</p>' for note in view.notes]
    stamp = escape(json.dumps(list(stops)))
    return f'<div class="lesson-panels" data-stops="{stamp}">{"".join(images)}</div>{"".join(notes)}'


def download(name: str, gif: bytes) -> str:
    return f'<a download="{escape(name)}" href="{_address(gif, "image/gif")}">Download {escape(name)}</a>'


def png(picture: Image.Image) -> bytes:
    stream = io.BytesIO()
    picture.save(stream, "png", compress_level=2)
    return stream.getvalue()


def _address(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
