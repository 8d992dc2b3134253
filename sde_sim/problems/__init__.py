"""Quadratics, and the ways to get one."""

from .loading import example_quadratic, load_quadratic
from .quadratic import Quadratic

__all__ = ["Quadratic", "example_quadratic", "load_quadratic"]
