"""Long runs, awkward settings, damaged stores and closed pipes."""

import csv
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas
import pytest

import sde_sim as ss
from sde_sim._support import progress
from sde_sim.cli import study_file

SWEEP = ["sweep", "h.npy", "--optimizer", "adamw", "--lr", 0.01, "--simulate", "--seed", 0, "--out", "out", "--json"]


@pytest.fixture(autouse=True)
def hessian(tmp_path):
    np.save(tmp_path / "h.npy", [[4.0, 1], [1, 1]])


@pytest.mark.parametrize(("tolerance", "words"), [(1e-5, "raise tolerance"), (1e-11, "years"), (1e-200, "at least")])
def test_a_tolerance_out_of_reach_is_refused(cli, tolerance, words):
    outcome = cli("validate", "--tolerance", tolerance)
    assert outcome.status == 2 and words in outcome.err


def test_the_limit_counts_a_minibatchs_cost():
    table = np.random.default_rng(0).normal(size=(200, 11))
    problem = ss.Quadratic.from_least_squares(table[:, 1:], table[:, 0])
    with pytest.raises(ss.InputError, match="lower batch_size"):
        ss.run_optimizer(problem, ss.SGD(lr=1e-3, batch_size=4096))
    with pytest.raises(ss.InputError, match="Give burn_in"):
        ss.run_optimizer(problem, ss.SGD(lr=1e-4, batch_size=4096), steps=1)


@pytest.mark.parametrize("terminal", ["", "1"])
def test_the_time_left_is_shown_however_little_is_done(monkeypatch, capsys, terminal):
    monkeypatch.setenv("FORCE_COLOR", terminal) if terminal else monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setattr(progress.time, "monotonic", lambda: now)
    now = 0.0
    with progress.Progress(None) as display:
        now = 3.0
        display.update(3 / 36_003)
    assert "about 10 hours left" in capsys.readouterr().err


def test_a_sweep_counts_the_progress_inside_its_cells(monkeypatch):
    seen, update = [], progress.Progress.update

    def recording(self, done):
        seen.extend([done] * (self._label == "Sweeping"))
        update(self, done)

    monkeypatch.setattr(progress.Progress, "update", recording)
    ss.sweep(ss.Quadratic.from_diagonal([1.0]), ss.AdamW(batch_size=1), simulate=True, steps=10**6, burn_in=0)
    assert any(0 < done < 1 for done in seen)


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


def test_a_carriage_return_stays_inside_its_cell(tmp_path):
    ss.export.to_csv(pandas.DataFrame({"label": ["a\r=1+1"], "kl": [2.0]}), tmp_path / "t.csv")
    with open(tmp_path / "t.csv", newline="") as stream:
        assert list(csv.reader(stream)) == [["label", "kl"], ["a\r=1+1", "2.0"]]


def test_greek_and_symbols_reach_latex_as_commands():
    table = ss.export.to_latex(pandas.DataFrame({"β₂ ε μ": ["λ Σ Α ≤ x²\r−"]}))
    assert table.isascii() and "\r" not in table
    assert (
        r"$\beta$\textsubscript{2} $\varepsilon$ $\mu$" in table and r"$\lambda$ $\Sigma$ $\mathrm{A}$ $\le$" in table
    )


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
