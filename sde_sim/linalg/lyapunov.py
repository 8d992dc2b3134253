"""Powers and Lyapunov sums of a linear recursion x ← Φ x, by repeated doubling (Smith's method).

Every function takes `change` = Φ − I in place of Φ. A slow mode has Φ within rounding of 1, so it would be lost if Φ
were formed, as SciPy's solver needs. A vector stands for a diagonal matrix.
"""

import numpy as np

from sde_sim._support.checks import Array

_MOST_DOUBLINGS = 64
_NEGLIGIBLE = 1e-9  # The sum stops once no entry of Φᵏ is larger.
_DIVERGED = 1e50


def doubled_change(change: Array) -> Array:
    """Return Φ² − I."""
    result = change * change if change.ndim == 1 else change @ change
    result += 2 * change
    return result


def doubled_sum(change: Array, total: Array) -> Array:
    """Return M + Φ M Φᵀ for a symmetric M, or for each of a stack of them."""
    multiply = np.multiply if change.ndim == 1 else np.matmul
    # The sums are taken in place, because for a matrix fresh memory costs a fifth of the time.
    left = multiply(change, total)
    left += total
    result: Array = multiply(left, change.T)
    result += left
    result += total
    return result if change.ndim == 1 else (result + result.swapaxes(-1, -2)) / 2


def apply_power(change: Array, exponent: int, columns: Array) -> Array:
    """Return Φ^exponent @ columns, for a matrix Φ."""
    while exponent:
        if exponent & 1:
            columns = columns + change @ columns
        change = doubled_change(change)
        exponent >>= 1
    return columns


def lyapunov_by_doubling(change: Array, forcing: Array) -> Array:
    """Solve M = Φ M Φᵀ + forcing, for a matrix Φ. The result is NaN if the powers of Φ do not decay.

    M is the stationary covariance of x ← Φ x + noise, where the noise has the covariance `forcing`.
    """
    identity = np.eye(len(change))
    total = forcing
    with np.errstate(over="ignore", invalid="ignore"):
        for _ in range(_MOST_DOUBLINGS):
            largest = np.abs(identity + change).max()
            if largest <= _NEGLIGIBLE:
                return total
            if not largest < _DIVERGED:
                break
            total = doubled_sum(change, total)
            change = doubled_change(change)
    return np.full(forcing.shape, np.nan)
