"""Warnings that point at the caller's line."""

import os
import sys
import warnings

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_OURS = (_PACKAGE + os.sep, "<string>")  # the second is a dataclass's generated __init__


def warn(message: str, category: type[Warning]) -> None:
    level = 2
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_OURS):
        level = level + 1
        frame = frame.f_back
    warnings.warn(message, category, stacklevel=level)
