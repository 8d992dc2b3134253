"""Gaussian laws that keep the structure of their covariance."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array, frozen
from sde_sim._support.memory import require_memory
from sde_sim._support.text import summary
from sde_sim.errors import InputError
from sde_sim.linalg import arrays as linear

from .provenance import Provenance


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Gaussian:
    """The law N(mean, covariance), where `covariance` is a matrix or a vector of variances.

    With `multiplicities`, entry i stands for that many independent coordinates with the same mean
    and variance. Arrays, samples included, then have one entry for each node, and `dim` counts
    the coordinates.

    >>> Gaussian([0, 1], [[2, 1], [1, 2]]).eigenvalues
    array([1., 3.])
    """

    mean: Array
    multiplicities: Array | None
    _covariance: Array  # variances, a matrix, or the eigenvalues that go with _basis
    _basis: Array | None
    _provenance = Provenance()

    def __init__(self, mean: ArrayLike, covariance: ArrayLike, *, multiplicities: ArrayLike | None = None) -> None:
        spread = check.covariance_like("covariance", covariance)
        counts = None if multiplicities is None else node_counts(multiplicities, spread)
        vars(self).update(
            mean=check.vector("mean", mean, len(spread)), multiplicities=counts, _covariance=spread, _basis=None
        )

    @classmethod
    def _of(
        cls,
        mean: Array,
        covariance: Array,
        basis: Array | None = None,
        counts: Array | None = None,
        provenance: Provenance = _provenance,
    ) -> Self:
        """Wrap arrays that the package computed, without a check or a copy."""
        law = cls.__new__(cls)
        vars(law).update(mean=frozen(mean), multiplicities=counts, _covariance=frozen(covariance), _basis=basis)
        vars(law)["_provenance"] = provenance
        return law

    @property
    def dim(self) -> int:
        """The number of coordinates, multiplicities counted."""
        return dimension(self.mean.size, self.multiplicities)

    @property
    def is_diagonal(self) -> bool:
        return self._covariance.ndim == 1 and self._basis is None

    @property
    def variances(self) -> Array:
        """The diagonal of the covariance."""
        if self._basis is None:
            return linear.diagonal_of(self._covariance)
        return np.square(self._basis) @ self._covariance

    @property
    def covariance(self) -> Array:
        """The covariance as a matrix, built on demand."""
        size = self.mean.size
        require_memory(8 * size**2, f"A {size} x {size} covariance matrix", "Use .variances")
        return linear.as_matrix(self._operator)

    @property
    def eigenvalues(self) -> Array:
        """The variances along the principal axes; for a diagonal law, `variances`."""
        return self._axes[0]

    @property
    def _operator(self) -> Array:
        return linear.from_eigen(self._covariance, self._basis)

    @cached_property
    def _axes(self) -> tuple[Array, Array | None]:
        if self._covariance.ndim == 1:
            return self._covariance, self._basis
        values, basis = linear.covariance_eigh(self._covariance)
        return frozen(values), basis

    def sample(self, n: int, *, rng: Any = None) -> Array:
        """n independent draws, one in each row.

        >>> Gaussian([0, 1], [1, 4]).sample(5, rng=0).shape
        (5, 2)
        """
        n, (values, basis) = check.count("n", n), self._axes
        require_memory(24 * n * values.size, f"{n:,} samples of {values.size:,} coordinates")
        draws = check.generator(rng).standard_normal((n, values.size)) * np.sqrt(values)
        return self.mean + (draws if basis is None else draws @ basis.T)

    def __repr__(self) -> str:
        kind = "diagonal" if self.is_diagonal else "full"
        return summary(
            f"Gaussian, d = {self.dim:,}, {kind} covariance",
            {"mean": self.mean, "variances": self.variances, "multiplicities": self.multiplicities},
        )


def dimension(nodes: int, multiplicities: Array | None) -> int:
    return nodes if multiplicities is None else round(float(multiplicities.sum()))


def sum_over_modes(values: Array, multiplicities: Array | None) -> float:
    return float(values.sum() if multiplicities is None else values @ multiplicities)


def node_counts(multiplicities: ArrayLike, operator: Array) -> Array:
    if operator.ndim != 1:
        raise InputError("multiplicities go with vectors (one entry for each node), not with a matrix.")
    counts = check.vector("multiplicities", multiplicities, operator.size)
    if counts.min() <= 0:
        raise InputError(f"multiplicities must be positive, got {counts.min():g}.")
    return counts
