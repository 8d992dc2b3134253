"""A forecast, and the measurement that it is held against."""

from typing import TYPE_CHECKING

import numpy as np

from sde_sim.errors import InputError
from sde_sim.models.forecast.curve import Forecast
from sde_sim.simulation.continuation import Continuation

from .style import DASHES, DATA, PALETTE, axes_or_new, legend, plain, remember

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_POINTS = 4000


def forecast(
    curve: Forecast, real: Continuation | None = None, *, label: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """A forecast's noise loss as a line, and the `real` one as points, each with two standard errors.

    A forecast that has notes says so in the legend.

    >>> import sde_sim as ss
    >>> forecast(ss.forecast(ss.load_snapshot(), steps=100)).get_ylabel()
    'noise loss'
    """
    if not isinstance(curve, Forecast) or not isinstance(real, Continuation | None):
        raise InputError(
            "plot.forecast takes the result of forecast, and then that of continue_training; "
            f"got {type(curve).__name__} and {type(real).__name__}."
        )
    ax = axes_or_new(ax)
    earlier = sum(DATA in vars(line) and line.get_linestyle() != "None" for line in ax.lines)
    colour, marker = PALETTE[earlier % len(PALETTE)]
    name = ("forecast" if label is None else label) + " (see its notes)" * bool(curve.notes)
    shown = curve._spaced_steps(_MOST_POINTS)
    values = curve.noise_loss[shown]
    reach = 2 * curve.standard_error[shown]
    (line,) = ax.plot(shown, values, color=colour, linestyle=DASHES[earlier % len(DASHES)], label=plain(name))
    ax.fill_between(shown, (values - reach).clip(0), values + reach, color=colour, alpha=0.15, linewidth=0)
    remember(line, name, x=shown, y=values, lower=values - reach, upper=values + reach)
    if real is not None:
        reach = np.nan_to_num(2 * real.standard_error, posinf=np.nan)
        legend_entry = "measured" * (label is None)
        points = ax.errorbar(
            real.steps, real.noise_loss, reach, fmt=marker, color=colour, ms=3.5, elinewidth=0.7, label=legend_entry
        )[0]
        series = "measured" if label is None else f"{label}, measured"
        remember(
            points,
            series,
            x=real.steps,
            y=real.noise_loss,
            lower=real.noise_loss - reach,
            upper=real.noise_loss + reach,
        )
    ax.set(xlabel="steps after the checkpoint", ylabel="noise loss")
    # Room above the curves keeps the legend off them.
    ax.set_ylim(0, ax.dataLim.ymax * (1.25 + 0.1 * (earlier // 2)) or 1)
    legend(ax, loc="upper left", ncols=2, handlelength=3)
    return ax
