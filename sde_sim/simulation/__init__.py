"""Planning, running and summarising ensembles of paths."""

from .optimizer_run import run_optimizer
from .run import Run
from .simulate import simulate
from .storage import load_run

__all__ = ["Run", "load_run", "run_optimizer", "simulate"]
