"""The verdict is honest: how often each answer comes, over many seeds, at default settings.

The correct law must get "agree" on 97.5% of the seeds. A law exactly at the edge of the tolerance
may get a firm verdict on 2%. The KL's 95% interval must cover the Euler chain's KL on 90% to 99%.
"""

from collections import Counter

import numpy as np
import scipy.stats
from common import finish, parser, print_table, rotated
from matplotlib.figure import Figure

import sde_sim as ss

TOLERANCE = 0.05


def cases(quick: bool) -> dict[str, ss.OrnsteinUhlenbeck]:
    adamw, adam_l2 = (kind(weight_decay=0.1, batch_size=64) for kind in (ss.AdamW, ss.AdamL2))
    processes = {
        "one mode": ss.sde(ss.Quadratic.from_diagonal([1.0], minimum=[1.0]), adamw),
        "stiff matrix, d = 6": ss.sde(ss.Quadratic.from_matrix(rotated(np.geomspace(0.1, 1e7, 6))), adamw),
    }
    if not quick:
        processes |= {
            "diagonal, d = 4": ss.sde(ss.Quadratic.from_diagonal([0.05, 0.3, 1, 4], minimum=1.0), adamw),
            "spectrum, d = 500": ss.sde(ss.Quadratic.from_spectrum(np.geomspace(1e-6, 10, 500)), adam_l2),
            "diabetes, AdamW": ss.sde(ss.example_quadratic(), adamw),
            "diabetes, Adam+L2": ss.sde(ss.example_quadratic(), adam_l2),
        }
    return processes


def edge_laws(law: ss.Gaussian) -> dict[str, ss.Gaussian]:
    """Laws against which the true one is exactly at the tolerance."""
    if law.is_diagonal:
        whole, widest = law.variances, np.where(np.arange(law.dim) == law.variances.argmax(), law.variances, 0)
        step = np.sqrt(widest)
    else:
        values, basis = np.linalg.eigh(law.covariance)
        step = np.sqrt(values[-1]) * basis[:, -1]
        whole, widest = law.covariance, np.outer(step, step)
    return {
        "all +5%": ss.Gaussian(law.mean, whole / (1 + TOLERANCE)),
        "all -5%": ss.Gaussian(law.mean, whole / (1 - TOLERANCE)),
        "one +5%": ss.Gaussian(law.mean, whole + widest * (1 / (1 + TOLERANCE) - 1)),
        "one -5%": ss.Gaussian(law.mean, whole + widest * (1 / (1 - TOLERANCE) - 1)),
        "mean 0.05 sd": ss.Gaussian(law.mean + TOLERANCE * step, whole),
    }


def chain_law(process: ss.OrnsteinUhlenbeck, run: ss.Run) -> ss.Gaussian:
    if np.ndim(run.dt) == 0:
        return process.euler_stationary(run.dt)
    law = process.stationary()
    return ss.Gaussian(law.mean, law.variances / (1 - process.rates * run.dt / 2))


def tally(process: ss.OrnsteinUhlenbeck, seeds: int) -> Counter[str]:
    law, counts = process.stationary(), Counter[str]()
    edges = edge_laws(law)
    for seed in range(seeds):
        run = ss.simulate(process, rng=seed, progress=False)
        counts["agree"] += ss.compare(run, law).verdict == "agree"
        for name, edge in edges.items():
            counts[name] += ss.compare(run, edge).verdict != "inconclusive"
        low, high = ss.pac_bayes.kl_estimate(run).interval
        counts["KL covered"] += low <= ss.pac_bayes.kl(chain_law(process, run)) <= high
    return counts


def main() -> None:
    options = parser(__doc__).parse_args()
    seeds = 100 if options.quick else 200
    # 90% to 99% is a 99.5% range for 200 seeds; fewer seeds get the binomial range of that size.
    fewest, most = scipy.stats.binom.interval(0.995, seeds, 0.95) if options.quick else (0.9 * seeds, 0.99 * seeds)
    results = {name: tally(process, seeds) for name, process in cases(options.quick).items()}
    failures = []
    for name, counts in results.items():
        agree, *firm, covered = counts.values()
        if agree < 0.975 * seeds or max(firm) > 0.02 * seeds or not fewest <= covered <= most:
            failures.append(f"{name}: {dict(counts)}")
    print(f"Of {seeds} seeds: agreement with the correct law, firm verdicts on edge laws, KL intervals that cover\n")
    print_table(["problem", *counts], [[name, *counts.values()] for name, counts in results.items()])

    figure = Figure(figsize=(9, 3), layout="constrained")
    panels = {
        'correct law: "agree"': (lambda c: c["agree"], (97.5, 100)),
        "worst edge law: firm verdict": (lambda c: max(list(c.values())[1:-1]), (0, 2)),
        "KL's 95% interval covers": (lambda c: c["KL covered"], (100 * fewest / seeds, 100 * most / seeds)),
    }
    for axes, (title, (read, target)) in zip(figure.subplots(1, 3, sharey=True), panels.items(), strict=True):
        axes.plot([100 * read(counts) / seeds for counts in results.values()], list(results), "o", color="#0072B2")
        axes.axvspan(*target, color="0.92", zorder=0)
        axes.set(xlabel="% of seeds (grey: target)")
        axes.set_title(title, fontsize=10)
    finish(figure, options.out / "calibration.png", failures)


if __name__ == "__main__":
    main()
