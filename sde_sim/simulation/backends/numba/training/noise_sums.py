"""What control variates observe: each path's point at its last observation, beside the noise that it has met since."""

from typing import NamedTuple

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.simulation.backends.numba.compiler import kernel, prefer_wide_vectors
from sde_sim.simulation.backends.numba.cross_moments import CrossSums, observe
from sde_sim.simulation.backends.numba.layout import aligned_zeros


class NoiseSums(NamedTuple):
    totals: Array  # (paths, d)
    joint: Array  # (paths, 2 d)


def noise_sums(rows: int, size: int, dtype: str) -> NoiseSums:
    return NoiseSums(aligned_zeros((rows, size), dtype), np.zeros((rows, 2 * size)))


@kernel
def add_noise(met: NoiseSums, kicks: Array) -> None:
    prefer_wide_vectors()
    totals = met.totals.ravel()
    flat = kicks.ravel()
    for i in range(totals.size):
        totals[i] += flat[i]


@kernel
def begin_stretch(met: NoiseSums, anchor: Array, shifts: Array) -> None:
    for row in range(len(met.totals)):
        for j in range(anchor.size):
            met.joint[row, j] = anchor[j] + shifts[row, j]
            met.totals[row, j] = 0


@kernel
def observe_stretch(sums: CrossSums, met: NoiseSums, anchor: Array, shifts: Array) -> None:
    for row in range(len(met.totals)):
        for j in range(anchor.size):
            met.joint[row, anchor.size + j] = met.totals[row, j]
    observe(sums, np.zeros(2 * anchor.size), met.joint)
    begin_stretch(met, anchor, shifts)
