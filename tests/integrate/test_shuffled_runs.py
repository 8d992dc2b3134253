"""`run_optimizer` with shuffled epochs."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
import scipy.stats

import sde_sim as ss


@dataclass(frozen=True, kw_only=True)
class Plain(ss.Optimizer):
    """SGD, for which no theory is named."""

    @staticmethod
    def update(c, x, gradient):
        return -c.lr * gradient


def mean_of(targets):
    """At lr = 1, SGD's x is the mean of the latest batch's targets."""
    return ss.Quadratic.from_least_squares(np.ones((len(targets), 1)), targets)


def shuffled_sgd(batch_size, lr=1.0):
    return ss.SGD(lr=lr, batch_size=batch_size, sampling="shuffle")


def epoch_average(targets, batch_size, lr):
    """The law of SGD on `mean_of`, from the weight that each batch's mean has in x."""
    count = len(targets)
    sizes = np.diff([*range(0, count, batch_size), count])
    between = np.var(targets) * count / (count - 1) * (np.diag(1 / sizes) - 1 / count)
    steps = np.arange(len(sizes))
    weights = np.tril(lr * (1 - lr) ** np.abs(np.subtract.outer(steps, steps)))
    added = np.diagonal(weights @ between @ weights.T)
    kept = (1 - lr) ** (2 * steps + 2)
    return ss.Gaussian([np.mean(targets)], [[np.mean(added + kept * added[-1] / (1 - kept[-1]))]])


def test_each_epoch_is_a_fresh_uniform_order_with_a_short_last_batch():
    run = ss.run_optimizer(
        mean_of(2.0 ** np.arange(5)), shuffled_sgd(2), paths=3000, steps=6, burn_in=0, record_every=1, rng=0
    )
    masks = (run.trajectories[1:, :, 0].reshape(2, 3, -1) * np.array([2, 2, 1])[:, None]).round().astype(int)
    assert (masks.sum(axis=1) == 31).all() and (np.bitwise_or.reduce(masks, axis=1) == 31).all()
    for outcomes, possible in ((masks[0].T, 30), (masks[:, 2].T, 25)):  # a whole epoch; the last of two epochs
        counts = Counter(map(tuple, outcomes))
        assert len(counts) == possible
        assert scipy.stats.chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.parametrize("batch_size", [5, 1000])
def test_a_batch_of_all_the_examples_has_no_noise(batch_size):
    run = ss.run_optimizer(mean_of(np.arange(5.0)), shuffled_sgd(batch_size, 0.5), x0=[10.0], steps=3, burn_in=0, rng=0)
    assert run.final == pytest.approx(3.0)


def test_a_seed_gives_the_same_paths_however_they_are_cut():
    problem = mean_of(np.arange(23.0))
    ends = [
        ss.run_optimizer(problem, shuffled_sgd(4, 0.1), paths=paths, steps=20, burn_in=0, threads=threads, rng=0).final
        for paths, threads in ((1001, 1), (1001, 3), (7, 1))
    ]
    # Each block holds its paths about an anchor of its own, so only the rounding differs.
    assert ends[1] == pytest.approx(ends[0], rel=1e-12)
    assert ends[2] == pytest.approx(ends[0][:7], rel=1e-12)


@pytest.mark.parametrize(("kind", "count"), [(ss.SGD, 32), (ss.SGD, 29), (ss.SGD, 42), (Plain, 32)])
def test_a_default_run_averages_over_the_epoch_and_reaches_a_verdict(kind, count):
    targets = np.random.default_rng(0).normal(size=count)
    run = ss.run_optimizer(mean_of(targets), kind(lr=0.01, batch_size=2, sampling="shuffle"), x0=[3.0], rng=0)
    assert ss.compare(run, epoch_average(targets, 2, 0.01)).verdict == "agree"


def test_the_moments_leave_out_a_part_of_an_epoch():
    run = ss.run_optimizer(mean_of(np.arange(9.0)), shuffled_sgd(2, 0.1), steps=13, burn_in=0, record_every=1, rng=0)
    assert run.estimate.variances == pytest.approx(run.trajectories[-10:].var(), rel=0.01)
    short = ss.run_optimizer(mean_of(np.arange(9.0)), shuffled_sgd(2, 0.1), steps=4, rng=0)
    with pytest.raises(ss.InputError, match="average over an epoch"):
        ss.compare(short, short.estimate)


@pytest.mark.parametrize("kind", [ss.SGD, Plain])
def test_a_slow_mode_that_hides_behind_an_epochs_motion_does_not_refute_the_law(kind):
    targets = np.random.default_rng(0).normal(size=32)
    law = epoch_average(targets, 2, 1e-5)
    start = law.mean + 0.5 * np.sqrt(law.variances)
    optimizer = kind(lr=1e-5, batch_size=2, sampling="shuffle")
    run = ss.run_optimizer(mean_of(targets), optimizer, x0=start, steps=1600, burn_in=1600, rng=0)
    assert ss.compare(run, law).verdict == "inconclusive"


def test_the_orders_must_fit_in_memory(monkeypatch):
    monkeypatch.setenv("SDE_SIM_MEMORY_GB", "0.01")
    with pytest.raises(ss.InputError, match=r"order of 10,000 examples for each of 512 paths.*Lower paths"):
        ss.run_optimizer(mean_of(np.arange(1e4)), shuffled_sgd(8), steps=5)
