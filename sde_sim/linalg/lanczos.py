"""Stochastic Lanczos quadrature (Ubaru, Chen and Saad, 2017), on NumPy arrays or torch tensors.

It keeps three vectors. Without reorthogonalisation converged nodes come back as copies, but
the copies share their weight, so the quadrature stays accurate.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from sde_sim._support import checks as check
from sde_sim._support.checks import Array, Seed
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
        return cls(method, check.count("probes", probes), check.count("steps", steps), check.generator(rng))

    def is_exact(self, dim: int) -> bool:
        return self.method == "exact" or (self.method == "auto" and dim <= EXACT_UP_TO)

    def nodes_and_weights(self, operator: MatrixFree, display: Progress) -> tuple[Array, Array]:
        """One row for each probe."""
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
    """The recurrence from one unit vector. The caller does the products, so that several can share a pass."""

    def __init__(self, start: Vector) -> None:
        self.current = start
        self.exhausted = False  # the start lies in an invariant subspace, and the quadrature is exact
        self._previous = start
        self._diagonal: list[float] = []
        self._beside: list[float] = []
        self._scale = 0.0

    def advance(self, image: Vector) -> None:
        """`image` is the operator's product with `current`."""
        if len(self._beside) == 1:
            self._require_symmetry(float(self._previous @ image))
        image = image - self._beside[-1] * self._previous if self._beside else image + 0
        self._diagonal.append(float(self.current @ image))
        image -= self._diagonal[-1] * self.current
        length = math.sqrt(float(image @ image))
        if not math.isfinite(length):
            raise InputError("A product with the Hessian is not finite. Check the operator, or the model's loss.")
        self._scale = max(self._scale, abs(self._diagonal[-1]), length)
        rounding = 1e-5 if image.itemsize < 8 else 1e-10
        self.exhausted = length <= rounding * self._scale
        if not self.exhausted:
            self._beside.append(length)
            image /= length
            self._previous = self.current
            self.current = image

    def _require_symmetry(self, back: float) -> None:
        forth = self._beside[0]
        if forth > 0.01 * self._scale < abs(back - forth):
            raise InputError(f"The operator is not symmetric, or it varies: u.Av = {back:.6g} but v.Au = {forth:.6g}.")

    def gauss_rule(self, size: int) -> tuple[Array, Array]:
        """Nodes and weights, filled up to `size` with zeros."""
        return _rule(self._diagonal, self._beside[: len(self._diagonal) - 1], size)

    def radau_rule(self, size: int) -> tuple[Array, Array]:
        """One node more, fixed at zero (Golub and Meurant, 2010). For a semidefinite operator and a completely
        monotone function, the true value lies between the two rules.
        """
        if self.exhausted:
            return self.gauss_rule(size)
        pivot = self._diagonal[0]
        for diagonal, beside in zip(self._diagonal[1:], self._beside, strict=False):
            pivot = diagonal - beside**2 / pivot if pivot > 0 else pivot
        if pivot <= 0:  # a node has reached zero already
            return self.gauss_rule(size)
        return _rule([*self._diagonal, self._beside[-1] ** 2 / pivot], self._beside, size)


def _rule(diagonal: list[float], beside: list[float], size: int) -> tuple[Array, Array]:
    values, vectors = scipy.linalg.eigh_tridiagonal(np.array(diagonal), np.array(beside), lapack_driver="stev")
    filling = (0, size - values.size)
    return np.pad(values, filling), np.pad(vectors[0] ** 2, filling)
