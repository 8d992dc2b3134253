"""What is known of a Hessian, a class for each kind: a matrix, a diagonal, or only a spectrum."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from sde_sim._support.checks import EPSILON, Array, frozen
from sde_sim._support.memory import require_memory
from sde_sim.errors import InputError
from sde_sim.laws.process import DENSE_COPIES
from sde_sim.linalg import COORDINATES, Axes, Dense, Diagonal, Eigen, Operator, RotatedAxes
from sde_sim.linalg.decomposition import eigh

from .policy import CurvaturePolicy, apply_policy


@dataclass(frozen=True, eq=False, kw_only=True)
class Curvature:
    """A diagonal Hessian, in the optimizer's own coordinates."""

    kind: ClassVar[str] = "diagonal"
    has_basis: ClassVar[bool] = True

    values: Array  # the eigenvalues, after the policy
    signed: Array  # and before it
    policy: CurvaturePolicy
    multiplicities: Array | None = None
    probes: Array | None = None  # for each node, the Lanczos probe that gave it

    @classmethod
    def of(
        cls, given: Array, negative: str, floor: float | None, counts: Array | None = None, probes: Array | None = None
    ) -> Self:
        values, policy = apply_policy(given, cls.zeros_among(given), counts, negative, floor)
        signed = values if np.array_equal(values, given) else given
        return cls(values=values, signed=signed, policy=policy, multiplicities=counts, probes=probes)

    @staticmethod
    def zeros_among(values: Array) -> Array:
        """Stated values are taken at their word, unless negative ones of rounding size show that they are rounded."""
        if values.min() >= 0:
            return values == 0
        tiny = within_rounding(values)
        return tiny if (values[tiny] < 0).any() else values == 0

    @property
    def given(self) -> Array:
        """What the user gave, before the policy."""
        return self.signed

    @property
    def axes(self) -> Axes:
        return COORDINATES

    @property
    def operator(self) -> Operator:
        return Diagonal(self.values)

    @property
    def probe_count(self) -> int | None:
        return None if self.probes is None else int(self.probes.max()) + 1

    def require_basis(self, purpose: str) -> None:
        if not self.has_basis:
            raise InputError(
                f"{purpose} depends on the coordinates, and a spectrum has no eigenvectors. "
                "If the Hessian really is diagonal, use Quadratic.from_diagonal (--diagonal)."
            )

    def diagonal(self) -> Array:
        """H's diagonal, exactly zero for a coordinate that has no curvature."""
        return self.values

    def is_flat_within(self, coordinates: Array | bool) -> bool:
        """Whether some direction that moves only the marked coordinates has no curvature."""
        return bool(((self.values == 0) & coordinates).any())


@dataclass(frozen=True, eq=False, kw_only=True)
class Spectrum(Curvature):
    """Eigenvalues alone. Each node stands for as many dimensions as its multiplicity."""

    kind = "spectrum"
    has_basis = False


@dataclass(frozen=True, eq=False, kw_only=True)
class MatrixCurvature(Curvature):
    kind = "matrix"

    matrix: Array  # before the policy
    basis: Array

    @classmethod
    def of(
        cls, given: Array, negative: str, floor: float | None, counts: Array | None = None, probes: Array | None = None
    ) -> Self:
        signed, basis = eigh(given)
        values, policy = apply_policy(signed, cls.zeros_among(signed), None, negative, floor)
        return cls(values=values, signed=signed, policy=policy, matrix=given, basis=basis)

    @staticmethod
    def zeros_among(values: Array) -> Array:
        return within_rounding(values)

    @property
    def given(self) -> Array:
        return self.matrix

    @property
    def axes(self) -> Axes:
        return RotatedAxes(self.basis)

    @cached_property
    def operator(self) -> Operator:
        if not (self.policy.negative_share or self.policy.floored_share):
            return Eigen(self.values, self.basis, self.matrix)
        return Eigen(self.values, self.basis, frozen(self.axes.operator(self.values).matrix))

    def diagonal(self) -> Array:
        entries = self.operator.diagonal()
        if self.values.min() > 0:
            return entries
        return np.where(entries > self.values.size * EPSILON * self.values.max(), entries, 0.0)

    def is_flat_within(self, coordinates: Array | bool) -> bool:
        flat = self.basis[:, self.values == 0]
        if not flat.size or not np.any(coordinates):
            return False
        outside = flat[~np.broadcast_to(coordinates, self.values.shape)]
        return bool(Dense(outside.T @ outside).eigenvalues().min() <= self.values.size * EPSILON)


KINDS: dict[str, type[Curvature]] = {kind.kind: kind for kind in (MatrixCurvature, Curvature, Spectrum)}


def within_rounding(eigenvalues: Array) -> Array:
    """Those that a decomposition cannot tell from zero."""
    sizes = np.abs(eigenvalues)
    return sizes <= sizes.size * EPSILON * sizes.max()


def require_dense(size: int) -> None:
    require_memory(8 * DENSE_COPIES * size**2, f"A dense Hessian with d = {size:,}", "Pass its spectrum")
