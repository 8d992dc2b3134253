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


def _environment(tree: Path) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": f"{tree}{os.pathsep}{ROOT / 'benchmarks'}"}


def output_of(code: str, tree: Path) -> bytes:
    """From a process of its own, which imports that tree's sde_sim."""
    return subprocess.check_output([sys.executable, "-c", code], env=_environment(tree), cwd=tree)


@contextmanager
def unpacked(revision: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder, "earlier")
        subprocess.run(["git", "archive", "-o", f"{tree}.tar", revision, "sde_sim"], cwd=ROOT, check=True)
        shutil.unpack_archive(f"{tree}.tar", tree)
        yield tree


@contextmanager
def side_by_side(revision: str, module: str) -> Iterator[Callable[[str], list[str]]]:
    """`module.serve` answers each line with a line. The call puts one to the revision, and then to the checkout."""
    with unpacked(revision) as earlier, ExitStack() as stack:
        start = [sys.executable, "-W", "ignore", "-c", f"import {module}; {module}.serve()"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": earlier.parent}
        workers = []
        for tree in (earlier, ROOT):
            compileall.compile_dir(tree / "sde_sim", quiet=1)  # as an installed package is
            workers.append(stack.enter_context(subprocess.Popen(start, env=_environment(tree), **pipes)))
        yield lambda job: [_answer(worker, job) for worker in workers]
