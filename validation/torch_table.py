"""Lemma 4 and `predict` against torch.optim itself, with no kernel of ours involved. It needs torch and scikit-learn.

`predict` must be within 5% in every direction on every row. With shuffled epochs it must be within 10%, and so must
its excess loss.
"""

from dataclasses import replace

import numpy as np
import torch
from common import finish, parser, print_table, rotated
from families import variance_ratios
from matplotlib.figure import Figure
from sklearn.datasets import load_diabetes, load_digits

import sde_sim as ss

VALUES, PATHS = [0.05, 0.3, 1, 4], 1024
SHUFFLED_PATHS = 128


def gaussian_case(problem: ss.Quadratic):
    hessian = torch.tensor(problem.hessian if problem.kind == "matrix" else np.diag(problem.hessian))
    minimum, root = torch.tensor(problem.minimum), torch.linalg.cholesky(hessian)
    return (
        problem,
        lambda x, b, rng: (x - minimum) @ hessian + torch.randn(x.shape, generator=rng).double() @ root.T / b**0.5,
    )


def standardised(*parts: np.ndarray) -> list[torch.Tensor]:
    return [torch.tensor((part - part.mean(0)) / part.std(0)) for part in parts]


def diabetes_case():
    features, targets = standardised(*load_diabetes(return_X_y=True))

    def gradient(x, batch, rng):
        rows = torch.randint(len(targets), (len(x), batch), generator=rng)
        drawn = features.index_select(0, rows.ravel()).view(len(x), batch, -1)
        return torch.einsum("pb,pbi->pi", torch.einsum("pbi,pi->pb", drawn, x) - targets[rows], drawn) / batch

    return ss.Quadratic.from_least_squares(features, targets), gradient


def measure(x: torch.Tensor, optimizer: torch.optim.Optimizer, gradient, batch: int, burn_in: int) -> ss.Gaussian:
    rng, samples = torch.Generator().manual_seed(0), []
    for step in range(4 * burn_in):
        x.grad = gradient(x, batch, rng)
        optimizer.step()
        if step >= burn_in and step % (burn_in // 200) == 0:
            samples.append(x.numpy().copy())
    points = np.concatenate(samples)
    return ss.Gaussian(points.mean(axis=0), np.cov(points.T))


def measure_shuffled(x: torch.Tensor, optimizer: torch.optim.Optimizer, data, batch: int, epochs: int) -> ss.Gaussian:
    """Over every step of the last three quarters of the epochs. Each path has its own order."""
    features, targets = data
    rng = np.random.default_rng(0)
    orders = np.tile(np.arange(len(targets)), (len(x), 1))
    means, covariances = [], []
    for epoch in range(epochs):
        points = []
        for rows in torch.from_numpy(rng.permuted(orders, axis=1)).split(batch, dim=1):
            drawn = features.index_select(0, rows.ravel()).view(*rows.shape, -1)
            residuals = (drawn @ x[..., None])[..., 0] - targets[rows]
            x.grad = (residuals[:, None] @ drawn)[:, 0] / rows.shape[1]
            optimizer.step()
            points.append(x.numpy().copy())
        if epoch >= epochs // 4:
            means.append(np.mean(points, axis=(0, 1)))
            covariances.append(np.cov(np.concatenate(points).T, bias=True))
    return ss.Gaussian(np.mean(means, axis=0), np.mean(covariances, axis=0) + np.cov(np.transpose(means), bias=True))


def shuffled_table(quick: bool) -> list[str]:
    """Prints it, and returns the failures. For the digits, the features are the ink in each row of the image."""
    digits = load_digits()
    sets = {
        "diabetes": standardised(*load_diabetes(return_X_y=True)),
        "digits": standardised(digits.images.sum(axis=2), digits.target),
    }
    cases = [  # the last number counts epochs
        ("digits", torch.optim.SGD, 64, 0.01, 0.0, 60 if quick else 400),
        ("digits", torch.optim.AdamW, 64, 0.001, 0.01, 1_000),
        ("diabetes", torch.optim.AdamW, 34, 0.01, 0.1, 15_000),
        ("diabetes", torch.optim.AdamW, 64, 0.001, 0.1, 20_000),
        ("diabetes", torch.optim.Adam, 34, 0.001, 0.1, 4_000),
        ("diabetes", torch.optim.Adam, 64, 0.01, 0.0, 6_000),
        ("diabetes", torch.optim.SGD, 34, 0.01, 0.0, 4_000),
    ][: 1 if quick else None]
    rows, failures = [], []
    for name, kind, batch, lr, decay, epochs in cases:
        problem = ss.Quadratic.from_least_squares(*sets[name])
        x = torch.tensor(problem.minimum).repeat(SHUFFLED_PATHS, 1)
        theirs = kind(
            [x], lr=lr, weight_decay=decay, fused=True, **({"momentum": 0.9} if kind is torch.optim.SGD else {})
        )
        optimizer = ss.Optimizer.from_torch(theirs, batch_size=batch, sampling="shuffle")
        measured = measure_shuffled(x, theirs, sets[name], batch, epochs)
        law = ss.predict(problem, optimizer)
        independent = ss.predict(problem, replace(optimizer, sampling="replacement"))
        ratios = [variance_ratios(each, measured) for each in (independent, law)]
        loss = problem.excess_loss(law) / problem.excess_loss(measured)
        settings = [name, optimizer.label, batch, problem.samples % batch or batch, lr, decay]
        rows.append([*settings, *(f"{low:.2f} to {high:.2f}" for low, high in ratios), f"{loss:.3f}"])
        failures += [f"{rows[-1]}"] * bool(np.abs(np.append(ratios[1], loss) - 1).max() > 0.1)
    settings = ["shuffled", "optimizer", "batch", "last", "lr", "decay"]
    print_table([*settings, "with replacement / measured", "predict / measured", "its excess loss"], rows)
    return failures


def main() -> None:
    options = parser(__doc__).parse_args()
    torch.set_num_threads(1)
    diagonal, turned = (
        gaussian_case(ss.Quadratic.from_diagonal(VALUES)),
        gaussian_case(ss.Quadratic.from_matrix(rotated(VALUES))),
    )
    shifted = gaussian_case(ss.Quadratic.from_matrix(rotated(VALUES), minimum=np.ones(4)))
    cases = [  # the last number is the burn-in; three times as many steps follow
        ("rotated", turned, torch.optim.AdamW, 1024, 0.01, 0.1, 2_000),
        ("diagonal", diagonal, torch.optim.AdamW, 1, 0.01, 0.1, 10_000),
        ("diagonal", diagonal, torch.optim.AdamW, 64, 0.001, 0.1, 15_000),
        ("rotated", turned, torch.optim.Adam, 64, 0.001, 0.1, 15_000),
        ("rotated, x* = 1", shifted, torch.optim.AdamW, 64, 0.001, 0.5, 20_000),
        ("diabetes, minibatches", diabetes_case(), torch.optim.AdamW, 32, 0.001, 0.1, 60_000),
    ][: 1 if options.quick else None]
    figure = Figure(figsize=(7.5, 1.3 + 0.35 * len(cases)), layout="constrained")
    axes, rows, failures = figure.subplots(), [], []
    for place, (name, (problem, gradient), kind, batch, lr, decay, burn_in) in enumerate(cases):
        x = torch.tensor(problem.minimum).repeat(PATHS, 1)
        theirs = kind([x], lr=lr, weight_decay=decay, fused=True)
        optimizer, measured = (
            ss.Optimizer.from_torch(theirs, batch_size=batch),
            measure(x, theirs, gradient, batch, burn_in),
        )
        ratios = [variance_ratios(law(problem, optimizer), measured) for law in (ss.lemma4, ss.predict)]
        for ends, label, style in zip(ratios, ("Lemma 4", "predict"), ("o:", "s-"), strict=True):
            axes.plot(
                ends,
                [place + 0.2 * (label == "predict")] * 2,
                style,
                color="0.5" if style == "o:" else "k",
                markersize=4,
                label=None if place else label,
            )
        rows.append([name, optimizer.label, batch, lr, decay, *(f"{low:.2f} to {high:.2f}" for low, high in ratios)])
        failures += [f"{rows[-1]}"] * bool(np.abs(ratios[1] - 1).max() > 0.05)
    print_table(["problem", "optimizer", "batch", "lr", "decay", "Lemma 4 / measured", "predict / measured"], rows)
    print()
    failures += shuffled_table(options.quick)
    axes.axvspan(0.95, 1.05, color="0.92", zorder=0)
    axes.set_yticks(range(len(rows)), [f"{row[0]}, {row[1]}, b = {row[2]}" for row in rows])
    axes.set(xscale="log", xlabel="variance / torch.optim's, lowest to highest direction", ylim=(len(rows) - 0.4, -0.5))
    figure.legend(frameon=False, ncols=2, loc="outside upper right")
    finish(figure, options.out / "torch_table.png", failures)


if __name__ == "__main__":
    main()
