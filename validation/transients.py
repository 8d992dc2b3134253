"""Three published results about a finite time. Each of the first three functions is all that a user would write."""

import numpy as np
from common import finish, parser, print_table
from matplotlib.figure import Figure

import sde_sim as ss


def weak_error(optimizer, noise, steps):
    """Li, Tai and E (2017): at a fixed time, the SDE's mean loss differs from the optimizer's by order lr."""
    problem = ss.Quadratic.from_diagonal([1.0], noise=[noise])
    real = ss.evolve(problem, optimizer, x0=1, steps=steps).excess_loss[-1]
    sde = ss.sde(problem, optimizer, model="self-consistent", noise="problem")
    return problem.excess_loss(sde.at(steps * optimizer.lr, x0=1)) - real


def scaled_adam(factor, power):
    """Malladi and others (2022): Adam keeps its loss, for each example, if its rate grows as the batch size's root."""
    problem = ss.Quadratic.from_diagonal([0.25, 1.0], noise=[16.0, 16.0])
    betas = (1 - 0.01 * factor, 1 - 0.001 * factor)
    optimizer = ss.AdamW(lr=1e-3 * factor**power, betas=betas, weight_decay=0, batch_size=factor)
    return ss.evolve(problem, optimizer, x0=0.5, steps=32_000 // factor).excess_loss[:: 32 // factor]


def steps_against_batch_size(size, rates, batch_sizes, ax):
    """Zhang and others (2019): momentum helps large batches, and an average of the weights helps small ones."""
    problem = ss.Quadratic.from_spectrum(1 / np.arange(1, size + 1))
    settings = {"x0": 1, "target_loss": 0.01, "lr": rates, "batch_size": batch_sizes, "steps": 20 * size}
    grid = ss.sweep(problem, ss.SGD, momentum=[0, 0.9], average=[0, 0.99], **settings)
    ss.plot.steps_to_target(grid, ax=ax)
    return grid


def check_weak_errors(ax):
    counts = 100 * 2 ** np.arange(6)

    def adamw(lr, beta2):
        return ss.AdamW(lr=lr, betas=(0.9, beta2), weight_decay=0.1 * lr, batch_size=1)

    cases = {
        "SGD": lambda n: weak_error(ss.SGD(lr=1 / n, batch_size=1), 1.0, n),
        # Malladi's limit: the noise grows as the rate falls, and a step lasts lr² of the SDE's time.
        "AdamW, noise ∝ 1 / lr": lambda n: weak_error(adamw(n**-0.5, 1 - 1 / n), float(n), n),
        "AdamW, fixed noise": lambda n: weak_error(adamw(1 / n, 0.999), 1.0, n),
    }
    orders = {}
    for name, error in cases.items():
        errors = np.abs([error(int(count)) for count in counts])
        orders[name] = -np.polyfit(np.log(counts[2:]), np.log(errors[2:]), 1)[0]
        ax.loglog(1 / counts, errors, "o-", label=f"{name}: order {orders[name]:.2f}")
    ax.set(xlabel="step, in the SDE's time", ylabel="error of the SDE's loss at time 1", title="Weak error")
    ax.legend(fontsize="small")
    print_table(["optimizer", "weak order"], [[name, f"{order:.2f}"] for name, order in orders.items()])
    return [] if abs(orders["SGD"] - 1) < 0.05 else ["The weak order for SGD, which can be derived, is not 1."]


def check_square_root_rule(ax):
    factors = (2, 4, 8, 16, 32)
    base = scaled_adam(1, 0)
    examples = 32 * np.arange(base.size)
    ax.semilogy(examples, base, color="0.6", linewidth=5, label="batch size 1")
    rows = []
    for name, power in (("square root", 0.5), ("linear", 1), ("fixed", 0)):
        curves = {factor: scaled_adam(factor, power) for factor in factors}
        rows.append([name, *(f"{np.abs(curve / base - 1).max():.1%}" for curve in curves.values())])
        ax.semilogy(examples, curves[8], label=f"batch size 8, {name} rate")
    ax.set(xlabel="examples", ylabel="excess loss", title="Scaling Adam's rate")
    ax.legend(fontsize="small")
    print("\nThe largest change in the loss, from that of batch size 1:")
    print_table(["rate", *(f"batch size {factor}" for factor in factors)], rows)


def check_batch_sizes(ax, quick):
    size, spacing = (200, 1) if quick else (10_000, 0.5)
    rates = 1.9 * 2.0 ** -np.arange(-1, 11, spacing)
    grid = steps_against_batch_size(size, rates, 4 ** np.arange(2, 10), ax)
    ax.set_title("The noisy quadratic model")
    print(f"\nSteps to a loss of 0.01 at d = {size:,}, at the best rate:")
    steps = grid.fewest_steps.stack(case=["momentum", "average"])
    rows = [
        [*case, *(f"{count:,.0f}" for count in steps.sel(case=case).values), f"{critical:,.0f}"]
        for case, critical in zip(steps.case.values, grid.critical_batch_size.values.ravel(), strict=True)
    ]
    print_table(["momentum", "average", *(f"b = {size:,}" for size in grid.batch_size.values), "critical b"], rows)


def main():
    options = parser(__doc__).parse_args()
    figure = Figure(figsize=(15, 4.4), layout="constrained")
    axes = figure.subplots(1, 3)
    failures = check_weak_errors(axes[0])
    check_square_root_rule(axes[1])
    check_batch_sizes(axes[2], options.quick)
    finish(figure, options.out / "transients.png", failures)


if __name__ == "__main__":
    main()
