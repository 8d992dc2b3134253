"""What the commands do with settings out of reach, strange TOML, damaged stores and closed pipes."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import sde_sim as ss
from sde_sim.cli import study_file

SWEEP = ["sweep", "h.npy", "--optimizer", "adamw", "--lr", 0.01, "--simulate", "--seed", 0, "--out", "out", "--json"]


@pytest.fixture(autouse=True)
def hessian(tmp_path):
    np.save(tmp_path / "h.npy", [[4.0, 1], [1, 1]])


@pytest.mark.parametrize(("tolerance", "words"), [(1e-5, "raise tolerance"), (1e-11, "years"), (1e-200, "at least")])
def test_a_tolerance_out_of_reach_is_refused(cli, tolerance, words):
    outcome = cli("validate", "--tolerance", tolerance)
    assert outcome.status == 2 and words in outcome.err


def test_too_large_a_grid_is_refused_before_any_axis_is_built(cli, monkeypatch):
    monkeypatch.setattr(study_file, "_numbers", lambda *_: pytest.fail("an axis was built"))
    assert "38,000,000 cells" in cli("sweep", "--lr", "log:1:2:19000000").err
    with pytest.raises(ss.InputError, match="cells"):
        ss.sweep(ss.example_quadratic(), ss.AdamW, batch_size=range(1, 10**12))


def test_an_unwritable_folder_is_noticed_before_the_run(cli, monkeypatch):
    monkeypatch.setattr("sde_sim.validation.study.study", lambda *_, **__: pytest.fail("the run began"))
    Path("out/validate.html").mkdir(parents=True)
    assert "has a folder where validate.html" in cli("validate", "--out", "out").err

    def denied(**_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(tempfile, "TemporaryFile", denied)  # a folder's mode does not stop root
    assert "Permission denied" in cli("validate", "--out", "other").err


@pytest.mark.parametrize(
    ("words", "status"), [("validate h.npy --seed 0", 0), ("validate h.npy --steps 1 --json", 3), ("--help", 0)]
)
def test_a_closed_pipe_leaves_the_status_as_it_was(tmp_path, words, status):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        done = subprocess.run([sys.executable, "-m", "sde_sim", *words.split()], stdout=pipe, stderr=pipe, cwd=tmp_path)
    assert done.returncode == status


@pytest.mark.parametrize(("word", "measured"), [('"true"', "optimizer"), ('"False"', False), ("1", "optimizer")])
def test_a_switch_in_quotes_means_what_it_says(cli, word, measured):
    Path("s.toml").write_text(f'file = "h.npy"\nreal = {word}\nlr = 0.01\noptimizer = "sgd"\njson = "true"')
    assert cli("sweep", "s.toml").json["settings"]["simulate"] == measured


@pytest.mark.parametrize(
    ("toml", "words"),
    [
        ('diagonal = "maybe"', "true or false"),
        (f"lr = {'[' * 5000}{']' * 5000}", "too deeply"),
        (f"betas = {'[' * 200}{']' * 200}", "too deeply"),
        (f"lr{'.a' * 3000} = 1", "too deeply"),
    ],
    ids=["switch", "lists", "pairs", "tables"],
)
def test_strange_toml_is_bad_input(cli, toml, words):
    Path("s.toml").write_text(toml)
    outcome = cli("sweep", "s.toml")
    assert outcome.status == 2 and words in outcome.err


def test_a_stored_cell_that_was_edited_is_computed_again(cli):
    expected = cli(*SWEEP).json["results"]
    (cell,) = Path("out/store/cells").iterdir()
    whole = json.loads(cell.read_text())
    for edited in ({}, [], 3, whole | {"verdict": ""}, whole | {"kl_curve": {}}, whole | {"trace_simulated": "1"}):
        cell.write_text(json.dumps(edited))
        assert cli(*SWEEP).json["results"] == expected
    manifest = Path("out/store/manifest.json")
    record = json.loads(manifest.read_text())
    for edited in ({key: value for key, value in record.items() if key != "seed"}, record | {"problems": []}):
        manifest.write_text(json.dumps(edited))
        outcome = cli(*SWEEP)
        assert outcome.status == 2 and "manifest" in outcome.err
