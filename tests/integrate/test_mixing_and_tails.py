"""Autocorrelations and α-stable noise, against their closed forms."""

import numpy as np
import pytest
import scipy

import sde_sim as ss

BOWL = ss.Quadratic.from_diagonal([1.0])


def within_errors(measured, expected, errors):
    return (np.abs(measured - expected) <= 4.5 * errors + 1e-12).all()


def test_the_autocorrelation_is_exponential():
    process = ss.OrnsteinUhlenbeck([1.0, 2.0], [1.0, 0.1], forcing=[1e4, 0])
    found = ss.simulate(process, method="exact", dt=0.1, steps=1500, max_lag=80, rng=0).autocorrelation
    decay = np.exp(-np.outer(found.lags, [1, 2]))
    np.testing.assert_allclose(found.expected, decay)
    assert within_errors(found.values, decay, found.standard_error) and found.standard_error.max() < 0.01
    assert within_errors(found.mixing_time, [1, 0.5], found.mixing_time_error) and found.mixing_time_error.max() < 0.04
    assert found.notes == ()


def test_a_damped_oscillator_rings():
    process = ss.OrnsteinUhlenbeck([[0, -1], [1, 1]], [0, 1.0])
    found = ss.simulate(process, method="exact", dt=0.2, steps=1000, max_lag=64, rng=0).autocorrelation
    turn = np.sqrt(0.75) * found.lags
    ringing = np.exp(-found.lags / 2) * (np.cos(turn) + np.sin(turn) / np.sqrt(3))
    np.testing.assert_allclose(found.expected[:, 0], ringing, atol=1e-10)
    np.testing.assert_allclose(found.expected_mixing_time, [1, 0], atol=1e-10)
    assert within_errors(found.values, found.expected, found.standard_error)


def test_streaming_gives_what_the_trajectories_give(tmp_path):
    run = ss.run_optimizer(BOWL, ss.SGD(lr=0.1, batch_size=1), steps=200, paths=7, max_lag=10, record_every=1, rng=0)
    x = run.trajectories - run.trajectories[10:].mean()
    products = np.array([(x[10:] * x[10 - lag : len(x) - lag]).mean() for lag in range(11)])
    run.save(tmp_path / "run.npz")
    found = ss.load_run(tmp_path / "run.npz").autocorrelation
    np.testing.assert_allclose(found.values[:, 0], products / products[0])
    assert list(found.lags) == list(range(11)) and "Raise max_lag" in found.notes[0]


def test_lags_that_cannot_show_the_mixing_say_so():
    sgd = ss.SGD(lr=0.5, batch_size=1)
    assert "not resolved" in repr(ss.run_optimizer(BOWL, sgd, steps=4000, paths=8, max_lag=1000, rng=0))
    with pytest.raises(ss.InputError, match="Raise steps"):
        ss.run_optimizer(BOWL, sgd, steps=10, max_lag=10)


@pytest.mark.parametrize(("index", "batch"), [(1.5, 1), (1.2, 8), (0.8, 2)])
def test_sgd_settles_at_the_stable_law(index, batch, tmp_path):
    problem = ss.Quadratic.from_diagonal([2.0], noise=[9.0], minimum=[1.0])
    sgd = ss.SGD(lr=0.2, batch_size=batch)
    ss.run_optimizer(problem, sgd, tail_index=index, steps=200, burn_in=40, paths=4000, rng=0).save(tmp_path / "r.npz")
    run = ss.load_run(tmp_path / "r.npz")
    scale = 0.2 * np.sqrt(9 / 2) * batch ** (1 / index - 1) / (1 - 0.6**index) ** (1 / index)
    levels = np.array(list(run.quantiles))
    reached = scipy.stats.levy_stable.cdf(np.ravel(list(run.quantiles.values())), index, 0, loc=1, scale=scale)
    # At least one step in ten is independent.
    assert within_errors(reached, levels, np.sqrt(levels * (1 - levels) / 80_000))
    assert run.backend == "numba" and "variances" not in repr(run)
    for use in (lambda: ss.compare(run, ss.Gaussian([1], [1])), lambda: ss.pac_bayes.kl_estimate(run)):
        with pytest.raises(ss.InputError, match="use its quantiles"):
            use()


def test_adam_keeps_a_variance_under_heavy_tails():
    adam = ss.AdamW(lr=0.05, betas=(0.5, 0.9), batch_size=1)
    settings = {"tail_index": 1.5, "steps": 2000, "burn_in": 1000, "paths": 1024}
    first, second = (ss.run_optimizer(BOWL, adam, **settings, rng=seed) for seed in (0, 1))
    assert ss.compare(first, second.estimate, tolerance=0.15)


@pytest.mark.parametrize("index", [0, 2.5, "heavy"])
def test_a_tail_index_is_checked(index):
    with pytest.raises(ss.InputError, match="tail_index"):
        ss.run_optimizer(BOWL, ss.SGD(batch_size=1), tail_index=index, steps=1)


def test_a_tail_index_of_two_is_gaussian_and_still_gives_quantiles():
    problem, sgd = ss.Quadratic.from_diagonal([2.0], noise=[9.0]), ss.SGD(lr=0.2, batch_size=1)
    run = ss.run_optimizer(problem, sgd, tail_index=2, steps=200, burn_in=40, paths=4000, rng=0)
    variance = 0.2**2 * 9 / (1 - 0.6**2)
    levels = np.array(list(run.quantiles))
    reached = scipy.stats.norm.cdf(np.ravel(list(run.quantiles.values())), scale=np.sqrt(variance))
    assert within_errors(reached, levels, np.sqrt(levels * (1 - levels) / 80_000))
    assert ss.compare(run, ss.Gaussian([0], [variance])).verdict == "agree"
