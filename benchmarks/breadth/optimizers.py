"""The interfaces for optimizers, on small and on large input: `run_optimizer`, `evolve`, `predict` and `sweep`."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

import sde_sim as ss

from .peers import jitted, scan_with_noise
from .workload import QUIET, Contest, Peer, Workload

ROWS = 500
BATCH = 16


def regression_data(size: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(ROWS, size))
    return inputs, inputs @ rng.normal(size=size) + rng.normal(size=ROWS)


def adamw_step(xp: ModuleType, state: tuple, gradient: np.ndarray, count: int) -> tuple:
    x, m, v = state
    m = 0.9 * m + 0.1 * gradient
    v = 0.999 * v + 0.001 * gradient * gradient
    return x * (1 - 0.001) - 0.01 / (1 - 0.9**count) * m / (xp.sqrt(v / (1 - 0.999**count)) + 1e-8), m, v


def adamw(
    problem: ss.Quadratic | ss.Objective,
    gradient: Callable,
    size: int,
    paths: int,
    steps: int,
    normals: tuple[int, ...] | None = None,
) -> Contest:
    """The peers' gradient(xp, x, draws) takes x as (paths, d).

    The draws are Gaussians of the shape `normals`, or without it the rows of each path's minibatch.
    """

    def ours(threads: int) -> ss.Run:
        optimizer = ss.AdamW(lr=0.01, weight_decay=0.1, batch_size=BATCH)
        settings = {"x0": np.ones(size), "steps": steps, "burn_in": 0, "paths": paths}
        return ss.run_optimizer(problem, optimizer, threads=threads, **settings, **QUIET)

    def in_numpy():
        rng, state = np.random.default_rng(1), (np.ones((paths, size)), 0.0, 0.0)
        for count in range(1, steps + 1):
            draws = rng.standard_normal(normals) if normals else rng.integers(0, ROWS, (paths, BATCH))
            state = adamw_step(np, state, gradient(np, state[0], draws), count)
        return state[0]

    def in_jax(key):
        def step(state, k, draws):
            return adamw_step(jnp, state, gradient(jnp, state[0], draws), k + 1), None

        state = jnp.ones((paths, size)), jnp.zeros((paths, size)), jnp.zeros((paths, size))
        if normals:
            (x, _, _), _ = scan_with_noise(step, state, key, steps, normals)
        else:
            rows = jax.random.randint(key, (steps, paths, BATCH), 0, ROWS, jnp.int32)
            (x, _, _), _ = jax.lax.scan(lambda state, inputs: step(state, *inputs), state, (jnp.arange(steps), rows))
        return x

    return Contest(ours, lambda: {"numpy": in_numpy, "jax scan": jitted(in_jax, jax.random.key(1))})


def minibatch_gradient(inputs: np.ndarray, targets: np.ndarray, link: Callable) -> Callable:
    def gradient(xp, x, rows):
        batch = xp.asarray(inputs)[rows]
        residuals = link(xp, (batch @ x[:, :, None])[..., 0]) - xp.asarray(targets)[rows]
        return (residuals[:, None] @ batch)[:, 0] / BATCH

    return gradient


def dense(size: int, paths: int, steps: int) -> Contest:
    inputs, _ = regression_data(size)
    hessian = inputs.T @ inputs / ROWS
    root = np.linalg.cholesky(hessian / BATCH)

    def gradient(xp, x, normals):
        return x @ hessian + normals @ root.T

    return adamw(ss.Quadratic.from_matrix(hessian), gradient, size, paths, steps, normals=(paths, size))


def least_squares(size: int, paths: int, steps: int) -> Contest:
    inputs, targets = regression_data(size)
    gradient = minibatch_gradient(inputs, targets, lambda xp, z: z)
    return adamw(ss.Quadratic.from_least_squares(inputs, targets), gradient, size, paths, steps)


def quartic(size: int, paths: int, steps: int) -> Contest:
    objective = ss.Objective(
        loss=lambda x: (x**4).sum() / 4,
        gradient=lambda x: x**3,
        stochastic_gradient=lambda x, rng: x**3 + rng.normal(size=x.shape),
    )

    def gradient(xp, x, normals):
        return x * x * x + normals.mean(0)

    return adamw(objective, gradient, size, paths, steps, normals=(BATCH, paths, size))


def logistic(size: int, paths: int, steps: int) -> Contest:
    inputs, targets = regression_data(size)
    labels = (targets > 0) * 1.0

    def stochastic_gradient(x, rng):
        i = rng.integers(0, ROWS)
        return inputs[i] * (1 / (1 + np.exp(-inputs[i] @ x)) - labels[i])

    objective = ss.Objective(
        loss=lambda x: np.mean(np.logaddexp(0, inputs @ x) - labels * (inputs @ x)),
        gradient=lambda x: inputs.T @ (1 / (1 + np.exp(-inputs @ x)) - labels) / ROWS,
        stochastic_gradient=stochastic_gradient,
    )
    gradient = minibatch_gradient(inputs, labels, lambda xp, z: 1 / (1 + xp.exp(-z)))
    return adamw(objective, gradient, size, paths, steps)


def loss_curve(size: int, steps: int, rotated: bool = False) -> Contest:
    """SGD's expected loss at every step. The peers run the recursion for each mode's second moment."""
    hessian = 1 / np.arange(1, size + 1)
    if rotated:
        basis = np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0]
        hessian = (basis * hessian) @ basis.T

    def ours():
        problem = ss.Quadratic.from_matrix(hessian) if rotated else ss.Quadratic.from_diagonal(hessian)
        return ss.evolve(problem, ss.SGD(lr=0.1, batch_size=BATCH), x0=1, steps=steps, progress=False)

    def recursion(xp, hessian):
        """Return the curvatures, the second moments s at the start, and the a and b of s ← a s + b."""
        curvatures, x = hessian, xp.ones(size)
        if rotated:
            curvatures, vectors = xp.linalg.eigh(hessian)
            x = vectors.T @ x
        return curvatures, x * x, (1 - 0.1 * curvatures) ** 2, 0.01 * curvatures / BATCH

    def in_numpy():
        curvatures, moments, kept, added = recursion(np, hessian)
        losses = np.empty(steps)
        for k in range(steps):
            moments = kept * moments + added
            losses[k] = curvatures @ moments / 2
        return losses[-1]

    def in_jax(hessian):
        curvatures, moments, kept, added = recursion(jnp, hessian)

        def step(moments, _):
            moments = kept * moments + added
            return moments, curvatures @ moments / 2

        return jax.lax.scan(step, moments, length=steps)[1]

    def peers() -> dict[str, Peer]:
        losses = jitted(in_jax, hessian)
        return {"numpy": in_numpy, "jax scan": lambda: losses()[-1]}

    return Contest(ours, peers, answer=lambda evolution: evolution.excess_loss[-1], has_threads=False)


def stationary_law(size: int) -> Contest:
    rng = np.random.default_rng(0)
    hessian, noise = (rows.T @ rows / 4 / size for rows in rng.normal(size=(2, 4 * size, size)))

    def in_scipy():
        return np.trace(scipy.linalg.solve_discrete_lyapunov(np.eye(size) - 0.1 * hessian, 0.01 * noise / BATCH))

    return Contest(
        lambda: ss.predict(ss.Quadratic.from_matrix(hessian, noise=noise), ss.SGD(lr=0.1, batch_size=BATCH)),
        lambda: {"scipy": in_scipy},
        answer=lambda law: law.variances.sum(),
        has_threads=False,
    )


def simulated_sweep(cells: int, paths: int, steps: int, burn_in: int = 100) -> Contest:
    """SGD's real steps at many weight decays. The peers step all the cells at once."""
    curvatures, decays = np.array([0.5, 1, 2, 4]), np.linspace(0.1, 1, cells)
    kept, spread = 1 - 0.1 * (curvatures + decays[:, None, None]), 0.1 * np.sqrt(curvatures / BATCH)
    sweep = partial(ss.sweep, lr=0.1, weight_decay=decays, batch_size=BATCH, model="predict", simulate="optimizer")

    def ours():
        return sweep(ss.Quadratic.from_diagonal(curvatures), ss.SGD, paths=paths, steps=steps, burn_in=burn_in, **QUIET)

    def in_numpy():
        rng, x, total = np.random.default_rng(0), np.zeros((cells, paths, 4)), 0.0
        for k in range(steps + burn_in):
            x = kept * x + spread * rng.standard_normal(x.shape)
            if k >= burn_in:
                total += (x * x).sum()
        return total / steps / paths / cells

    def in_jax(key):
        def step(x, k, normals):
            x = kept.swapaxes(1, 2) * x + spread[:, None] * normals
            return x, (x * x).sum()

        shape = (cells, 4, paths)
        _, totals = scan_with_noise(step, jnp.zeros(shape), key, steps + burn_in, shape)
        return totals[burn_in:].mean() / paths / cells

    return Contest(
        ours,
        lambda: {"numpy": in_numpy, "jax scan": jitted(in_jax, jax.random.key(0))},
        answer=lambda table: float(table.trace_simulated.mean()),
        has_threads=False,
    )


WORKLOADS = [
    Workload("i_opt_dense_1x1000", "AdamW, matrix, 1 path", dense, 10, 1, 1000),
    Workload("i_opt_dense_large", "AdamW, matrix, 200 paths", dense, 200, 200, 300),
    Workload("i_opt_lsq_1x1000", "AdamW, regression, 1 path", least_squares, 10, 1, 1000),
    Workload("i_opt_lsq_large", "AdamW, regression, 200 paths", least_squares, 50, 200, 300),
    Workload("i_opt_quartic_1x1000", "AdamW, quartic, 1 path", quartic, 10, 1, 1000),
    Workload("i_opt_quartic_large", "AdamW, quartic, 200 paths", quartic, 50, 200, 300),
    Workload("i_opt_logistic_1x1000", "AdamW, logistic, 1 path", logistic, 10, 1, 1000),
    Workload("i_opt_logistic_large", "AdamW, logistic, 200 paths", logistic, 50, 200, 300),
    Workload("i_evolve_small", "loss curve, d = 2", loss_curve, 2, 1000),
    Workload("i_evolve_large", "loss curve, d = 10,000", loss_curve, 10_000, 10_000),
    Workload("i_evolve_dense200", "loss curve, matrix, d = 200", loss_curve, 200, 1000, rotated=True),
    Workload("i_predict_10", "stationary law, d = 10", stationary_law, 10),
    Workload("i_predict_300", "stationary law, d = 300", stationary_law, 300),
    Workload("i_sweep_sim_4", "sweep, 4 cells", simulated_sweep, 4, 100, 1000),
    Workload("i_sweep_sim_100", "sweep, 100 cells", simulated_sweep, 100, 100, 1000),
]
