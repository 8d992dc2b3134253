"""The examples of a least-squares problem, and the moments of their gradients."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support.checks import Array, real_array
from sde_sim.errors import InputError
from sde_sim.linalg import Dense, Operator
from sde_sim.tracing.array_functions import indexed
from sde_sim.tracing.program import Value
from sde_sim.tracing.trace import Draws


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

    def minibatch_gradient(self, point: Value, batch_size: int, rng: Draws) -> Value:
        """Return the mean gradient of some random examples, at the symbol for one path's point, which is a row."""
        rows = rng.integers(len(self.targets), size=batch_size)
        features = indexed(self.features, rows)
        residuals = (features * point).sum(axis=1) - indexed(self.targets, rows)
        return (residuals[:, None] * features).mean(axis=0, keepdims=True)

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
