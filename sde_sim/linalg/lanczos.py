"""Stochastic Lanczos quadrature, on NumPy arrays or torch tensors.

It keeps three vectors. Without reorthogonalisation converged nodes come back as copies, but
the copies share their weight, so the quadrature stays accurate.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim._support.progress import Progress
from sde_sim.errors import InputError

EXACT_UP_TO = 3000  # rows; "auto" builds the whole matrix up to here


@dataclass(frozen=True)
class Quadrature:
    """The settings that `from_operator` and `from_torch` share."""

    method: str
    probes: int
    steps: int
    rng: np.random.Generator

    @classmethod
    def checked(cls, method: str, probes: int, steps: int, rng: Any) -> Self:
        check.choice("method", method, ("auto", "exact", "lanczos"))
        return cls(method, check.count("probes", probes), check.count("steps", steps), check.generator(rng))

    def is_exact(self, dim: int) -> bool:
        return self.method == "exact" or (self.method == "auto" and dim <= EXACT_UP_TO)

    def nodes_and_weights(
        self, product: Callable[[Any], Any], dim: int, convert: Callable[[Array], Any], display: Progress
    ) -> tuple[Array, Array]:
        """One row for each probe. `convert` turns an array of signs into the operator's kind of vector."""
        nodes, weights = np.zeros((2, self.probes, self.steps))
        for probe in range(self.probes):
            start = convert(2 * self.rng.integers(0, 2, dim, dtype=np.int8) - 1) / math.sqrt(dim)
            diagonal, beside = _tridiagonal(
                product,
                start,
                self.steps,
                lambda step, done=probe: display.update((done + step / self.steps) / self.probes),
            )
            values, vectors = scipy.linalg.eigh_tridiagonal(diagonal, beside, lapack_driver="stev")
            nodes[probe, : values.size], weights[probe, : values.size] = values, vectors[0] ** 2
        return nodes, weights


def _tridiagonal(
    product: Callable[[Any], Any], current: Any, steps: int, report: Callable[..., None]
) -> tuple[Array, Array]:
    diagonal: list[float] = []
    beside: list[float] = []
    previous, scale = current, 0.0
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
        previous, current = current, image
    return np.array(diagonal), np.array(beside[: len(diagonal) - 1])
