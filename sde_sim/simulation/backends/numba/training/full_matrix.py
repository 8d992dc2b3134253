"""The full-matrix preconditioner. Each path keeps v = Uᵀ B U with B diagonal.

One gradient barely changes v, so a few Jacobi sweeps from the last U cost far less than a fresh decomposition.
"""

import math
from typing import Any

import numpy as np

from sde_sim.simulation.backends.numba.compiler import inlined, kernel

from .stepping import denominator, second_moment

_NEGLIGIBLE = 1e-26  # a squared correlation
_MOST_SWEEPS = 30


@inlined
def _rotate(moment: Any, axes: Any, p: int, q: int) -> None:
    gap, coupling = moment[q, q] - moment[p, p], moment[p, q]
    tangent = 2 * coupling / (gap + math.copysign(math.sqrt(gap * gap + 4 * coupling * coupling), gap))
    cosine = 1 / math.sqrt(1 + tangent * tangent)
    sine, low, high = tangent * cosine, moment[p, p] - tangent * coupling, moment[q, q] + tangent * coupling
    for k in range(len(axes)):
        a, b, u, w = moment[p, k], moment[q, k], axes[p, k], axes[q, k]
        moment[p, k] = moment[k, p] = cosine * a - sine * b
        moment[q, k] = moment[k, q] = sine * a + cosine * b
        axes[p, k], axes[q, k] = cosine * u - sine * w, sine * u + cosine * w
    moment[p, p], moment[q, q], moment[p, q], moment[q, p] = low, high, 0.0, 0.0


@kernel
def precondition(c: Any, matrices: Any, gradients: Any, m: Any, directions: Any) -> None:
    """Add g gᵀ to each path's v, and put m over v's matrix denominator into `directions`."""
    size = gradients.shape[1]
    turned = np.empty(size)
    for row in range(len(gradients)):
        moment, axes = matrices[row, 0], matrices[row, 1]
        for i in range(size):
            turned[i] = 0
            for k in range(size):
                turned[i] += axes[i, k] * gradients[row, k]
        for i in range(size):
            for k in range(size):
                moment[i, k] = second_moment(c, moment[i, k], turned[i], turned[k])
        for _ in range(_MOST_SWEEPS):
            rotations = 0
            for p in range(size):
                for q in range(p + 1, size):
                    if moment[p, q] ** 2 > _NEGLIGIBLE * abs(moment[p, p] * moment[q, q]):
                        _rotate(moment, axes, p, q)
                        rotations += 1
            if rotations == 0:
                break
        for i in range(size):
            along = 0.0
            for k in range(size):
                along += axes[i, k] * m[row, k]
            turned[i] = along / denominator(c, abs(moment[i, i]))
        for k in range(size):
            along = 0.0
            for i in range(size):
                along += axes[i, k] * turned[i]
            directions[row, k] = along
