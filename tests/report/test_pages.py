"""What the reports say, and whether it can be read."""

import csv
import shutil

import numpy as np
import pandas
import pytest

import sde_sim as ss
from sde_sim.report.page import draw_panels
from sde_sim.sweeps.page import sweep_page
from sde_sim.validation.reality_page import reality_page

PROBLEM = ss.Quadratic.from_diagonal([0.5, 4.0], minimum=1)


def test_a_sweeps_maps_share_their_colours_and_its_table_points_to_the_rest():
    axes = {"weight_decay": np.geomspace(0.01, 10, 5), "lr": [1e-4, 1e-3, 1e-2], "batch_size": 64, "samples": 1000}
    grid = ss.sweep(PROBLEM, [ss.AdamW, ss.AdamL2], **axes)
    page = sweep_page([], grid)
    limits = [draw_panels([panel]).axes[0].collections[0].get_clim() for panel in page.panels[-2:]]
    assert limits == [(grid.gap_bound.min().item(), grid.gap_bound.max().item())] * 2
    assert len(page.rows) < grid.gap_bound.size and "sweep.csv" in page.notes[0]


def test_reality_explains_each_model_and_keeps_its_legend_off_the_data():
    results = ss.reality(PROBLEM, ss.AdamW(lr=0.01, batch_size=64), steps=500, burn_in=500, paths=8, rng=0)
    page = reality_page("", PROBLEM, results)
    explained = [note.partition(":")[0] for note in page.notes]
    assert {account.model for account in results[0].accounts} <= set(explained)
    (figure := draw_panels(page.panels)).draw_without_rendering()
    ax = figure.axes[0]
    assert not ax.get_legend().get_window_extent().overlaps(ax.get_window_extent())


def test_no_number_is_cut_off_on_a_phone(cli, tmp_path):
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs Chromium on the PATH")
    api = pytest.importorskip("playwright.sync_api")
    cli("sweep", "--weight-decay", "0.01,0.1", "--prior-variance", "0.1,1", "--batch-size", "64,256", "--out", "out")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        page = browser.new_page(viewport={"width": 390, "height": 800})
        page.goto((tmp_path / "out" / "sweep.html").as_uri())
        ends = page.eval_on_selector_all("td", "cells => cells.map(cell => cell.getBoundingClientRect().right)")
    assert len(ends) > 100 and max(ends) <= 390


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
