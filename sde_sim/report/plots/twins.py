"""Twin runs."""

from typing import TYPE_CHECKING

from sde_sim.studies.stability.twin_runs import QUANTITIES, TwinRuns

from .style import DASHES, DATA, axes_or_new, legend, plain, remember, style_of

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
    style = style_of(runs.optimizer.name)
    ax = axes_or_new(ax)
    label = runs.optimizer._title if label is None else label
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
