"""The page of `sweep`."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from sde_sim.problems import Quadratic
from sde_sim.report.figures import legend_below, setting_label
from sde_sim.report.page import Page, Panel, plain_document, problem_record
from sde_sim.sweeps.tables import tidy

from .plot import curves, heatmap_among

_MOST_ROWS = 24
_MOST_CURVES = 6
_SETTINGS = ("optimizer", "model", "lr", "weight_decay", "batch_size", "sampling", "prior_variance", "samples")
_COLUMNS = {
    "kl": "KL",
    "gap_bound": "gap bound",
    "excess_loss": "loss",
    "kl_simulated": "measured KL",
    "verdict": "verdict",
}
_MEASURED_COLUMNS = {
    "kl_simulated": "measured KL",
    "gap_bound_simulated": "measured gap bound",
    "excess_loss_simulated": "measured loss",
}


def sweep_page(lines: Sequence[str], dataset: Any) -> Page:
    # An optimizer that no theory covers has only its measured bound.
    measured_only = "gap_bound_simulated" in dataset and bool(dataset.gap_bound.isnull().all())
    bound = "gap_bound_simulated" if measured_only else "gap_bound"
    bounds = dataset[bound].values.ravel()
    axes = list(dataset[bound].dims)

    def cell(flat: int) -> Any:
        return dataset.isel(dict(zip(axes, np.unravel_index(flat, dataset.gap_bound.shape), strict=True)))

    def place(one: Any) -> str:
        return ", ".join(setting_label(name, one[name].item()) for name in axes) or "the one cell"

    ranked = np.argsort(bounds, kind="stable")
    titles = _MEASURED_COLUMNS if measured_only else _COLUMNS
    columns = [name for name in titles if name in dataset]
    shown = [*map(cell, ranked[:_MOST_ROWS] if bounds.size > _MOST_ROWS else range(bounds.size))]
    answer = "No cell has a finite gap bound."
    lowest = bounds[ranked[0]]
    if math.isfinite(lowest):
        answer = f"The lowest gap bound is {lowest:.4g}{' (vacuous)' * bool(lowest >= 1)}, at {place(cell(ranked[0]))}."
    notes = []
    if bounds.size > _MOST_ROWS:
        notes.append(
            f"These are the {_MOST_ROWS} lowest bounds of {bounds.size:,} cells. All are in sweep.csv, which --out "
            "writes beside the report."
        )
    if "prior_variance" in axes:
        notes.append(
            'Each bound holds for a prior fixed beforehand. To choose the prior, use "best", which pays for it.'
        )
    fixed = [
        setting_label(name, dataset[name].item()) for name in _SETTINGS if name in dataset and dataset[name].ndim == 0
    ]
    if "verdict" in dataset and (verdicts := Counter(filter(None, dataset.verdict.values.ravel()))):
        answer += " Verdicts: " + ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()) + "."
    failures = Counter(filter(None, dataset.failure.values.ravel()))
    if failures:
        notes.append(f"{failures.total():,} of {bounds.size:,} cells lack some values. The commonest reasons:")
    notes += [f"{count:,} cell(s): {reason}" for reason, count in failures.most_common(3)]
    panels, caption = _panels(dataset, bound) if math.isfinite(lowest) else ([], "")
    return Page(
        answer=answer,
        lines=[
            *lines,
            *([f"Fixed: {', '.join(fixed)}"] if fixed else []),
            f"Cells: {' x '.join(f'{dataset.sizes[name]} {name}' for name in axes) or 1}, seed {dataset.attrs['seed']}",
        ],
        header=[*(name.replace("_", " ") for name in axes), *(titles[name] for name in columns)],
        rows=[
            [*(_setting(name, one[name].item()) for name in axes), *(_shown(one[name].item()) for name in columns)]
            for one in shown
        ],
        notes=[*notes, *dataset.attrs["notes"].splitlines(), "Each Hessian is held fixed as the settings change."],
        panels=panels,
        caption=caption,
    )


def _setting(name: str, value: Any) -> str:
    return setting_label(name, value).removeprefix(f"{name.replace('_', ' ')} " * (name != "problem"))


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else "-" if math.isnan(value) else f"{value:.5g}"


def _panels(dataset: Any, bound: str) -> tuple[list[Panel], str]:
    """Curves along the longest numeric axis, and maps over the two longest. Other axes are held at their middle."""
    axes = sorted(dataset.gap_bound.dims, key=lambda name: (dataset[name].dtype.kind not in "if", -dataset.sizes[name]))
    if not axes:
        return [], ""
    x, *others = axes

    def held(names: list[str]) -> tuple[Any, str]:
        part = dataset.isel({name: dataset.sizes[name] // 2 for name in names})
        return part, ", ".join(setting_label(name, part[name].item()) for name in names)

    drawn = list(others)
    while math.prod(dataset.sizes[name] for name in drawn) > _MOST_CURVES:
        drawn.pop(0)
    part, title = held([name for name in others if name not in drawn])
    variables = [name for name in ("gap_bound", "kl", "trace", "excess_loss") if name in part]
    panels = [Panel(partial(lambda y, ax: legend_below(curves(part, x=x, y=y, ax=ax)), y), title) for y in variables]
    if others and dataset[y := others[0]].dtype.kind in "if":
        plane, where = held([name for name in others[1:] if name != "optimizer"])
        maps = {"": plane}
        if "optimizer" in axes[2:]:
            maps = {setting_label("optimizer", name): plane.sel(optimizer=name) for name in plane.optimizer.values}
        for label, grid in maps.items():
            draw = partial(
                lambda grid, ax: heatmap_among(grid, plane[bound].values, x=x, y=y, value=bound, ax=ax), grid
            )
            panels.append(Panel(draw, ", ".join(filter(None, [label, where]))))
    closed = "Lines are closed forms. " * (bound == "gap_bound")
    measured = "Points are measured, with bands of two standard errors." * ("verdict" in dataset)
    return panels, (closed + measured).strip()


def sweep_document(problems: dict[str, Quadratic], settings: dict[str, Any], dataset: Any) -> str:
    subjects = {label: problem_record(problem) for label, problem in problems.items()}
    return plain_document("sweep", settings, tidy(dataset).to_dict("records"), problems=subjects)
