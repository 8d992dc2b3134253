"""Quadratics, and the ways to get one."""

from .loading import example_quadratic, load_quadratic
from .quadratic import Quadratic, require_problem

__all__ = ["Quadratic", "example_quadratic", "load_quadratic", "require_problem"]
