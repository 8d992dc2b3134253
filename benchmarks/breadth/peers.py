"""The Euler-Maruyama method, as a competent user of each tool would write it. Each peer returns the end states."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import lineax
import numba
import numpy as np
import torch
import torchsde
from numpy.typing import ArrayLike

from .workload import Peer

jax.config.update("jax_enable_x64", True)
njit = numba.njit(error_model="numpy")

Functions = tuple[Callable, Callable]  # a drift and a diffusion
BLOCK = 2**16  # draws, which fit in the cache


@dataclass(frozen=True)
class Chain:
    """The start and the size of a simulation."""

    x0: ArrayLike
    dt: float
    steps: int
    paths: int
    noises: int | None = None  # the columns of a matrix of noise; by default each coordinate has its own
    recorded: bool = False  # whether every step is kept
    dtype: str = "float64"

    @property
    def start(self) -> np.ndarray:
        return np.atleast_1d(np.asarray(self.x0, self.dtype))

    @property
    def size(self) -> int:
        return len(self.start)

    @property
    def draws(self) -> int:
        """The number of Brownian motions that drive one path."""
        return self.noises or self.size


def numpy_loop(chain: Chain, drift: Callable, diffusion: Callable, increments: np.ndarray | None = None) -> Peer:
    """The functions take x as (d, paths). With matrix noise, diffusion(t, x, dw) is the product with the increments."""
    dt, matrix_noise, shape, dtype = chain.dt, chain.noises, (chain.draws, chain.paths), np.dtype(chain.dtype).type
    start, recorded = chain.start[:, None], chain.recorded

    def run() -> np.ndarray:
        rng, root = np.random.default_rng(2), math.sqrt(dt)
        x = np.repeat(start, chain.paths, 1)
        kept = np.empty((chain.steps, *x.shape), dtype) if recorded else None
        for k in range(chain.steps):
            dw = rng.standard_normal(shape, dtype) * root if increments is None else increments[k].T
            x = x + drift(k * dt, x) * dt + (diffusion(k * dt, x, dw) if matrix_noise else diffusion(k * dt, x) * dw)
            if recorded:
                kept[k] = x
        return x.T

    return run


def numba_loop(chain: Chain, change: Callable) -> Peer:
    """change(t, x, dw, dt, out) writes what one step adds to one point."""
    x0, size, draws, change = np.asarray(chain.start, float), chain.size, chain.draws, njit(change)
    dt, steps, paths, recorded = chain.dt, chain.steps, chain.paths, chain.recorded

    @njit
    def loop(rng):
        final, dw, dx, root = np.empty((paths, size)), np.empty(draws), np.empty(size), math.sqrt(dt)
        kept = np.empty((paths, steps + 1 if recorded else 0, size))
        for path in range(paths):
            x = x0.copy()
            for k in range(steps):
                for j in range(draws):
                    dw[j] = root * rng.standard_normal()
                change(k * dt, x, dw, dt, dx)
                for i in range(size):
                    x[i] += dx[i]
                if recorded:
                    for i in range(size):
                        kept[path, k, i] = x[i]
            for i in range(size):
                final[path, i] = x[i]
        return final, kept

    loop.compile((numba.typeof(np.random.default_rng(3)),))
    return lambda: loop(np.random.default_rng(3))[0]


def jitted(function: Callable, *arguments: Any) -> Callable[[], Any]:
    """Compile now, and return a call that waits for the results and has them as NumPy arrays."""
    arguments = jax.device_put(arguments)
    compiled = jax.jit(function).lower(*arguments).compile()
    return lambda: jax.tree.map(np.asarray, compiled(*arguments))


def diffrax_euler(chain: Chain, drift: Callable, diffusion: Callable) -> Peer:
    """The functions take one point. Its solve is mapped over the paths, on diffrax's fastest Brownian motion."""
    dt, steps = chain.dt, chain.steps
    times = np.arange(1, steps + 1) * dt - 1e-9  # Rounding must not put the last one after the end.
    saveat = diffrax.SaveAt(ts=times) if chain.recorded else diffrax.SaveAt(t1=True)

    def noise(t, y, _):
        if chain.noises:
            return diffusion(t, y)
        return lineax.DiagonalLinearOperator(diffusion(t, y) * jnp.ones(chain.size, chain.dtype))

    def solve(key):
        path = diffrax.UnsafeBrownianPath(jax.ShapeDtypeStruct((chain.draws,), chain.dtype), key)
        terms = diffrax.MultiTerm(diffrax.ODETerm(lambda t, y, _: drift(t, y)), diffrax.ControlTerm(noise, path))
        options = {"saveat": saveat, "adjoint": diffrax.ForwardMode(), "max_steps": steps + 2}
        return diffrax.diffeqsolve(terms, diffrax.Euler(), 0.0, dt * steps, dt, jnp.asarray(chain.start), **options).ys

    run = jitted(jax.vmap(solve), jax.random.split(jax.random.key(1), chain.paths))
    return lambda: run()[:, -1]


def scan_with_noise(
    step: Callable, state: Any, key: jax.Array, steps: int, shape: tuple[int, ...], dtype: str = "float64"
) -> tuple[Any, Any]:
    """Scan step(state, k, normals), which returns the next state and what to keep.

    The noise is drawn for a block of steps at a time, which on a CPU is about as fast as any plain way on every shape.
    A draw at each step can take over twice as long, if it is small or XLA fuses it with a stack of coordinates. The rbg
    generator is up to three times slower than the default.
    """
    longest = max(BLOCK // math.prod(shape), 2)
    length = max(length for length in range(1, longest + 1) if steps % length == 0)

    def block(state, inputs):
        indices, key = inputs
        normals = jax.random.normal(key, (length, *shape), dtype)
        return jax.lax.scan(lambda state, inputs: step(state, *inputs), state, (indices, normals))

    indices = jnp.arange(steps).reshape(-1, length)
    state, kept = jax.lax.scan(block, state, (indices, jax.random.split(key, len(indices))))
    return state, jax.tree.map(lambda values: values.reshape(steps, *values.shape[2:]), kept)


def jax_scan(chain: Chain, drift: Callable, diffusion: Callable) -> Peer:
    """The functions are as for `numpy_loop`. In XLA too it is faster to have the paths along the last axis."""
    dt = chain.dt

    def step(x, k, normals):
        t, dw = k * dt, normals * math.sqrt(dt)
        x = x + drift(t, x) * dt + (diffusion(t, x, dw) if chain.noises else diffusion(t, x) * dw)
        return x, (x if chain.recorded else None)

    def solve(key):
        x = jnp.repeat(chain.start[:, None], chain.paths, 1)
        return scan_with_noise(step, x, key, chain.steps, (chain.draws, chain.paths), chain.dtype)

    run = jitted(solve, jax.random.key(4))
    return lambda: run()[0].T


def torchsde_euler(chain: Chain, drift: Callable, diffusion: Callable) -> Peer:
    """The functions take x as (paths, d), in float64."""
    sde = SimpleNamespace(f=drift, g=diffusion, noise_type="diagonal", sde_type="ito")
    start = torch.tensor(chain.start, dtype=torch.float64).repeat(chain.paths, 1)
    times = torch.tensor([0, chain.dt * chain.steps], dtype=torch.float64)
    return lambda: torchsde.sdeint(sde, start, times, dt=chain.dt, method="euler")[-1].numpy()
