"""Timing contenders against each other in one run."""

import os
import platform
import statistics
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

# Two relaxation times of the slowest mode. torchsde's cost for a step is still growing below this.
FEWEST_STEPS = 1000
Contender = Callable[[int], Any]  # takes so many steps, and waits for them to finish


def seconds(call: Callable[[], Any]) -> float:
    time.sleep(0.15)  # the last contender's threads spin for a while
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def steps_lasting(contender: Contender, duration: float) -> int:
    """Compile, then lengthen the run until it takes that long."""
    contender(4)
    steps = FEWEST_STEPS
    while (taken := seconds(lambda: contender(steps))) < duration:  # noqa: B023
        steps = int(steps * min(1.25 * duration / taken, 30))
    return steps


def race(contenders: dict[str, Contender], duration: float, rounds: int) -> dict[str, tuple[float, int]]:
    """Each one's median seconds for a step, from interleaved runs, and the steps in its runs."""
    lengths = {name: steps_lasting(contender, duration) for name, contender in contenders.items()}
    times = [
        {name: seconds(lambda: contenders[name](steps)) / steps for name, steps in lengths.items()}  # noqa: B023
        for _ in range(rounds)
    ]
    return {name: (statistics.median(lap[name] for lap in times), steps) for name, steps in lengths.items()}


def report_targets(targets: list[tuple[str, float, float]]) -> None:
    """Each target is a ratio's name, its measured value and the least that it should be."""
    print()
    for name, ratio, least in targets:
        print(f"{name:<58} {ratio:8.2f}   target {least:.3g}: {'met' if ratio >= least else 'MISSED'}")


def hardware(device: str, *libraries: str) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    models = [line for line in cpuinfo.read_text().splitlines() if "model name" in line] if cpuinfo.exists() else []
    machine = f"{models[0].partition(': ')[2] if models else platform.processor()}, {os.cpu_count()} cores"
    if device != "cpu":
        import torch

        machine = f"{torch.cuda.get_device_name(device)}; {machine}"
    return "; ".join([machine, ", ".join(f"{name} {metadata.version(name)}" for name in libraries)])
