"""Legends, and moving one below its axes if it would cover data at the size at which the figure is saved."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.legend import Legend

_OPTIONS = "_sde_sim_options"  # the attribute that marks a legend as ours. One that a user made is never moved.
_MARKER_RADIUS = 3 / 72  # inches


def legend(ax: Axes, **options: Any) -> None:
    """Add a legend, unless nothing has a label."""
    handles, _ = ax.get_legend_handles_labels()
    if handles:
        vars(ax.legend(edgecolor="none", fontsize="small", **options))[_OPTIONS] = options


def covers_data(box: Legend) -> bool:
    """Return whether a legend, as last drawn, lies over a point, a line, an error bar or a text of its axes."""
    from matplotlib.collections import LineCollection, PathCollection

    ax = box.axes
    assert ax is not None
    area = box.get_window_extent().padded(_MARKER_RADIUS * ax.figure.figure.dpi)
    if not box.get_window_extent().overlaps(ax.get_window_extent()):
        return False
    points = [line.get_transform().transform(line.get_xydata()) for line in ax.lines]
    joined = [line for line in ax.lines if line.get_linestyle() != "None"]
    curves = [line.get_transform().transform_path(line.get_path()) for line in joined]
    for collection in ax.collections:
        if isinstance(collection, PathCollection):
            points.append(collection.get_offset_transform().transform(np.asarray(collection.get_offsets())))
        elif isinstance(collection, LineCollection):
            curves += map(collection.get_transform().transform_path, collection.get_paths())
    return (
        any(area.count_contains(each) for each in points)
        or any(curve.intersects_bbox(area, filled=False) for curve in curves if len(curve) > 1)
        or any(area.overlaps(text.get_window_extent()) for text in ax.texts)
    )


@contextmanager
def legends_off_data(figure: Figure) -> Iterator[None]:
    """Move below its axes each of our legends that covers data or is too wide, and make the figure taller for it.

    Everything is put back afterwards.
    """
    from matplotlib.layout_engine import PlaceHolderLayoutEngine, TightLayoutEngine

    width, height = figure.get_size_inches()
    is_fixed = isinstance(figure.get_layout_engine(), PlaceHolderLayoutEngine | None)
    positions = {ax: ax.get_position(original=True) for ax in figure.axes} if is_fixed else {}
    margins = vars(figure.subplotpars).copy()
    ours = {ax: box for ax in figure.axes if (box := ax.get_legend()) and _OPTIONS in vars(box)}
    try:
        for box in ours.values():
            box.set_in_layout(False)  # or a legend that is too wide would squeeze its axes
        figure.draw_without_rendering()
        misplaced = [ax for ax, box in ours.items() if covers_data(box) or _is_too_wide(box, ax)]
        row_heights: dict[int, float] = {}
        for ax in misplaced:
            place = ax.get_subplotspec()
            row = place.rowspan.stop if place else 0
            row_heights[row] = max(_put_below(ax, vars(ours[ax])[_OPTIONS]), row_heights.get(row, 0))
        figure.set_size_inches(width, height + sum(row_heights.values()), forward=False)
        if misplaced and is_fixed:  # Nothing else would make room for them.
            TightLayoutEngine().execute(figure)
        yield
    finally:
        vars(figure.subplotpars).update(margins)
        for ax, position in positions.items():
            ax.set_position(position)
            ax.set_in_layout(True)  # which set_position switches off
        figure.set_size_inches(width, height, forward=False)
        for ax, box in ours.items():
            ax.legend_ = box
            box.set_in_layout(True)


def _is_too_wide(box: Legend, ax: Axes) -> bool:
    return bool(box.get_window_extent().width > ax.get_window_extent().width)


def _put_below(ax: Axes, options: dict[str, Any]) -> float:
    """Give the axes a new legend under their x label, in as many columns as fit. Return its height in inches."""
    from matplotlib.transforms import ScaledTranslation

    figure = ax.figure.figure
    frame = ax.get_window_extent()
    labels = ax.xaxis.get_tightbbox() or frame
    below_labels = ax.transAxes + ScaledTranslation(0, (labels.y0 - frame.y0) / figure.dpi, figure.dpi_scale_trans)
    for columns in (3, 2, 1):
        # It is flush right, so that one wider than the axes reaches under their y label and not off the page.
        place = {"loc": "upper right", "bbox_to_anchor": (1, 0), "bbox_transform": below_labels, "ncols": columns}
        box = ax.legend(**options | place | {"frameon": False, "fontsize": "small", "borderaxespad": 0})
        if not _is_too_wide(box, ax):
            break
    return float(box.get_window_extent().height / figure.dpi)
