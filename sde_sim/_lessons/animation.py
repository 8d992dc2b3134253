"""Views as the frames of a GIF."""

import io
from collections.abc import Iterable

from PIL import Image

from .view import View

_DPI = 110
_FRAME_MS = 300
_LAST_FRAME_MS = 1500


def gif(views: Iterable[View]) -> bytes:
    frames = [view.side_by_side(_DPI) for view in views]
    # With one palette for all, a frame stores only what has changed.
    palette = frames[-1].quantize(32, Image.Quantize.FASTOCTREE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    pauses = [_FRAME_MS] * len(rest) + [_LAST_FRAME_MS]
    stream = io.BytesIO()
    first.save(stream, "gif", save_all=True, append_images=rest, duration=pauses, loop=0, optimize=True)
    return stream.getvalue()
