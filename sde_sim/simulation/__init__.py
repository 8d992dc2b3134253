"""Stepping ensembles of paths, and reducing them to numbers."""

from .optimizer_run import run_optimizer
from .run import Run
from .simulate import simulate

__all__ = ["Run", "run_optimizer", "simulate"]
