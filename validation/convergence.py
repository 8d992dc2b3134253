"""The AdamW paper's Theorems 1 to 3, run for the step counts that they prescribe.

Without weight decay, Equation 4 and each stage's halving must hold. With it the proof fails, and the last case shows
the claim failing too: it starts at the minimum of F, far from zero, where the prescribed count ignores the decay.
"""

import numpy as np
from common import finish, parser, print_table
from matplotlib.figure import Figure

import sde_sim as ss

theory = ss.convergence


def far_minimum() -> tuple[theory.Objective, list[float], theory.Constants]:
    """Huber's loss about 100, with uniform noise. Any positive initial gap is valid at the minimum."""
    objective = theory.Objective(
        loss=lambda x: np.where(abs(x - 100) < 1, (x - 100) ** 2 / 2, abs(x - 100) - 0.5),
        gradient=lambda x: np.clip(x - 100, -1, 1),
        stochastic_gradient=lambda x, rng: np.clip(x - 100, -1, 1) + rng.uniform(-1, 1, x.shape),
        vectorised=True,
    )
    return objective, [100.0], theory.Constants(smoothness=1, gradient_bound=2, noise_variance=1 / 3, initial_gap=0.01)


def main() -> None:
    options = parser(__doc__).parse_args()
    target, quadratic = (
        0.4 if options.quick else 0.15,
        ss.Quadratic.from_matrix([[1, 0.3], [0.3, 0.5]], noise=[0.05, 0.05]),
    )
    bowl = quadratic, [1.0, -1.0], theory.quadratic_constants(quadratic, x0=[1, -1], gradient_bound=2.5)
    cases = {
        "nonconvex, Theorem 1": (theory.nonconvex_example(), theory.theorem1, {"eps": 1}),
        "nonconvex, Theorem 2": (theory.nonconvex_example(), theory.theorem2, {"eps": 1, "target": 2 * target}),
        "quadratic, Theorem 1": (bowl, theory.theorem1, {"eps": 4}),
        "nonconvex, decay 0.1": (theory.nonconvex_example(), theory.theorem1, {"eps": 1, "weight_decay": 0.1}),
        "far minimum, decay 0.1": (far_minimum(), theory.theorem1, {"eps": 4, "weight_decay": 0.1}),
    }
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    rows, failures = [], []
    for seed, (name, ((problem, x0, constants), theorem, settings)) in enumerate(cases.items()):
        prescription = theorem(constants, **{"target": target} | settings)
        run = theory.run(problem, prescription, x0=x0, progress=False, rng=seed)
        shares = [
            f"{run.averages[key][-1] / limit:.3g} +/- {run.standard_errors[key] / limit:.1g}"
            for key, limit in run.limits.items()
        ]
        rows.append(
            [
                name,
                prescription.target,
                f"{prescription.steps:,}",
                *shares,
                "holds" if all(run.holds.values()) else "fails",
            ]
        )
        dashes = ["-", "--", "-.", ":", (0, (8, 2))][seed]
        left.loglog(
            run.steps / run.steps[-1], run.averages["gradient"] / run.limits["gradient"], linestyle=dashes, label=name
        )
        failures += [name] * ("decay" not in name and not all(run.holds.values()))
    print("Equation 4's averages as shares of their limits. For decay above 0 the guarantee is unproven.")
    print_table(["case", "target", "steps", "gradient", "step", "momentum", "Equation 4"], rows)
    left.axhline(1, color="0.5", linewidth=0.8)
    left.set(xlabel="share of the prescribed steps", ylabel="mean squared gradient / ε²")
    left.legend(fontsize=8, edgecolor="none")

    (objective, x0, constants), rows = theory.pl_example(), []
    for falling, marker in ((False, "o-"), (True, "s--")):
        stages = theory.theorem3(constants, target=5 if options.quick else 1.1, eps=30, falling=falling)
        stages = stages[: 0 if options.quick and falling else 2 if falling else None]
        runs, kind = (
            theory.stagewise(objective, stages, x0=x0, paths=256, progress=False, rng=0),
            "falling" if falling else "constant",
        )
        promised, reached = (
            constants.initial_gap / 2.0 ** np.arange(1, len(runs) + 1),
            [run.output_loss.mean() for run in runs],
        )
        for stage, (run, limit) in enumerate(zip(runs, promised, strict=True), 1):
            rows.append(
                [
                    kind,
                    stage,
                    f"{run.steps[-1]:,}",
                    f"{limit:.3g}",
                    f"{run.output_loss.mean():.2g} +/- {run.output_loss.std() / 16:.1g}",
                ]
            )
        right.semilogy(np.arange(1, len(runs) + 1), reached, marker, label=f"{kind} rate")
        if not falling:
            right.semilogy(np.arange(1, len(runs) + 1), promised, "_:", color="0.3", label="promised")
        failures += [f"stagewise, {kind} rate"] * bool((reached > promised).any())
    print()
    print_table(["Theorem 3, rate", "stage", "steps", "promised F - min F", "reached"], rows)
    right.set(xlabel="stage", ylabel="F − min F", xticks=[1, 2, 3])
    right.legend(fontsize=8, edgecolor="none")
    finish(figure, options.out / "convergence.png", failures)


if __name__ == "__main__":
    main()
