"""The page of `forecast`."""

from typing import TYPE_CHECKING

from sde_sim.models.forecast.curve import Forecast
from sde_sim.models.forecast.snapshot import Snapshot
from sde_sim.report.plots import forecasts as plots
from sde_sim.report.plots.style import plain, remember

from .page import Page, Panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LAYERS = 10
_MEANING = "The noise loss is the mean loss of copies of the run, less the loss of their mean output."


def forecast_page(source: str, snapshot: Snapshot, plan: str, curve: Forecast, unchanged: Forecast) -> Page:
    """`plan` says in words what is changed, if anything."""
    last = int(curve.steps[-1])
    marks = sorted({max(round(last * share), 1) for share in (0.05, 0.2, 0.5, 0.8, 1)})
    rows = [
        [
            f"{step:,}",
            f"{curve._factors[step - 1]:.3g}",
            f"{curve.noise_loss[step]:.3g}",
            f"{curve.standard_error[step]:.2g}",
            f"{curve.gain[step]:.3g}",
        ]
        for step in marks
    ]

    def draw(ax: "Axes") -> None:
        plots.forecast(unchanged, label="unchanged", ax=ax)
        if plan:
            plots.forecast(curve, label="with the change", ax=ax)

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
