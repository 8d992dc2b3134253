"""Retrain the transformer whose recording is shipped, and redraw the README's figure of its forecasts."""

import sys
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import sde_sim as ss
from sde_sim.forecasting.loss.recording import EXAMPLE

DOCS = Path(__file__).parent
sys.path.append(str(DOCS.parent / "validation"))
LABELS = {"constant": "constant rate", "linear": "linear cooldown", "last fifth": "cooldown in the last fifth"}


def main() -> None:
    from recorded_runs import PLANS, SHIPPED

    torch.set_num_threads(1)
    measured = SHIPPED.run(EXAMPLE, LABELS)
    law = ss.fit_loss()
    steps = law.last_step
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    ax = figure.add_subplot(title="Forecast from a recording (lines), then trained (circles)")
    for plan, label in LABELS.items():
        curve = law.forecast(steps=steps, lr=law.lr * PLANS[plan][0](np.arange(steps) / steps))
        print(label, curve, f"measured {measured[plan]:.4g}", sep="\n")
        colour = ss.plot.forecast(curve, label=label, ax=ax).lines[-1].get_color()
        ax.plot(2 * steps, measured[plan], "o", color=colour, markerfacecolor="white")
    figure.savefig(DOCS / "forecast.png", dpi=130)


if __name__ == "__main__":
    main()
