"""The KL divergence and the Wasserstein distance between two laws."""

import math

import numpy as np
import pytest
import scipy.linalg
import torch

import sde_sim as ss


def test_the_readmes_two_laws(reference_problem):
    settings = {"lr": 1e-3, "weight_decay": 0.1, "batch_size": 64}
    first, second = (ss.lemma4(reference_problem, kind(**settings)) for kind in (ss.AdamW, ss.AdamL2))
    assert first.kl(second) == ss.pac_bayes.kl(first, prior=second) == pytest.approx(111.89293026, abs=1e-7)
    assert first.wasserstein(second) == pytest.approx(0.04167377, abs=1e-8)
    bound = ss.pac_bayes.gap_bound(first, prior=second, samples=50_000)
    assert bound.value == pytest.approx(4 * math.sqrt((111.89293026 + math.log(2e6)) / 50_000))
    assert "trained on other data" in bound.notes[0]


@pytest.mark.parametrize("diagonal", [(False, False), (True, False), (False, True), (True, True)])
def test_against_torch_and_scipy(diagonal, rotate):
    rng = np.random.default_rng(0)
    laws = [
        ss.Gaussian(rng.normal(size=4), values if is_diagonal else rotate(values, seed))
        for seed, (values, is_diagonal) in enumerate(zip(rng.uniform(0.1, 3, (2, 4)), diagonal, strict=True))
    ]
    theirs = [
        torch.distributions.MultivariateNormal(torch.tensor(law.mean), torch.tensor(law.covariance)) for law in laws
    ]
    first, second = laws
    assert first.kl(second) == pytest.approx(torch.distributions.kl_divergence(*theirs).item())
    cross = np.trace(scipy.linalg.sqrtm(first.covariance @ second.covariance)).real
    squared = np.square(first.mean - second.mean).sum() + first.variances.sum() + second.variances.sum() - 2 * cross
    assert first.wasserstein(second) == pytest.approx(math.sqrt(squared))
    assert (first.kl(first), first.wasserstein(first)) == pytest.approx((0, 0), abs=1e-13)


def test_laws_with_directions_that_do_not_vary(rotate):
    flat, wider, full = (ss.Gaussian(0, rotate(values)) for values in ([0, 1, 1], [0, 1, 4], [1, 1, 1]))
    assert flat.kl(wider) == pytest.approx((0.25 - 1 + math.log(4)) / 2)
    assert flat.kl(full) == full.kl(flat) == ss.Gaussian(1, flat.covariance).kl(flat) == math.inf
    assert ss.Gaussian(0, [0.0, 1.0]).kl(ss.Gaussian(0, [1.0, 1.0])) == math.inf
    assert flat.wasserstein(full) == pytest.approx(1)


def test_multiplicities_count_and_must_match():
    nodes = ss.Gaussian([1, 2], [1, 3], multiplicities=[1, 2])
    whole = ss.Gaussian([1, 2, 2], [1, 3, 3])
    prior = ss.Gaussian(0, [0.1, 0.1])
    assert nodes.kl(prior) == pytest.approx(ss.pac_bayes.kl(whole))
    assert nodes.wasserstein(prior) == pytest.approx(whole.wasserstein(ss.Gaussian(0, [0.1] * 3)))
    with pytest.raises(ss.InputError, match="the same ones"):
        nodes.kl(ss.Gaussian(0, [1, 1], multiplicities=[2, 1]))
    with pytest.raises(ss.InputError, match="2 and 3 entries"):
        nodes.kl(whole)
    with pytest.raises(ss.InputError, match="Leave out prior_mean and prior_variance"):
        ss.pac_bayes.kl(nodes, prior=prior, prior_variance=1)
