"""What a law remembers of its problem, so that a bound can say how far to trust it.

Gaussian laws that keep the structure of their covariance.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Generic, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array, Seed, frozen
from sde_sim._support.memory import require_memory
from sde_sim._support.text import summary
from sde_sim.errors import InputError
from sde_sim.linalg import Axes, Operator, as_operator

Law = TypeVar("Law")


@dataclass(frozen=True, eq=False)
class Provenance:
    probes: Array | None = None  # for each node, the Lanczos probe that gave it
    mean: str = "known"  # "norm" if only its length is known, or "missing"
    optimizer: str | None = None  # its name, which gives it its colour in a plot
    samples: int | None = None  # examples in the training set
    notes: tuple[str, ...] = ()  # assumptions that do not seem to hold


UNKNOWN = Provenance()


@dataclass(frozen=True, eq=False)
class Sensitivity(Generic[Law]):
    """Curvatures that the data do not determine."""

    words: str  # with {change} for what moving them does to the KL
    other: Law | None  # the law or process once they are moved; None if the model then has none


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
    _covariance: Operator
    _provenance: Provenance
    _sensitivities: "tuple[Sensitivity[Gaussian], ...]"

    def __init__(self, mean: ArrayLike, covariance: ArrayLike, *, multiplicities: ArrayLike | None = None) -> None:
        spread = check.covariance_like("covariance", covariance)
        counts = None if multiplicities is None else node_counts(multiplicities, spread)
        checked = self._of(check.vector("mean", mean, len(spread)), as_operator(spread), counts)
        vars(self).update(vars(checked))

    @classmethod
    def _of(
        cls,
        mean: Array,
        covariance: Operator,
        counts: Array | None = None,
        provenance: Provenance = UNKNOWN,
        sensitivities: "tuple[Sensitivity[Gaussian], ...]" = (),
    ) -> Self:
        """From what the package computed, without a check or a copy."""
        law = cls.__new__(cls)
        vars(law).update(
            mean=frozen(mean),
            multiplicities=counts,
            _covariance=covariance,
            _provenance=provenance,
            _sensitivities=sensitivities,
        )
        return law

    def _marked(self, provenance: Provenance, sensitivities: "tuple[Sensitivity[Gaussian], ...]") -> Self:
        return self._of(self.mean, self._covariance, self.multiplicities, provenance, sensitivities)

    @property
    def dim(self) -> int:
        """The number of coordinates, multiplicities counted."""
        return dimension(self.mean.size, self.multiplicities)

    @property
    def is_diagonal(self) -> bool:
        return self._covariance.is_diagonal

    @property
    def variances(self) -> Array:
        """The diagonal of the covariance."""
        return frozen(self._covariance.diagonal())

    @property
    def covariance(self) -> Array:
        """The covariance as a matrix, built on demand."""
        size = self.mean.size
        require_memory(8 * size**2, f"A {size} x {size} covariance matrix", "Use .variances")
        return frozen(self._covariance.matrix)

    @property
    def eigenvalues(self) -> Array:
        """The variances along the principal axes; for a diagonal law, `variances`."""
        return self._principal[0]

    @cached_property
    def _principal(self) -> tuple[Array, Axes]:
        values, axes = self._covariance.eigen()
        return frozen(values), axes

    def _whitener(self) -> tuple[Array, Array]:
        """W with Wᵀ M W = I on the law's support, and a basis of the pinned directions."""
        values, axes = self._principal
        basis = axes.columns(values.size)
        return basis[:, values > 0] / np.sqrt(values[values > 0]), basis[:, values == 0]

    def sample(self, n: int, *, rng: Seed = None) -> Array:
        """n independent draws, one in each row.

        >>> Gaussian([0, 1], [1, 4]).sample(5, rng=0).shape
        (5, 2)
        """
        n = check.count("n", n)
        values, axes = self._principal
        require_memory(24 * n * values.size, f"{n:,} samples of {values.size:,} coordinates")
        draws = check.generator(rng).standard_normal((n, values.size)) * np.sqrt(values)
        return self.mean + axes.out_of(draws)

    def __repr__(self) -> str:
        note = " ".join(self._provenance.notes)
        kind = "diagonal" if self.is_diagonal else "full"
        return summary(
            f"Gaussian, d = {self.dim:,}, {kind} covariance",
            {"mean": self.mean, "variances": self.variances, "multiplicities": self.multiplicities, "note": note},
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
