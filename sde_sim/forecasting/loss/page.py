"""The plot of a loss forecast, and the report and JSON document that `sde-sim forecast` makes of it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.notes import warnings_among
from sde_sim.report.figures import DASHES, DATA, PALETTE, axes_or_new, plain, remember
from sde_sim.report.legends import legend
from sde_sim.report.page import Page, Panel, plain_document

from .evidence import thinned
from .law import LossForecast, LossLaw, past_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_POINTS = 1000
_HIDDEN_START = 0.15  # of the log. Its losses would flatten the rest of the plot.


def _spaced_steps(curve: LossForecast) -> Array:
    return np.unique(np.linspace(0, len(curve.lr), _MOST_POINTS + 1).round().astype(int))


def plot_loss(curve: LossForecast, label: str | None, ax: Axes | None, *, band: bool = True) -> Axes:
    """Draw the logged losses, unless they are already there, and the forecast with its interval."""
    ax = axes_or_new(ax)
    earlier = sum(DATA in vars(line) and line.get_linestyle() != "None" for line in ax.lines)
    log = past_of(curve)
    if not earlier:
        late = log.steps >= _HIDDEN_START * log.steps[-1]
        steps, losses = thinned(log.steps[late], log.losses[late], 200)
        (points,) = ax.plot(steps, losses, ".", color="0.35", markersize=3.5, label="logged")
        remember(points, "logged", x=steps, y=losses)
    shown = _spaced_steps(curve)
    shown = shown[curve.start + shown >= min(_HIDDEN_START * log.steps[-1], (curve.start + shown[-1]) / 2)]
    name = "forecast" if label is None else label
    if warnings_among(curve.notes):
        name += " (see its notes)"
    colour, _ = PALETTE[earlier % len(PALETTE)]
    x = curve.start + shown
    (line,) = ax.plot(x, curve.loss[shown], color=colour, linestyle=DASHES[earlier % len(DASHES)], label=plain(name))
    if band:
        ax.fill_between(x, curve.lower[shown], curve.upper[shown], color=colour, alpha=0.15, linewidth=0)
    remember(line, name, x=x, y=curve.loss[shown], lower=curve.lower[shown], upper=curve.upper[shown])
    ax.set(xlabel="step", ylabel=curve.kind)
    legend(ax, loc="upper right", handlelength=3)
    return ax


def loss_page(source: str, law: LossLaw, plan: str, curves: Mapping[str, LossForecast]) -> Page:
    """Return the report. `curves` has the forecast of the `plan` that was asked for, and those of others as long."""
    curve = curves[plan]
    steps = len(curve.lr)
    decimals = int(np.clip(1 - math.floor(math.log10(max(curve.upper[-1] - curve.lower[-1], 1e-9))), 0, 9))

    def numbers(each: LossForecast) -> list[str]:
        return [f"{values[-1]:.{decimals}f}" for values in (each.loss, each.lower, each.upper)]

    def row(name: str) -> list[str]:
        loss, lower, upper = numbers(curves[name])
        return [name, loss, f"{lower} to {upper}"]

    answer = "Over {:,} more steps, {} should end at a {} of {}, between {} and {}."
    answer = answer.format(steps, plan, curve.kind, *numbers(curve))
    if warnings := warnings_among(curve.notes):
        answer += " Do not rely on this before reading the warnings."
    ranked = sorted(curves, key=lambda name: curves[name].final_loss)
    drawn = list(dict.fromkeys([plan, next(iter(curves)), ranked[0]]))

    def draw_losses(ax: Axes) -> None:
        for name in drawn:
            plot_loss(curves[name], name, ax, band=name == plan)

    def draw_rates(ax: Axes) -> None:
        rates = past_of(curve).rates
        past = np.linspace(1, rates.last_step, _MOST_POINTS).round()
        remember(ax.plot(past, rates.before(past), color="0.35")[0], "logged rate", x=past, y=rates.before(past))
        shown = _spaced_steps(curve)[:-1]
        for name, (colour, _), dashes in zip(drawn, PALETTE, DASHES, strict=False):
            (line,) = ax.plot(curve.start + shown, curves[name].lr[shown], color=colour, linestyle=dashes)
            remember(line, f"rate, {name}", x=curve.start + shown, y=curves[name].lr[shown])
        ax.set(xlabel="step", ylabel="learning rate", ylim=(0, None))

    return Page(
        answer=answer,
        warnings=warnings,
        lines=[
            f"Run: {source}",
            f"At step {law.last_step:,} the rate is {law.lr:.3g}. Held at its highest, {law.highest_lr:.3g}, noise "
            f"adds {law.noise_floor:.2g} +/- {law.noise_floor_error:.1g} to the loss. A cooldown gains less than that, "
            "since the run also learns more slowly.",
        ],
        header=["Schedule", f"final {curve.kind}", "90% interval"],
        rows=[*map(row, ranked)],
        notes=[
            *(note for note in curve.notes if note not in warnings),
            f"The first in the table, {ranked[0]}, {_course_of_rate(curves[ranked[0]])}.",
            "The schedules cost the same. The intervals are 90% ones, and share most of their error, so the ranking "
            "is surer than they suggest.",
        ],
        terms=["cooldown", "sqrt cooldown"],
        panels=[Panel(draw_losses, "The loss so far, and the forecast"), Panel(draw_rates, "The learning rate")],
        caption="The band is the 90% interval of the schedule that was asked for.",
    )


def _course_of_rate(curve: LossForecast) -> str:
    """Return, in words, the rate at each quarter of the way."""
    rates = curve.lr[np.linspace(0, len(curve.lr) - 1, 5).round().astype(int)]
    return "starts at a rate of {:.3g}, and has {:.3g}, {:.3g}, {:.3g} and {:.2g} after each quarter".format(*rates)


def loss_document(law: LossLaw, settings: Mapping[str, object], plan: str, curves: Mapping[str, LossForecast]) -> str:
    """Return the JSON document. Of a long forecast it keeps step 0 and 1,000 evenly spaced steps after it."""
    curve = curves[plan]
    shown = _spaced_steps(curve)
    result = {name: getattr(curve, name)[shown].tolist() for name in ("loss", "lower", "upper")}
    result |= {"steps": shown.tolist(), "final_loss": curve.final_loss, "notes": curve.notes}
    result["graded_notes"] = [{"code": note.code, "severity": note.severity, "text": note} for note in curve.notes]
    result["schedules"] = {name: each.final_loss for name, each in curves.items()}
    run = {
        name: getattr(law, name)
        for name in ("kind", "last_step", "lr", "highest_lr", "noise_floor", "noise_floor_error")
    }
    return plain_document("forecast", settings, [result], run=run)
