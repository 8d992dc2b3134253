"""Linear operators, their decompositions, and Lanczos quadrature."""

from .operators import (
    COORDINATES,
    Axes,
    Dense,
    Diagonal,
    Eigen,
    Operator,
    RotatedAxes,
    alike,
    as_operator,
    is_uniform,
    symmetrised,
)

__all__ = [
    "COORDINATES",
    "Axes",
    "Dense",
    "Diagonal",
    "Eigen",
    "Operator",
    "RotatedAxes",
    "alike",
    "as_operator",
    "is_uniform",
    "symmetrised",
]
