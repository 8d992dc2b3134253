"""The time outside the kernel, and the peak memory, of a whole validation, here and at a git revision.

A validation is the law, the SDE, the run, the verdict and the KL. The kernel is an ensemble's `advance`, and its time
is shared among the threads that ran it. Each validation has a process of its own, so that its peak is its own.
"""

import argparse
import json
import statistics
import threading
import time
from importlib import import_module
from pathlib import Path

import numpy as np
from growth import host_peak
from revisions import ROOT, output_of, unpacked
from timing import hardware, report_targets

import sde_sim as ss

ENSEMBLES = {"numba": ("diagonal", "DiagonalEnsemble"), "torchsde": ("ensemble", "SdeintEnsemble")}
Figures = dict[str, float]


def timed_kernel(backend: str) -> list[tuple[int, float]]:
    """A list that gains the thread and the seconds of each call."""
    module, name = ENSEMBLES[backend]
    ensemble = getattr(import_module(f"sde_sim.simulation.backends.{backend}.{module}"), name)
    advance = ensemble.advance
    calls = []

    def timed(self: object, steps: int) -> None:
        began = time.perf_counter()
        advance(self, steps)
        calls.append((threading.get_ident(), time.perf_counter() - began))

    ensemble.advance = timed
    return calls


def validate(backend: str, size: int, steps: int | None, threads: int | None) -> None:
    calls = timed_kernel(backend)
    optimizer = ss.AdamW(weight_decay=0.1, batch_size=64)
    settings = {"backend": backend, "device": "cpu", "steps": steps, "threads": threads, "progress": False, "rng": 0}
    for modes in (600_000, size):  # the first compiles and imports
        problem = ss.Quadratic.from_diagonal(np.geomspace(1e-6, 10, modes), minimum=np.linspace(-0.1, 0.1, modes))
        calls.clear()
        began = time.perf_counter()
        law = ss.lemma4(problem, optimizer)
        run = ss.simulate(ss.sde(problem, optimizer), keep_final=False, **settings)
        check = ss.compare(run, law)
        try:
            kl = ss.pac_bayes.kl_estimate(run).value
        except ss.TooFewSamplesError:
            if modes == size:
                raise
        seconds = time.perf_counter() - began
    # The calling thread only rehearses, where others do the work.
    workers = {thread for thread, _ in calls} - {threading.get_ident()}
    kernel = sum(taken for _, taken in calls) / max(len(workers), 1)
    figures = {"outside": seconds - kernel, "kernel": kernel, "peak": host_peak(), "kl": kl}
    print(json.dumps(figures | {"verdict": check.verdict, "noise": check.sampling_error}))


def measured(tree: Path, label: str, backend: str, options: argparse.Namespace) -> Figures:
    call = f"import overhead; overhead.validate({backend!r}, {int(options.dim)}, {options.steps}, {options.threads})"
    found = json.loads(output_of(call, tree))
    print(
        f"{backend:<9}{label:<10}{found['outside']:>10.2f}{found['kernel']:>10.1f}{found['peak']:>9.0f}"
        f"  {found['verdict']:<13}{found['noise']:<16.10f}{found['kl']:.12g}",
        flush=True,
    )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    parser.add_argument("backends", nargs="*", default=["numba"], help=" or ".join(ENSEMBLES))
    parser.add_argument("--dim", type=float, default=1e7)
    parser.add_argument("--steps", type=int, help="fewer than a decisive run's shorten the kernel and nothing else")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(hardware("cpu", "numpy", "numba", "torch"))
    print(f"\n{'':<19}{'outside, s':>10}{'kernel, s':>10}{'peak MB':>9}  {'verdict':<13}{'sampling error':<16}KL")
    targets = []
    with unpacked(options.revision) as earlier:
        for backend in options.backends:
            laps = [
                (measured(earlier, options.revision, backend, options), measured(ROOT, "here", backend, options))
                for _ in range(options.rounds)
            ]
            for figure, words, least in (("outside", "time outside the kernel", 4), ("peak", "peak memory", 1)):
                ratio = statistics.median(then[figure] / now[figure] for then, now in laps)
                targets.append((f"{backend}: {words}, then / now", ratio, least))
    report_targets(targets)


if __name__ == "__main__":
    main()
