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


def awkward_design(rng: np.random.Generator, rows: int) -> np.ndarray:
    """Columns as tables really have them: one-hot beside an intercept, repeated, summed, or in their own units."""
    plain = rng.normal(size=(rows, rng.integers(1, 4)))
    ones = np.ones(rows)
    match rng.choice(["one-hot", "collinear", "unscaled"]):
        case "one-hot":
            levels = rng.integers(2, 5)
            kinds = rng.choice(levels, rows, p=rng.dirichlet(np.full(levels, 4.0)))
            return np.column_stack([ones, np.eye(levels)[kinds], plain[:, 1:]])
        case "collinear":
            plain = np.column_stack([plain, rng.normal(size=rows)])
            departure = rng.choice([0, 0, 0.003, 0.03, 0.2]) * rng.normal(size=rows)
            return np.column_stack([plain, plain @ rng.normal(size=plain.shape[1]) + departure])
    size = plain.shape[1]
    return np.column_stack([ones, (plain + log_uniform(rng, 1, 15, size)) * log_uniform(rng, 0.1, 5, size)])


def collinear_case(rng: np.random.Generator) -> Case:
    """Least squares on such a design, whose gradient noise is nearly or wholly absent in some direction."""
    features = awkward_design(rng, rng.integers(100, 600))
    weights = log_uniform(rng, 0.05, 1) * rng.normal(size=features.shape[1]) / np.maximum(features.std(axis=0), 1)
    targets = features @ weights + log_uniform(rng, 0.3, 3) * rng.normal(size=len(features))
    settings = {
        "lr": log_uniform(rng, 2e-3, 2e-2),
        "weight_decay": log_uniform(rng, 0.03, 0.5),
        "batch_size": round(log_uniform(rng, 4, 48)),
    }
    kind = (ss.AdamW, ss.AdamL2)[rng.choice(2, p=[0.75, 0.25])]
    optimizer = kind(betas=(rng.choice([0, 0.9, 0.9, 0.9]), rng.choice([0.99, 0.999, 0.999])), **settings)
    return ss.Quadratic.from_least_squares(features, targets), optimizer


def correlated_features(rng: np.random.Generator, rows: int, size: int, condition: float, freedom: int) -> np.ndarray:
    """Standardised columns, with Student's tails."""
    mixing = rotated(np.geomspace(condition**-0.5, 1, size), rng.integers(2**32))
    features = rng.standard_t(freedom, (rows, size)) @ mixing
    return (features - features.mean(axis=0)) / features.std(axis=0)


def everyday_shuffled_case(rng: np.random.Generator) -> Case:
    """Default betas or momentum 0.9 on standardised columns: n to 2,000, d to 10, b 8 to 128, condition to 100."""
    batch = 2 ** int(rng.integers(3, 8))
    rows = round(log_uniform(rng, max(200, 3 * batch), 2000))
    rows -= rows % batch * (rng.random() < 0.4)
    size = rng.integers(2, 11)
    features = correlated_features(rng, rows, size, log_uniform(rng, 1, 100), 30)
    targets = features @ rng.normal(size=size) / size**0.5 + log_uniform(rng, 0.3, 2) * rng.normal(size=rows)
    settings = {"lr": log_uniform(rng, 1e-3, 1e-2), "batch_size": batch, "sampling": "shuffle"}
    settings["weight_decay"] = rng.choice([0, 0.01, 0.1])
    kinds = [ss.AdamW(**settings), ss.AdamL2(**settings), ss.SGD(momentum=0.9, **settings)]
    return ss.Quadratic.from_least_squares(features, targets), kinds[rng.integers(3)]


def hostile_shuffled_case(rng: np.random.Generator) -> Case:
    """Few examples, heavy tails, awkward columns, a wrong model, tiny last batches, long steps and short memories."""
    rows = round(log_uniform(rng, 20, 600))
    if rng.random() < 0.2:
        features = awkward_design(rng, max(rows, 60))
    else:
        features = correlated_features(rng, rows, rng.integers(1, 7), log_uniform(rng, 1, 300), rng.choice([3, 8, 30]))
    rows, size = features.shape
    signal = features @ (rng.normal(size=size) / np.maximum(features.std(axis=0), 1)) * log_uniform(rng, 0.1, 2)
    bend = rng.choice([0, 0, 0.5]) * (signal - signal.mean()) ** 2
    targets = signal + bend + log_uniform(rng, 0.05, 2) * rng.standard_t(rng.choice([3, 30]), rows)
    batch = round(log_uniform(rng, 1, min(rows // 2, 64)))
    rows -= rows % batch - min(rng.choice([0, 0, 1, batch]), rows % batch)
    settings = {"lr": log_uniform(rng, 2e-3, 0.1), "batch_size": batch, "sampling": "shuffle"}
    settings["weight_decay"] = rng.choice([0, 1, 1]) * log_uniform(rng, 0.01, 1)
    first, second = rng.choice([0, 0.5, 0.9, 0.9, 0.9, 0.98]), rng.choice([0.95, 0.99, 0.999, 0.999, 0.999])
    kinds = [
        ss.AdamW(betas=(first, second), **settings),
        ss.AdamL2(betas=(first, second), **settings),
        ss.RMSprop(alpha=second, **settings),
        ss.SGD(momentum=first, nesterov=bool(first and rng.random() < 0.3), **settings),
    ]
    problem = ss.Quadratic.from_least_squares(features[:rows], targets[:rows])
    return problem, kinds[rng.choice(4, p=[0.4, 0.2, 0.1, 0.3])]


def variance_ratios(law: ss.Gaussian, measured: ss.Gaussian) -> np.ndarray:
    """The law's variance over the measured one, in the lowest and the highest direction."""
    return scipy.linalg.eigvalsh(law.covariance, measured.covariance)[[0, -1]]


def mean_error(law: ss.Gaussian, measured: ss.Gaussian) -> float:
    """In the worst direction, in measured standard deviations."""
    shift = law.mean - measured.mean
    return float(np.sqrt(shift @ np.linalg.solve(measured.covariance, shift)))
