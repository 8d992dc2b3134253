"""Where a quadratic lies, and how much of that is known.

A quadratic loss with Gaussian gradient noise.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.linalg import Diagonal, Operator, as_operator

from .problem import Problem


@dataclass(frozen=True, eq=False, kw_only=True)
class Location:
    point: Array  # x*, or the center that stands in for it
    is_center: bool
    norm: float | None = None  # if only this was given; `point` then has that length and equal entries
    given: bool = True
    rotated: bool = False  # only the point's length in each eigenspace is kept

    @classmethod
    def checked(
        cls, minimum: ArrayLike | None, center: ArrayLike | None, norm: float | None, *, size: int, dim: int
    ) -> Self:
        """`size` counts the entries of a vector, and `dim` the dimensions that they stand for."""
        if sum(each is not None for each in (minimum, center, norm)) > 1:
            raise InputError(
                "Give minimum (x*, before weight decay), center (the mean itself) or center_norm; not both."
            )
        if norm is not None:
            norm = check.number("center_norm", norm, least=0)
            center = norm / dim**0.5
        if center is not None:
            return cls(point=check.vector("center", center, size), is_center=True, norm=norm)
        point = check.vector("minimum", 0.0 if minimum is None else minimum, size)
        return cls(point=point, is_center=False, given=minimum is not None)

    @property
    def only_norm(self) -> bool:
        return self.rotated or self.norm is not None


class NoiseShape(NamedTuple):
    """How one example's gradient departs from a Gaussian that is the same everywhere."""

    third: Operator  # the cumulant κ(i, j, j)
    fourth: Operator  # the cumulant κ(i, i, j, j)
    slopes: Operator  # ∂ Cⱼⱼ / ∂ xₖ


@dataclass(frozen=True, eq=False)
class QuadraticLoss(Problem):
    """½ (x − start)ᵀ H (x − start)."""

    start: Array
    curvature: Operator
    covariance: Operator  # of one example's gradient at `start`

    def loss(self, points: Array) -> Array:
        return (self.gradient(points) * (points - self.start)).sum(axis=-1) / 2

    def gradient(self, points: Array) -> Array:
        return self.curvature.apply(points - self.start)

    def example_gradients(self, points: Array, rng: np.random.Generator) -> Array:
        return self.gradient(points) + self._spread.apply(rng.standard_normal(points.shape))

    def noise(self, x: Array, spread: Operator | None = None) -> Operator:
        """C(x), for one example; with `spread`, its mean over points that have this covariance about x."""
        return self.covariance

    def noise_shape(self, x: Array) -> NoiseShape:
        zero = Diagonal(np.broadcast_to(0.0, x.shape))
        return NoiseShape(zero, zero, zero)

    @cached_property
    def _spread(self) -> Operator:
        return as_operator(self.covariance.root().array)
