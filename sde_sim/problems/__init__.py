"""Losses, and their gradient noise."""

from .quadratic import Quadratic, require_problem

__all__ = ["Quadratic", "require_problem"]
