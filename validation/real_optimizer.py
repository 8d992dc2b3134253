"""Each model's error against the real AdamW over batch size and learning rate, and the square-root scaling rule.

`predict` must be within 5% wherever it answers. Under the rule, a batch κ times larger with lr √κ, betas
1 − κ(1 − β), eps / √κ and weight decay √κ must give the same law at 1/κ of the steps, within 5%.
"""

import math

import numpy as np
from common import finish, parser, print_table, rotated
from families import mean_error, variance_ratios
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

import sde_sim as ss

PROBLEM = ss.Quadratic.from_matrix(rotated([0.05, 0.3, 1, 4]), minimum=np.full(4, 0.5))
MODELS = ("paper", "diagonal", "self-consistent", "nonlinear", "predict")


def law_of(model: str, optimizer: ss.AdamW, seed: int) -> ss.Gaussian:
    if model == "predict":
        return ss.predict(PROBLEM, optimizer)
    process = ss.sde(PROBLEM, optimizer, model=model)
    return ss.simulate(process, rng=seed, progress=False).estimate if model == "nonlinear" else process.stationary()


def factors(optimizer: ss.AdamW, seed: int) -> list[float]:
    """For each model, the factor by which its variance is off in the worst direction; NaN if it refuses."""
    measured, found = ss.run_optimizer(PROBLEM, optimizer, rng=2 * seed, progress=False).estimate, []
    for model in MODELS:
        try:
            found.append(
                np.exp(np.abs(np.log(variance_ratios(law_of(model, optimizer, 2 * seed + 1), measured))).max())
            )
        except ss.OutOfRangeError:
            found.append(np.nan)
    return found


def draw_maps(figure: Figure, errors: np.ndarray, batches: list[int], rates: list[float]) -> None:
    panels = figure.subplots(1, len(MODELS), sharey=True)
    for axes, model, grid in zip(panels, MODELS, np.moveaxis(errors, -1, 0), strict=True):
        image = axes.imshow(np.maximum(grid - 1, 0.01), norm=LogNorm(0.01, 50), cmap="cividis", origin="lower")
        for (row, column), value in np.ndenumerate(grid):
            text, colour = "-" if np.isnan(value) else f"{value:.3g}", "w" if value < 1.7 else "k"
            axes.text(column, row, text, ha="center", va="center", fontsize=7, color=colour)
        axes.set_xticks(range(len(rates)), [f"{lr:g}" for lr in rates], fontsize=7, rotation=45)
        axes.set_yticks(range(len(batches)), batches)
        axes.set(title=model, xlabel="learning rate")
    panels[0].set_ylabel("batch size")
    figure.colorbar(image, ax=panels, label="worst factor − 1", shrink=0.8)
    figure.suptitle(
        "The factor by which each model's variance is off, in its worst direction (-: refused)", fontsize=10
    )


def scaled_law(scale: int, power: float, paths: int) -> ss.Gaussian:
    """After about a quarter of the slowest relaxation time. The rule is power = 1/2."""
    betas, root = (1 - scale * 0.01, 1 - scale * 0.0005), math.sqrt(scale)
    optimizer = ss.AdamW(
        lr=1e-3 * scale**power, betas=betas, eps=1e-8 / root, weight_decay=0.1 * root, batch_size=scale
    )
    settings = {"steps": 1, "burn_in": 1600 // scale - 1, "paths": paths, "rng": scale, "progress": False}
    return ss.run_optimizer(PROBLEM, optimizer, x0=np.full(4, 0.45), **settings).estimate


def main() -> None:
    options = parser(__doc__).parse_args()
    batches = [1, 256] if options.quick else [1, 4, 16, 64, 256, 1024]
    rates = [1e-2, 3e-2] if options.quick else [3e-4, 1e-3, 3e-3, 1e-2, 3e-2]
    grid = [ss.AdamW(lr=lr, weight_decay=0.1, batch_size=batch) for batch in batches for lr in rates]
    errors = np.array([factors(optimizer, seed) for seed, optimizer in enumerate(grid)])
    rows = [[each.batch_size, each.lr, *(f"{f:.2f}" for f in row)] for each, row in zip(grid, errors, strict=True)]
    print_table(["batch", "lr", *MODELS], rows)
    failures = ["predict is over 5% off"] * bool(np.nanmax(errors[:, -1]) > 1.05)

    paths = 2**16 if options.quick else 2**18
    reference, rows = scaled_law(1, 0.5, paths), []
    for name, power in (("square root", 0.5), ("lr unchanged", 0.0), ("linear", 1.0)):
        for scale in (4, 16):
            law = scaled_law(scale, power, paths)
            low, high = variance_ratios(law, reference)
            rows.append([name, scale, f"{low:.3f} to {high:.3f}", f"{mean_error(law, reference):.3f} sd"])
            if (max(1 - low, high - 1) < 0.05) != (power == 0.5):
                failures.append(f"scaling by {name} at {scale} times the batch: {rows[-1][2]}")
    print()
    print_table(["rule", "batch factor", "variance / that at batch 1", "mean's error"], rows)
    figure = Figure(figsize=(12, 3.7), layout="constrained")
    draw_maps(figure, errors.reshape(len(batches), len(rates), -1), batches, rates)
    finish(figure, options.out / "real_optimizer.png", failures)


if __name__ == "__main__":
    main()
