"""A quadratic loss with Gaussian gradient noise."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.linalg import Diagonal, Operator, as_operator

from .problem import Problem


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
