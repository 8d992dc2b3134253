"""A double well, dx = (x − x³) dt + 0.5 dW, against diffrax: its steps, its escape times, and our memory."""

import time
import tracemalloc
from collections.abc import Callable
from functools import partial

import numpy as np
from timing import Contender, hardware, race, report_targets

import sde_sim as ss

DT = 0.01
SPREAD = 0.5
PATHS = 4096
WELL = ss.Diffusion(lambda x: x - x**3, SPREAD)
QUIET = {"x0": -1, "dt": DT, "progress": False, "rng": 0}


def our_steps(steps: int, **options: int) -> np.ndarray:
    return ss.simulate(WELL, steps=steps, paths=PATHS, **QUIET, **options).final


def our_escapes() -> np.ndarray:
    return ss.escape(WELL, upper=0, paths=PATHS, **QUIET).times


def with_diffrax() -> tuple[Contender, Callable[[], np.ndarray]]:
    import diffrax
    import jax
    import lineax

    jax.config.update("jax_enable_x64", True)

    def solve(key, size, end, event=None):
        start = -jax.numpy.ones(size)
        path = diffrax.UnsafeBrownianPath((size,), key)
        noise = diffrax.ControlTerm(lambda t, y, _: lineax.DiagonalLinearOperator(jax.numpy.full(size, SPREAD)), path)
        terms = diffrax.MultiTerm(diffrax.ODETerm(lambda t, y, _: y - y**3), noise)
        options = {"adjoint": diffrax.ForwardMode(), "max_steps": None, "event": event}
        return diffrax.diffeqsolve(terms, diffrax.Euler(), 0, end, DT, start, **options)

    stepped = jax.jit(lambda end: solve(jax.random.key(0), PATHS, end).ys[0])
    crossed = diffrax.Event(lambda t, y, args, **_: y[0] >= 0)
    keys = jax.random.split(jax.random.key(0), PATHS)
    escaped = jax.jit(jax.vmap(lambda key: solve(key, 1, 1e6, crossed).ts[0])).lower(keys).compile()
    return lambda steps: np.asarray(stepped(steps * DT)), lambda: np.asarray(escaped(keys))


def peak_megabytes(work: Callable[[], object]) -> float:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return peak


def main() -> None:
    print(hardware("cpu", "numba", "jax", "diffrax"))
    their_steps, their_escapes = with_diffrax()
    steppers = {"sde_sim": our_steps, "diffrax": their_steps}
    ours, theirs = (np.square(stepper(500)) for stepper in steppers.values())
    if abs(ours.mean() - theirs.mean()) > 5 * ours.std() * np.sqrt(2 / PATHS):
        raise SystemExit(f"The two disagree: mean squares {ours.mean():.3f} and {theirs.mean():.3f}.")
    steps = {who: 1e9 * step / PATHS for who, (step, _) in race(steppers, 0.5, 3).items()}
    our_escapes()  # compiles
    waits = {}
    for who, contender in {"sde_sim": our_escapes, "diffrax": their_escapes}.items():
        began = time.perf_counter()
        times = contender()
        waits[who] = time.perf_counter() - began
        found = f"mean {times.mean():.2f} +/- {times.std() / PATHS**0.5:.2f}"
        print(f"{who}: {steps[who]:.3g} ns a step; {PATHS:,} escapes in {waits[who]:.3g} s, {found}")
    our_steps(1000, max_lag=500)  # imports
    short, long = (peak_megabytes(partial(our_steps, steps, max_lag=5000)) for steps in (10**4, 10**5))
    print(f"With an autocorrelation, {short:.1f} MB for 1e4 steps and {long:.1f} MB for 1e5")
    report_targets(
        [
            ("steps: diffrax / sde_sim", steps["diffrax"] / steps["sde_sim"], 5),
            ("escapes: diffrax / sde_sim", waits["diffrax"] / waits["sde_sim"], 10),
            ("memory: 1e4 steps / 1e5 steps", short / long, 0.95),
        ]
    )


if __name__ == "__main__":
    main()
