"""The same Euler-Maruyama chain as a competent user of each tool would write it. Peers only step.

Each function takes a workload, a dtype and a device, and returns a call from steps to end states.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numba
import numpy as np
from threadpoolctl import threadpool_limits
from timing import Contender
from workloads import DT, Workload

NOISE = math.sqrt(DT)


def _step_matrix(workload: Workload, dtype: str) -> np.ndarray:
    return ((np.eye(workload.size) if workload.dense else 1) - DT * workload.drift).astype(dtype)


def numpy_loop(workload: Workload, dtype: str, device: str) -> Contender:
    keep, rng = _step_matrix(workload, dtype), np.random.Generator(np.random.SFC64(0))

    def run(steps: int) -> np.ndarray:
        x, moved, noise = np.zeros((3, workload.paths, workload.size), dtype)
        for _ in range(steps):
            rng.standard_normal(out=noise, dtype=dtype)
            noise *= NOISE
            (np.matmul if workload.dense else np.multiply)(x, keep, out=moved)
            np.add(moved, noise, out=x)
        return x

    return run


@numba.njit(parallel=True, fastmath=True)
def _diagonal_loop(x, keep, steps):
    for path in numba.prange(x.shape[0]):
        row = x[path].copy()
        for _ in range(steps):
            for i in range(row.size):
                row[i] = keep[i] * row[i] + NOISE * np.random.standard_normal()  # noqa: NPY002
        x[path] = row


@numba.njit(parallel=True, fastmath=True)
def _dense_loop(x, keep, steps, parts):
    for part in numba.prange(parts):
        begin, end = part * len(x) // parts, (part + 1) * len(x) // parts
        rows, moved = x[begin:end].copy(), x[begin:end].copy()
        for _ in range(steps):
            np.dot(rows, keep, moved)
            for path in range(len(rows)):
                for i in range(rows.shape[1]):
                    rows[path, i] = moved[path, i] + NOISE * np.random.standard_normal()  # noqa: NPY002
        x[begin:end] = rows


def numba_loop(workload: Workload, dtype: str, device: str) -> Contender:
    keep = _step_matrix(workload, dtype)

    def run(steps: int) -> np.ndarray:
        x = np.zeros((workload.paths, workload.size), dtype)
        if workload.dense:
            with threadpool_limits(1, "blas"):
                _dense_loop(x, keep, steps, numba.get_num_threads())
        else:
            _diagonal_loop(x, keep, steps)
        return x

    return run


def _on_threads(workload: Workload, dtype: str, loop: Callable[..., None], generators: list[object]) -> Contender:
    """A thread for each generator, with its share of the paths. `loop` steps them in place."""
    keep = _step_matrix(workload, dtype)

    def run(steps: int) -> np.ndarray:
        x = np.zeros((workload.paths, workload.size), dtype)
        parts = np.array_split(x, len(generators))
        with threadpool_limits(1, "blas") if workload.dense else nullcontext(), ThreadPoolExecutor(len(parts)) as pool:
            list(pool.map(lambda rows, rng: loop(rows, keep, steps, rng), parts, generators))
        return x

    return run


@numba.njit(nogil=True, fastmath=True)
def _generator_loop(x, keep, steps, rng):
    for row in x:
        for _ in range(steps):
            for i in range(row.size):
                row[i] = keep[i] * row[i] + NOISE * rng.standard_normal()


@numba.njit(nogil=True, fastmath=True)
def _dense_generator_loop(x, keep, steps, rng):
    moved = x.copy()
    for _ in range(steps):
        np.dot(x, keep, moved)
        for path in range(len(x)):
            for i in range(x.shape[1]):
                x[path, i] = moved[path, i] + NOISE * rng.standard_normal()


def numba_generators(workload: Workload, dtype: str, device: str) -> Contender:
    """Threads by hand, each with a NumPy Generator of its own."""
    generators = [np.random.Generator(np.random.SFC64(seed)) for seed in range(numba.get_num_threads())]
    return _on_threads(workload, dtype, _dense_generator_loop if workload.dense else _generator_loop, generators)


def mkl_loop(workload: Workload, dtype: str, device: str) -> Contender:
    """NumPy on a thread a core, with Intel's vectorised generator. That draws in float64 only."""
    import mkl_random

    def loop(x: np.ndarray, keep: np.ndarray, steps: int, rng: mkl_random.RandomState) -> None:
        moved = x.copy() if workload.dense else x
        for _ in range(steps):
            (np.matmul if workload.dense else np.multiply)(x, keep, out=moved)
            np.add(moved, rng.normal(0, NOISE, x.shape, method="ICDF"), out=x)

    generators = [mkl_random.RandomState(seed, brng="SFMT19937") for seed in range(numba.get_num_threads())]
    return _on_threads(workload, dtype, loop, generators)


def compiled_torch_loop(workload: Workload, dtype: str, device: str) -> Contender:
    import torch

    keep = torch.tensor(_step_matrix(workload, dtype), device=device)
    torch.compiler.reset()  # or a later workload would get a kernel for any shape

    @torch.compile(dynamic=False)
    def step(x: torch.Tensor) -> torch.Tensor:
        return (x @ keep if workload.dense else x * keep) + NOISE * torch.randn_like(x)

    def run(steps: int) -> torch.Tensor:
        x = keep.new_zeros((workload.paths, workload.size))
        for _ in range(steps):
            x = step(x)
        x[0, 0].item()
        return x

    return run


def diffrax_euler(workload: Workload, dtype: str, device: str) -> Contender:
    import diffrax
    import jax
    import lineax

    jax.config.update("jax_enable_x64", True)
    shape = (workload.paths, workload.size)
    pull = jax.device_put((DT * workload.drift).astype(dtype), jax.devices("cpu" if device == "cpu" else "gpu")[0])

    @jax.jit
    def solve(pull, steps):
        # Time counts steps, so that it is exact in float32.
        start = jax.numpy.zeros(shape[0] * shape[1], dtype)
        drift = diffrax.ODETerm(
            lambda t, y, _: -(y.reshape(shape) @ pull if workload.dense else y.reshape(shape) * pull).ravel()
        )
        path = diffrax.UnsafeBrownianPath(jax.ShapeDtypeStruct(start.shape, dtype), jax.random.key(0))
        noise = diffrax.ControlTerm(lambda t, y, _: lineax.DiagonalLinearOperator(jax.numpy.full_like(y, NOISE)), path)
        terms, options = diffrax.MultiTerm(drift, noise), {"adjoint": diffrax.ForwardMode(), "max_steps": None}
        return diffrax.diffeqsolve(terms, diffrax.Euler(), 0, steps, 1, start, **options).ys[0].reshape(shape)

    return lambda steps: solve(pull, np.dtype(dtype).type(steps)).block_until_ready()


def torchsde_defaults(workload: Workload, dtype: str, device: str) -> Contender:
    import torch
    import torchsde

    pull = torch.tensor(-DT * workload.drift, dtype=getattr(torch, dtype), device=device)
    start = pull.new_zeros((workload.paths, workload.size))
    spread = pull.new_tensor(NOISE).expand(start.shape)

    class Linear:
        noise_type, sde_type = "diagonal", "ito"

        def f(self, t, y):
            return y @ pull if workload.dense else y * pull

        def g(self, t, y):
            return spread

    def run(steps: int):
        with torch.no_grad():
            end = torchsde.sdeint(
                Linear(), start, torch.tensor([0, steps], dtype=torch.float64), method="euler", dt=1.0
            )[1]
        end[0, 0].item()
        return end

    return run


CPU_PEERS = {
    "MKL loop": mkl_loop,
    "hand-threaded Numba": numba_generators,
    "parallel Numba loop": numba_loop,
    "NumPy loop": numpy_loop,
}
DEVICE_PEERS = {
    "torch.compile loop": compiled_torch_loop,
    "diffrax": diffrax_euler,
    "torchsde defaults": torchsde_defaults,
}
