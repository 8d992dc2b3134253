"""Timing contenders against each other in one run."""

import os
import platform
import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

from llvmlite.binding import get_host_cpu_name

FEWEST_STEPS = 40
Contender = Callable[[int], Any]  # takes so many steps, and waits for them to finish


def seconds(call: Callable[[], Any]) -> float:
    time.sleep(0.15)  # the last contender's threads spin for a while
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def steps_lasting(contender: Contender, duration: float) -> tuple[int, float]:
    """Compile, then lengthen the run until it takes that long, and ten times its set-up. Returns steps and seconds."""
    contender(4)
    brief = seconds(lambda: contender(4))
    duration = max(duration, 10 * brief)
    steps = max(FEWEST_STEPS, int(4 * duration / brief))
    while (taken := seconds(lambda: contender(steps))) < duration:  # noqa: B023
        steps = int(steps * min(1.25 * duration / taken, 30))
    return steps, taken


def race(contenders: dict[str, Contender], duration: float, rounds: int) -> dict[str, tuple[float, int]]:
    """Each one's median seconds for a step, from interleaved runs, and the steps in its runs.

    One that is over twice as slow as half of the others runs only once.
    """
    first = {name: steps_lasting(contender, duration) for name, contender in contenders.items()}
    paces = {name: taken / steps for name, (steps, taken) in first.items()}
    laps = {name: [] for name, pace in paces.items() if pace <= 2 * statistics.median(paces.values())}
    for _ in range(rounds):
        for name, times in laps.items():
            steps = first[name][0]
            times.append(seconds(partial(contenders[name], steps)) / steps)
    return {name: (statistics.median(laps.get(name, [paces[name]])), steps) for name, (steps, _) in first.items()}


def report_targets(targets: list[tuple[str, float, float]]) -> None:
    """Each target is a ratio's name, its measured value and the least that it should be."""
    print()
    for name, ratio, least in targets:
        print(f"{name:<58} {ratio:8.2f}   target {least:.3g}: {'met' if ratio >= least else 'MISSED'}")


def hardware(device: str, *libraries: str) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    models = [line for line in cpuinfo.read_text().splitlines() if "model name" in line] if cpuinfo.exists() else []
    processor = models[0].partition(": ")[2] if models else platform.processor()
    machine = f"{processor} ({get_host_cpu_name()}), {os.cpu_count()} cores"
    if device != "cpu":
        import torch

        machine = f"{torch.cuda.get_device_name(device)}; {machine}"
    present = [found for name in libraries for found in islice(metadata.distributions(name=name), 1)]
    return "; ".join([machine, ", ".join(f"{found.name} {found.version}" for found in present)])
