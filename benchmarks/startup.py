"""Time `sde-sim --help` against importing NumPy and Numba, and compilation on a first and a second `validate`."""

import compileall
import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import numpy as np
from timing import hardware, report_targets, seconds

import sde_sim


def python(*arguments: str, **environment: str) -> str:
    done = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, check=True)
    return (done.stdout + done.stderr).decode()


def check_compilation() -> None:
    """Time two runs of `validate`, of which the first must compile and say so, and the second must not."""
    with tempfile.TemporaryDirectory() as cache:
        for name, should_compile in (("first", True), ("second", False)):
            began = time.perf_counter()
            output = python("-m", "sde_sim", "validate", NUMBA_CACHE_DIR=cache, NUMBA_DEBUG_CACHE="1")
            elapsed = time.perf_counter() - began
            kernels = output.count("data saved")
            announced = "Compiling" in output
            print(f"{name} validate: {elapsed:.1f} s, {kernels} kernels compiled, says so: {announced}")
            if not should_compile == announced == bool(kernels):
                raise SystemExit(f"The {name} run should {'' if should_compile else 'not '}compile.")


def main() -> None:
    print(hardware("cpu", "numpy", "numba"))
    # pip compiled the peers to bytecode; an editable install of ours may have none.
    compileall.compile_dir(sde_sim.__path__[0], quiet=1)
    commands = partial(python, "-m", "sde_sim", "--help"), partial(python, "-c", "import numpy, numba")
    ours, theirs = np.median([[seconds(command) for command in commands] for _ in range(7)], axis=0)
    print(f"--help {ours:.3f} s, importing NumPy and Numba {theirs:.3f} s")
    check_compilation()
    report_targets([("importing NumPy and Numba / --help", theirs / ours, 1)])


if __name__ == "__main__":
    main()
