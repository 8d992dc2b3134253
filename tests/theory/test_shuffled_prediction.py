"""`predict` with shuffled epochs."""

import numpy as np
import pytest
import scipy.linalg

import sde_sim as ss


def regression(rows, spread=0.3):
    """Two columns that differ by `spread`, so that one direction is slow."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(rows, 2)) @ [[1, 1], [0, spread]]
    return features, features @ [0.5, -0.3] + 0.5 * rng.normal(size=rows)


@pytest.mark.parametrize(("rows", "batch_size"), [(12, 3), (13, 4), (7, 1), (9, 8)])
def test_additive_noise_matches_a_recursion_that_carries_every_batch(rows, batch_size):
    """All examples have one curvature here, so the linear step is exact."""
    lr, momentum, decay = 0.002, 0.8, 0.3
    targets = np.random.default_rng(0).normal(size=rows)
    sizes = np.diff([*range(0, rows, batch_size), rows])
    noise = targets.var() * rows / (rows - 1) * (np.diag(1 / sizes) - 1 / rows)
    state = np.zeros((2, 2))  # of (x, m); the epoch's noises follow them
    for _ in range(1500):
        joint = scipy.linalg.block_diag(state, noise)
        variances = []
        for batch in range(len(sizes)):
            step = np.eye(len(joint))
            step[1, [0, 1, 2 + batch]] = 1 + decay, momentum, 1
            step[0] -= lr * step[1]
            joint = step @ joint @ step.T
            variances.append(joint[0, 0])
        state = joint[:2, :2]
    optimizer = ss.SGD(lr=lr, momentum=momentum, weight_decay=decay, batch_size=batch_size, sampling="shuffle")
    law = ss.predict(ss.Quadratic.from_least_squares(np.ones((rows, 1)), targets), optimizer)
    assert law.variances == pytest.approx(np.mean(variances), rel=1e-8)


@pytest.mark.parametrize(
    ("name", "rows", "settings"),
    [
        ("AdamW", 256, {"lr": 0.02, "weight_decay": 0.1, "betas": (0.9, 0.99)}),
        ("Adam", 261, {"lr": 0.02, "weight_decay": 0.01}),
        ("SGD", 256, {"lr": 0.02, "momentum": 0.9}),
    ],
)
def test_it_matches_torch_optim_with_shuffled_epochs(name, rows, settings):
    """AdamW's slow direction follows v, which has to settle within the 800 steps that are left out."""
    torch = pytest.importorskip("torch")
    features, targets = map(torch.tensor, regression(rows))
    problem = ss.Quadratic.from_least_squares(features, targets)
    x = torch.tensor(problem.minimum).repeat(64, 1)
    theirs = getattr(torch.optim, name)([x], **settings)
    rng = torch.Generator().manual_seed(0)
    points = []
    for _ in range(400):
        for batch in torch.stack([torch.randperm(rows, generator=rng) for _ in x]).split(32, dim=1):
            drawn = features[batch]
            x.grad = (((drawn * x[:, None]).sum(dim=2) - targets[batch])[..., None] * drawn).mean(dim=1)
            theirs.step()
            points.append(x.numpy().copy())
    settled = np.concatenate(points[len(points) // 4 :])
    measured = ss.Gaussian(settled.mean(axis=0), np.cov(settled.T))

    law = ss.predict(problem, ss.Optimizer.from_torch(theirs, batch_size=32, sampling="shuffle"))
    assert scipy.linalg.eigvalsh(law.covariance, measured.covariance) == pytest.approx(1, abs=0.1)
    assert problem.excess_loss(law) == pytest.approx(problem.excess_loss(measured), rel=0.1)


def test_the_batches_curvature_sets_a_very_slow_modes_variance_and_shifts_its_mean():
    problem = ss.Quadratic.from_least_squares(*regression(128, spread=0.1))
    optimizer = ss.SGD(lr=0.1, batch_size=16, sampling="shuffle")
    run = ss.run_optimizer(problem, optimizer, paths=128, steps=200_000, rng=0)
    assert ss.compare(run, ss.predict(problem, optimizer), tolerance=0.1)


def test_one_full_batch_has_no_variance():
    problem = ss.Quadratic.from_least_squares(*regression(20))
    law = ss.predict(problem, ss.SGD(lr=0.1, weight_decay=0.5, batch_size=64, sampling="shuffle"))
    assert not law.variances.any()
    assert law.mean == pytest.approx(
        np.linalg.solve(problem.hessian + 0.5 * np.eye(2), problem.hessian @ problem.minimum)
    )
    with pytest.raises(ss.OutOfRangeError):
        ss.predict(problem, ss.AdamW(batch_size=64, sampling="shuffle"))


@pytest.mark.parametrize(
    ("rows", "optimizer", "cause"),
    [
        (64, ss.SGD(lr=0.02, momentum=0.9, batch_size=1, sampling="shuffle"), "batches' curvature"),
        (2001, ss.AdamW(batch_size=20, sampling="shuffle"), "last batch is so small"),
    ],
)
def test_it_refuses_by_cause(rows, optimizer, cause):
    with pytest.raises(ss.OutOfRangeError, match=f"{cause}.*run_optimizer"):
        ss.predict(ss.Quadratic.from_least_squares(*regression(rows)), optimizer)
