"""The validation scripts in their quick mode, and the Python blocks of the manual."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
SCRIPTS = sorted(path for path in (ROOT / "validation").glob("*.py") if "__main__" in path.read_text("utf-8"))
BLOCKS = {
    page.name: blocks
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_validation_script(script, tmp_path):
    done = subprocess.run([sys.executable, script, "--quick", "--out", tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / f"{script.stem}.png").stat().st_size > 0


@pytest.mark.parametrize("page", BLOCKS)
def test_the_manuals_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(BLOCKS[page]), page, "exec"), {})


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_example(script, tmp_path):
    options = []
    if script.stem == "cifar10_stability":
        records = np.random.default_rng(0).integers(256, size=(6, 3073), dtype=np.uint8)
        records[:, 0] %= 10
        for name in ("data_batch_1.bin", "test_batch.bin"):
            records.tofile(tmp_path / name)
        options = [".", "--epochs", "1", "--trials", "1", "--beta2", "0.9"]
    done = subprocess.run([sys.executable, script, *options], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0 and done.stdout, done.stderr
