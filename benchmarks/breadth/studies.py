"""Studies that are made of many simulations: a range of a parameter, and a gradient."""

from collections.abc import Callable
from functools import partial

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import sde_sim as ss

from .peers import jitted, scan_with_noise
from .workload import QUIET, Contest, Peer, Workload

DT = 0.01
STEPS = 100
PATHS = 1000  # for each value of the parameter


def diffrax_end(drift: Callable, parameters: jax.Array, path: diffrax.AbstractPath, adjoint: diffrax.AbstractAdjoint):
    """Return the end of one path of dx = drift(t, x, parameters) dt + 0.5 dW from x = 1."""
    terms = diffrax.MultiTerm(diffrax.ODETerm(drift), diffrax.ControlTerm(lambda t, y, _: 0.5, path))
    options = {"args": parameters, "adjoint": adjoint, "max_steps": STEPS + 2}
    return diffrax.diffeqsolve(terms, diffrax.Euler(), 0.0, STEPS * DT, DT, jnp.array(1.0), **options).ys[0]


def by_a_loop(values: np.ndarray, threads: int) -> float:
    means = []
    for seed, value in enumerate(values):
        process = ss.Diffusion(lambda x: value * x - x**3, 0.5)  # noqa: B023 (it is used before the value changes)
        run = ss.simulate(process, x0=1, dt=DT, steps=STEPS, paths=PATHS, threads=threads, progress=False, rng=seed)
        means.append(run.final.mean())
    return np.mean(means)


def as_a_coordinate(values: np.ndarray, threads: int) -> float:
    x0 = np.stack([np.ones(len(values) * PATHS), np.repeat(values, PATHS)], 1)
    process = ss.Diffusion(lambda x: np.array([x[1] * x[0] - x[0] ** 3, 0]), [[0.5], [0]], dim=2)
    return ss.simulate(process, x0=x0, dt=DT, steps=STEPS, threads=threads, **QUIET).final[:, 0].mean()


def parameter_range(ours: Callable[..., float], count: int) -> Contest:
    """The mean end of dx = (a x − x³) dt + 0.5 dW over `count` values of a."""
    values = np.linspace(0.5, 2, count)

    def in_diffrax(keys, values):
        def end(key, a):
            path = diffrax.UnsafeBrownianPath((), key)
            return diffrax_end(lambda t, y, a: a * y - y**3, a, path, diffrax.ForwardMode())

        return jax.vmap(jax.vmap(end, (0, None)))(keys, values).mean()

    # The loops take ten values at a time, so that their arrays stay in the cache.
    def in_numpy():
        rng, means = np.random.default_rng(0), []
        for block in values.reshape(-1, 10, 1):
            x = np.ones((10, PATHS))
            for _ in range(STEPS):
                x += x * (block - x * x) * DT + 0.05 * rng.standard_normal(x.shape)
            means.append(x.mean())
        return np.mean(means)

    def in_jax(key, values):
        def mean_end(key, block):
            def step(x, k, normals):
                return x + x * (block - x * x) * DT + 0.05 * normals, None

            return scan_with_noise(step, jnp.ones((10, PATHS)), key, STEPS, (10, PATHS))[0].mean()

        blocks = values.reshape(-1, 10, 1)
        return jax.lax.map(lambda inputs: mean_end(*inputs), (jax.random.split(key, len(blocks)), blocks)).mean()

    def peers() -> dict[str, Peer]:
        return {
            "diffrax": jitted(in_diffrax, jax.random.split(jax.random.key(0), (count, PATHS)), values),
            "numpy": in_numpy,
            "jax scan": jitted(in_jax, jax.random.key(0), values),
        }

    return Contest(partial(ours, values), peers, answer=float)


def gradient(count: int, paths: int) -> Contest:
    """The norm of the gradient of E[x²] at the end, in `count` Fourier coefficients of a forcing.

    We take forward differences on one seed. JAX differentiates forward for one coefficient, and in reverse for more.
    """
    frequencies, coefficients, reverse = np.arange(count), np.full(count, 0.1), count > 1

    def ours(threads: int) -> float:
        def mean_square(p):
            process = ss.Diffusion(lambda t, x: x - x**3 + p @ np.cos(frequencies * t), 0.5)
            run = ss.simulate(process, x0=1, dt=DT, steps=STEPS, paths=paths, threads=threads, **QUIET)
            return (run.final**2).mean()

        base = mean_square(coefficients)
        return np.linalg.norm([(mean_square(coefficients + 1e-6 * unit) - base) / 1e-6 for unit in np.eye(count)])

    def drift(t, y, p):
        return y - y**3 + p @ jnp.cos(frequencies * t)

    def in_diffrax(p, keys):
        def end(key):
            if reverse:  # diffrax refuses its fastest Brownian motion in reverse mode.
                path = diffrax.VirtualBrownianTree(0, 1, 0.005, (), key)
                return diffrax_end(drift, p, path, diffrax.RecursiveCheckpointAdjoint(STEPS + 2))
            return diffrax_end(drift, p, diffrax.UnsafeBrownianPath((), key), diffrax.ForwardMode())

        return (jax.vmap(end)(keys) ** 2).mean()

    def in_jax(p, key):
        def step(x, k, normals):
            return x + drift(k * DT, x, p) * DT + 0.05 * normals, None

        return (scan_with_noise(step, jnp.ones(paths), key, STEPS, (paths,))[0] ** 2).mean()

    def differentiated(mean_square: Callable, keys: jax.Array) -> Peer:
        slopes = jitted((jax.grad if reverse else jax.jacfwd)(mean_square), coefficients, keys)
        return lambda: float(np.linalg.norm(slopes()))

    def peers() -> dict[str, Peer]:
        return {
            "diffrax": differentiated(in_diffrax, jax.random.split(jax.random.key(0), paths)),
            "jax scan": differentiated(in_jax, jax.random.key(0)),
        }

    return Contest(ours, peers, answer=float)


WORKLOADS = [
    Workload("s_study_loop_50", "50 parameters in a loop", parameter_range, by_a_loop, 50),
    Workload("s_study_as_state", "1,000 parameters in one run", parameter_range, as_a_coordinate, 1000),
    Workload("s_gradient_1", "gradient, 1 parameter", gradient, 1, paths=20_000),
    Workload("s_gradient_20", "gradient, 20 parameters", gradient, 20, paths=2000),
]
