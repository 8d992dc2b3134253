"""What the notebooks in examples/ share. It is in the package because Colab gets only one notebook and the wheel."""

from .lesson import Lesson, slider
from .view import View, legend, panel

__all__ = ["Lesson", "View", "legend", "panel", "slider"]
