"""A forecast, and the measurement that it is held against.

The page of `forecast`.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from sde_sim.errors import InputError
from sde_sim.report.figures import DASHES, DATA, PALETTE, axes_or_new, legend, plain, remember
from sde_sim.report.page import Page, Panel, plain_document

from .continuation import Continuation
from .forecast import Forecast
from .snapshot import Snapshot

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


_LAYERS = 10
_MEANING = "The noise loss is the mean loss of copies of the run, less the loss of their mean output."


def forecast_page(source: str, snapshot: Snapshot, plan: str, curve: Forecast, unchanged: Forecast) -> Page:
    """`plan` says in words what is changed, if anything."""
    last = int(curve.steps[-1])
    save_steps = sorted({max(round(last * share), 1) for share in (0.05, 0.2, 0.5, 0.8, 1)})
    rows = [
        [
            f"{step:,}",
            f"{curve._factors[step - 1]:.3g}",
            f"{curve.noise_loss[step]:.3g}",
            f"{curve.standard_error[step]:.2g}",
            f"{curve.gain[step]:.3g}",
        ]
        for step in save_steps
    ]

    def draw(ax: "Axes") -> None:
        forecast(unchanged, label="unchanged", ax=ax)
        if plan:
            forecast(curve, label="with the change", ax=ax)

    return Page(
        answer=_answer(snapshot, plan, curve),
        lines=[
            f"Snapshot: {source}",
            snapshot._title(),
            *(f"{name.capitalize()}: {text}" for name, text in snapshot._rows().items()),
        ],
        header=["Step", "rate factor", "noise loss", "+/-", "gain"],
        rows=rows,
        notes=[*curve.notes, curve._scope, f"{_MEANING} The gain is that of going on unchanged, less this one."],
        panels=[
            Panel(draw, plan[:1].upper() + plan[1:] or "Going on unchanged"),
            Panel(lambda ax: _layers(snapshot, ax), "Where the noise comes from"),
        ],
        caption="The noise loss after the checkpoint, and the noisiest layers. Bands and bars are two standard errors.",
    )


def _answer(snapshot: Snapshot, plan: str, curve: Forecast) -> str:
    steps = f"{curve.steps[-1]:,} steps"
    gain = float(curve.gain[-1])
    before = (
        f"After {steps} unchanged, about {curve.noise_loss[-1] + gain:.2g} of this loss of {snapshot.loss:.4g} is noise"
    )
    change = f"; {plan} would {'lower' if gain >= 0 else 'raise'} the noise by {abs(gain):.2g}"
    return before + change * bool(plan) + "." + " Do not rely on this before reading the notes." * bool(curve.notes)


def _layers(snapshot: Snapshot, ax: "Axes") -> None:
    shares = snapshot.layer_shares
    names = sorted(shares, key=shares.__getitem__)[-_LAYERS:]
    values = [100 * shares[name] for name in names]
    reach = [200 * snapshot.layer_share_errors[name] for name in names]
    bars = ax.barh(range(len(names)), values, xerr=reach, color="#0072B2", error_kw={"linewidth": 0.7})
    ax.set_yticks(range(len(names)), [plain(name if len(name) < 30 else f"...{name[-26:]}") for name in names])
    ax.set_xlabel("share of the noise floor, %")
    remember(bars[0], "layers", x=values, y=names)


def forecast_document(snapshot: Snapshot, settings: dict[str, Any], curve: Forecast, most: int) -> str:
    """Of a long forecast, `most` evenly spaced steps after the first."""
    names: tuple[str, ...] = (
        "dim",
        "lr",
        "batch_size",
        "sampling",
        "loss",
        "stability_limit",
        "layer_shares",
        "layer_share_errors",
    )
    names += tuple(name + end for name in ("noise_floor", "sharpness", "noise_scale") for end in ("", "_error"))
    shown = curve._spaced_steps(most + 1)
    columns = ("steps", "noise_loss", "standard_error", "gain")
    result = {name: getattr(curve, name)[shown].tolist() for name in columns} | {
        "notes": curve.notes,
        "scope": curve._scope,
    }
    return plain_document("forecast", settings, [result], snapshot={name: getattr(snapshot, name) for name in names})
