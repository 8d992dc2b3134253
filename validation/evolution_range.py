"""evolve against torch.optim at every step, on settings drawn at random: is it within 5% wherever it gives no note?"""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from common import finish, parser, print_table, rotated
from matplotlib.figure import Figure

import sde_sim as ss

WITHIN = 0.05
STEPS = 600
SCHEDULES = {
    "constant": lambda share: 1 + 0 * share,
    "cosine": lambda share: (1 + np.cos(np.pi * share)) / 2,
    "warm-up, linear": lambda share: np.minimum(20 * share + 0.01, 1 - share),
    "step": lambda share: np.where(share < 0.5, 1.0, 0.1),
}


@dataclass(frozen=True)
class Setting:
    problem: ss.Quadratic
    examples: tuple[np.ndarray, np.ndarray] | None
    optimizer: ss.Optimizer
    x0: np.ndarray
    rates: np.ndarray
    average: float | None

    def evolve(self):
        with warnings.catch_warnings(action="ignore", category=ss.AssumptionWarning):
            return ss.evolve(
                self.problem, self.optimizer, x0=self.x0, steps=STEPS, schedule={"lr": self.rates}, average=self.average
            )


def random_setting(rng: np.random.Generator) -> Setting:
    def log_uniform(low: float, high: float, size: int | None = None):
        return np.exp(rng.uniform(np.log(low), np.log(high), size))

    size = int(rng.choice([2, 4, 8]))
    curvatures = log_uniform(0.03, 3, size)
    minimum = rng.normal(size=size)
    kind = rng.choice(["diagonal", "matrix", "least squares"], p=[0.5, 0.35, 0.15])
    examples = None
    if kind == "diagonal":
        problem = ss.Quadratic.from_diagonal(curvatures, noise=curvatures * log_uniform(0.3, 3, size), minimum=minimum)
    elif kind == "matrix":
        problem = ss.Quadratic.from_matrix(rotated(curvatures, rng.integers(2**32)), minimum=minimum)
    else:
        features = rng.normal(size=(200, size)) @ rotated(np.sqrt(curvatures), rng.integers(2**32))
        examples = features, features @ minimum + rng.normal(size=200)
        problem = ss.Quadratic.from_least_squares(*examples)
    settings = {
        "lr": log_uniform(1e-4, 1e-1),
        "weight_decay": rng.choice([0, 0.01, 0.1]),
        "batch_size": 2 ** rng.integers(0, 5 if examples else 9),
    }
    beta2 = rng.choice([0.95, 0.99, 0.999])
    rule = rng.choice([ss.AdamW, ss.AdamL2, ss.RMSprop])
    settings |= {"alpha": beta2} if rule is ss.RMSprop else {"betas": (rng.choice([0, 0.9, 0.9, 0.95]), beta2)}
    x0 = problem.minimum + rng.choice([0, 0.1, 1, 1]) * rng.normal(size=size)
    rates = settings["lr"] * SCHEDULES[rng.choice(list(SCHEDULES))](np.arange(STEPS) / STEPS)
    return Setting(problem, examples, rule(**settings), x0, rates, 0.99 if rng.random() < 0.2 else None)


def torch_losses(setting: Setting, paths: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean excess loss of real paths after each step, and its standard error."""

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.tensor(np.diag(array) if array.ndim == 1 else array, dtype=torch.float32)

    ours = setting.optimizer
    generator = torch.Generator().manual_seed(seed)
    hessian = tensor(setting.problem.hessian)
    minimum = torch.tensor(setting.problem.minimum, dtype=torch.float32)
    root = torch.linalg.cholesky(tensor(setting.problem.gradient_covariance(minimum)) / ours.batch_size)
    x = torch.tensor(setting.x0, dtype=torch.float32).repeat(paths, 1)
    average = x.clone()
    if isinstance(ours, ss.RMSprop):
        optimizer = torch.optim.RMSprop([x], alpha=ours.alpha, weight_decay=ours.weight_decay)
    else:
        kind = torch.optim.AdamW if isinstance(ours, ss.AdamW) else torch.optim.Adam
        optimizer = kind([x], betas=ours.betas, weight_decay=ours.weight_decay, fused=True)
    if setting.examples:
        features, targets = (torch.tensor(array, dtype=torch.float32) for array in setting.examples)
    losses = []
    for rate in setting.rates:
        if setting.examples:
            rows = torch.randint(len(targets), (paths, ours.batch_size), generator=generator)
            chosen = torch.nn.functional.embedding(rows, features)
            residuals = (chosen * x[:, None]).sum(dim=2) - targets[rows]
            x.grad = (residuals[..., None] * chosen).mean(dim=1)
        else:
            x.grad = (x - minimum) @ hessian + torch.randn(x.shape, generator=generator) @ root.T
        optimizer.param_groups[0]["lr"] = float(rate)
        optimizer.step()
        shift = (average.lerp_(x, 1 - setting.average) if setting.average else x) - minimum
        deviation, mean = torch.std_mean((shift @ hessian * shift) @ torch.ones(len(minimum)) / 2)
        losses.append((mean.item(), deviation.item() / paths**0.5))
    return tuple(np.array(losses).T)
