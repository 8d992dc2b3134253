"""Users' own SDEs and losses, written as people write them, against diffrax and loops that are vectorised by hand.

All are in float64. Our times include tracing, the checks against Python, the pilot run and the streamed moments.
"""

import sys
from collections.abc import Callable

import numpy as np
from timing import Contender, hardware, race, report_targets

import sde_sim as ss

DT = 0.001
PATHS = 4096
NOISE = np.array([[0.3, 0.1], [0.2, 0.5]])
COUPLING = np.random.default_rng(0).normal(size=(8, 8)) / 8 - np.eye(8)


def oscillator(t, x, library=np):
    return library.array([x[1], x[0] - x[0] ** 3 - 0.5 * x[1] + 0.3 * library.cos(t)])


def ours(process: ss.Diffusion, method: str) -> Contender:
    def run(steps: int) -> np.ndarray:
        result = ss.simulate(process, x0=1, dt=DT, steps=steps, paths=PATHS, method=method, progress=False, rng=0)
        assert result.backend == "numba"
        return result.final

    return run


def numpy_loop(step: Callable, size: int, noises: int) -> Contender:
    """`step(t, x, dw)` has the paths along the last axis, which is the faster layout."""

    def run(steps: int) -> np.ndarray:
        rng = np.random.default_rng(0)
        x = np.ones((size, PATHS))
        for index in range(steps):
            x = step(index * DT, x, DT**0.5 * rng.standard_normal((noises, PATHS)))
        return x.T

    return run


def oscillator_step(t: float, x: np.ndarray, dw: np.ndarray) -> np.ndarray:
    position, velocity = x
    force = position - position * position * position - 0.5 * velocity + 0.3 * np.cos(t)
    return x + DT * np.array([velocity, force]) + NOISE @ dw


def with_diffrax(drift: Callable, diffusion: Callable, size: int, noises: int, solver: str) -> Contender:
    """One path's solve, mapped over the paths, on the fastest Brownian motion that diffrax has."""
    import diffrax
    import jax

    jax.config.update("jax_enable_x64", True)

    def solve(key, end):
        path = diffrax.UnsafeBrownianPath((noises,), key)
        noise = diffrax.ControlTerm(lambda t, y, _: diffusion(t, y), path)
        terms = diffrax.MultiTerm(diffrax.ODETerm(lambda t, y, _: drift(t, y)), noise)
        options = {"adjoint": diffrax.ForwardMode(), "max_steps": None}
        return diffrax.diffeqsolve(terms, getattr(diffrax, solver)(), 0, end, DT, jax.numpy.ones(size), **options).ys[0]

    keys = jax.random.split(jax.random.key(0), PATHS)
    solve_all = jax.jit(jax.vmap(solve, in_axes=(0, None)))
    return lambda steps: np.asarray(solve_all(keys, steps * DT))


def adamw_on(objective: ss.Objective, backend: str) -> Contender:
    def run(steps: int) -> np.ndarray:
        optimizer = ss.AdamW(lr=0.01, batch_size=1)
        result = ss.run_optimizer(objective, optimizer, x0=np.ones(2), steps=steps, paths=PATHS, progress=False, rng=0)
        assert result.backend == backend
        return result.final

    return run


def rosenbrock(x, rng):
    valley = x[1] - x[0] ** 2
    return np.array([2 * (x[0] - 1) - 4 * x[0] * valley, 2 * valley]) + rng.normal(size=2)


def rosenbrock_by_rows(x, rng):
    position = np.array(x[:, 0], float)  # This keeps it from being traced, so that Python is called at every step.
    valley = x[:, 1] - position**2
    return np.stack([2 * (position - 1) - 4 * position * valley, 2 * valley], axis=1) + rng.normal(size=x.shape)


def races() -> dict[str, dict[str, tuple[Contender, float | None]]]:
    """Each job's contenders, with the least that each one's time over ours should be."""
    import jax.numpy as jnp

    class Untraceable:
        __call__ = staticmethod(rosenbrock_by_rows)

    unused = {"loss": np.sum, "gradient": np.sign}
    return {
        "oscillator with time and 2 x 2 noise": {
            "sde_sim": (ours(ss.Diffusion(lambda t, x: oscillator(t, x), NOISE, dim=2), "euler"), None),
            "diffrax": (with_diffrax(lambda t, y: oscillator(t, y, jnp), lambda t, y: NOISE, 2, 2, "Euler"), 10),
            "NumPy loop": (numpy_loop(oscillator_step, 2, 2), 5),
        },
        "Milstein on geometric Brownian motion": {
            "sde_sim": (ours(ss.Diffusion(lambda t, x: 0.02 * x, lambda t, x: 0.2 * x), "milstein"), None),
            "diffrax": (with_diffrax(lambda t, y: 0.02 * y, lambda t, y: 0.2 * y[:, None], 1, 1, "ItoMilstein"), 10),
            "NumPy loop": (numpy_loop(lambda t, x, dw: x * (1 + dw * (0.2 + 0.02 * dw)), 1, 1), None),
        },
        "A @ x in d = 8": {
            "sde_sim": (ours(ss.Diffusion(lambda t, x: COUPLING @ x, 1.0, dim=8), "euler"), None),
            "diffrax": (with_diffrax(lambda t, y: COUPLING @ y, lambda t, y: identity(8), 8, 8, "Euler"), 5),
            "NumPy loop": (numpy_loop(lambda t, x, dw: x + (DT * COUPLING) @ x + dw, 8, 8), None),
        },
        "AdamW on an Objective in d = 2": {
            "sde_sim": (adamw_on(ss.Objective(stochastic_gradient=rosenbrock, **unused), "numba"), None),
            "vectorised calls": (
                adamw_on(ss.Objective(stochastic_gradient=Untraceable(), vectorised=True, **unused), "arrays"),
                10,
            ),
        },
    }


def identity(size: int):
    import jax
    import lineax

    return lineax.DiagonalLinearOperator(jax.numpy.ones(size))


def require_same_law(job: str, contenders: dict[str, Contender]) -> None:
    first, *others = (np.square(contender(500)) for contender in contenders.values())
    for other in others:
        if (np.abs(first.mean(axis=0) - other.mean(axis=0)) > 5 * first.std(axis=0) * np.sqrt(2 / PATHS)).any():
            raise SystemExit(f"{job}: the mean squares differ, {first.mean(axis=0)} and {other.mean(axis=0)}.")


def main() -> None:
    print(hardware("cpu", "numpy", "numba", "jax", "diffrax"))
    targets = []
    for job, entries in races().items():
        if sys.argv[1:] and not any(word in job for word in sys.argv[1:]):
            continue
        contenders = {name: contender for name, (contender, _) in entries.items()}
        require_same_law(job, contenders)
        times = {name: 1e9 * step / PATHS for name, (step, _) in race(contenders, 0.5, 3).items()}
        print(f"{job}, ns for one step of one path: " + ", ".join(f"{name} {time:.3g}" for name, time in times.items()))
        for name, (_, least) in entries.items():
            if least is not None:
                targets.append((f"{job}: {name} / ours", times[name] / times["sde_sim"], least))
    report_targets(targets)


if __name__ == "__main__":
    main()
