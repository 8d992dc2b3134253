"""The validation scripts in their quick mode, and the examples. `make validation` runs these tests."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.validation

ROOT = Path(__file__).parent.parent
SCRIPTS = sorted(path for path in (ROOT / "validation").glob("*.py") if "__main__" in path.read_text("utf-8"))


@pytest.fixture
def run_script(monkeypatch, tmp_path):
    """Run a script in this process, as importing torch anew would take longer than most scripts do."""

    def run(script, *options):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(script.parent)
        monkeypatch.setattr(sys, "argv", [str(script), *map(str, options)])
        runpy.run_path(str(script), run_name="__main__")

    return run


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_validation_script(script, run_script, tmp_path):
    with pytest.raises(SystemExit) as stop:
        run_script(script, "--quick", "--out", tmp_path)
    assert stop.value.code == 0
    assert (tmp_path / f"{script.stem}.png").stat().st_size > 0


def tiny_gpt2(folder):
    """Save an untrained GPT-2 with a token for each of a few letters, so that nothing is downloaded."""
    import transformers

    vocabulary = {token: index for index, token in enumerate(["<|endoftext|>", *"etaoin"])}
    folder.mkdir()
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    config = transformers.GPT2Config(vocab_size=7, n_embd=16, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.mark.filterwarnings("error::sde_sim.AssumptionWarning")  # Ordinary work is quiet.
@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_example(script, run_script, tmp_path, capsys):
    options = []
    if script.stem == "cifar10_stability":
        records = np.random.default_rng(0).integers(256, size=(6, 3073), dtype=np.uint8)
        records[:, 0] %= 10
        for name in ("data_batch_1.bin", "test_batch.bin"):
            records.tofile(tmp_path / name)
        options = [".", "--epochs", "1", "--trials", "1", "--beta2", "0.9"]
    if script.stem == "forecast_hugging_face":
        options = [tiny_gpt2(tmp_path / "model"), "--steps", "200"]
    run_script(script, *options)
    assert capsys.readouterr().out
