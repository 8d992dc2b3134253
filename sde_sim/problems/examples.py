"""The data behind a least-squares problem, and the noise of its minibatches."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support.checks import Array, real_array
from sde_sim.errors import InputError


@dataclass(frozen=True, eq=False)
class Examples:
    """One example's loss is ½ (feature·x − target)²."""

    features: Array  # (n, d)
    targets: Array

    def deviations(self, x: Array) -> Array:
        """Each example's gradient at x, less their mean."""
        gradients = (self.features @ x - self.targets)[:, None] * self.features
        return gradients - gradients.mean(axis=0)

    def covariance(self, x: Array, spread: Array | None = None) -> Array:
        """Of one example's gradient at x; with `spread`, its mean over points that have this covariance about x."""
        deviations, features, n = self.deviations(x), self.features, len(self.targets)
        covariance = deviations.T @ deviations / n
        if spread is None:
            return covariance
        hessian, leverage = features.T @ features / n, ((features @ spread) * features).sum(axis=1)
        return covariance + (features.T * leverage) @ features / n - hessian @ spread @ hessian

    def variance_slopes(self, x: Array) -> Array:
        """∂ Cⱼⱼ / ∂ xₖ."""
        return 2 * (self.deviations(x) * self.features).T @ self.features / len(self.targets)

    def cumulants(self, x: Array) -> tuple[Array, Array]:
        """The third and fourth cumulants κ(i, j, j) and κ(i, i, j, j) of one example's gradient."""
        deviations, n = self.deviations(x), len(self.targets)
        squares, covariance = deviations**2, deviations.T @ deviations / n
        variances = np.diagonal(covariance)
        return deviations.T @ squares / n, squares.T @ squares / n - np.outer(variances, variances) - 2 * covariance**2


def checked_examples(X: ArrayLike, y: ArrayLike) -> Examples:
    features, targets = real_array("X", X), real_array("y", y)
    if features.ndim != 2 or targets.shape not in ((len(features),), (len(features), 1)):
        raise InputError(f"X must have shape (n, d) and y shape (n,), got {features.shape} and {targets.shape}.")
    return Examples(features, targets.ravel())
