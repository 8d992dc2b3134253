"""Twin runs.

The page of `stability`.
"""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from sde_sim.optimizers.base import optimizer_title
from sde_sim.report.figures import DASHES, DATA, axes_or_new, legend, optimizer_style, plain, remember
from sde_sim.report.page import Page, Panel

from .experiment import QUANTITIES, TwinRuns

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NAMES = {"distance": "distance in x", "v_distance": "distance in v", "gap": "|train − test| loss"}


def twins(runs: TwinRuns, *, quantity: str = "distance", label: str | None = None, ax: "Axes | None" = None) -> "Axes":
    """A curve of the twin runs, or a layer's distance: its mean, in a band of one standard deviation over trials.

    >>> from sde_sim import SGD, stability
    >>> twins(stability.twin_runs(stability.cosine_task(), SGD(batch_size=1), steps=50, rng=0)).get_xlabel()
    'step'
    """
    mean, spread = runs.band(quantity)
    style = optimizer_style(runs.optimizer.name)
    ax = axes_or_new(ax)
    label = optimizer_title(runs.optimizer) if label is None else label
    earlier = sum(DATA in vars(line) and line.get_color() == style["color"] for line in ax.lines)
    dashes = DASHES[earlier % len(DASHES)]
    every = max(mean.size // 6, 1)
    style["fillstyle"] = ("full", "none", "left", "top")[earlier % 4]
    (line,) = ax.plot(runs.steps, mean, linestyle=dashes, markevery=every, markersize=6, label=plain(label), **style)
    lower = mean - spread if mean.min() < 0 else (mean - spread).clip(0)
    ax.fill_between(runs.steps, lower, mean + spread, color=style["color"], alpha=0.1, linewidth=0)
    remember(line, label, x=runs.steps, y=mean, lower=lower, upper=mean + spread)
    name = _NAMES.get(quantity, quantity.replace("_", " ")) if quantity in QUANTITIES else f"distance in {quantity}"
    ax.set(xlabel="step", ylabel=plain(name))
    legend(ax, handlelength=3)
    return ax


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
