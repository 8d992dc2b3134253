"""Nanoseconds for an update: `simulate`, moments included, against peers that only step."""

import argparse
import os

import numpy as np
from floors import noise_alone, product_alone
from peers import PEERS, numba_generators
from timing import Contender, hardware, race, report_targets
from workloads import DT, WORKLOADS, Workload

import sde_sim as ss

CPU_CASES = ["diagonal:float64", "diagonal:float32", "small:float64", "dense-64:float64", "dense-512:float64"]
# Ours, whom it is timed against, and how many times faster it should be.
TARGETS = {
    "diagonal:float64": [("numba", "Numba loop", 5), ("numba", "fastest peer", 6), ("numba", "diffrax", 15),
                         ("numba", "torchsde defaults", 150)],
    "diagonal:float32": [("numba", "Numba loop", 10), ("numba", "fastest peer", 12)],
    "small:float64": [("numba", "fastest peer", 4)],
    "dense-64:float64": [("numba", "fastest peer", 3)],
    "dense-512:float64": [("numba", "product alone", 1 / 1.5)],
    "large:float32": [("triton", "diffrax", 3), ("triton", "torchsde defaults", 20)],
}  # fmt: skip


def ours(workload: Workload, backend: str, dtype: str, device: str, keep_final: bool) -> Contender:
    def run(steps: int) -> np.ndarray | None:
        process = ss.OrnsteinUhlenbeck(workload.drift, 1.0)
        settings = {"dt": DT, "paths": workload.paths, "burn_in": 0, "keep_final": keep_final, "progress": False}
        return ss.simulate(process, steps=steps, backend=backend, device=device, dtype=dtype, rng=0, **settings).final

    return run


def measure(case: str, options: argparse.Namespace) -> dict[str, float]:
    name, dtype = case.split(":")
    workload, device = WORKLOADS[name], options.device
    backends = ["numba", "torchsde"] if device == "cpu" else ["torchsde"] + ["triton"] * (not workload.dense)
    peers = {who: make for who, make in PEERS.items() if device == "cpu" or "loop" not in who}
    contenders = {f"sde_sim {backend}": ours(workload, backend, dtype, device, False) for backend in backends}
    contenders |= {who: make(workload, dtype, device) for who, make in peers.items()}
    if device == "cpu" and not workload.dense:
        contenders["hand-threaded Numba"] = numba_generators(workload, dtype, device)
    checked = contenders | {f"sde_sim {backend}": ours(workload, backend, dtype, device, True) for backend in backends}
    for who, contender in checked.items():
        final = contender(100)
        workload.check_variance(who, final.cpu() if hasattr(final, "cpu") else final, 100)
    if device == "cpu":
        contenders["noise alone"] = noise_alone(workload, dtype)
        contenders |= {"product alone": product_alone(workload, dtype)} if workload.dense else {}
    print(f"\n{name}, {dtype}: d = {workload.size:,}, {workload.paths:,} paths")
    times = {}
    for who, (step, steps) in race(contenders, options.seconds, options.rounds).items():
        times[who] = 1e9 * step / (workload.size * workload.paths)
        print(f"  {who:<20} {times[who]:10.4g} ns   ({steps:,} steps)", flush=True)
    return times | {"fastest peer": min(times[who] for who in peers)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="such as diagonal:float32; by default all for the device")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=0.5, help="the least length of a timed run")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    print(hardware(options.device, "numpy", "numba", "torch", "torchsde", "jax", "diffrax"))
    targets = []
    for case in options.cases or (CPU_CASES if options.device == "cpu" else ["large:float32"]):
        times = measure(case, options)
        for backend, rival, least in [
            *TARGETS.get(case, []),
            ("torchsde", "torchsde defaults", 5 if options.device == "cpu" else 3),
        ]:
            if (own := times.get(f"sde_sim {backend}")) and rival in times:
                targets.append((f"{case}: {rival} / sde_sim {backend}", times[rival] / own, least))
    report_targets(targets)


if __name__ == "__main__":
    main()
