"""The examples of a least-squares problem, and the moments of their gradients."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support.checks import Array, real_array
from sde_sim.errors import InputError
from sde_sim.linalg import Dense, Operator


class NoiseShape(NamedTuple):
    """How one example's gradient departs from a Gaussian whose covariance C is the same everywhere."""

    third: Operator  # the cumulant κ(i, j, j)
    fourth: Operator  # the cumulant κ(i, i, j, j)
    slopes: Operator  # ∂ Cⱼⱼ / ∂ xₖ


@dataclass(frozen=True, eq=False)
class Examples:
    """A training set in which one example's loss is ½ (feature·x − target)²."""

    features: Array  # (n, d)
    targets: Array

    @classmethod
    def checked(cls, X: ArrayLike, y: ArrayLike) -> Self:
        features = real_array("X", X)
        targets = real_array("y", y)
        if features.ndim != 2 or targets.shape not in ((len(features),), (len(features), 1)):
            raise InputError(f"X must have shape (n, d) and y shape (n,), got {features.shape} and {targets.shape}.")
        return cls(features, targets.ravel())

    def draw_gradients(self, points: Array, rng: np.random.Generator) -> Array:
        """Return at each point the gradient of one random example."""
        rows = rng.integers(len(self.targets), size=len(points))
        features = self.features[rows]
        residuals = (features * points).sum(axis=1) - self.targets[rows]
        return residuals[:, None] * features

    def deviations(self, x: Array) -> Array:
        """Return each example's gradient at x, less their mean."""
        gradients = (self.features @ x - self.targets)[:, None] * self.features
        return gradients - gradients.mean(axis=0)

    def covariance(self, x: Array) -> Array:
        """Return the covariance of one example's gradient at x."""
        deviations = self.deviations(x)
        return deviations.T @ deviations / len(deviations)

    def curvature_noise(self, covariance: Operator) -> Array:
        """Return the covariance of (one example's Hessian − H) z, where z has mean zero and this covariance."""
        features = self.features
        hessian = features.T @ features / len(features)
        leverage = (covariance.apply(features) * features).sum(axis=1)
        return (features.T * leverage) @ features / len(features) - hessian @ covariance.matrix @ hessian

    def noise_shape(self, x: Array) -> NoiseShape:
        count = len(self.features)
        deviations = self.deviations(x)
        squares = deviations**2
        covariance = deviations.T @ deviations / count
        variances = np.diagonal(covariance)
        return NoiseShape(
            third=Dense(deviations.T @ squares / count),
            fourth=Dense(squares.T @ squares / count - np.outer(variances, variances) - 2 * covariance**2),
            slopes=Dense(2 * (deviations * self.features).T @ self.features / count),
        )
