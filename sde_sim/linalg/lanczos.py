"""Stochastic Lanczos quadrature (Ubaru, Chen and Saad, 2017), on NumPy arrays or torch tensors.

It keeps three vectors. Without reorthogonalisation converged nodes come back as copies, but
the copies share their weight, so the quadrature stays accurate.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from sde_sim._support import checks as check
from sde_sim._support.checks import Array, Seed
from sde_sim._support.progress import Progress
from sde_sim.errors import InputError

from .matrix_free import MatrixFree, Vector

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

            def report(step: int, done: int = probe) -> None:
                display.update((done + step / self.steps) / self.probes)

            signs = 2 * self.rng.integers(0, 2, operator.size, dtype=np.int8) - 1
            start = operator.to_vector(signs) / math.sqrt(operator.size)
            diagonal, beside = _tridiagonal(operator.product, start, self.steps, report)
            values, vectors = scipy.linalg.eigh_tridiagonal(diagonal, beside, lapack_driver="stev")
            nodes[probe, : values.size] = values
            weights[probe, : values.size] = vectors[0] ** 2
        return nodes, weights


def _tridiagonal(
    product: Callable[[Vector], Vector], current: Vector, steps: int, report: Callable[[int], None]
) -> tuple[Array, Array]:
    diagonal: list[float] = []
    beside: list[float] = []
    previous = current
    scale = 0.0
    rounding = 1e-5 if current.itemsize < 8 else 1e-10
    for step in range(steps):
        image = product(current)
        if step == 1 and beside[0] > 0.01 * scale < abs((back := float(previous @ image)) - beside[0]):
            raise InputError(
                f"The operator is not symmetric, or it varies: u.Av = {back:.6g} but v.Au = {beside[0]:.6g}."
            )
        image = image - beside[-1] * previous if step else image + 0
        diagonal.append(float(current @ image))
        image -= diagonal[-1] * current
        length = math.sqrt(float(image @ image))
        if not math.isfinite(length):
            raise InputError("A product with the Hessian is not finite. Check the operator, or the model's loss.")
        scale = max(scale, abs(diagonal[-1]), length)
        report(step + 1)
        if length <= rounding * scale:  # the probe lies in an invariant subspace, and the quadrature is exact
            break
        beside.append(length)
        image /= length
        previous = current
        current = image
    return np.array(diagonal), np.array(beside[: len(diagonal) - 1])
