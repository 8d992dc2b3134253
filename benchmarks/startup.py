"""`sde-sim --help` against importing NumPy and Numba, and compilation on a first and a second `validate`."""

import compileall
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
from timing import hardware, report_targets, seconds

import sde_sim


def python(*arguments: str, **environment: str) -> str:
    done = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, check=True)
    return (done.stdout + done.stderr).decode()


def main() -> None:
    print(hardware("cpu", "numpy", "numba"))
    # pip compiled the peers to bytecode; an editable install of ours may have none.
    compileall.compile_dir(sde_sim.__path__[0], quiet=1)
    commands = ("-m", "sde_sim", "--help"), ("-c", "import numpy, numba")
    ours, theirs = np.median([[seconds(lambda: python(*words)) for words in commands] for _ in range(7)], axis=0)  # noqa: B023
    print(f"--help {ours:.3f} s, importing NumPy and Numba {theirs:.3f} s")
    with tempfile.TemporaryDirectory() as cache:
        for name, compiles in (("first", True), ("second", False)):
            began, output = (
                time.perf_counter(),
                python("-m", "sde_sim", "validate", NUMBA_CACHE_DIR=cache, NUMBA_DEBUG_CACHE="1"),
            )
            compiled, said = output.count("data saved"), "Compiling" in output
            print(f"{name} validate: {time.perf_counter() - began:.1f} s, {compiled} kernels compiled, says so: {said}")
            if not compiles == said == bool(compiled):
                raise SystemExit(f"The {name} run should {'' if compiles else 'not '}compile.")
    report_targets([("importing NumPy and Numba / --help", theirs / ours, 1)])


if __name__ == "__main__":
    main()
