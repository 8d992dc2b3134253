"""Losses, and the noise in their gradients."""

from .objective import Objective
from .problem import Problem
from .quadratic import Quadratic, checked_quadratic

__all__ = ["Objective", "Problem", "Quadratic", "checked_quadratic"]
