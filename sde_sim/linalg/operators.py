"""Linear operators, with a class for each way of storing one, and the axes along which they are diagonal."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sde_sim._support.checks import EPSILON, Array

from .decomposition import eigh, eigvalsh

Vector = Any  # a NumPy array or a torch tensor: both have the arithmetic that Lanczos needs


def symmetrised(matrix: Array) -> Array:
    return (matrix + matrix.T) / 2


def is_uniform(values: Array) -> bool:
    """Return whether all the entries are equal, so that as a diagonal matrix they commute with every other."""
    return bool((values == values[0]).all())


def _rounding(size: int) -> float:
    """Return the share of a covariance's size that rounding can account for."""
    return 16 * size * EPSILON


class Operator(ABC):
    """A linear map. These methods work on its matrix; a subclass overrides those that it can do for less."""

    is_diagonal: ClassVar[bool] = False  # stored as its diagonal, so that the coordinates are independent
    __array_ufunc__ = None  # a NumPy scalar on the left then defers to __rmul__

    @property
    @abstractmethod
    def matrix(self) -> Array: ...

    @property
    def array(self) -> Array:
        """The form that users and kernels see: a matrix, or for a diagonal operator a vector."""
        return self.matrix

    @property
    def T(self) -> Operator:
        return Dense(self.matrix.T)

    def apply(self, points: Array) -> Array:
        """Apply the operator to a point, or to each row of points."""
        return points @ self.matrix.T

    def solve(self, vector: Array) -> Array:
        return np.linalg.solve(self.matrix, vector)

    def diagonal(self) -> Array:
        return np.diagonal(self.matrix)

    def diagonal_of_product(self, other: Operator) -> Array:
        """Return the diagonal of self @ other, without forming the product."""
        return (self.matrix * other.matrix.T).sum(axis=1)

    def part(self, modes: slice) -> Operator:
        """Return the operator on some coordinates. Coupled ones are never divided, so their `modes` are all of them."""
        return self

    def in_basis(self, frame: Array) -> Operator:
        """Return Fᵀ M F, for a frame F with an axis in each column."""
        return Dense(frame.T @ (self @ Dense(frame)).matrix)

    def eigenvalues(self) -> Array:
        """Return the eigenvalues of a symmetric operator."""
        return eigvalsh(self.matrix)

    def bounds(self) -> Array:
        """Return, for each coordinate, the largest eigenvalue of the symmetric block that it is coupled to."""
        values = self.eigenvalues()
        return np.full(values.size, values[-1])

    def eigen(self, scale: Operator | None = None) -> tuple[Array, Axes]:
        """Return a covariance's principal variances and axes. Variances at rounding size are exactly zero.

        Rounding is relative to the largest variance or, where `scale` is larger, to that.
        """
        values, basis = eigh(self.matrix)
        axes = RotatedAxes(basis)
        sizes = values[-1] if scale is None else np.maximum(values[-1], axes.variances(scale))
        return np.where(values > _rounding(len(values)) * sizes, values, 0.0), axes

    def root(self) -> Operator:
        """Return a covariance's symmetric square root."""
        values, axes = self.eigen()
        return axes.operator(np.sqrt(values))

    def is_singular(self) -> bool:
        """Return whether a covariance has a direction whose variance is rounding."""
        values = self.eigenvalues()
        return bool(values.min() <= _rounding(len(values)) * values.max())

    def is_uncorrelated(self, tolerance: float) -> bool:
        """Return whether all of a covariance's correlations are below the tolerance."""
        variances = np.abs(self.diagonal())
        deviations = np.sqrt(variances)
        limit = tolerance * np.outer(deviations, deviations) + _rounding(len(variances)) * variances.max()
        return bool((np.abs(self.matrix - np.diag(self.diagonal())) <= limit).all())

    def scale_rows(self, values: Array) -> Operator:
        """Return diag(values) @ self."""
        return Dense(values[:, None] * self.matrix)

    def __matmul__(self, other: Operator) -> Operator:
        return Dense(self.matrix * other.array if other.is_diagonal else self.matrix @ other.matrix)

    def __add__(self, other: Operator) -> Operator:
        left, right = alike(self, other)
        return as_operator(left.array + right.array)

    def __sub__(self, other: Operator) -> Operator:
        return self + -1.0 * other

    def __rmul__(self, factor: float) -> Operator:
        return as_operator(factor * self.array)


@dataclass(frozen=True, eq=False)
class Dense(Operator):
    entries: Array

    @property
    def matrix(self) -> Array:
        return self.entries

    def is_singular(self) -> bool:
        # The trace bounds the largest variance. If the factor exists even so, the costlier eigenvalues are not needed.
        size = len(self.entries)
        try:
            np.linalg.cholesky(self.entries - 2 * _rounding(size) * self.entries.trace() * np.eye(size))
        except np.linalg.LinAlgError:
            return super().is_singular()
        return False


@dataclass(frozen=True, eq=False)
class Diagonal(Operator):
    values: Array
    is_diagonal = True

    @property
    def matrix(self) -> Array:
        return np.diag(self.values)

    @property
    def array(self) -> Array:
        return self.values

    @property
    def T(self) -> Operator:
        return self

    def apply(self, points: Array) -> Array:
        return points * self.values

    def solve(self, vector: Array) -> Array:
        return vector / self.values

    def diagonal(self) -> Array:
        return self.values

    def diagonal_of_product(self, other: Operator) -> Array:
        return self.values * other.diagonal()

    def part(self, modes: slice) -> Operator:
        return Diagonal(self.values[modes])

    def eigenvalues(self) -> Array:
        return self.values

    def bounds(self) -> Array:
        return self.values

    def eigen(self, scale: Operator | None = None) -> tuple[Array, Axes]:
        return self.values, COORDINATES

    def is_uncorrelated(self, tolerance: float) -> bool:
        return True

    def scale_rows(self, values: Array) -> Operator:
        return Diagonal(values * self.values)

    def __matmul__(self, other: Operator) -> Operator:
        return other.scale_rows(self.values)


@dataclass(frozen=True, eq=False)
class Eigen(Operator):
    """A symmetric operator whose decomposition is known."""

    values: Array
    basis: Array
    assembled: Array | None = None  # its matrix, where that is at hand too

    @property
    def matrix(self) -> Array:
        if self.assembled is not None:
            return self.assembled
        return symmetrised((self.basis * self.values) @ self.basis.T)

    def diagonal(self) -> Array:
        return np.square(self.basis) @ self.values if self.assembled is None else super().diagonal()

    def eigenvalues(self) -> Array:
        return np.sort(self.values)

    def eigen(self, scale: Operator | None = None) -> tuple[Array, Axes]:
        return self.values, RotatedAxes(self.basis)

    def __matmul__(self, other: Operator) -> Operator:
        """Multiply. On shared axes the product loses no digits, however far apart the eigenvalues are."""
        if isinstance(other, Eigen) and other.basis is self.basis:
            return Eigen(self.values * other.values, self.basis)
        return super().__matmul__(other)

    def __rmul__(self, factor: float) -> Operator:
        return Eigen(factor * self.values, self.basis, None if self.assembled is None else factor * self.assembled)


def as_operator(array: Array) -> Operator:
    """Return the operator for a matrix, or for a vector that stands for a diagonal."""
    return Diagonal(array) if array.ndim == 1 else Dense(array)


def alike(*operators: Operator) -> tuple[Operator, ...]:
    """Return the operators stored alike: as diagonals if they all are, and otherwise as matrices."""
    if all(operator.is_diagonal for operator in operators):
        return operators
    return tuple(Dense(operator.matrix) for operator in operators)


class Axes:
    """Orthonormal axes. In this base class they are the coordinates themselves, which cost nothing at any size."""

    basis: Array | None = None

    def into(self, points: Array) -> Array:
        """Return the components of a point, or of each row, along these axes."""
        return points

    def out_of(self, components: Array) -> Array:
        return components

    def columns(self, size: int) -> Array:
        """Return a matrix with an axis in each column."""
        return np.eye(size)

    def operator(self, values: Array) -> Operator:
        """Return the operator with these eigenvalues along these axes."""
        return Diagonal(values)

    def variances(self, covariance: Operator) -> Array:
        """Return a covariance's variance along each axis."""
        return covariance.diagonal()


@dataclass(frozen=True, eq=False)
class RotatedAxes(Axes):
    basis: Array

    def into(self, points: Array) -> Array:
        return points @ self.basis

    def out_of(self, components: Array) -> Array:
        return components @ self.basis.T

    def columns(self, size: int) -> Array:
        return self.basis

    def operator(self, values: Array) -> Operator:
        return Eigen(values, self.basis)

    def variances(self, covariance: Operator) -> Array:
        return (self.basis * (covariance @ Dense(self.basis)).matrix).sum(axis=0)


COORDINATES = Axes()


@dataclass(frozen=True, eq=False)
class MatrixFree(Operator):
    """A symmetric operator that is known by its products. Its vectors are of its own kind, and may live on a GPU."""

    size: int
    product: Callable[[Vector], Vector]
    to_vector: Callable[[Array], Vector]
    to_array: Callable[[Vector], Array]
    assemble: Callable[[], Array]  # the whole matrix, for less than `size` products cost one by one

    @property
    def matrix(self) -> Array:
        return self.assemble()

    def apply(self, points: Array) -> Array:
        return np.apply_along_axis(lambda point: self.to_array(self.product(self.to_vector(point))), -1, points)
