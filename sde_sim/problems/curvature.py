"""The policy for zero, negative and tiny curvature.

What is known of a Hessian, a class for each kind: a matrix, a diagonal, or only a spectrum.

Eigenvalues with counts or Lanczos weights, reduced to nodes and multiplicities.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import EPSILON, Array, frozen
from sde_sim._support.memory import require_memory
from sde_sim._support.text import warn
from sde_sim.errors import CurvatureWarning, InputError
from sde_sim.laws.gaussian import dimension, sum_over_modes
from sde_sim.laws.ornstein_uhlenbeck import DENSE_COPIES
from sde_sim.linalg import COORDINATES, Axes, Dense, Diagonal, Eigen, Operator, RotatedAxes
from sde_sim.linalg.decomposition import eigh


@dataclass(frozen=True)
class CurvaturePolicy:
    """What was done to the eigenvalues, and to which shares of the dimensions."""

    negative: str
    floor: float | None
    negative_share: float  # below zero beyond rounding, as given
    zero_share: float  # zero to rounding, as given
    floored_share: float  # raised to the floor

    def __str__(self) -> str:
        action = "set to zero" if self.negative == "clip" else "replaced by their absolute values"
        parts = (
            (self.negative_share, f"negative and {action}"),
            (self.zero_share, "zero"),
            (self.floored_share, f"raised to the floor {self.floor}"),
        )
        return "; ".join(f"{100 * share:.4g}% {words}" for share, words in parts if share)


def apply_policy(
    values: Array, zero: Array, multiplicities: Array | None, negative: str, floor: float | None
) -> tuple[Array, CurvaturePolicy]:
    """`zero` marks the values that are zero but for rounding."""
    check.choice("negative", negative, ("abs", "clip", "error"))
    floor = None if floor is None else check.number("floor", floor, least=0)
    dim = dimension(values.size, multiplicities)

    def share(mask: Array) -> float:
        return sum_over_modes(mask, multiplicities) / dim

    curvatures = np.abs(values)
    below = (values < 0) & ~zero
    if negative == "error" and below.any():
        raise InputError(
            f"{100 * share(below):.4g}% of the curvatures are negative, down to {values.min():.6g}. "
            'Pass negative="abs" (the paper\'s choice) or negative="clip".'
        )
    curvatures[zero | below if negative == "clip" else zero] = 0.0
    raised = curvatures < (floor or 0.0)
    curvatures[raised] = floor or 0.0
    policy = CurvaturePolicy(negative, floor, share(below), share(zero), share(raised))
    if policy.negative_share:
        message = f'Curvatures: {policy}. The lowest was {values.min():.3g}; negative= takes "abs", "clip" or "error".'
        warn(message, CurvatureWarning)
    return frozen(curvatures), policy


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


def nodes_and_counts(
    values: ArrayLike, multiplicities: ArrayLike | None, weights: ArrayLike | None, dim: int | None
) -> tuple[Array, Array | None, Array, Array | None]:
    """The nodes, how many dimensions each stands for, which of the given values were kept, and each one's probe."""
    if multiplicities is not None and weights is not None:
        raise InputError("Give multiplicities (counts) or weights (Lanczos masses, with dim), not both.")
    dim = None if dim is None else check.count("dim", dim)
    if weights is not None:
        return _from_weights(check.real_array("values", values), check.real_array("weights", weights), dim)
    nodes = check.vector("values", values)
    counts = None
    if multiplicities is not None:
        counts = check.vector("multiplicities", multiplicities, nodes.size)
        if (wrong := counts[(counts < 1) | (counts % 1 != 0)]).size:
            raise InputError(
                f"multiplicities must be whole numbers of at least 1, got {wrong[0]:g}. "
                "For Lanczos masses, pass weights and dim."
            )
    size = nodes.size if counts is None else int(counts.sum())
    if dim not in (None, size):
        raise InputError(
            f"dim = {dim:,}, but the spectrum has {size:,} eigenvalues. "
            "Leave dim out, of a file too, or give weights with it."
        )
    return nodes, counts, np.ones(nodes.size, bool), None


def _from_weights(nodes: Array, weights: Array, dim: int | None) -> tuple[Array, Array, Array, Array]:
    if nodes.shape != weights.shape or nodes.ndim not in (1, 2):
        raise InputError(
            f"values has shape {nodes.shape} and weights {weights.shape}. "
            "They must match: two vectors, or one row for each probe."
        )
    if dim is None:
        raise InputError(
            "Lanczos weights do not say how many parameters there are. Give dim (--dim), the dimension of the Hessian."
        )
    masses = np.atleast_2d(weights)
    if masses.min() < 0 or masses.sum(axis=1).min() <= 0:
        raise InputError(f"weights must be non-negative and not all zero, but the lowest is {masses.min():g}.")
    counts = (masses / masses.sum(axis=1, keepdims=True) * (dim / len(masses))).ravel()
    kept = counts > 0
    return frozen(nodes.ravel()[kept]), frozen(counts[kept]), kept, np.flatnonzero(kept) // masses.shape[1]


def per_node(name: str, point: ArrayLike | None, whole_counts: Array | None, kept: Array) -> tuple[Array | None, bool]:
    """A point with one entry for each node, and whether it had to be rotated for that."""
    if point is None:
        return None, False
    array = check.real_array(name, point)
    if whole_counts is None or array.shape != (whole_counts.sum(),) or array.size == kept.size:
        return check.vector(name, array, kept.size)[kept], False
    # Within an eigenspace only the length matters, so rotate it onto equal entries.
    starts = (np.cumsum(whole_counts) - whole_counts).astype(int)
    return np.sqrt(np.add.reduceat(array**2, starts) / whole_counts), True
