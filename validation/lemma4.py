"""Lemma 4: the SDEs of AdamW and Adam+L2 settle at the printed covariances, over several spectra and decays."""

from common import OPTIMIZERS, finish, parser, print_table, spectra
from matplotlib.figure import Figure

import sde_sim as ss


def main() -> None:
    options = parser(__doc__).parse_args()
    decays = (0.5,) if options.quick else (0.0, 0.01, 0.1, 1.0)
    cases = [(*case, kind, decay) for case in spectra(options.quick).items() for kind in OPTIMIZERS for decay in decays]
    figure = Figure(figsize=(7, 1.5 + 0.2 * len(cases)), layout="constrained")
    axes = figure.subplots()
    rows, failures, labels = [], [], []
    for seed, (name, problem, kind, decay) in enumerate(cases):
        optimizer = kind(lr=1e-3, weight_decay=decay, batch_size=64)
        run = ss.simulate(ss.sde(problem, optimizer), rng=seed)
        check = ss.compare(run, ss.lemma4(problem, optimizer))
        errors = (f"{error:.2%}" for error in (check.max_relative_error, check.sampling_error, check.step_bias))
        rows.append([name, kind.label, decay, check.verdict, *errors, run.shortcut or "none"])
        labels.append(f"{name}, {kind.label}, λ = {decay:g}")
        axes.plot(check.ratio_interval, [seed, seed], color=OPTIMIZERS[kind], linewidth=3)
        if check.verdict != "agree":
            failures.append(f"{name}, {kind.label}, decay {decay}: {check.reason}")
    print_table(["problem", "optimizer", "decay", "verdict", "error", "sampling", "step bias", "shortcut"], rows)
    axes.axvspan(0.95, 1.05, color="0.92", zorder=0)
    axes.set_yticks(range(len(cases)), labels, fontsize=8)
    axes.set(xlabel="simulated / Lemma 4 variance:\n99% range over all directions (grey: tolerance)")
    axes.set_ylim(len(cases) - 0.5, -0.5)
    finish(figure, options.out / "lemma4.png", failures)


if __name__ == "__main__":
    main()
