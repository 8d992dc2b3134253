"""What a step cannot go below: its noise alone, and its matrix product alone, on all cores."""

import os
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
from timing import Contender
from workloads import Workload

from sde_sim.integrate.backends.numba import noise


@numba.njit(nogil=True, error_model="numpy", fastmath={"contract", "nsz"})
def _draw(streams, steps):
    halves, normals = noise.scratch()
    for index in range(len(streams)):
        tile = streams[index]
        for _ in range(steps // noise.BURST):
            noise.draw_burst(tile, halves, normals)
    return normals


def noise_alone(workload: Workload) -> Contender:
    streams = noise.seed_streams(np.uint64(0), 0, workload.paths // 2, 0, workload.size)
    parts = np.array_split(streams, os.cpu_count() or 1)

    def run(steps: int) -> None:
        with ThreadPoolExecutor(len(parts)) as pool:
            list(pool.map(lambda part: _draw(part, steps), parts))

    return run


def product_alone(workload: Workload, dtype: str) -> Contender:
    drift, (x, out) = workload.drift.astype(dtype), np.ones((2, workload.paths, workload.size), dtype)

    def run(steps: int) -> None:
        for _ in range(steps):
            np.matmul(x, drift, out=out)

    return run
