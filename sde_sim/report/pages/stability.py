"""The page of `stability`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from sde_sim.report.plots.twins import twins
from sde_sim.studies.stability.twin_runs import QUANTITIES, TwinRuns

from .page import Page, Panel


def final_values(runs: TwinRuns) -> dict[str, float]:
    """Each curve's last mean, and its standard error."""
    ends = {name: [float(part[-1]) for part in runs.band(name)] for name in QUANTITIES}
    errors = {f"{name}_standard_error": spread / np.sqrt(len(runs.distance)) for name, (_, spread) in ends.items()}
    return {name: mean for name, (mean, _) in ends.items()} | errors


def stability_page(task: str, results: Mapping[str, TwinRuns]) -> Page:
    first = next(iter(results.values()))
    finals = {label: final_values(runs) for label, runs in results.items()}
    best, *others = sorted(finals, key=lambda label: finals[label]["distance"])
    wins = [f"{label} in {(results[best].distance[:, -1] < results[label].distance[:, -1]).sum()}" for label in others]

    def draw(quantity: str, ax: Any) -> None:
        for label, runs in results.items():
            twins(runs, quantity=quantity, label=label, ax=ax)

    shown = ("distance", "gap", "train_loss", "test_loss")
    return Page(
        answer=f"{best}'s twins end closest: closer than {' and '.join(wins)} of {len(first.distance)} trials.",
        lines=[f"Task: {task}, two data sets that differ in one example, {first.steps[-1]:,} steps, seed {first.seed}"],
        header=["", *(name.replace("_", " ") for name in shown)],
        rows=[
            [label, *(f"{ends[name]:.3g} +/- {ends[f'{name}_standard_error']:.2g}" for name in shown)]
            for label, ends in finals.items()
        ],
        notes=[
            "Values are means over trials, with standard errors. The gap is |train - test| loss.",
            *(f"{label}: {runs.estimates}" for label, runs in results.items()),
            "The paper's bounds assume batch size 1 and a smooth loss, so they do not cover this experiment.",
        ],
        panels=[Panel(partial(draw, quantity)) for quantity in shown],
        caption="Means over trials, in bands of one standard deviation.",
    )
