"""Sweeps: curves with bands, and heat maps."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.report.figures import (
    DASHES,
    axes_or_new,
    label_log_axes,
    legend,
    optimizer_style,
    plain,
    remember,
    setting_label,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NAMES = {"kl": "KL", "lr": "learning rate", "kl_simulated": "KL, measured", "trace": "trace of the covariance"}
_NAMES |= {"gap_bound_simulated": "gap bound, measured"}


def _name(variable: str) -> str:
    return _NAMES.get(variable, variable.replace("_", " "))


def _chosen(dataset: Any, name: str) -> tuple[Any, str]:
    """The sweep and the name of the variable to draw. One variable may be passed in place of both."""
    if hasattr(dataset, "to_dataset"):
        return dataset.to_dataset(name=(name := dataset.name or "value")), name
    if not hasattr(dataset, "data_vars"):
        raise InputError(f"Expected a sweep's Dataset or one of its variables, got a {type(dataset).__name__}.")
    return dataset, check.choice("The variable", name, [key for key in dataset if dataset[key].dtype.kind == "f"])


def _scale(values: Array) -> dict[str, Any]:
    """Logarithmic for values that span more than a decade unevenly; symmetric-log if zero is among them."""
    numbers = np.unique(values[np.isfinite(values)]) if values.dtype.kind in "if" else np.empty(0)
    positive = numbers[numbers > 0]
    gaps = np.diff(numbers)
    if (
        not positive.size
        or numbers[0] < 0
        or positive[-1] <= 10 * positive[0]
        or (gaps.size > 1 and np.ptp(gaps) < 0.1 * gaps[0])
    ):
        return {"value": "linear"}
    return (
        {"value": "log"}
        if numbers[0] > 0
        else {"value": "symlog", "linthresh": 10 ** np.floor(np.log10(positive[0])), "linscale": 0.5}
    )


def curves(dataset: Any, *, x: str, y: str = "kl", ax: "Axes | None" = None) -> "Axes":
    """A sweep's variable `y` along its axis `x`, with one curve for each setting of the other axes.

    Measured values are points. Bands are two standard errors, of a measurement or across Lanczos probes.

    >>> from sde_sim import AdamW, Quadratic, sweep
    >>> grid = sweep(Quadratic.from_diagonal([1.0]), AdamW, weight_decay=[0.01, 0.1, 1], batch_size=[16, 64])
    >>> len(curves(grid, x="weight_decay").lines)
    2
    """
    dataset, y = _chosen(dataset, y)
    variable = dataset[y]
    others = [name for name in variable.dims if name != check.choice("x", x, variable.dims)]
    numeric = dataset[x].dtype.kind in "if"
    ax = axes_or_new(ax)
    dataset = dataset.sortby(x) if numeric else dataset
    drawn = Counter[Any]()
    places = dataset[x].values if numeric else np.arange(dataset.sizes[x])
    for index in np.ndindex(*(dataset.sizes[name] for name in others)):
        row = dataset.isel(dict(zip(others, index, strict=True)))
        optimizer = row.optimizer.item() if "optimizer" in row.coords and row.optimizer.ndim == 0 else None
        label = ", ".join(setting_label(name, row[name].item()) for name in others) or setting_label(
            "optimizer", optimizer
        )
        style = optimizer_style(optimizer)
        values = row[y].values
        if np.isnan(values).all() and f"{y}_simulated" in row:  # no theory covers it, so the line joins the points
            values = row[f"{y}_simulated"].values
            label = ", ".join(filter(None, [label, "measured"]))
        fingerprints: dict[str, Any] = {
            "markevery": max(places.size // 8, 1),
            "markersize": 6,
            "markerfacecolor": "none",
            "markeredgewidth": 0.7,
        }
        dashes = DASHES[drawn[optimizer] % len(DASHES)] if numeric else "none"
        (line,) = ax.plot(places, values, linestyle=dashes, label=plain(label), **style, **fingerprints)
        drawn[optimizer] += 1
        own_error = (
            f"{y}_probe_error" if f"{y}_simulated" in row or f"{y}_probe_error" in row else f"{y}_standard_error"
        )
        _band(ax, line, label, row, x, places, values, own_error)
        if f"{y}_simulated" in row:
            values = row[f"{y}_simulated"].values
            (points,) = ax.plot(places, values, linestyle="none", markersize=3, **style)
            _band(
                ax,
                points,
                label.removesuffix(", measured") + ", measured",
                row,
                x,
                places,
                values,
                f"{y}_standard_error",
            )
    ax.set(xlabel=_name(x), ylabel=_name(y))
    ax.set_xscale(**_scale(dataset[x].values))
    heights = variable.fillna(dataset.get(f"{y}_simulated", variable)).values
    ax.set_yscale("log" if _scale(heights)["value"] == "log" else "linear")
    if not numeric:
        ax.set_xticks(
            places, [plain(setting_label(x, value)) for value in dataset[x].values.tolist()], rotation=20, ha="right"
        )
    legend(ax, handlelength=3.5)
    label_log_axes(ax)
    return ax


def _band(ax: "Axes", line: Any, label: str, row: Any, x: str, places: Array, values: Array, error: str) -> None:
    limits = {}
    if error in row:
        limits = {"lower": values - 2 * row[error].values, "upper": values + 2 * row[error].values}
        ax.fill_between(places, limits["lower"], limits["upper"], color=line.get_color(), alpha=0.2, linewidth=0)
    remember(line, label, x=row[x].values, y=values, **limits)


def heatmap(dataset: Any, *, x: str, y: str, value: str = "kl", ax: "Axes | None" = None) -> "Axes":
    """A sweep's variable over two axes. Select any others first. Cells with no finite value are hatched.

    >>> from sde_sim import AdamW, Quadratic, sweep
    >>> grid = sweep(Quadratic.from_diagonal([1.0]), AdamW, weight_decay=[0.01, 0.1, 1], batch_size=[16, 64])
    >>> heatmap(grid, x="weight_decay", y="batch_size").get_ylabel()
    'batch size'
    """
    dataset, value = _chosen(dataset, value)
    return heatmap_among(dataset, dataset[value].values, x=x, y=y, value=value, ax=ax)


def heatmap_among(dataset: Any, all_values: Array, *, x: str, y: str, value: str, ax: "Axes | None") -> "Axes":
    """On the colour scale of `all_values`, so that several maps can be compared."""
    variable = dataset[value]
    variable = variable.squeeze([name for name, size in variable.sizes.items() if size == 1 and name not in (x, y)])
    if sorted(variable.dims) != sorted((x, y)):
        raise InputError(
            f"A heat map needs just the axes {x!r} and {y!r}, and this has {variable.dims}. Use .sel first."
        )
    ax = axes_or_new(ax)
    variable = variable.sortby([x, y]).transpose(y, x)
    cells = np.ma.masked_invalid(variable.values)
    finite = all_values[np.isfinite(all_values)]
    colours = {"vmin": finite.min(), "vmax": finite.max()} if finite.size else {}
    norm = "log" if _scale(finite)["value"] == "log" else None
    mesh = ax.pcolormesh(cells, cmap="cividis", norm=norm, rasterized=cells.size > 2000, **colours)
    ax.patch.set(hatch="////", edgecolor="0.8")
    remember(mesh, value, x=variable[x].values, y=variable[y].values[:, None], value=variable.values)
    for axis, name in ((ax.xaxis, x), (ax.yaxis, y)):
        labels = variable[name].values.tolist()
        ticks = np.arange(len(labels))[:: -(-len(labels) // 5)]
        axis.set_ticks(
            ticks + 0.5, [f"{labels[i]:.3g}" if isinstance(labels[i], float) else plain(str(labels[i])) for i in ticks]
        )
        axis.set_label_text(_name(name))
    ax.figure.colorbar(mesh, ax=ax, label=_name(value))
    return ax
