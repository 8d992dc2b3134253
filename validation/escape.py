"""Which optimizer leaves a sharp or a flat well sooner, and how far Lemma 4 holds beside a quartic term."""

import warnings
from functools import partial

import numpy as np
from common import finish, parser, print_table
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.integrate import cumulative_trapezoid, dblquad, trapezoid

import sde_sim as ss
from sde_sim.first_passage.result import Escape

DEPTH = 0.15
NOISE = 2.0  # one gradient's standard deviation, everywhere
WIDTHS = {"sharp": 0.5, "flat": 1.5}
TAILS = {"Gaussian": None, "stable, α = 1.5": 1.5}
# Adam divides by the noise, so under Gaussian noise all three take steps of one size.
SGD = ss.SGD(lr=0.05 / NOISE, batch_size=1)
OPTIMIZERS = [SGD, *(kind(lr=0.05, weight_decay=0.01, batch_size=1) for kind in (ss.AdamW, ss.AdamL2))]


def well(width: float) -> ss.Objective:
    """Its rim is at ±width."""

    def gradient(x: np.ndarray) -> np.ndarray:
        return DEPTH * np.pi / (2 * width) * np.sin(np.pi * x / width)

    return ss.Objective(
        loss=lambda x: DEPTH * np.sin(np.pi * x[:, 0] / (2 * width)) ** 2,
        gradient=gradient,
        stochastic_gradient=lambda x, rng: gradient(x) + rng.normal(0, NOISE, x.shape),
        vectorised=True,
    )


def exact_sgd_steps(width: float) -> float:
    """The mean from the centre, by solving T(x) = 1 + E T(next x) on a grid."""
    edges = np.linspace(-width, width, 1002)
    x = (edges[1:] + edges[:-1]) / 2
    spread = SGD.lr * NOISE
    scores = (x - (x - SGD.lr * well(width).gradient(x))[:, None]) / spread
    moves = np.exp(-(scores**2) / 2) * (x[1] - x[0]) / (spread * np.sqrt(2 * np.pi))
    return np.linalg.solve(np.eye(x.size) - moves, np.ones(x.size))[x.size // 2]


def escapes(axes: list[Axes], paths: int, max_time: int) -> list[str]:
    rows, failures = [], []
    panels = iter(axes)
    for tail, index in TAILS.items():
        means = {}
        for name, width in WIDTHS.items():
            ax = next(panels)
            ax.set_title(f"{name} well, {tail}", fontsize="medium")
            for optimizer in OPTIMIZERS:
                settings = {"paths": paths, "max_time": max_time, "tail_index": index, "progress": False, "rng": 0}
                out = means[optimizer, name] = ss.escape(well(width), optimizer, x0=0, radius=width, **settings)
                ss.plot.survival(out, ax=ax)
                if optimizer is SGD and index is None and not out.censored:
                    exact = exact_sgd_steps(width)
                    print(f"SGD in the {name} well takes exactly {exact:,.0f} steps.")
                    if abs(out.mean - exact) > 4 * out.standard_error:
                        failures.append(f"SGD took {out.mean:,.0f} steps in the {name} well, not {exact:,.0f}")
        for optimizer in OPTIMIZERS:
            sharp, flat = (means[optimizer, name] for name in WIDTHS)
            rows.append([tail, optimizer.label, worded(sharp), worded(flat)])
    print_table(["noise", "optimizer", "steps to leave the sharp well", "the flat well"], rows)
    return failures


def worded(out: Escape) -> str:
    if out.censored:
        return f"over {out.mean:,.0f} ({out.censored / len(out.times):.0%} censored)"
    return f"{out.mean:,.0f} ± {out.standard_error:,.0f}"


def quartic(ax: Axes, shares: list[float], steps: int) -> list[str]:
    """The loss is x²/2 + γx⁴/4. A share is the quartic force over the linear one, at one of Lemma 4's sd."""
    problem, optimizer = ss.Quadratic.from_diagonal([1.0]), ss.AdamW(lr=1e-3, weight_decay=0.1, batch_size=64)
    variance = ss.lemma4(problem, optimizer).variances.item()
    linear = ss.sde(problem, optimizer)
    rate, spread = linear.drift.item(), linear.diffusion.item()
    x = np.linspace(-8, 8, 4001) * np.sqrt(variance)
    rows, failures, points = [], [], []
    for share in shares:
        cubic = (rate - optimizer.weight_decay) * share / variance

        def drift(x: np.ndarray, cubic: float = cubic) -> np.ndarray:
            return -rate * x - cubic * x**3

        dt = 0.004 / (rate * np.sqrt(1 + 9 * share))
        run = ss.simulate(ss.Diffusion(drift, spread), dt=dt, steps=steps, burn_in=5000, progress=False, rng=0)
        measured = run.estimate.variances.item()
        error = np.linalg.norm(run.moments.covariance_errors) / measured
        potential = -cumulative_trapezoid(drift(x), x, initial=0) * 2 / spread**2
        density = np.exp(potential.min() - potential)
        gibbs = trapezoid(x**2 * density, x) / trapezoid(density, x)
        points.append([share, variance / measured - 1, error * variance / measured, variance / gibbs - 1])
        rows.append([f"{share:g}", "{:.1%} ± {:.1%}".format(*points[-1][1:3]), f"{points[-1][3]:.1%}"])
        if abs(measured / gibbs - 1) > 4 * error + 0.003:  # the second is the step's own bias
            failures.append(f"at a share of {share:g} the variance is {measured / gibbs:.3f} times Gibbs's")
    print()
    print_table(["quartic share", "Lemma 4's variance is too large by", "by Gibbs's law"], rows)
    shares, measured, errors, exact = np.transpose(points)
    ax.plot(shares, 100 * exact, color="0.4", label="Gibbs's law")
    ax.errorbar(shares, 100 * measured, 200 * errors, fmt="o", color="#0072B2", label="simulated")
    ax.set(xscale="log", yscale="log", xlabel="quartic force over linear force, at 1 sd")
    ax.set_ylabel("Lemma 4's variance is too large by, %")
    ax.legend(edgecolor="none", fontsize="small")
    return failures


def accuracy(paths: int, seeds: int) -> list[str]:
    """Mean times against quadrature. The OU process is symmetric, so its centre reflects."""
    cases = {
        "Ornstein-Uhlenbeck": (ss.OrnsteinUhlenbeck([1.0], [1.0]), {"radius": 1}, lambda x: x**2, (0, 0, 1), 2),
        "the same as a Diffusion": (ss.Diffusion(lambda x: -x, 1.0), {"radius": 1}, lambda x: x**2, (0, 0, 1), 2),
        "double well": (
            ss.Diffusion(lambda x: x - x**3, 0.5),
            {"x0": -1, "upper": 0},
            lambda x: 2 * x**4 - 4 * x**2,
            (-3, -1, 0),
            8,
        ),
    }
    rows, failures = [], []
    for name, (process, region, barrier, (behind, start, wall), slowness) in cases.items():
        exact = slowness * dblquad(lambda z, y: np.exp(barrier(y) - barrier(z)), start, wall, behind, lambda y: y)[0]  # noqa: B023
        escape = partial(ss.escape, process, progress=False, **region)
        out = escape(dt=0.01, paths=paths, rng=0)
        low, high = np.transpose([escape(dt=0.002, paths=256, rng=seed).interval for seed in range(seeds)])
        covered = np.mean((low < exact) & (exact < high))
        error = out.mean / exact - 1
        rows.append([name, f"{exact:.4f}", f"{error:+.2%} ± {out.standard_error / exact:.2%}", f"{covered:.1%}"])
        if abs(error) > 0.02 or not 0.9 <= covered <= 0.99:
            failures.append(f"{name}: off by {error:.1%}, and the interval covers {covered:.0%}")
    print()
    print_table(["process", "exact mean", "error at dt = 0.01", "95% interval covers, dt = 0.002"], rows)
    return failures


def main() -> None:
    arguments = parser(__doc__).parse_args()
    warnings.simplefilter("ignore", ss.AssumptionWarning)  # the table says what was censored
    figure = Figure(figsize=(11, 5.6), layout="constrained")
    axes = figure.subplot_mosaic("abq;cdq")
    panels = [axes[name] for name in "abcd"]
    if arguments.quick:
        failures = escapes(panels, 24, 3000) + quartic(axes["q"], [0.1, 1], 20_000)
    else:
        failures = escapes(panels, 1000, 100_000) + quartic(axes["q"], [0.003, 0.01, 0.03, 0.1, 0.3, 1], 2_000_000)
        failures += accuracy(1_000_000, 1000)
    finish(figure, arguments.out / "escape.png", failures)


if __name__ == "__main__":
    main()
