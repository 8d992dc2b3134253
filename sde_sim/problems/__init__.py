"""Losses, and their gradient noise."""

from .objective import Objective
from .problem import Problem
from .quadratic import Quadratic, require_problem

__all__ = ["Objective", "Problem", "Quadratic", "require_problem"]
