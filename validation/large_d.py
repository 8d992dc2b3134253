"""Lemma 4 at the size of a network: d = 1e6 on a CPU and 1e8 on a GPU, with the pooled verdict.

The correct law must agree, and a law with one mode in a hundred 10% off must disagree.
"""

import time

import numpy as np
from common import OPTIMIZERS, finish, parser, print_table
from matplotlib.figure import Figure

import sde_sim as ss

H100_SECONDS = 20  # for one optimizer at d = 1e8


def check_optimizer(problem: ss.Quadratic, kind: type, axes, **run_options) -> list:
    began, optimizer = time.perf_counter(), kind(lr=1e-3, weight_decay=0.1, batch_size=64)
    law = ss.lemma4(problem, optimizer)
    run = ss.simulate(ss.sde(problem, optimizer), keep_final=False, backend="auto", **run_options)
    check, estimate = ss.compare(run, law), ss.pac_bayes.kl_estimate(run)
    seconds = time.perf_counter() - began
    score = (estimate.value - estimate.step_bias - ss.pac_bayes.kl(law)) / estimate.standard_error
    some = slice(None, None, max(problem.dim // 10**6, 1))
    ratios = run.estimate.variances[some] / law.variances[some]
    axes.hist(ratios, 120, density=True, log=True, histtype="step", color=OPTIMIZERS[kind], label=kind.label)
    spoiled = law.variances.copy()
    spoiled[::100] *= 1.1
    return [
        kind.label,
        check.verdict,
        ss.compare(run, ss.Gaussian(law.mean, spoiled)).verdict,
        f"{check.rms_relative_error:.2%}",
        f"{check.sampling_error:.2%}",
        f"{score:+.1f}",
        f"{run.paths * (run.burn_in + run.steps):,}",
        f"{run.backend} on {run.device}",
        f"{run.seconds:.1f}",
        f"{seconds:.1f}",
    ]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--device", default="cpu")
    arguments.add_argument("--dim", type=float, help="by default 1e6 on a CPU and 1e8 elsewhere")
    options = arguments.parse_args()
    on_cpu = options.device == "cpu"
    dim = int(options.dim or (5e4 if options.quick else 1e6 if on_cpu else 1e8))
    problem = ss.Quadratic.from_diagonal(np.geomspace(1e-6, 10, dim), minimum=0.01)
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    settings = {"device": options.device, "dtype": "float64" if on_cpu else "float32"}
    ss.simulate(ss.OrnsteinUhlenbeck([1.0], 1.0), steps=1, backend="auto", **settings)  # compiles
    rows = [check_optimizer(problem, kind, axes, rng=seed, **settings) for seed, kind in enumerate(OPTIMIZERS)]
    print(f"d = {dim:,}, {settings['dtype']}\n")
    header = ["optimizer", "Lemma 4", "1% spoiled", "RMS error", "one mode's noise", "KL z", "updates a mode"]
    print_table([*header, "back end", "simulate, s", "with verdict and KL, s"], rows)
    if not on_cpu and dim == 10**8:
        print()
        for label, *_, seconds in rows:
            result = "met" if float(seconds) <= H100_SECONDS else "MISSED"
            print(f"{label} validates d = 1e8 in {seconds} s, target {H100_SECONDS} on an H100: {result}")
    axes.set(xlabel="simulated / Lemma 4 variance of one mode", ylabel="density", title=f"d = {dim:,}")
    axes.legend(frameon=False)
    failures = [f"{row[0]}: {row[1]}, spoiled {row[2]}" for row in rows if row[1:3] != ["agree", "disagree"]]
    finish(figure, options.out / "large_d.png", failures)


if __name__ == "__main__":
    main()
