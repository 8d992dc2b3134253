"""Stepping ensembles of paths, and reducing them to numbers."""

from .run import Run
from .run_optimizer import run_optimizer
from .simulate import simulate

__all__ = ["Run", "run_optimizer", "simulate"]
