"""The times of each workload, as a row of a table, against the targets, and in a plot."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path

from timing import report_targets

LARGE = 0.005  # seconds; below this, a time is mostly the fixed cost of a call
HEADER = f"{'':<22}{'ours, ms':>9}  {'fastest peer':<12}{'ms':>9}{'lead':>8}  {'size':<7}{'tier':<10}check"


@dataclass(frozen=True)
class Row:
    name: str
    ours: float  # seconds
    peers: dict[str, float]
    tier: str  # the back end that our run reports, if it does
    check: str  # our answer against the first peer's
    pilot: float | None = None  # the share of our time

    @property
    def fastest(self) -> str:
        return min(self.peers, key=self.peers.get)

    @property
    def lead(self) -> float:
        return self.peers[self.fastest] / self.ours

    @property
    def is_large(self) -> bool:
        return self.peers[self.fastest] >= LARGE

    def __str__(self) -> str:
        times = f"{1e3 * self.ours:>9.2f}  {self.fastest:<12}{1e3 * self.peers[self.fastest]:>9.2f}{self.lead:>8.3g}"
        pilot = "" if self.pilot is None else f"pilot {self.pilot:.0%}"
        size = "large" if self.is_large else "small"
        return f"{self.name:<22}{times}  {size:<7}{self.tier:<10}{self.check:<24}{pilot}".rstrip()


def report_leads(rows: list[Row]) -> None:
    targets = []
    if large := [row for row in rows if row.is_large]:
        least, mean = min(large, key=lambda row: row.lead), statistics.geometric_mean(row.lead for row in large)
        targets.append((f"geometric mean lead of the {len(large)} large workloads", mean, 2.5))
        targets.append((f"least lead of those, {least.name}", least.lead, 0.8))
    for row in rows:
        if not row.is_large and "numpy" in row.peers:
            targets.append((f"{row.name}: NumPy loop / ours", row.peers["numpy"] / row.ours, 1))
    report_targets(targets)


def draw(rows: list[Row], titles: dict[str, str], path: Path) -> None:
    """Draw the leads, largest first. They run down two columns, so that the picture fits on a screen."""
    from matplotlib.figure import Figure

    rows = sorted(rows, key=lambda row: row.lead, reverse=True)
    height = math.ceil(len(rows) / 2)
    figure = Figure(figsize=(8.4, 1.1 + 0.185 * height), layout="constrained")
    for ax, column in zip(figure.subplots(1, 2, sharex=True), (rows[:height], rows[height:]), strict=True):
        for place, row in enumerate(column):
            ax.scatter(row.lead, place, s=36, color="#0072B2" if row.is_large else "white", ec="#0072B2", zorder=3)
            side = 1 if row.lead >= 1 else -1  # away from the line
            style = {"textcoords": "offset points", "ha": "left" if side > 0 else "right", "va": "center", "size": 8}
            ax.annotate(f"{float(f'{row.lead:.2g}'):g}", (row.lead, place), (6 * side, 0), **style)
        ax.axvline(1, color="0.3", linewidth=1)
        ax.grid(axis="y", color="0.93")
        ax.set_yticks(range(len(column)), [titles[row.name] for row in column], fontsize=9)
        ax.set(xscale="log", xlim=(min(rows[-1].lead, 1) / 20, 4 * max(rows[0].lead, 1)), ylim=(height - 0.3, -0.7))
        ax.xaxis.set_major_formatter("{x:g}")
    figure.supxlabel("the fastest peer's time over sde_sim's (above 1, sde_sim is faster)", fontsize="medium")
    title = f"{len(rows)} workloads on one thread. A dot is hollow if the peer takes under {1e3 * LARGE:g} ms."
    figure.suptitle(title, fontsize="medium")
    figure.savefig(path, dpi=130)
