"""Turning views into HTML for the page, and into the frames of a GIF.

lesson.css lays the HTML out, and lesson.js marks it when it is out of date.
"""

import base64
import io
import json
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files

from PIL import Image

from .view import View

_GIF_DPI = 120
_FRAME_MS = 300
_LAST_FRAME_MS = 1500


def style_and_script() -> str:
    folder = files(__package__)
    style = folder.joinpath("lesson.css").read_text("utf-8")
    script = folder.joinpath("lesson.js").read_text("utf-8")
    return f"<style>{style}</style><script>{script}</script>"


def numbers_html(view: View) -> str:
    rows = [f"<tr><th>{escape(label)}</th><td>{escape(text)}</td></tr>" for label, text in view.readings.items()]
    return f"<table>{''.join(rows)}</table>"


def pictures_html(view: View, stops: Sequence[str]) -> str:
    """Return the panels. `stops` are the sliders' labels for this view, which lesson.js compares."""
    images = [
        f'<img alt="{escape(ax.get_title())}" src="{_data_url(_encode_png(picture), "image/png")}">'
        for ax, picture in zip(view.panels, view.pictures(), strict=True)
    ]
    stamp = escape(json.dumps(list(stops)))
    return f'<div class="lesson-panels" data-stops="{stamp}">{"".join(images)}</div>'


def download_link(name: str, gif: bytes) -> str:
    return f'<a download="{escape(name)}" href="{_data_url(gif, "image/gif")}">Download {escape(name)}</a>'


def encode_gif(views: Iterable[View]) -> bytes:
    frames = [view.side_by_side(_GIF_DPI) for view in views]
    # With one palette for all, a frame stores only what has changed.
    palette = frames[-1].quantize(32, Image.Quantize.FASTOCTREE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    durations = [_FRAME_MS] * len(rest) + [_LAST_FRAME_MS]
    stream = io.BytesIO()
    first.save(stream, "gif", save_all=True, append_images=rest, duration=durations, loop=0, optimize=True)
    return stream.getvalue()


def _encode_png(picture: Image.Image) -> bytes:
    stream = io.BytesIO()
    picture.save(stream, "png", compress_level=2)
    return stream.getvalue()


def _data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
