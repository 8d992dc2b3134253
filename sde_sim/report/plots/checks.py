"""The figures of `validate` and `reality`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sde_sim.studies.reality import Measured
from sde_sim.studies.validation import Finding

from .style import label_log_axes, legend, legend_below, remember, some_by_rank, style_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_IN_BRIEF = {
    "paper": "Lemma 4",
    "diagonal": "v = diag H",
    "self-consistent": "the real v, fixed",
    "nonlinear": "SDE in x, m and v",
    "predict": "the update, linearised",
}


def simulated_against_closed_form(findings: Sequence[Finding], as_ratio: bool, ax: "Axes") -> None:
    """Variances along the closed form's principal axes."""
    name = "Lemma 4" if findings[0].is_lemma4 else "closed form"
    for finding in findings:
        check = finding.comparison
        assert check is not None
        axes = check._directions
        label = f"{finding.optimizer.label}: {check.verdict}"
        shown = some_by_rank(axes.reference)
        reference = axes.reference[shown]
        simulated, lower, upper = (
            part[shown] / reference**as_ratio for part in (axes.simulated, axes.lower, axes.upper)
        )
        top = np.minimum(upper, 3 * np.maximum(simulated, reference ** (not as_ratio)))  # it may be infinite
        bars = np.maximum([simulated - lower, top - simulated], 0)
        style: dict[str, Any] = style_of(finding.optimizer.name) | {
            "linestyle": "none",
            "markersize": 4,
            "elinewidth": 1,
        }
        points = ax.errorbar(reference, simulated, bars, label=label, **style).lines[0]
        remember(points, label, x=reference, y=simulated, lower=lower, upper=upper)
    ax.set(
        xscale="log", xlabel=f"variance, {name}", ylabel=f"simulated / {name}" if as_ratio else "variance, simulated"
    )
    if as_ratio and check is not None:
        ax.axhspan(
            1 - check.tolerance, 1 + check.tolerance, color="0.92", zorder=0, label=f"±{100 * check.tolerance:g}%"
        )
        ax.axhline(1, color="0.6", linewidth=0.8, zorder=0)
        ax.margins(y=0.3)
    else:
        ax.set_yscale("log")
        ax.plot(ends := ax.get_xlim(), ends, color="0.6", linewidth=0.8, zorder=0)
    legend(ax, ncols=3 if as_ratio else 1, loc="upper left", columnspacing=0.6, handletextpad=0.3)
    label_log_axes(ax)


def models_against_optimizer(results: Sequence[Measured], ax: "Axes") -> None:
    for index, result in enumerate(results):
        style = style_of(result.optimizer.name)
        label = result.optimizer._title
        ax.plot([], [], markersize=4, label=label, **style)
        for row, account in enumerate(result.accounts):
            place = row + 0.28 * (index - (len(results) - 1) / 2)
            if account.refusal:
                ax.text(
                    0.5,
                    place,
                    f"{label}: refused",
                    color=style["color"],
                    va="center",
                    fontsize="small",
                    transform=ax.get_yaxis_transform(),
                )
            else:
                ends = np.array([account.lowest_ratio, account.highest_ratio])
                remember(ax.plot(ends, [place, place], markersize=4, **style)[0], label, x=ends, y=account.model)
    models = [account.model for account in results[0].accounts]
    ax.axvspan(0.95, 1.05, color="0.92", zorder=0)
    ax.set_yticks(range(len(models)), [f"{model}\n({_IN_BRIEF[model]})" for model in models], fontsize="small")
    ax.set(xscale="log", xlabel="model's variance / measured", ylim=(len(models) - 0.5, -0.5))
    legend_below(ax)
    label_log_axes(ax)
