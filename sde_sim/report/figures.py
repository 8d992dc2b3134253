"""Figures, drawn without pyplot so that no global state is touched."""

from collections.abc import Sequence

import numpy as np
import scipy
from matplotlib import ticker
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from ..problems import Quadratic
from ..studies.reality import Reality
from ..studies.validation import Finding

# Okabe and Ito's colour-blind-safe colours, each with a marker that tells it apart in greyscale.
STYLES = {
    "adamw": ("#0072B2", "o"),
    "adam-l2": ("#D55E00", "s"),
    "sgd": ("#009E73", "^"),
    "rmsprop": ("#CC79A7", "D"),
    "adagrad": ("#E69F00", "v"),
}
_MOST_POINTS = 60


def variance_figure(source: str, findings: Sequence[Finding]) -> Figure:
    """Simulated against closed-form variance along the closed form's principal axes."""
    figure = Figure(figsize=(9, 4), layout="constrained")
    values, ratios = figure.subplots(1, 2)
    thinned, pooled, tolerance = False, False, 0.0
    for finding in findings:
        assert finding.comparison is not None
        axes, tolerance = finding.comparison._directions, finding.comparison.tolerance
        pooled = finding.comparison.pooled
        ranks = np.unique(np.linspace(0, axes.reference.size - 1, _MOST_POINTS).astype(int))
        shown, thinned = np.argsort(axes.reference)[ranks], thinned or ranks.size < axes.reference.size
        reference, simulated = axes.reference[shown], axes.simulated[shown]
        upper = np.minimum(axes.upper[shown], 3 * np.maximum(simulated, reference))  # it may be infinite
        bars = np.maximum([simulated - axes.lower[shown], upper - simulated], 0)
        colour, marker = STYLES[finding.optimizer.name]
        style = {"fmt": marker, "color": colour, "markersize": 4, "elinewidth": 1}
        label = f"{finding.optimizer.label}: {finding.comparison.verdict}"
        values.errorbar(reference, simulated, bars, label=label, **style)
        ratios.errorbar(reference, simulated / reference, bars / reference, **style)
    name = "Lemma 4" if findings[0].is_lemma4 else "closed form"
    values.set(xscale="log", yscale="log", xlabel=f"variance, {name}", ylabel="variance, simulated")
    ends = values.get_xlim()
    values.plot(ends, ends, color="0.6", linewidth=0.8, zorder=0)
    values.legend(frameon=False)
    ratios.axhspan(1 - tolerance, 1 + tolerance, color="0.92", zorder=0, label=f"tolerance, ±{100 * tolerance:g}%")
    ratios.axhline(1, color="0.6", linewidth=0.8, zorder=0)
    ratios.set(xscale="log", xlabel=f"variance, {name}", ylabel=f"simulated / {name}")
    ratios.margins(y=0.25)
    for axis in (values.xaxis, values.yaxis, ratios.xaxis):
        label_log_axis(axis)
    ratios.legend(frameon=False, loc="upper right")
    detail = f"{_MOST_POINTS} principal axes, evenly spaced by rank" if thinned else "One point for each principal axis"
    scope = "for one mode (the verdict is pooled)" if pooled else "over all directions"
    figure.suptitle(f"{source}\n{detail}; bars are 99% limits {scope}", fontsize=10, parse_math=False)
    return figure


def reality_figure(source: str, results: Sequence[Reality]) -> Figure:
    """Each model's variance over the measured one, from the lowest direction to the highest."""
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for index, result in enumerate(results):
        (colour, marker), label = STYLES[result.optimizer.name], result.optimizer.label
        for row, account in enumerate(result.accounts):
            place = row + 0.28 * (index - (len(results) - 1) / 2)
            if account.refusal:
                axes.text(
                    0.02, place, f"{label}: refused", color=colour, va="center", transform=axes.get_yaxis_transform()
                )
            else:
                ends = np.array([account.lowest_ratio, account.highest_ratio])
                axes.plot(ends, [place, place], marker=marker, color=colour, markersize=4, label=label)
    axes.axvspan(0.95, 1.05, color="0.92", zorder=0)
    axes.set_yticks(range(len(results[0].accounts)), [account.model for account in results[0].accounts])
    axes.set(xscale="log", xlabel="model's variance / measured, lowest to highest direction (grey: ±5%)")
    axes.set_ylim(len(results[0].accounts) - 0.5, -0.5)
    label_log_axis(axes.xaxis)
    handles = dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
    axes.legend(handles.values(), handles, frameon=False, loc="lower left")
    axes.set_title(source, fontsize=10, parse_math=False)
    return figure


def spectrum_figure(source: str, problem: Quadratic) -> Figure:
    """The paper's Figure 1, and the share below each size, which shows the bulk near zero."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    density, below = figure.subplots(1, 2)
    values = problem._signed
    masses = (
        np.broadcast_to(1.0 if problem.multiplicities is None else problem.multiplicities, values.shape) / problem.dim
    )
    margin = 0.05 * (np.ptp(values) or np.abs(values).max() or 1.0)
    heights, edges = np.histogram(values, 1200, (values.min() - margin, values.max() + margin), weights=masses)
    smooth = scipy.ndimage.gaussian_filter1d(heights, 4, truncate=8) / np.diff(edges)
    lowest = max(masses.min(), 0.1 / problem.dim) / (100 * np.diff(edges)[0])
    density.fill_between((edges[1:] + edges[:-1]) / 2, np.maximum(smooth, lowest), lowest, color="0.35", linewidth=0)
    density.set(yscale="log", ylim=(lowest, None), xlabel="eigenvalue", ylabel="density")
    sizes = np.abs(values)
    top = 2 * max(sizes.max(), 1.0)
    grid = np.geomspace(max(sizes[sizes > 0].min(initial=1.0) / 2, 1e-12 * top), top, 600)
    shares = np.cumsum(np.histogram(sizes, np.concatenate([[0], grid]), weights=masses)[0])
    below.plot(grid, 100 * shares, color="0.2")
    below.axvline(1, color="0.6", linestyle="--", linewidth=0.8)
    below.set(xscale="log", xlabel="|eigenvalue|", ylabel="share below, %", ylim=(-2, 102))
    figure.suptitle(f"{source}, d = {problem.dim:,}", fontsize=10, parse_math=False)
    return figure


def label_log_axis(axis: Axis) -> None:
    """Matplotlib's own labels overlap on an axis of about one decade."""
    low, high = axis.get_view_interval()
    if high / low < 100:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)) if high / low > 5 else ticker.MaxNLocator(4))
        axis.set_major_formatter(ticker.StrMethodFormatter("{x:.3g}"))
    axis.set_minor_formatter(ticker.NullFormatter())
