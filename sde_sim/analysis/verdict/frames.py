"""Coordinates in which a reference law is N(0, I). Its pinned directions are left out."""

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.laws.gaussian import Gaussian
from sde_sim.linalg import COORDINATES, Axes, Diagonal, Operator


class ModalFrame:
    """Where the reference and what is set against it share their independent modes."""

    def __init__(self, reference: Gaussian) -> None:
        self._moving = reference.eigenvalues > 0
        self._variances = reference.eigenvalues[self._moving]

    def points(self, points: Array) -> Array:
        return points[..., self._moving] / np.sqrt(self._variances)

    def whitened(self, covariance: Operator) -> Operator:
        return Diagonal(covariance.array[self._moving] / self._variances)

    def pinned_variance(self, covariance: Operator) -> float:
        return float(covariance.array[~self._moving].max(initial=0))


class MatrixFrame:
    """For any reference, reached from components along `axes`."""

    def __init__(self, reference: Gaussian, axes: Axes) -> None:
        self.whiten, self._pinned = (axes.into(columns.T).T for columns in reference._whitener())

    def points(self, points: Array) -> Array:
        return points @ self.whiten

    def whitened(self, covariance: Operator) -> Operator:
        return covariance.seen_from(self.whiten)

    def pinned_variance(self, covariance: Operator) -> float:
        return float(covariance.seen_from(self._pinned).diagonal().max(initial=0))


Frame = ModalFrame | MatrixFrame


def frame_of(reference: Gaussian, other: Gaussian, axes: Axes = COORDINATES) -> Frame:
    return ModalFrame(reference) if reference.is_diagonal and other.is_diagonal else MatrixFrame(reference, axes)
