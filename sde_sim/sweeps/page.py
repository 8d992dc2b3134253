"""The report and the JSON document of `sde-sim sweep`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from sde_sim.problems import Quadratic
from sde_sim.report.figures import legend_below, setting_label
from sde_sim.report.page import Page, Panel, plain_document, problem_record

from .grid import TRANSIENT
from .plot import curves, heatmap_among, steps_to_target
from .tables import tidy

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from xarray import Dataset

_MOST_ROWS = 24
_MOST_CURVES = 6
_SETTINGS = (
    "optimizer",
    "model",
    "lr",
    "weight_decay",
    "batch_size",
    "sampling",
    "prior_variance",
    "samples",
    *TRANSIENT,
)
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


def sweep_page(lines: Sequence[str], dataset: Dataset) -> Page:
    """Return the report. `lines` describe the problems."""
    if "steps_to_target" in dataset:
        return _target_page(lines, dataset)
    # An optimizer that no theory covers has only its measured bound.
    measured_only = "gap_bound_simulated" in dataset and bool(dataset.gap_bound.isnull().all())
    bound = "gap_bound_simulated" if measured_only else "gap_bound"
    bounds = dataset[bound].values.ravel()
    axes = [str(name) for name in dataset[bound].dims]
    ranked = np.argsort(bounds, kind="stable")
    lowest = bounds[ranked[0]]

    def cell_at(flat_index: int) -> Dataset:
        return dataset.isel(dict(zip(axes, np.unravel_index(flat_index, dataset[bound].shape), strict=True)))

    answer = "No cell has a finite gap bound."
    panels: list[Panel] = []
    caption = ""
    if math.isfinite(lowest):
        vacuous = " (vacuous)" if lowest >= 1 else ""
        where = _labels(cell_at(ranked[0]), axes) or "the one cell"
        answer = f"The lowest gap bound is {lowest:.4g}{vacuous}, at {where}."
        panels, caption = _panels(dataset, bound)
    if "verdict" in dataset and (verdicts := Counter(filter(None, dataset.verdict.values.ravel()))):
        answer += " Verdicts: " + ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()) + "."

    titles = _MEASURED_COLUMNS if measured_only else _COLUMNS
    columns = [name for name in titles if name in dataset]
    rows = []
    for flat_index in ranked[:_MOST_ROWS] if bounds.size > _MOST_ROWS else range(bounds.size):
        cell = cell_at(flat_index)
        settings = [_setting_text(name, cell[name].item()) for name in axes]
        rows.append(settings + [_value_text(cell[name].item()) for name in columns])
    return Page(
        answer=answer,
        lines=[*lines, *_grid_lines(dataset)],
        header=[*(name.replace("_", " ") for name in axes), *(titles[name] for name in columns)],
        rows=rows,
        notes=[*_bound_notes(dataset), *_notes(dataset)],
        panels=panels,
        caption=caption,
    )


def _target_page(lines: Sequence[str], dataset: Dataset) -> Page:
    """Return the report of a sweep with a target loss. Its table has a row for each best rate."""
    steps = dataset.get("fewest_steps", dataset.steps_to_target)
    axes = [str(name) for name in steps.dims]
    titles = {str(steps.name): "steps", "best_lr": "best lr", "critical_batch_size": "critical batch size"}
    columns = [name for name in titles if name in dataset]
    table = tidy(dataset[columns])
    answer = "No cell reaches the target loss."
    if steps.notnull().any():
        best = dataset.steps_to_target.isel(dataset.steps_to_target.argmin(...))
        where = _labels(best.to_dataset(), [str(name) for name in dataset.steps_to_target.dims]) or "the one cell"
        answer = f"The fewest steps to the target loss are {best.item():,.0f}, at {where}."
    panels = []
    if "critical_batch_size" in dataset:
        critical = dataset.critical_batch_size
        if critical.notnull().any():
            ends = dict.fromkeys(f"{end.item():,.0f}" for end in (critical.min(), critical.max()))
            answer += f" Past a batch size of about {' to '.join(ends)}, larger batches save few steps."
        others = [name for name in axes if name != "batch_size"]
        held = [name for index, name in enumerate(others) if _count(dataset, others[index:]) > _MOST_CURVES]
        shown = _at_middle(dataset, held)
        panels.append(Panel(lambda ax: legend_below(steps_to_target(shown, ax=ax)), _labels(shown, held)))
    elif dataset.steps_to_target.dims and steps.notnull().any():
        x, *others = sorted(map(str, dataset.steps_to_target.dims), key=lambda name: name != "lr")
        panels = _curve_panels(dataset[["steps_to_target"]], x, others)
    rows = [
        [*(_setting_text(name, row[name]) for name in axes), *(_value_text(row[name]) for name in columns)]
        for row in table.head(_MOST_ROWS).to_dict("records")
    ]
    cut = [f"These are the first {_MOST_ROWS} of {len(table):,} rows. All are in sweep.csv."] * (
        len(table) > _MOST_ROWS
    )
    return Page(
        answer=answer,
        lines=[*lines, *_grid_lines(dataset)],
        header=[*(name.replace("_", " ") for name in axes), *(titles[name] for name in columns)],
        rows=rows,
        notes=[*cut, *_notes(dataset)],
        panels=panels,
        caption="The steps until the mean excess loss first reaches the target." if panels else "",
    )


def _count(dataset: Dataset, axes: Sequence[str]) -> int:
    return math.prod(dataset.sizes[name] for name in axes)


def _grid_lines(dataset: Dataset) -> list[str]:
    fixed = [name for name in _SETTINGS if name in dataset and dataset[name].ndim == 0]
    sizes = " x ".join(f"{size} {name}" for name, size in dataset.gap_bound.sizes.items())
    return [
        *([f"Fixed: {_labels(dataset, fixed)}"] if fixed else []),
        f"Cells: {sizes or 1}, seed {dataset.attrs['seed']}",
    ]


def _labels(cell: Dataset, names: Sequence[str]) -> str:
    return ", ".join(setting_label(name, cell[name].item()) for name in names)


def _setting_text(name: str, value: object) -> str:
    """Return a setting's label without its name, which the column's title has."""
    label = setting_label(name, value)
    return label if name == "problem" else label.removeprefix(f"{name.replace('_', ' ')} ")


def _value_text(value: str | float) -> str:
    if isinstance(value, str):
        return value
    return "-" if math.isnan(value) else f"{value:.5g}"


def _bound_notes(dataset: Dataset) -> list[str]:
    cells = dataset.gap_bound.size
    notes = []
    if cells > _MOST_ROWS:
        notes.append(
            f"These are the {_MOST_ROWS} lowest bounds of {cells:,} cells. All are in sweep.csv, which --out "
            "writes beside the report."
        )
    if "prior_variance" in dataset.dims:
        notes.append(
            'Each bound holds for a prior fixed beforehand. To choose the prior, use "best", which pays for it.'
        )
    return notes


def _notes(dataset: Dataset) -> list[str]:
    cells = dataset.gap_bound.size
    notes = []
    if remarks := Counter(filter(None, dataset.note.values.ravel() if "note" in dataset else [])):
        notes.append(f"{remarks.total():,} of {cells:,} cells have a note, such as: {remarks.most_common(1)[0][0]}")
    if failures := Counter(filter(None, dataset.failure.values.ravel())):
        notes.append(f"{failures.total():,} of {cells:,} cells lack some values. The commonest reasons:")
        notes += [f"{count:,} cell(s): {reason}" for reason, count in failures.most_common(3)]
    return [*notes, *dataset.attrs["notes"].splitlines(), "Each Hessian is held fixed as the settings change."]


def _panels(dataset: Dataset, bound: str) -> tuple[list[Panel], str]:
    """Return curves along the longest numeric axis and maps over the two longest, with their caption."""
    numeric = {str(name): dataset[name].dtype.kind in "if" for name in dataset.gap_bound.dims}
    axes = sorted(numeric, key=lambda name: (not numeric[name], -dataset.sizes[name]))
    if not axes:
        return [], ""
    x, *others = axes
    panels = _curve_panels(dataset, x, others)
    if others and numeric[others[0]]:
        panels += _map_panels(dataset, bound, x, others[0], others[1:])
    sentences = []
    if bound == "gap_bound":
        sentences.append("Lines are closed forms.")
    if "verdict" in dataset:
        sentences.append("Points are measured, with bands of two standard errors.")
    return panels, " ".join(sentences)


def _at_middle(dataset: Dataset, names: list[str]) -> Dataset:
    return dataset.isel({name: dataset.sizes[name] // 2 for name in names})


def _curve_panels(dataset: Dataset, x: str, others: list[str]) -> list[Panel]:
    """Draw a curve for each setting of the shortest other axes, and hold the longer ones at their middle."""
    drawn = list(others)
    held = []
    while _count(dataset, drawn) > _MOST_CURVES:
        held.append(drawn.pop(0))
    shown = _at_middle(dataset, held)

    def draw(y: str, ax: Axes) -> None:
        legend_below(curves(shown, x=x, y=y, ax=ax))

    variables = [name for name in ("gap_bound", "kl", "trace", "excess_loss", "steps_to_target") if name in shown]
    return [Panel(partial(draw, y), _labels(shown, held)) for y in variables]


def _map_panels(dataset: Dataset, bound: str, x: str, y: str, others: list[str]) -> list[Panel]:
    """Draw a map for each optimizer on one colour scale, and hold the other axes at their middle."""
    held = [name for name in others if name != "optimizer"]
    shown = _at_middle(dataset, held)
    maps = {"": shown}
    if "optimizer" in others:
        maps = {setting_label("optimizer", name): shown.sel(optimizer=name) for name in shown.optimizer.values}

    def draw(plane: Dataset, ax: Axes) -> None:
        heatmap_among(plane, shown[bound].values, x=x, y=y, value=bound, ax=ax)

    return [
        Panel(partial(draw, plane), ", ".join(filter(None, [label, _labels(shown, held)])))
        for label, plane in maps.items()
    ]


def sweep_document(problems: dict[str, Quadratic], settings: Mapping[str, object], dataset: Dataset) -> str:
    subjects = {label: problem_record(problem) for label, problem in problems.items()}
    return plain_document("sweep", settings, tidy(dataset).to_dict("records"), problems=subjects)
