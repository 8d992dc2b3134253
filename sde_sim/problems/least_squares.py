"""Least squares: a quadratic whose noise comes from real minibatches of its examples."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support.checks import Array, real_array
from sde_sim.errors import InputError
from sde_sim.linalg import Dense, Operator

from .quadratic_loss import NoiseShape, QuadraticLoss


@dataclass(frozen=True, eq=False)
class Examples:
    """One example's loss is ½ (feature·x − target)²."""

    features: Array  # (n, d)
    targets: Array

    def deviations(self, x: Array) -> Array:
        """Each example's gradient at x, less their mean."""
        gradients = (self.features @ x - self.targets)[:, None] * self.features
        return gradients - gradients.mean(axis=0)

    def covariance(self, x: Array) -> Array:
        deviations = self.deviations(x)
        return deviations.T @ deviations / len(deviations)

    def curvature_noise(self, spread: Operator) -> Array:
        """The covariance of (one example's Hessian − H) z, where z has mean zero and the covariance `spread`."""
        features = self.features
        hessian = features.T @ features / len(features)
        leverage = (spread.apply(features) * features).sum(axis=1)
        return (features.T * leverage) @ features / len(features) - hessian @ spread.matrix @ hessian


@dataclass(frozen=True, eq=False)
class LeastSquares(QuadraticLoss):
    examples: Examples

    def example_gradients(self, points: Array, rng: np.random.Generator) -> Array:
        rows = rng.integers(len(self.examples.targets), size=len(points))
        features = self.examples.features[rows]
        residuals = (features * points).sum(axis=1) - self.examples.targets[rows]
        return residuals[:, None] * features

    def noise(self, x: Array, spread: Operator | None = None) -> Operator:
        covariance = self.examples.covariance(x)
        if spread is None:
            return Dense(covariance)
        return Dense(covariance + self.examples.curvature_noise(spread))

    def noise_shape(self, x: Array) -> NoiseShape:
        features = self.examples.features
        count = len(features)
        deviations = self.examples.deviations(x)
        squares = deviations**2
        covariance = deviations.T @ deviations / count
        variances = np.diagonal(covariance)
        return NoiseShape(
            third=Dense(deviations.T @ squares / count),
            fourth=Dense(squares.T @ squares / count - np.outer(variances, variances) - 2 * covariance**2),
            slopes=Dense(2 * (deviations * features).T @ features / count),
        )


def checked_examples(X: ArrayLike, y: ArrayLike) -> Examples:
    features = real_array("X", X)
    targets = real_array("y", y)
    if features.ndim != 2 or targets.shape not in ((len(features),), (len(features), 1)):
        raise InputError(f"X must have shape (n, d) and y shape (n,), got {features.shape} and {targets.shape}.")
    return Examples(features, targets.ravel())
