"""Losses, and the noise in their gradients."""

from .objective import Objective
from .problem import Problem
from .quadratic import Quadratic, unwrap_quadratic, wrap_quadratic
from .quadratic_loss import QuadraticLoss

__all__ = ["Objective", "Problem", "Quadratic", "QuadraticLoss", "unwrap_quadratic", "wrap_quadratic"]
