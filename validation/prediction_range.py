"""`predict` is right or refuses: against `run_optimizer`, on three seeded families drawn before any result is seen.

Everyday cases must be within 5% in every direction, and at most one in ten refused. Hostile cases are
often refused, and those that are not must be within 5% too, give or take the run's own 99% limits. So must
least squares with collinear, one-hot or unscaled columns, of which at most a quarter may be refused.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
from common import finish, parser, print_table
from families import Case, collinear_case, everyday_case, hostile_case, mean_error, variance_ratios
from matplotlib.figure import Figure

import sde_sim as ss

TOLERANCE = 0.05
PATHS = 128


def relaxation_steps(problem: ss.Quadratic, optimizer: ss.Optimizer) -> float:
    """From the settings alone, with v = diag(C) / b, so that the choice of cases owes nothing to `predict`."""
    hessian, noise = (np.diag(part) if part.ndim == 1 else part for part in (problem.hessian, problem.noise))
    gain = np.sqrt(optimizer.batch_size / np.diagonal(noise)) if optimizer.adaptive else np.ones(problem.dim)
    decay = optimizer.weight_decay * (np.ones(problem.dim) if optimizer.decoupled else gain)
    rate = optimizer.lr * np.linalg.eigvals(gain[:, None] * hessian + np.diag(decay)).real.min()
    return 1 / rate if rate else np.inf


def family(draw: Callable[[np.random.Generator], Case], seed: int, slowest: float) -> Iterator[Case]:
    rng = np.random.default_rng(seed)
    while True:
        if relaxation_steps(*(case := draw(rng))) <= slowest:
            yield case


def examine(cases: list[Case], relaxations: int, follows_v: bool = False) -> tuple[np.ndarray, Counter[str]]:
    """For each case that is predicted, the variance's error, the mean's and the run's own; and the refusals.

    With `follows_v`, some direction may relax only as fast as Adam's v does.
    """
    errors, refusals = [], Counter[str]()
    for seed, (problem, optimizer) in enumerate(cases):
        try:
            law = ss.predict(problem, optimizer)
        except ss.OutOfRangeError as error:
            refusals[str(error).split(":")[0].split(" = ")[0]] += 1
            continue
        slowest = relaxation_steps(problem, optimizer)
        if follows_v:
            slowest = max(slowest, 1 / (1 - optimizer.betas[1]))
        steps = round(max(relaxations * slowest * (4 + problem.dim), 30_000))
        run = ss.run_optimizer(problem, optimizer, paths=PATHS, steps=steps, progress=False, rng=seed)
        worst = np.abs(variance_ratios(law, run.estimate) - 1).max()
        errors.append((worst, mean_error(law, run.estimate), ss.compare(run, law).sampling_error))
    return np.array(errors), refusals


def main() -> None:
    options = parser(__doc__).parse_args()
    counts, slowest = ((8, 40, 8), 300) if options.quick else ((50, 2000, 200), 2e4)
    everyday = list(islice(family(everyday_case, 0, slowest), counts[0]))
    hostile = list(islice(family(hostile_case, 1, 300), counts[1]))
    collinear = list(islice(family(collinear_case, 2, min(slowest, 1500)), counts[2]))
    results = {
        "everyday": examine(everyday, 60),
        "hostile": examine(hostile, 100),
        "collinear": examine(collinear, 5 if options.quick else 30, follows_v=True),
    }
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    rows = []
    for axes, count, (name, (errors, refusals)) in zip(figure.subplots(1, 3), counts, results.items(), strict=True):
        variance, mean, sampling = errors.T
        spread = [f"{np.median(variance):.1%}", f"{variance.max():.1%}", (variance > TOLERANCE).sum()]
        rows.append([name, count, refusals.total(), *spread, f"{mean.max():.3f} sd", f"{np.median(sampling):.1%}"])
        axes.hist(100 * variance, np.linspace(0, max(6, 100 * variance.max()), 31), color="#0072B2")
        axes.axvline(100 * TOLERANCE, color="0.4", linestyle="--")
        axes.set(xlabel="error of the worst direction's variance, %", ylabel="cases")
        axes.set_title(f"{name}: {len(errors)} predicted, {refusals.total()} refused", fontsize=10)
    header = ["family", "cases", "refused", "median error", "largest", "over 5%", "mean, largest", "run's 99% limit"]
    print_table(header, rows)
    print()
    print_table(["refusals", "cases"], sum((refusals for _, refusals in results.values()), Counter()).most_common())
    (usual, refused), (rough, _), (tangled, unanswered) = results.values()
    checks = {
        "an everyday case is over 5% off": usual[:, 0].max() > TOLERANCE,
        "more than one everyday case in ten is refused": refused.total() > counts[0] / 10,
        "a hostile case is surely over 5% off": (rough[:, 0] - rough[:, 2]).max() > TOLERANCE,
        "a collinear case is surely over 5% off": (tangled[:, 0] - tangled[:, 2]).max() > TOLERANCE,
        "more than a quarter of the collinear cases are refused": unanswered.total() > counts[2] / 4,
    }
    finish(figure, options.out / "prediction_range.png", [words for words, failed in checks.items() if failed])


if __name__ == "__main__":
    main()
