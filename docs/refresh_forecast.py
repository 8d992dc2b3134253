"""Retrain the transformer whose snapshot is shipped, and redraw the README's figure of its forecasts."""

import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure

import sde_sim as ss
from sde_sim.forecasting.snapshot import EXAMPLE

DOCS = Path(__file__).parent
sys.path.append(str(DOCS.parent / "validation"))
STEPS = 1000
CHANGES = {"constant rate": 1.0, "linear cooldown": lambda step: 1 - step / STEPS, "a quarter of the rate": 0.25}


def main() -> None:
    from plain_training import checkpoint
    from recipes import EVERYDAY

    torch.set_num_threads(1)
    recipe = EVERYDAY["letter transformer"]
    model, optimizer = checkpoint(recipe)
    run = model, recipe.loss, recipe.data(), optimizer
    settings = {"batch_size": recipe.batch_size, "sampling": recipe.sampling, "rng": 0}
    snapshot = ss.Snapshot.from_torch(*run, **settings)
    snapshot.save(EXAMPLE)
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    ax = figure.add_subplot(title="Forecast from one checkpoint (lines), then measured (points)")
    for label, factor in CHANGES.items():
        curve = ss.forecast(snapshot, steps=STEPS, lr_factor=factor)
        real = ss.continue_training(*run, **settings, steps=STEPS, lr_factor=factor)
        print(label, ss.compare(real, curve, tolerance=0.25), flush=True)
        ss.plot.forecast(curve, real, label=label, ax=ax)
    figure.savefig(DOCS / "forecast.png", dpi=130)


if __name__ == "__main__":
    main()
