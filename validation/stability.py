"""Figures 1 to 4 of the stability paper at full width, with a verdict on each claim, and its bounds on a small problem.

A claim of the paper may fail. The script fails if a final value is more than three standard errors from an independent
reproduction with the same choices, or if a bound is below what it bounds.
"""

from itertools import pairwise, product

import numpy as np
import scipy.stats
from common import claim, finish, parser, print_table
from matplotlib.figure import Figure

import sde_sim as ss

BETAS = (0.5, 0.9, 0.99, 0.999)
TASKS = {"reg": (10_000, 1e-3, 1.0, 5), "cls": (5_000, 1e-4, 5.0, 3)}  # steps, Adam's rate, AdamW's decay, batch size
# The final distance and gap over 20 trials in that reproduction: Adagrad, Adam at each of BETAS, AdamW.
REPRODUCED = {
    "reg": [(0.169, 0.112), (3.14, 0.395), (3.69, 0.473), (3.87, 0.504), (3.31, 0.499), (1.04, 0.126)],
    "cls": [(0.080, 0.063), (0.308, 0.157), (0.364, 0.149), (0.329, 0.137), (0.184, 0.099), (0.272, 0.037)],
}
ADAM = "Adam, β2 = 0.999"


def experiment(name: str, trials: int) -> dict:
    steps, lr, decay, batch = TASKS[name]
    optimizers = {"Adagrad": ss.Adagrad(lr=1e-3, batch_size=batch)}
    optimizers |= {f"Adam, β2 = {beta}": ss.AdamL2(lr=lr, betas=(0, beta), batch_size=batch) for beta in BETAS}
    optimizers["AdamW"] = ss.AdamW(lr=lr, betas=(0, 0.999), weight_decay=decay, batch_size=batch)
    task, options = ss.stability.paper_task(name), {"steps": steps, "trials": trials, "progress": False, "rng": 0}
    return {label: ss.stability.twin_runs(task, optimizer, **options) for label, optimizer in optimizers.items()}


def claims(runs: dict) -> dict[str, str]:
    """Trials are paired. Positive differences favour the paper."""
    adagrad, later = runs["Adagrad"], runs["Adagrad"].steps >= runs["Adagrad"].steps[-1] / 10
    slopes = np.polyfit(np.log(adagrad.steps[later]), np.log(adagrad.distance[:, later]).T, 1)[0]
    found = {"1: Adagrad's distance is sublinear (1 - slope)": claim(1 - slopes)}
    for quantity in ("distance", "gap"):
        final = {label: getattr(each, quantity)[:, -1] for label, each in runs.items()}
        found[f"2: Adagrad's {quantity} is below Adam's"] = claim(final[ADAM] - final["Adagrad"])
        for low, high in pairwise(BETAS):
            found[f"3: {quantity} falls from beta2 {low} to {high}"] = claim(
                final[f"Adam, β2 = {low}"] - final[f"Adam, β2 = {high}"]
            )
        found[f"4: AdamW's {quantity} is below Adam's"] = claim(final[ADAM] - final["AdamW"])
    return dict(sorted(found.items(), key=lambda item: item[0][0]))


def against_reproduction(name: str, runs: dict) -> tuple[list[list[str]], list[str]]:
    rows, failures = [], []
    for (label, each), theirs in zip(runs.items(), REPRODUCED[name], strict=True):
        rows.append([name.upper(), label.replace("β", "beta")])
        for ends, value in zip((each.distance[:, -1], each.gap[:, -1]), theirs, strict=True):
            score = (ends.mean() - value) / (ends.std(ddof=1) * np.sqrt(1 / ends.size + 1 / 20))
            rows[-1] += [f"{ends.mean():.3f} +/- {scipy.stats.sem(ends):.3f}", f"{value:g} (z = {score:+.1f})"]
            failures += [f"{rows[-1][:2]}: z = {score:+.1f}"] * bool(abs(score) > 3)
    return rows, failures


def chain_of_bounds() -> list[str]:
    bounds, task, steps = ss.stability, ss.stability.cosine_task(), 1000
    rising = ss.RMSprop(lr=0.1, eps=1, convention="paper", batch_size=1)
    settings = {"steps": steps, "schedule": bounds.paper_schedule(rising, alpha=0.1)}
    adamw = ss.AdamW(lr=0.01, weight_decay=70, betas=(0, 0.8), eps=1, convention="paper", batch_size=1)
    chains = {
        "lr = c / t": [
            bounds.twin_runs(task, rising, trials=200, estimate=False, rng=0, **settings),
            *(bound(task.constants, rising, **settings) for bound in (bounds.recursion, bounds.theorem4)),
        ],
        "AdamW": [
            bounds.twin_runs(task, adamw, steps=steps, trials=200, estimate=False, rng=0),
            bounds.recursion(task.constants, adamw, steps=steps),
            *(bounds.adamw_bound(task.constants, adamw, sharp=sharp) for sharp in (True, False)),
        ],
    }
    rows, failures = [], []
    for name, (runs, *chain) in chains.items():
        values = [runs.distance[:, -1].mean(), *(bound.value for bound in chain)]
        rows += [
            [name, "measured", f"{values[0]:.4g}", ""],
            *([name, b.name, f"{b.value:.4g}", "vacuous" * b.vacuous] for b in chain),
        ]
        failures += [f"{name}: the chain is out of order"] * any(a > b * (1 + 1e-9) for a, b in pairwise(values))
    print_table(["cosine problem", "distance", "value", ""], rows)
    print(bounds.corollary3(task.constants, rising, **settings))
    return failures


def main() -> None:
    options = parser(__doc__).parse_args()
    results = {name: experiment(name, 20 if options.quick else 100) for name in (["reg"] if options.quick else TASKS)}
    figure = Figure(figsize=(6.6 * len(results), 9.5), layout="constrained")
    panels = figure.subplots(4, 2 * len(results))
    groups = {
        "Figure 1": ["Adagrad"],
        "Figure 2": ["Adagrad", ADAM],
        "Figure 3": [f"Adam, β2 = {b}" for b in BETAS],
        "Figure 4": [ADAM, "AdamW"],
    }
    for row, (title, labels) in zip(panels, groups.items(), strict=True):
        for axes, (name, quantity) in zip(row, product(results, ("distance", "gap")), strict=True):
            for label in labels:
                ss.plot.twins(results[name][label], quantity=quantity, label=label, ax=axes)
            axes.set_title(f"{title}, {name.upper()}", fontsize=10)
    tables, failures = zip(*(against_reproduction(*item) for item in results.items()), strict=True)
    print_table(
        ["task", "optimizer", "distance", "reproduced", "gap", "reproduced"], [row for table in tables for row in table]
    )
    verdicts = {name.upper(): claims(runs) for name, runs in results.items()}
    print()
    print_table(
        ["figure: claim (95%)", *verdicts],
        [[words, *(each[words] for each in verdicts.values())] for words in verdicts["REG"]],
    )
    network = ss.RMSprop(lr=1e-3, alpha=0.999, convention="paper", batch_size=1)
    print(
        "\nWith REG's estimates, if its batch size were 1:",
        ss.stability.recursion(results["reg"][ADAM].estimates, network, steps=10_000),
        "",
        sep="\n",
    )
    finish(
        figure,
        options.out / "stability.png",
        [*(failure for found in failures for failure in found), *chain_of_bounds()],
    )


if __name__ == "__main__":
    main()
