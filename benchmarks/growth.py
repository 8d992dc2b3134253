"""Time and peak memory as d, the paths and the steps grow, for linear SDEs and a stencil, and the cost of stiffness.

Each size runs in a process of its own, so that its peak is its own.
"""

import argparse
import resource
import sys
import time
from concurrent.futures import Executor, ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
from timing import hardware, report_targets
from workloads import DT, Workload

import sde_sim as ss

STENCIL_STEPS = 200


def host_peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def one_size(backend: str, device: str, size: int, paths: int, steps: int) -> str:
    dtype = "float64" if device == "cpu" else "float32"
    settings = {"backend": backend, "device": device, "dtype": dtype, "dt": DT, "burn_in": 0, "progress": False}
    ss.simulate(ss.OrnsteinUhlenbeck([1.0], 1.0), steps=1, **settings)
    process = ss.OrnsteinUhlenbeck(Workload("", size, paths).rates, 1.0)
    run = ss.simulate(process, paths=paths, steps=steps, keep_final=False, **settings)
    row = f"{backend:<9}{size:>12,}{paths:>7,}{steps:>9,}"
    row += f"{1e9 * run.seconds / (size * paths * steps):>10.3g}{host_peak():>10.0f}"
    return row + (f"{sys.modules['torch'].cuda.max_memory_allocated(device) / 1e6:>11.0f}" if device != "cpu" else "")


def stencil(size: int, steps: int) -> tuple[float, float]:
    """Return the CPU seconds and the peak memory of a reaction and diffusion on a ring, once it is compiled."""
    process = ss.Diffusion(lambda x: np.roll(x, 1) + np.roll(x, -1) - x - x**3, 0.3, dim=size)
    settings = {"x0": np.zeros(size), "dt": DT, "paths": 8, "threads": 1, "progress": False, "rng": 0}
    ss.simulate(process, steps=STENCIL_STEPS, **settings)
    began = time.process_time()
    ss.simulate(process, steps=steps, **settings)
    return time.process_time() - began, host_peak()


def stencil_growth(pool: Executor) -> list[tuple[str, float, float]]:
    """Time should be linear in d, and memory should not grow with the steps."""
    print(f"\n{'stencil':<9}{'d':>12}{'steps':>9}{'seconds':>10}{'host MB':>10}")
    paces, peaks = {}, {}
    for size, length in ((10**3, 1), (10**4, 1), (10**5, 1), (10**4, 100)):
        steps = length * STENCIL_STEPS
        taken, peak = pool.submit(stencil, size, steps).result()
        print(f"{'':<9}{size:>12,}{steps:>9,}{taken:>10.3f}{peak:>10.0f}", flush=True)
        paces[size, length], peaks[size, length] = taken / (size * steps), peak
    return [
        ("stencil: time for a coordinate at d = 1e3 / at 1e4", paces[10**3, 1] / paces[10**4, 1], 0.5),
        ("stencil: time for a coordinate at d = 1e4 / at 1e5", paces[10**4, 1] / paces[10**5, 1], 0.5),
        ("stencil: peak memory / that at 100 times the steps", peaks[10**4, 1] / peaks[10**4, 100], 0.9),
    ]


def whole_validation(size: int) -> str:
    began, optimizer = time.perf_counter(), ss.AdamW(weight_decay=0.1, batch_size=64)
    problem = ss.Quadratic.from_diagonal(np.geomspace(1e-6, 10, size), minimum=np.linspace(-0.1, 0.1, size))
    law, run = ss.lemma4(problem, optimizer), ss.simulate(ss.sde(problem, optimizer), progress=False, rng=0)
    verdict, estimate = ss.compare(run, law).verdict, ss.pac_bayes.kl_estimate(run)
    return (
        f"Validating d = {size:,}: {verdict}, KL {estimate.value:.4g}, {run.paths * (run.burn_in + run.steps):,} "
        f"updates a mode, {time.perf_counter() - began:.0f} s, peak {host_peak():.0f} MB"
    )


def validation_seconds(problem: ss.Quadratic) -> float:
    def once() -> float:
        began = time.perf_counter()
        for optimizer in (kind(weight_decay=0.1, batch_size=64) for kind in (ss.AdamW, ss.AdamL2)):
            run = ss.simulate(ss.sde(problem, optimizer), progress=False, rng=0)
            assert ss.compare(run, ss.lemma4(problem, optimizer)).verdict == "agree"
        return time.perf_counter() - began

    return min(once(), once())


def stiffness() -> list[tuple[str, float, float]]:
    basis = Workload("", 14, 1).basis
    cases = {
        "matrix, d = 14": lambda top: ss.Quadratic.from_matrix((basis * np.geomspace(0.15, 0.15 * top, 14)) @ basis.T),
        "spectrum, d = 1,210": lambda top: ss.Quadratic.from_spectrum(np.geomspace(1 / top, 1, 1210)),
    }
    return [
        (f"{name}: time at condition 10 / at 1e8", validation_seconds(make(10)) / validation_seconds(make(1e8)), 0.1)
        for name, make in cases.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--modes", type=int, default=10**6, help="of the whole validation")
    options = parser.parse_args()
    device = options.device
    print(hardware(device, "numpy", "numba", "torch"))
    bases = (
        {"numba": (10**5, 1000), "torchsde": (10**4, 200)}
        if device == "cpu"
        else {"triton": (10**6, 10**4), "torchsde": (10**6, 500)}
    )
    print(f"\n{'':<9}{'d':>12}{'paths':>7}{'steps':>9}{'ns':>10}{'host MB':>10}{'device MB' * (device != 'cpu'):>11}")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for backend, (size, steps) in bases.items():
            for case in ((size, 4, steps), (size, 4, 10 * steps), (size, 40, steps), (10 * size, 4, steps)):
                print(pool.submit(one_size, backend, device, *case).result(), flush=True)
        if device == "cpu":
            print(f"\n{pool.submit(whole_validation, options.modes).result()}")
            report_targets(stencil_growth(pool) + stiffness())


if __name__ == "__main__":
    main()
