"""Stochastic Lanczos quadrature (Ubaru, Chen and Saad, 2017), on NumPy arrays or torch tensors.

It estimates a symmetric operator's spectrum from products alone. Each random start vector, or *probe*, gives a few
*nodes*, which stand for the eigenvalues, and their *weights*, which sum to 1.

Only three vectors are kept. Without reorthogonalisation a converged node comes back as several copies, but the copies
share its weight, so the quadrature stays accurate.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from sde_sim._support import checks as check
from sde_sim._support.checks import Array, Seed
from sde_sim._support.memory import require_memory
from sde_sim._support.progress import Progress
from sde_sim.errors import InputError

from .operators import MatrixFree, Vector

EXACT_UP_TO = 3000  # rows; "auto" builds the whole matrix up to here


@dataclass(frozen=True)
class Quadrature:
    """The settings that `from_operator` and `from_torch` share."""

    method: str
    probes: int
    steps: int
    rng: np.random.Generator

    @classmethod
    def checked(cls, method: str, probes: int, steps: int, rng: Seed) -> Self:
        check.choice("method", method, ("auto", "exact", "lanczos"))
        probes, steps = check.count("probes", probes), check.count("steps", steps)
        require_memory(
            64 * probes * steps, f"Lanczos with {probes:,} probes of {steps:,} steps", "Lower probes or steps"
        )
        return cls(method, probes, steps, check.generator(rng))

    def is_exact(self, dim: int) -> bool:
        """Return whether to build the whole matrix, in place of running Lanczos."""
        return self.method == "exact" or (self.method == "auto" and dim <= EXACT_UP_TO)

    def nodes_and_weights(self, operator: MatrixFree, display: Progress) -> tuple[Array, Array]:
        """Return the nodes and the weights, each with one row for each probe."""
        nodes, weights = np.zeros((2, self.probes, self.steps))
        for probe in range(self.probes):
            signs = 2 * self.rng.integers(0, 2, operator.size, dtype=np.int8) - 1
            lanczos = Lanczos(operator.to_vector(signs) / math.sqrt(operator.size))
            for step in range(self.steps):
                lanczos.advance(operator.product(lanczos.current))
                display.update((probe + (step + 1) / self.steps) / self.probes)
                if lanczos.exhausted:
                    break
            nodes[probe], weights[probe] = lanczos.gauss_rule(self.steps)
        return nodes, weights


class Lanczos:
    """The three-term Lanczos recurrence from one unit vector, which builds a tridiagonal matrix.

    The caller multiplies `current` by the operator and passes the product to `advance`, so that several recurrences can
    share one pass over the data.
    """

    def __init__(self, start: Vector) -> None:
        self.current = start
        self.exhausted = False  # True once the vectors span an invariant subspace; the quadrature is then exact
        self._previous = start
        self._diagonal: list[float] = []
        self._off_diagonal: list[float] = []
        self._largest_entry = 0.0

    def advance(self, product: Vector) -> None:
        """Take one step, given the operator's product with `current`.

        βₖ qₖ₊₁ = A qₖ − αₖ qₖ − βₖ₋₁ qₖ₋₁, where αₖ = qₖ·A qₖ is on the diagonal, and βₖ makes qₖ₊₁ a unit vector.
        """
        if len(self._off_diagonal) == 1:
            self._require_symmetry(float(self._previous @ product))
        # Either branch makes a new vector, so the caller's is not changed in place.
        residual = product - self._off_diagonal[-1] * self._previous if self._off_diagonal else product + 0
        self._diagonal.append(float(self.current @ residual))
        residual -= self._diagonal[-1] * self.current
        norm = math.sqrt(float(residual @ residual))
        if not math.isfinite(norm):
            raise InputError("A product with the Hessian is not finite. Check the operator, or the model's loss.")
        self._largest_entry = max(self._largest_entry, abs(self._diagonal[-1]), norm)
        rounding = 1e-5 if residual.itemsize < 8 else 1e-10
        self.exhausted = norm <= rounding * self._largest_entry
        if not self.exhausted:
            self._off_diagonal.append(norm)
            residual /= norm
            self._previous = self.current
            self.current = residual

    def gauss_rule(self, size: int) -> tuple[Array, Array]:
        """Return the nodes and weights of the Gauss rule, padded with zeros to `size`."""
        return _quadrature_rule(self._diagonal, self._off_diagonal[: len(self._diagonal) - 1], size)

    def radau_rule(self, size: int) -> tuple[Array, Array]:
        """Return the Gauss-Radau rule, which has one more node, fixed at zero (Golub and Meurant, 2010).

        For a semidefinite operator and a completely monotone function, the true value lies between the two rules.
        """
        if self.exhausted:
            return self.gauss_rule(size)
        pivot = self._diagonal[0]  # of the tridiagonal matrix's LDLᵀ factorisation
        for diagonal, off_diagonal in zip(self._diagonal[1:], self._off_diagonal, strict=False):
            if pivot > 0:
                pivot = diagonal - off_diagonal**2 / pivot
        if pivot <= 0:  # a node has reached zero already
            return self.gauss_rule(size)
        last_diagonal = self._off_diagonal[-1] ** 2 / pivot  # makes the extended matrix singular
        return _quadrature_rule([*self._diagonal, last_diagonal], self._off_diagonal, size)

    def _require_symmetry(self, u_a_v: float) -> None:
        """Compare u·Av with v·Au, where u and v are the first two Lanczos vectors."""
        v_a_u = self._off_diagonal[0]
        threshold = 0.01 * self._largest_entry
        if v_a_u > threshold and abs(u_a_v - v_a_u) > threshold:
            raise InputError(f"The operator is not symmetric, or it varies: u.Av = {u_a_v:.6g} but v.Au = {v_a_u:.6g}.")


def _quadrature_rule(diagonal: list[float], off_diagonal: list[float], size: int) -> tuple[Array, Array]:
    """Return a tridiagonal matrix's eigenvalues as nodes, and its eigenvectors' squared first entries as weights."""
    nodes, vectors = scipy.linalg.eigh_tridiagonal(np.array(diagonal), np.array(off_diagonal), lapack_driver="stev")
    padding = (0, size - nodes.size)
    return np.pad(nodes, padding), np.pad(vectors[0] ** 2, padding)
