"""Text for the user: the summaries that results print, and warnings that point at the user's own line."""

import os
import sys
import warnings
from collections.abc import Mapping

import numpy as np

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__))
_INTERNAL_FILES = (_PACKAGE_FOLDER + os.sep, "<string>")  # the second is a dataclass's generated __init__


def summary(title: str, rows: Mapping[str, object]) -> str:
    """Return a title over aligned rows. Rows that are None or empty are left out."""
    shown = {label: brief(value) for label, value in rows.items() if value is not None}
    shown = {label: text for label, text in shown.items() if text}
    width = max(map(len, shown), default=0)
    return "\n".join([title, *(f"  {label:<{width}}  {text}" for label, text in shown.items())])


def duration(seconds: float) -> str:
    for unit, length in (("years", 31_557_600), ("days", 86_400), ("hours", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.3g} {unit}"
    return f"{seconds:.0f} s"


def brief(value: object) -> str:
    """Format a value for one line. A long array is given by its shape and its range."""
    if isinstance(value, np.ndarray):
        if value.ndim == 1 and value.size <= 6:
            return "[" + ", ".join(map(brief, value.tolist())) + "]"
        return f"{' x '.join(f'{n:,}' for n in value.shape)} values from {value.min():.4g} to {value.max():.4g}"
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"{value:,}" if type(value) is int else str(value)


def warn(message: str, category: type[Warning]) -> None:
    """Issue a warning, attributed to the nearest caller outside this package."""
    level = 2
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_INTERNAL_FILES):
        level += 1
        frame = frame.f_back
    warnings.warn(message, category, stacklevel=level)
