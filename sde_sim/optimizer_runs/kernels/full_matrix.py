"""Adam with a full-matrix preconditioner. Each path keeps its second moment as v = Uᵀ B U, with B diagonal.

One gradient barely changes v, so a few Jacobi sweeps from the last U cost far less than a fresh decomposition.
"""

import math
from typing import NamedTuple

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.integrate.backends.numba.compiler import inlined, kernel

_NEGLIGIBLE = 1e-26  # a squared correlation that is not worth a rotation
_MOST_SWEEPS = 30


class Moments(NamedTuple):
    m: Array  # (paths, d)
    v: Array  # (paths, d, d): B, which each step brings back to a diagonal
    axes: Array  # (paths, d, d): U


def initial_moments(paths: int, size: int) -> Moments:
    return Moments(np.zeros((paths, size)), np.zeros((paths, size, size)), np.tile(np.eye(size), (paths, 1, 1)))


@inlined
def _rotate(moment: Array, axes: Array, p: int, q: int) -> None:
    """Apply the Jacobi rotation that zeroes moment[p, q]."""
    gap = moment[q, q] - moment[p, p]
    coupling = moment[p, q]
    tangent = 2 * coupling / (gap + math.copysign(math.sqrt(gap * gap + 4 * coupling * coupling), gap))
    cosine = 1 / math.sqrt(1 + tangent * tangent)
    sine = tangent * cosine
    new_pp = moment[p, p] - tangent * coupling
    new_qq = moment[q, q] + tangent * coupling
    for k in range(len(axes)):
        a = moment[p, k]
        b = moment[q, k]
        u = axes[p, k]
        w = axes[q, k]
        moment[p, k] = moment[k, p] = cosine * a - sine * b
        moment[q, k] = moment[k, q] = sine * a + cosine * b
        axes[p, k] = cosine * u - sine * w
        axes[q, k] = sine * u + cosine * w
    moment[p, p] = new_pp
    moment[q, q] = new_qq
    moment[p, q] = 0.0
    moment[q, p] = 0.0


@inlined
def _diagonalise(moment: Array, axes: Array) -> None:
    for _ in range(_MOST_SWEEPS):
        rotations = 0
        for p in range(len(axes)):
            for q in range(p + 1, len(axes)):
                if moment[p, q] ** 2 > _NEGLIGIBLE * abs(moment[p, p] * moment[q, q]):
                    _rotate(moment, axes, p, q)
                    rotations += 1
        if rotations == 0:
            break


@inlined
def _multiply(matrix: Array, vector: Array, product: Array) -> None:
    for i in range(vector.size):
        total = 0.0
        for k in range(vector.size):
            total += matrix[i, k] * vector[k]
        product[i] = total


@kernel
def move_all(row: Array, groups: Array, base: Array, x: Array, gradient: Array, state: Moments) -> bool:
    """Move the weights base + x, by changing x in place. Return whether x stayed finite and within the limit.

    `groups` has a row of each weight's lr_scale and one of its weight_decay. `decoupled` is 1 or 0.
    """
    lr, decoupled, beta1, grad_weight, m_scale, _, beta2, square_weight, v_scale, eps_inside, eps_outside, _, limit = (
        row
    )
    scales = groups[0]
    decays = groups[1]
    paths, size = state.m.shape
    with_l2 = np.empty(size)
    rotated = np.empty(size)
    direction = np.empty(size)
    finite = True
    for path in range(paths):
        first = path * size
        m = state.m[path]
        v = state.v[path]
        axes = state.axes[path]
        for j in range(size):
            point = base[first + j] + x[first + j]
            with_l2[j] = gradient[first + j] + (1 - decoupled) * decays[j] * point
            m[j] = beta1 * m[j] + grad_weight * with_l2[j]
        _multiply(axes, with_l2, rotated)
        for i in range(size):
            for k in range(size):
                v[i, k] = beta2 * v[i, k] + square_weight * rotated[i] * rotated[k]
        _diagonalise(v, axes)
        _multiply(axes, m, rotated)
        for i in range(size):
            rotated[i] /= math.sqrt(v_scale * abs(v[i, i]) + eps_inside) + eps_outside
        _multiply(axes.T, rotated, direction)
        for j in range(size):
            point = base[first + j] + x[first + j]
            x[first + j] -= lr * scales[j] * (decoupled * decays[j] * point + m_scale * direction[j])
            finite &= abs(x[first + j]) < limit
    return finite
