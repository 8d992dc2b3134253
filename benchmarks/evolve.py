"""evolve under a schedule against a NumPy loop over the steps, and how its time and memory grow."""

import statistics
import tracemalloc

import numpy as np
from timing import hardware, report_targets, seconds

import sde_sim as ss

SIZE = STEPS = 10_000
BATCH_SIZE = 64


def rates(steps: int) -> np.ndarray:
    return (1 + np.cos(np.pi * np.arange(steps) / steps)) / 2


def ours(size: int, steps: int, momentum: float = 0.0) -> np.ndarray:
    problem = ss.Quadratic.from_diagonal(1 / np.arange(1, size + 1))
    optimizer = ss.SGD(momentum=momentum, batch_size=BATCH_SIZE)
    return ss.evolve(problem, optimizer, x0=1, steps=steps, schedule={"lr": rates(steps)}, progress=False).excess_loss


def numpy_loop(size: int, steps: int) -> np.ndarray:
    """The mean, the variance and the loss, with no array allocated in a step."""
    h = 1 / np.arange(1, size + 1)
    noise = h / BATCH_SIZE
    mean, variance, factor = np.ones(size), np.zeros(size), np.empty(size)
    losses = [h.sum() / 2]
    for lr in rates(steps):
        np.multiply(h, -lr, out=factor)
        factor += 1
        mean *= factor
        factor *= factor
        variance *= factor
        variance += np.multiply(noise, lr * lr, out=factor)
        losses.append((h @ np.multiply(mean, mean, out=factor) + h @ variance) / 2)
    return np.array(losses)


def numpy_loop_with_momentum(size: int, steps: int, momentum: float) -> np.ndarray:
    h = 1 / np.arange(1, size + 1)
    noise = h / BATCH_SIZE
    x, m, xx, xm, mm = np.ones(size), *np.zeros((4, size))
    losses = [h.sum() / 2]
    for lr in rates(steps):
        m = momentum * m + h * x
        x = x - lr * m
        with_x = momentum * xm + h * xx
        mm = momentum**2 * mm + h * (with_x + momentum * xm) + noise
        xm = with_x - lr * mm
        xx = xx - lr * (with_x + xm)
        losses.append(h @ (x * x + xx) / 2)
    return np.array(losses)


def peak_megabytes(size: int, steps: int) -> float:
    tracemalloc.start()
    ours(size, steps)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main() -> None:
    print(hardware("cpu", "numpy", "numba"))
    calls = {
        "evolve": lambda: ours(SIZE, STEPS),
        "NumPy": lambda: numpy_loop(SIZE, STEPS),
        "evolve, momentum": lambda: ours(SIZE, STEPS, 0.9),
        "NumPy, momentum": lambda: numpy_loop_with_momentum(SIZE, STEPS, 0.9),
        "evolve, 10 x d": lambda: ours(10 * SIZE, STEPS),
        "evolve, 10 x steps": lambda: ours(SIZE, 10 * STEPS),
    }
    results = {name: call() for name, call in calls.items()}
    for suffix in ("", ", momentum"):
        np.testing.assert_allclose(results["evolve" + suffix], results["NumPy" + suffix], rtol=1e-9)
    laps = [{name: seconds(call) for name, call in calls.items()} for _ in range(7)]
    times = {name: statistics.median(lap[name] for lap in laps) for name in calls}
    for name, taken in times.items():
        print(f"{name:<20} {1e3 * taken:7.1f} ms")
    for size, steps in ((SIZE, STEPS), (10 * SIZE, STEPS), (SIZE, 10 * STEPS)):
        print(f"d = {size:,}, {steps:,} steps: at most {peak_megabytes(size, steps):.1f} MB")
    report_targets(
        [
            ("NumPy loop / evolve", times["NumPy"] / times["evolve"], 5),
            ("the same with momentum", times["NumPy, momentum"] / times["evolve, momentum"], 5),
            ("10 x time / time at 10 x d", 10 * times["evolve"] / times["evolve, 10 x d"], 0.8),
            ("10 x time / time at 10 x steps", 10 * times["evolve"] / times["evolve, 10 x steps"], 0.8),
        ]
    )


if __name__ == "__main__":
    main()
