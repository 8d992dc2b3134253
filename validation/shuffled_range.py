"""With shuffled epochs, `predict` is right or refuses: against `run_optimizer`, on seeded least squares.

Its limits were set on other draws. What it predicts must be within 10% in every direction's variance and in the excess
loss, and at most one everyday case in ten may be refused.
"""

from collections import Counter
from itertools import islice

import numpy as np
import scipy.linalg
from common import finish, parser, print_table
from families import Case, everyday_shuffled_case, hostile_shuffled_case, mean_error, variance_ratios
from matplotlib.figure import Figure
from prediction_range import family, relaxation_steps

import sde_sim as ss

TOLERANCE = 0.1
PATHS = 64


def moving_part(law: ss.Gaussian, measured: ss.Gaussian) -> list[ss.Gaussian]:
    """Both laws, without the directions in which neither moves, as SGD does not along redundant columns."""
    axes = scipy.linalg.orth(law.covariance + measured.covariance, rcond=1e-12)
    return [ss.Gaussian(each.mean @ axes, axes.T @ each.covariance @ axes) for each in (law, measured)]


def examine(cases: list[Case]) -> tuple[np.ndarray, Counter[str]]:
    """For each case that is predicted, the errors in the variance, the excess loss and the mean; and the refusals."""
    errors, refusals = [], Counter[str]()
    for seed, (problem, optimizer) in enumerate(cases):
        try:
            law = ss.predict(problem, optimizer)
        except ss.InputError as error:
            refusals[str(error).split(":")[0].split(" = ")[0].split(". ")[0]] += 1
            continue
        steps = round(max(150 * relaxation_steps(problem, optimizer), 30_000))
        measured = ss.run_optimizer(problem, optimizer, paths=PATHS, steps=steps, progress=False, rng=seed).estimate
        laws = moving_part(law, measured)
        loss = problem.excess_loss(law) / problem.excess_loss(measured)
        errors.append((np.abs(variance_ratios(*laws) - 1).max(), abs(loss - 1), mean_error(*laws)))
    return np.array(errors), refusals


def main() -> None:
    options = parser(__doc__).parse_args()
    counts, slowest = ((3, 10), 100) if options.quick else ((100, 800), 600)
    results = {
        "everyday": examine(list(islice(family(everyday_shuffled_case, 3, slowest), counts[0]))),
        "hostile": examine(list(islice(family(hostile_shuffled_case, 4, min(slowest, 400)), counts[1]))),
    }
    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    rows, failures = [], []
    for axes, count, (name, (errors, refusals)) in zip(figure.subplots(1, 2), counts, results.items(), strict=True):
        variance, loss, mean = errors.T
        spread = [f"{value:.1%}" for value in (np.median(variance), variance.max(), loss.max())]
        rows.append([name, count, refusals.total(), *spread, f"{mean.max():.3f} sd"])
        failures += [f"a case of the {name} family is over 10% off"] * bool(errors[:, :2].max() > TOLERANCE)
        axes.hist(100 * variance, np.linspace(0, max(11, 100 * variance.max()), 34), color="#0072B2")
        axes.axvline(100 * TOLERANCE, color="0.4", linestyle="--")
        axes.set(xlabel="error of the worst direction's variance, %", ylabel="cases")
        axes.set_title(f"{name}: {len(errors)} predicted, {refusals.total()} refused", fontsize=10)
    print_table(["family", "cases", "refused", "median error", "largest", "loss, largest", "mean, largest"], rows)
    print()
    print_table(["refusals", "cases"], sum((refusals for _, refusals in results.values()), Counter()).most_common())
    failures += ["more than one everyday case in ten is refused"] * (results["everyday"][1].total() > counts[0] / 10)
    finish(figure, options.out / "shuffled_range.png", failures)


if __name__ == "__main__":
    main()
