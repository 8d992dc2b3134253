"""Seeded random problems and optimizers, and the error of a law against a measurement."""

import numpy as np
import scipy.linalg
from common import rotated

import sde_sim as ss

Case = tuple[ss.Quadratic, ss.Optimizer]


def log_uniform(rng: np.random.Generator, low: float, high: float, size: int | None = None) -> np.ndarray:
    return np.exp(rng.uniform(np.log(low), np.log(high), size))


def random_quadratic(rng: np.random.Generator, size: int, condition: float, reach: float) -> ss.Quadratic:
    """C is neither H nor aligned with it, and x* has normal entries of standard deviation `reach`."""
    values = log_uniform(rng, 0.5, 5) * np.geomspace(1 / condition, 1, size)
    noise, minimum = values * log_uniform(rng, 0.3, 3, size), reach * rng.normal(size=size)
    if rng.random() < 0.25:
        return ss.Quadratic.from_diagonal(values, noise=noise, minimum=minimum)
    first, second = rng.integers(2**32, size=2)
    covariance = (rotated(noise, first) + rotated(noise, second)) / 2
    return ss.Quadratic.from_matrix(rotated(values, first), noise=covariance, minimum=minimum)


def everyday_case(rng: np.random.Generator) -> Case:
    """Adam with its default betas: d up to 32, condition up to 1e3, b up to 1024, lr 1e-4 to 1e-2, decay up to 0.5."""
    problem = random_quadratic(rng, round(log_uniform(rng, 2, 32)), log_uniform(rng, 1, 1e3), 0.5)
    kind = ss.AdamW if rng.random() < 0.5 else ss.AdamL2
    batch = round(log_uniform(rng, 1, 1024))
    return problem, kind(lr=log_uniform(rng, 1e-4, 1e-2), weight_decay=rng.uniform(0, 0.5), batch_size=batch)


def hostile_case(rng: np.random.Generator) -> Case:
    """Long steps, little noise, short memories, minima beyond 1 / decay, and heavy-tailed minibatches."""
    size, reach = rng.choice([1, 2, 4]), log_uniform(rng, 0.1, 5)
    settings = {"lr": log_uniform(rng, 3e-3, 0.3), "weight_decay": rng.uniform(0, 1)}
    if rng.random() < 0.25:
        features = rng.standard_t(rng.choice([3, 30]), (100, size))
        errors = log_uniform(rng, 0.01, 1) * rng.standard_t(rng.choice([3, 30]), 100)
        problem = ss.Quadratic.from_least_squares(features, features @ (reach * rng.normal(size=size)) + errors)
        settings["batch_size"] = round(log_uniform(rng, 1, 16))
    else:
        problem = random_quadratic(rng, size, log_uniform(rng, 1, 30), reach)
        settings["batch_size"] = round(log_uniform(rng, 1, 1e6))
    first, second = rng.choice([0, 0.5, 0.9, 0.9, 0.9, 0.98]), rng.choice([0.8, 0.9, 0.95, 0.99, 0.999, 0.999])
    kinds = [
        lambda: ss.AdamW(betas=(first, second), **settings),
        lambda: ss.AdamL2(betas=(first, second), **settings),
        lambda: ss.RMSprop(alpha=second, **settings),
        lambda: ss.SGD(momentum=first, **settings),
    ]
    return problem, kinds[rng.choice(4, p=[0.5, 0.25, 0.15, 0.1])]()


def variance_ratios(law: ss.Gaussian, measured: ss.Gaussian) -> np.ndarray:
    """The law's variance over the measured one, in the lowest and the highest direction."""
    return scipy.linalg.eigvalsh(law.covariance, measured.covariance)[[0, -1]]


def mean_error(law: ss.Gaussian, measured: ss.Gaussian) -> float:
    """In the worst direction, in measured standard deviations."""
    shift = law.mean - measured.mean
    return float(np.sqrt(shift @ np.linalg.solve(measured.covariance, shift)))
