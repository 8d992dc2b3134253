"""Planning, running and summarising ensembles of paths."""

from .run import Run
from .simulate import simulate

__all__ = ["Run", "simulate"]
