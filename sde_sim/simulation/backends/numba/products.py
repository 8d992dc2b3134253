"""Multiplying every path by one matrix.

On AVX-512, OpenBLAS skips its packing for a small product that transposes nothing, which is a quarter faster.
So a small matrix is stored transposed, and its paths are taken a few at a time.
"""

import numpy as np

from sde_sim._support.checks import Array

from .compiler import kernel

_SMALL_PRODUCT = 10**6  # multiplications; OpenBLAS's own limit
_SMALL_MATRIX = _SMALL_PRODUCT // 32  # entries


def laid_out(matrix: Array, dtype: str) -> Array:
    return np.require(matrix.T if matrix.size <= _SMALL_MATRIX else matrix, dtype, ["C", "W"])


@kernel
def multiply(matrix: Array, rows: Array, out: Array) -> None:
    """`matrix` is `laid_out`."""
    if matrix.size > _SMALL_MATRIX:
        np.dot(rows, matrix.T, out)
        return
    together = _SMALL_PRODUCT // matrix.size // 32 * 32
    for first in range(0, len(rows), together):
        np.dot(rows[first : first + together], matrix, out[first : first + together])
