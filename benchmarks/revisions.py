"""A git revision beside this checkout. Each has a process that stays up, so that compiling is not timed."""

import compileall
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

ROOT = Path(__file__).parent.parent


def _answer(worker: subprocess.Popen[str], job: str) -> str:
    print(job, file=worker.stdin, flush=True)
    return worker.stdout.readline()


@contextmanager
def side_by_side(revision: str, module: str) -> Iterator[Callable[[str], list[str]]]:
    """`module.serve` answers each line with a line. The call puts one to the revision, and then to the checkout."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        earlier = Path(folder, "earlier")
        subprocess.run(["git", "archive", "-o", f"{earlier}.tar", revision, "sde_sim"], cwd=ROOT, check=True)
        shutil.unpack_archive(f"{earlier}.tar", earlier)
        start = [sys.executable, "-W", "ignore", "-c", f"import {module}; {module}.serve()"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": folder}
        workers = []
        for tree in (earlier, ROOT):
            compileall.compile_dir(tree / "sde_sim", quiet=1)  # as an installed package is
            environment = os.environ | {"PYTHONPATH": f"{tree}{os.pathsep}{ROOT / 'benchmarks'}"}
            workers.append(stack.enter_context(subprocess.Popen(start, env=environment, **pipes)))
        yield lambda job: [_answer(worker, job) for worker in workers]
