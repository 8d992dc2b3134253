"""The time to a default answer, and its error bar, on this checkout and on a git revision."""

import argparse
import json
import subprocess
import sys
import time

from regression import ADAMW, QUIET, dense
from revisions import side_by_side
from timing import hardware, report_targets

import sde_sim as ss

Answer = tuple[float, list[float]]  # seconds, and the sampling error of each run


def reality() -> Answer:
    """The whole command, from the start of Python."""
    began = time.perf_counter()
    words = [sys.executable, "-m", "sde_sim", "reality", "--json", "--seed", "0"]
    results = json.loads(subprocess.run(words, check=True, capture_output=True).stdout)["results"]
    return time.perf_counter() - began, [result["sampling_error"] for result in results]


def dense_run() -> Answer:
    run = ss.run_optimizer(dense(100), ADAMW, **QUIET)
    return run.seconds, [ss.compare(run, run.estimate).sampling_error]


JOBS = {"sde-sim reality": reality, "run_optimizer, dense d = 100": dense_run}


def serve() -> None:
    reality()  # compiles
    for line in sys.stdin:
        print(json.dumps(JOBS[line.strip()]()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision")
    revision = parser.parse_args().revision
    print(hardware("cpu", "numpy", "numba"))
    with side_by_side(revision, "answers") as ask:
        ask("sde-sim reality")  # so that neither is still compiling while the other is timed
        for job in JOBS:
            (then, wide), (now, narrow) = map(json.loads, ask(job))
            print(f"\n{job}: {then:.1f} s then, {now:.1f} s now")
            targets = [(f"{job}: then / now", then / now, 3)]
            for before, after in zip(wide, narrow, strict=True):
                targets.append((f"error bar, {before:.2%} then / {after:.2%} now", before / after, 1))
            report_targets(targets)


if __name__ == "__main__":
    main()
