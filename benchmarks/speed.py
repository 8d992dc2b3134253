"""Nanoseconds for an update: `simulate`, moments included, against peers that only step."""

import argparse
import math
import os

import numpy as np
from floors import noise_alone, product_alone
from peers import CPU_PEERS, DEVICE_PEERS
from timing import Contender, hardware, race, report_targets
from workloads import DT, WORKLOADS, Workload

import sde_sim as ss

CPU_CASES = ["diagonal:float64", "diagonal:float32", "small:float64", "dense-64:float64", "dense-512:float64"]
# Our back end, whom it is timed against, and how many times faster it should be.
TARGETS = {
    "diagonal:float64": [("numba", "fastest peer", 2.5)],
    "diagonal:float32": [("numba", "fastest peer", 3.5)],
    "small:float64": [("numba", "fastest peer", 2.5)],
    "dense-64:float64": [("numba", "fastest peer", 1), ("numba", "product alone", 1 / 1.5)],
    "dense-512:float64": [("numba", "fastest peer", 1), ("numba", "product alone", 1 / 1.5)],
    "large:float32": [("triton", "diffrax", 5), ("triton", "fastest peer", 1), ("torchsde", "torchsde defaults", 3)],
}
CHECKED_STEPS = 25


def ours(workload: Workload, backend: str, dtype: str, device: str, keep_final: bool) -> Contender:
    def run(steps: int) -> np.ndarray | None:
        process = ss.OrnsteinUhlenbeck(workload.drift, 1.0)
        settings = {"dt": DT, "paths": workload.paths, "burn_in": 0, "keep_final": keep_final, "progress": False}
        return ss.simulate(process, steps=steps, backend=backend, device=device, dtype=dtype, rng=0, **settings).final

    return run


def check(who: str, contender: Contender, workload: Workload) -> None:
    final = contender(CHECKED_STEPS)
    workload.check_variance(who, final.cpu() if hasattr(final, "cpu") else final, CHECKED_STEPS)


def working_peers(workload: Workload, dtype: str, device: str) -> dict[str, Contender]:
    peers = {}
    for who, make in ((CPU_PEERS if device == "cpu" else {}) | DEVICE_PEERS).items():
        try:
            contender = make(workload, dtype, device)
            check(who, contender, workload)
        except Exception as error:  # not installed, no compiler, or not built for this device
            print(f"  {who:<20} left out: {error!r:.100}")
        else:
            peers[who] = contender
    return peers


def measure(case: str, options: argparse.Namespace) -> dict[str, float]:
    name, dtype = case.split(":")
    workload = WORKLOADS[name]
    device = options.device
    print(f"\n{name}, {dtype}: d = {workload.size:,}, {workload.paths:,} paths")
    contenders = {}
    for backend in ["numba", "torchsde"] if device == "cpu" else ["torchsde"] + ["triton"] * (not workload.dense):
        check(backend, ours(workload, backend, dtype, device, True), workload)
        contenders[f"sde_sim {backend}"] = ours(workload, backend, dtype, device, False)
    peers = working_peers(workload, dtype, device)
    contenders |= peers
    if device == "cpu":
        contenders["noise alone"] = noise_alone(workload)
        contenders |= {"product alone": product_alone(workload, dtype)} if workload.dense else {}
    times = {}
    for who, (step, steps) in race(contenders, options.seconds, options.rounds).items():
        times[who] = 1e9 * step / (workload.size * workload.paths)
        print(f"  {who:<20} {times[who]:10.4g} ns   ({steps:,} steps)")
    return times | {"fastest peer": min((times[who] for who in peers), default=math.nan)}


def draw(case: str, times: dict[str, float], path: str) -> None:
    """Draw one case's contenders, fastest first."""
    from matplotlib.figure import Figure

    names = sorted((who for who in times if who != "fastest peer" and not who.endswith("alone")), key=times.get)
    workload = WORKLOADS[case.partition(":")[0]]
    figure = Figure(figsize=(6.4, 2.9), layout="constrained")
    ax = figure.add_subplot(xlabel="nanoseconds for one step of one coordinate (less is faster)", xscale="log")
    colours = ["#0072B2" if who.startswith("sde_sim") else "0.5" for who in names]
    ax.scatter([times[who] for who in names], names, s=60, color=colours, zorder=2)
    for who in names:
        ax.annotate(f"{times[who]:.3g}", (times[who], who), xytext=(7, 0), textcoords="offset points", va="center")
    ax.grid(axis="y", color="0.93")
    ax.set(xlim=(times[names[0]] / 1.5, 2 * times[names[-1]]), ylim=(len(names) - 0.5, -0.5))
    ax.set_title(f"{case.replace(':', ', ')}, d = {workload.size:,}, {workload.paths} paths", fontsize="medium")
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="such as diagonal:float32; by default all for the device")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=0.3, help="the least length of a timed run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--figure", help="a file in which to draw the first case, such as docs/speed.png")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    print(hardware(options.device, "numpy", "numba", "mkl_random", "torch", "torchsde", "jax", "diffrax"))
    cases = options.cases or (CPU_CASES if options.device == "cpu" else ["large:float32"])
    for case in cases:
        times = measure(case, options)
        if options.figure and case == cases[0]:
            draw(case, times, options.figure)
        report_targets(
            [
                (f"{case}: {rival} / sde_sim {backend}", times.get(rival, math.nan) / own, least)
                for backend, rival, least in TARGETS.get(case, [])
                if (own := times.get(f"sde_sim {backend}"))
            ]
        )


if __name__ == "__main__":
    main()
