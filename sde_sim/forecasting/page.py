"""A forecast's plot, and the report and JSON document of `sde-sim forecast`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.notes import warnings_among
from sde_sim.errors import InputError
from sde_sim.report.figures import DASHES, DATA, PALETTE, axes_or_new, plain, remember
from sde_sim.report.legends import legend
from sde_sim.report.page import Page, Panel, plain_document
from sde_sim.report.tables import with_error

from .continuation import Continuation
from .forecast import Forecast, unwrap_forecast
from .loss.law import LossForecast
from .loss.page import plot_loss
from .snapshot import Snapshot, snapshot_rows, snapshot_title

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_POINTS = 4000
_LAYERS = 10
_RECORDED = (
    *("dim", "lr", "batch_size", "sampling", "loss", "stability_limit", "layer_shares", "layer_share_errors"),
    *("noise_floor", "noise_floor_error", "sharpness", "sharpness_error", "noise_scale", "noise_scale_error"),
)


def forecast(
    curve: Forecast | LossForecast,
    real: Continuation | None = None,
    *,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a forecast as a line in a band.

    A forecast of the whole loss has its 90% interval, and follows the logged losses. One of the noise loss has two
    standard errors, and any measurement beside it as points.

    Parameters
    ----------
    curve : Forecast or LossForecast
        The result of `sde_sim.forecast`, or of a fitted loss. If it is unreliable, the legend says so.
    real : Continuation, optional
        The result of `continue_training`.
    label : str, optional
        The curve's name in the legend.
    ax : matplotlib.axes.Axes, optional
        Where to draw. Each further curve on the same axes gets another colour.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import sde_sim as ss
    >>> forecast(ss.forecast(ss.load_snapshot(), steps=100)).get_ylabel()
    'noise loss'
    """
    if isinstance(curve, LossForecast) and real is None:
        return plot_loss(curve, label, ax)
    if not isinstance(curve, Forecast) or not isinstance(real, Continuation | None):
        raise InputError(
            "plot.forecast takes the result of forecast, and then that of continue_training; "
            f"got {type(curve).__name__} and {type(real).__name__}."
        )
    ax = axes_or_new(ax)
    earlier = sum(DATA in vars(line) and line.get_linestyle() != "None" for line in ax.lines)
    colour, marker = PALETTE[earlier % len(PALETTE)]
    name = "forecast" if label is None else label
    if warnings_among(curve.notes):
        name += " (see its notes)"
    shown = _spaced_steps(curve, _MOST_POINTS)
    values = curve.noise_loss[shown]
    half_width = 2 * curve.standard_error[shown]
    (line,) = ax.plot(shown, values, color=colour, linestyle=DASHES[earlier % len(DASHES)], label=plain(name))
    ax.fill_between(shown, (values - half_width).clip(0), values + half_width, color=colour, alpha=0.15, linewidth=0)
    remember(line, name, x=shown, y=values, lower=values - half_width, upper=values + half_width)
    if real is not None:
        half_width = np.nan_to_num(2 * real.standard_error, posinf=np.nan)
        legend_entry = "measured" if label is None else ""
        points = ax.errorbar(
            real.steps,
            real.noise_loss,
            half_width,
            fmt=marker,
            color=colour,
            ms=3.5,
            elinewidth=0.7,
            label=legend_entry,
        )[0]
        series = "measured" if label is None else f"{label}, measured"
        remember(
            points,
            series,
            x=real.steps,
            y=real.noise_loss,
            lower=real.noise_loss - half_width,
            upper=real.noise_loss + half_width,
        )
    ax.set(xlabel="steps after the checkpoint", ylabel="noise loss")
    # Room above the curves keeps the legend off them.
    ax.set_ylim(0, ax.dataLim.ymax * (1.25 + 0.1 * (earlier // 2)) or 1)
    legend(ax, loc="upper left", ncols=2, handlelength=3)
    return ax


def _spaced_steps(curve: Forecast, most: int) -> Array:
    return np.unique(np.linspace(0, curve.steps[-1], most).round().astype(int))


def forecast_page(source: str, snapshot: Snapshot, plan: str, curve: Forecast, unchanged: Forecast) -> Page:
    """Return the report. `plan` says in words what is changed, and is empty if nothing is."""
    context = unwrap_forecast(curve)
    warnings = warnings_among(curve.notes)
    last = int(curve.steps[-1])
    table_steps = sorted({max(round(last * share), 1) for share in (0.05, 0.2, 0.5, 0.8, 1)})
    rows = [
        [
            f"{step:,}",
            f"{context.plan.factors[step - 1]:.3g}",
            with_error(curve.noise_loss[step], curve.standard_error[step]),
            f"{curve.gain[step]:.3g}",
        ]
        for step in table_steps
    ]

    def draw(ax: Axes) -> None:
        forecast(unchanged, label="unchanged", ax=ax)
        if plan:
            forecast(curve, label="with the change", ax=ax)

    return Page(
        answer=_answer(snapshot, plan, curve),
        warnings=warnings,
        lines=[
            f"Snapshot: {source}",
            snapshot_title(snapshot),
            *(f"{name.capitalize()}: {text}" for name, text in snapshot_rows(snapshot).items()),
        ],
        header=["Step", "rate factor", "noise loss", "gain"],
        rows=rows,
        notes=[*(note for note in curve.notes if note not in warnings), context.scope],
        terms=["noise loss", "noise floor", "gain", "sharpness", "noise scale"],
        panels=[
            Panel(draw, plan[:1].upper() + plan[1:] or "Going on unchanged"),
            Panel(lambda ax: _plot_layers(snapshot, ax), "Where the noise comes from"),
        ],
        caption="The noise loss after the checkpoint, and the noisiest layers. Bands and bars are two standard errors.",
    )


def _answer(snapshot: Snapshot, plan: str, curve: Forecast) -> str:
    steps = f"{curve.steps[-1]:,} steps"
    gain = float(curve.gain[-1])
    unchanged = curve.noise_loss[-1] + gain
    answer = f"After {steps} unchanged, about {unchanged:.2g} of this loss of {snapshot.loss:.4g} is noise"
    if plan:
        answer += f"; {plan} would {'lower' if gain >= 0 else 'raise'} the noise by {abs(gain):.2g}"
    if warnings_among(curve.notes):
        answer += ". Do not rely on this before reading the warnings"
    return f"{answer}."


def _plot_layers(snapshot: Snapshot, ax: Axes) -> None:
    shares = snapshot.layer_shares
    names = sorted(shares, key=shares.__getitem__)[-_LAYERS:]
    values = [100 * shares[name] for name in names]
    half_width = [200 * snapshot.layer_share_errors[name] for name in names]
    bars = ax.barh(range(len(names)), values, xerr=half_width, color="#0072B2", error_kw={"linewidth": 0.7})
    ax.set_yticks(range(len(names)), [plain(name if len(name) < 30 else f"...{name[-26:]}") for name in names])
    ax.set_xlabel("share of the noise floor, %")
    remember(bars[0], "layers", x=values, y=names)


def forecast_document(snapshot: Snapshot, settings: Mapping[str, object], curve: Forecast, most: int) -> str:
    """Return the JSON document. Of a long forecast it keeps step 0 and `most` evenly spaced steps after it."""
    shown = _spaced_steps(curve, most + 1)
    result = {name: getattr(curve, name)[shown].tolist() for name in ("steps", "noise_loss", "standard_error", "gain")}
    result |= {"notes": curve.notes, "scope": unwrap_forecast(curve).scope}
    measured = {name: getattr(snapshot, name) for name in _RECORDED}
    return plain_document("forecast", settings, [result], snapshot=measured)
