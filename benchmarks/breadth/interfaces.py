"""The options of `simulate`, `order_study` and `escape`, on small and on large input."""

import math
from functools import partial
from operator import attrgetter

import jax
import jax.numpy as jnp
import numpy as np
import torch

import sde_sim as ss

from .peers import Chain, diffrax_euler, jax_scan, jitted, njit, numba_loop, numpy_loop, scan_with_noise, torchsde_euler
from .workload import QUIET, Contest, Peer, Workload, simulation

WELL = ss.Diffusion(lambda t, x: x - x**3, 0.5)
WELL_FOR_ARRAYS = (lambda t, x: x - x * x * x, lambda t, x: 0.5)  # NumPy is slow at x**3.
LOOPS = ("numpy", "numba", "jax scan")


def well_change(t, x, dw, dt, out):
    out[0] = (x[0] - x[0] ** 3) * dt + 0.5 * dw[0]


def double_well(
    paths: int, steps: int, recorded: bool = False, rivals: tuple[str, ...] = (*LOOPS, "diffrax")
) -> Contest:
    chain = Chain(1, 0.01, steps, paths, recorded=recorded)
    builders = {
        "numpy": partial(numpy_loop, chain, *WELL_FOR_ARRAYS),
        "numba": partial(numba_loop, chain, well_change),
        "jax scan": partial(jax_scan, chain, *WELL_FOR_ARRAYS),
        "diffrax": partial(diffrax_euler, chain, *WELL_FOR_ARRAYS),
    }
    ours = simulation(WELL, x0=1, dt=0.01, steps=steps, paths=paths, record_every=1 if recorded else None)
    return Contest(ours, lambda: {name: builders[name]() for name in rivals})


def time_average(paths: int, steps: int) -> Contest:
    """The mean of x² over the paths and the steps."""

    def ours(threads: int) -> ss.Run:
        observe = {"q": lambda x: x[0] ** 2}
        return ss.simulate(WELL, x0=1, dt=0.01, steps=steps, paths=paths, observe=observe, threads=threads, **QUIET)

    def in_numpy():
        rng, x, total = np.random.default_rng(0), np.ones(paths), np.zeros(paths)
        for _ in range(steps):
            x += (x - x * x * x) * 0.01 + 0.05 * rng.standard_normal(paths)
            total += x * x
        return total.mean() / steps

    @njit
    def in_numba(rng):
        total = 0.0
        for _ in range(paths):
            x = 1.0
            for _ in range(steps):
                x += (x - x**3) * 0.01 + 0.05 * rng.standard_normal()
                total += x * x
        return total / steps / paths

    def in_jax(key):
        def step(state, k, normals):
            x, total = state
            x += (x - x * x * x) * 0.01 + 0.05 * normals
            return (x, total + x * x), None

        (_, total), _ = scan_with_noise(step, (jnp.ones(paths), jnp.zeros(paths)), key, steps, (paths,))
        return total.mean() / steps

    def peers() -> dict[str, Peer]:
        return {
            "numpy": in_numpy,
            "numba": lambda: in_numba(np.random.default_rng(0)),
            "jax scan": jitted(in_jax, jax.random.key(0)),
        }

    return Contest(ours, peers, answer=lambda run: float(np.ravel(run.observed["q"].mean)[0]))


def given_increments(paths: int, steps: int) -> Contest:
    increments = np.random.default_rng(0).normal(0, 0.1, (steps, paths, 1))

    @njit
    def in_numba(increments):
        x = np.ones((paths, 1))
        for k in range(steps):
            for path in range(paths):
                x[path, 0] += (x[path, 0] - x[path, 0] ** 3) * 0.01 + 0.5 * increments[k, path, 0]
        return x

    def in_jax(increments):
        def step(x, dw):
            return x + (x - x * x * x) * 0.01 + 0.5 * dw, None

        return jax.lax.scan(step, jnp.ones((paths, 1)), increments)[0]

    def peers() -> dict[str, Peer]:
        return {
            "numpy": numpy_loop(Chain(1, 0.01, steps, paths), *WELL_FOR_ARRAYS, increments),
            "numba": lambda: in_numba(increments),
            "jax scan": jitted(in_jax, increments),
        }

    return Contest(simulation(WELL, x0=1, dt=0.01, increments=increments), peers)


def ornstein_uhlenbeck(size: int, paths: int, steps: int, dtype: str = "float64") -> Contest:
    rates, chain = np.linspace(0.5, 2, size), Chain(np.zeros(size), 0.01, steps, paths, dtype=dtype)
    column = rates.astype(dtype)[:, None]
    for_arrays = (lambda t, x: -column * x, lambda t, x: 1.0)

    def change(t, x, dw, dt, out):
        for i in range(size):
            out[i] = -rates[i] * x[i] * dt + dw[i]

    def peers() -> dict[str, Peer]:
        in_python = {"numpy": numpy_loop(chain, *for_arrays)} if steps <= 1e5 else {}  # More would take minutes.
        return in_python | {"numba": numba_loop(chain, change), "jax scan": jax_scan(chain, *for_arrays)}

    process = ss.OrnsteinUhlenbeck(rates, np.ones(size))
    return Contest(simulation(process, dt=0.01, steps=steps, burn_in=0, paths=paths, dtype=dtype), peers)


def torch_backend(paths: int, steps: int, dtype: str = "float64") -> Contest:
    chain = Chain(1, 2**-7, steps, paths, dtype=dtype)

    def in_torch():
        x = torch.ones(paths, 1, dtype=getattr(torch, dtype))
        for _ in range(steps):
            x = x + (x - x**3) * 2**-7 + 0.5 * 2**-3.5 * torch.randn_like(x)
        return x.double().numpy()

    def peers() -> dict[str, Peer]:
        return {
            "torch loop": in_torch,
            "torchsde": torchsde_euler(chain, lambda t, x: x - x**3, lambda t, x: torch.full_like(x, 0.5)),
            "jax scan": jax_scan(chain, *WELL_FOR_ARRAYS),
        }

    return Contest(simulation(WELL, x0=1, dt=2**-7, steps=steps, paths=paths, backend="torchsde", dtype=dtype), peers)


def strong_order(paths: int) -> Contest:
    """Milstein's method on geometric Brownian motion, at four step sizes."""
    process, step_sizes = ss.Diffusion(lambda t, x: 1.01 * x, lambda t, x: 0.87 * x), [2**-6, 2**-7, 2**-8, 2**-9]

    def exact(t, w):
        return 0.5 * np.exp(0.63155 * t + 0.87 * w)

    def change(x, dw, dt):
        return x * (1.01 * dt + 0.87 * dw + 0.87**2 / 2 * (dw * dw - dt))

    def in_numpy():
        finest = np.random.default_rng(0).standard_normal((512, paths)) * 2**-4.5
        truth, errors = exact(1, finest.sum(0)), []
        for dt in step_sizes:
            x = np.full(paths, 0.5)
            for dw in finest.reshape(round(1 / dt), -1, paths).sum(1):
                x += change(x, dw, dt)
            errors.append(np.mean((x - truth) ** 2) ** 0.5)
        return np.polyfit(np.log(step_sizes), np.log(errors), 1)[0]

    def in_jax(key):
        finest = jax.random.normal(key, (512, paths)) * 2**-4.5
        truth = 0.5 * jnp.exp(0.63155 + 0.87 * finest.sum(0))

        def error(dt):
            increments = finest.reshape(round(1 / dt), -1, paths).sum(1)
            x, _ = jax.lax.scan(lambda x, dw: (x + change(x, dw, dt), None), jnp.full(paths, 0.5), increments)
            return jnp.mean((x - truth) ** 2) ** 0.5

        return jnp.polyfit(np.log(step_sizes), jnp.log(jnp.array([error(dt) for dt in step_sizes])), 1)[0]

    return Contest(
        partial(
            ss.order_study,
            process,
            x0=0.5,
            until=1,
            dt=step_sizes,
            method="milstein",
            exact=exact,
            paths=paths,
            **QUIET,
        ),
        lambda: {"numpy": in_numpy, "jax scan": jitted(in_jax, jax.random.key(0))},
        answer=attrgetter("strong_order"),
    )


def escape_time(paths: int) -> Contest:
    """There is no scan here, because each path takes its own number of steps."""

    @njit
    def in_numba(rng):
        total = 0.0
        for _ in range(paths):
            x = -1.0
            while True:
                y = x + (x - x**3) * 0.01 + 0.05 * rng.standard_normal()
                total += 0.01
                # Between two steps, a Brownian bridge crosses zero with probability exp(−2xy / σ²dt).
                if y >= 0 or (x * y < 0.02 and rng.random() < math.exp(-800 * x * y)):
                    break
                x = y
        return total / paths

    return Contest(
        partial(ss.escape, WELL, x0=-1, upper=0, dt=0.01, paths=paths, **QUIET),
        lambda: {"numba": lambda: in_numba(np.random.default_rng(0))},
        answer=attrgetter("mean"),
    )


WORKLOADS = [
    Workload("i_sim_1x1000", "double well, 1 path", double_well, 1, 1000),
    Workload("i_sim_100x1000", "double well, 100 paths", double_well, 100, 1000),
    Workload("i_sim_large", "double well, 20,000 paths", double_well, 20_000, 1000),
    Workload("i_sim_short_wide", "1e6 paths of 10 steps", double_well, 10**6, 10, rivals=LOOPS),
    Workload("i_sim_1x1e7", "1 path of 1e7 steps", double_well, 1, 10**7, rivals=("numba", "jax scan")),
    Workload("i_rec1_1x1000", "recording, 1 path", double_well, 1, 1000, recorded=True),
    Workload("i_rec1_100x1000", "recording, 100 paths", double_well, 100, 1000, recorded=True),
    Workload("i_rec1_large", "recording, 10,000 paths", double_well, 10_000, 1000, recorded=True, rivals=LOOPS),
    Workload("i_observe_100x1000", "time average, 100 paths", time_average, 100, 1000),
    Workload("i_observe_large", "time average, 20,000 paths", time_average, 20_000, 1000),
    Workload("i_increments_1x1000", "given noise, 1 path", given_increments, 1, 1000),
    Workload("i_increments_100x1000", "given noise, 100 paths", given_increments, 100, 1000),
    Workload("i_increments_large", "given noise, 10,000 paths", given_increments, 10_000, 1000),
    Workload("i_ou_f32_100x1000", "linear, float32, d = 1", ornstein_uhlenbeck, 1, 100, 1000, "float32"),
    Workload("i_ou_f32_large", "linear, float32, d = 100", ornstein_uhlenbeck, 100, 300, 1000, "float32"),
    Workload("i_ou_1x1e7", "linear, 1e7 steps", ornstein_uhlenbeck, 1, 1, 10**7),
    Workload("i_torch_100x1000", "torch, 100 paths", torch_backend, 100, 1000),
    Workload("i_torch_large", "torch, 20,000 paths", torch_backend, 20_000, 500),
    Workload("i_torch_float32", "torch, float32", torch_backend, 10_000, 200, "float32"),
    Workload("i_order_100", "strong order, 100 paths", strong_order, 100),
    Workload("i_order_20000", "strong order, 20,000 paths", strong_order, 20_000),
    Workload("i_escape_100", "escape time, 100 paths", escape_time, 100),
    Workload("i_escape_20000", "escape time, 20,000 paths", escape_time, 20_000),
]
