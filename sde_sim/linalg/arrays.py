"""Algebra on operators stored as a vector (a diagonal) or as a matrix."""

import numpy as np

from sde_sim._support.checks import EPSILON, Array

from .decomposition import eigh, eigvalsh


def as_matrix(operator: Array) -> Array:
    return np.diag(operator) if operator.ndim == 1 else operator


def diagonal_of(operator: Array) -> Array:
    return operator if operator.ndim == 1 else np.diagonal(operator)


def apply(operator: Array, points: Array) -> Array:
    """The operator applied to a point, or to each row of points."""
    return points * operator if operator.ndim == 1 else points @ operator.T


def product(left: Array, right: Array) -> Array:
    if left.ndim == 1:
        return left * right if right.ndim == 1 else left[:, None] * right
    return left * right if right.ndim == 1 else left @ right


def total(left: Array, right: Array) -> Array:
    return left + right if left.ndim == right.ndim else as_matrix(left) + as_matrix(right)


def symmetrised(operator: Array) -> Array:
    return (operator + operator.T) / 2


def from_eigen(values: Array, basis: Array | None) -> Array:
    return values if basis is None else symmetrised((basis * values) @ basis.T)


def _rounding(dim: int) -> float:
    """The share of a covariance's size that rounding can account for."""
    return 16 * dim * EPSILON


def covariance_eigh(matrix: Array, scale: Array | None = None) -> tuple[Array, Array]:
    """The decomposition of a covariance, with variances at rounding size set to exactly zero.

    Rounding is relative to the largest variance, or where the matrix `scale` is larger, to that.
    """
    values, basis = eigh(matrix)
    sizes = values[-1] if scale is None else np.maximum(values[-1], (basis * (scale @ basis)).sum(axis=0))
    return np.where(values > _rounding(len(values)) * sizes, values, 0.0), basis


def is_singular(covariance: Array) -> bool:
    values = eigvalsh(covariance)
    return bool(values[0] <= _rounding(len(values)) * values[-1])


def root(covariance: Array) -> Array:
    """The symmetric square root of a covariance."""
    if covariance.ndim == 1:
        return np.sqrt(covariance)
    values, basis = covariance_eigh(covariance)
    return from_eigen(np.sqrt(values), basis)


def is_diagonal(covariance: Array, tolerance: float) -> bool:
    """Whether every correlation is below the tolerance."""
    if covariance.ndim == 1:
        return True
    variances = np.abs(np.diagonal(covariance))
    scale = np.sqrt(variances)
    limit = tolerance * np.outer(scale, scale) + _rounding(len(scale)) * variances.max()
    return bool((np.abs(covariance - np.diag(np.diagonal(covariance))) <= limit).all())
