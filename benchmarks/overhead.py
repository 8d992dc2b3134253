"""The time outside the kernel, and the peak memory, of a whole validation, here and at a git revision.

A validation is the law, the SDE, the run, the verdict and the KL. Only public names are used, so that any revision
can be measured. The kernel's time is proportional to the number of steps, so the rest of `simulate` is found by timing
a short run and a long one, and extrapolating to no steps. Each validation has a process of its own, so that its peak
memory is its own.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np
from growth import host_peak
from revisions import ROOT, output_of, unpacked
from timing import hardware, report_targets

import sde_sim as ss

ADAMW = ss.AdamW(weight_decay=0.1, batch_size=64)
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
WARM_UP_MODES = 600_000  # enough for every revision to compile and import all that a larger problem needs
STAGES = ("law", "set-up", "verdict", "KL")
# For each figure, its name and the least that then / now may be.
TARGETS = {"outside": ("time outside the kernel", 0.5), "peak": ("peak memory", 0.9)}
Result = TypeVar("Result")


def timed_validation(size: int, backend: str, steps: int | None, threads: int | None, clock: str) -> dict:
    """Return the seconds of each stage and of the kernel, and the validation's answers."""

    def timed(job: Callable[[], Result]) -> tuple[Result, float]:
        began = CLOCKS[clock]()
        result = job()
        return result, CLOCKS[clock]() - began

    def simulate(steps: int | None) -> ss.Run:
        options = {"backend": backend, "device": "cpu", "threads": threads, "keep_final": False, "progress": False}
        return ss.simulate(ss.sde(problem, ADAMW), steps=steps, rng=0, **options)

    problem = ss.Quadratic.from_diagonal(np.geomspace(1e-6, 10, size), minimum=np.linspace(-0.1, 0.1, size))
    law, law_seconds = timed(lambda: ss.lemma4(problem, ADAMW))
    short_burn_in, short_seconds = timed(lambda: simulate(1).burn_in)
    run, run_seconds = timed(lambda: simulate(steps))
    comparison, verdict_seconds = timed(lambda: ss.compare(run, law))
    estimate, kl_seconds = timed(lambda: ss.pac_bayes.kl_estimate(run))

    short_steps = short_burn_in + 1
    long_steps = run.burn_in + run.steps
    kernel = long_steps * (run_seconds - short_seconds) / (long_steps - short_steps)
    stages = dict(zip(STAGES, (law_seconds, run_seconds - kernel, verdict_seconds, kl_seconds), strict=True))
    answers = {"answer": comparison.verdict, "sampling error": comparison.sampling_error, "value": estimate.value}
    return stages | answers | {"outside": sum(stages.values()), "kernel": kernel, "peak": host_peak()}


def print_figures(size: int, backend: str, steps: int | None, threads: int | None, clock: str) -> None:
    timed_validation(WARM_UP_MODES, backend, None, threads, clock)
    print(json.dumps(timed_validation(size, backend, steps, threads, clock)))


def measure(tree: Path, label: str, backend: str, options: argparse.Namespace) -> dict:
    """Run one validation with this tree's sde_sim, and print its row of the table."""
    arguments = int(options.dim), backend, options.steps, options.threads, options.clock
    figures = json.loads(output_of(f"import overhead; overhead.print_figures{arguments!r}", tree))
    seconds = "".join(f"{figures[name]:>9.2f}" for name in (*STAGES, "outside", "kernel"))
    answers = f"{figures['answer']:<13}{figures['sampling error']:<16.10f}{figures['value']:.12g}"
    print(f"{backend:<9}{label:<10}{seconds}{figures['peak']:>9.0f}  {answers}", flush=True)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    parser.add_argument("backends", nargs="*", default=["numba"], help="numba or torchsde")
    parser.add_argument("--dim", type=float, default=1e7)
    parser.add_argument("--steps", type=int, help="fewer than a decisive run's shorten the kernel and nothing else")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="CPU time is steadier on a busy machine")
    options = parser.parse_args()
    print(hardware("cpu", "numpy", "numba", "torch"))
    columns = "".join(f"{name:>9}" for name in (*STAGES, "outside", "kernel", "peak MB"))
    print(f"\n{'seconds':<19}{columns}  {'verdict':<13}{'sampling error':<16}KL")
    targets = []
    with unpacked(options.revision) as earlier:
        for backend in options.backends:
            laps = [
                (measure(earlier, options.revision, backend, options), measure(ROOT, "here", backend, options))
                for _ in range(options.rounds)
            ]
            for figure, (name, least) in TARGETS.items():
                ratio = statistics.median(then[figure] / now[figure] for then, now in laps)
                targets.append((f"{backend}: {name}, then / now", ratio, least))
    report_targets(targets)


if __name__ == "__main__":
    main()
