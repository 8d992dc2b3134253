"""Control variates must narrow the error bars, keep them honest, and owe nothing to the chain that weighs them."""

import re

import numpy as np
import pytest
import scipy

import sde_sim as ss
from sde_sim.optimizer_runs import pilot, plans

HESSIAN = np.array([[2.0, 0.8, 0.0], [0.8, 1.0, -0.3], [0.0, -0.3, 0.6]])
NOISE = np.array([[1.0, -0.5, 0.2], [-0.5, 2.0, 0.0], [0.2, 0.0, 0.5]])
PROBLEM = ss.Quadratic.from_matrix(HESSIAN, noise=NOISE, minimum=[1.0, -2.0, 0.5])
SGD = ss.SGD(lr=0.02, batch_size=4)
EXACT = ss.Gaussian(
    PROBLEM.minimum, scipy.linalg.solve_discrete_lyapunov(np.eye(3) - 0.02 * HESSIAN, 0.02**2 / 4 * NOISE)
)


@pytest.fixture(autouse=True)
def short_runs_are_controlled_too(monkeypatch):
    monkeypatch.setattr(pilot, "_LEAST_PLAIN_WORK", 0)


def scores(run):
    """Each entry's error, in its own standard errors."""
    moments = run.moments
    errors = np.r_[moments.mean - EXACT.mean, (moments.covariance - EXACT.covariance)[np.triu_indices(3)]]
    deviations = np.c_[moments.mean_errors, moments.covariance_errors[:, *np.triu_indices(3)]]
    return errors / np.linalg.norm(deviations, axis=0)


def test_the_error_bars_are_honest():
    runs = [ss.run_optimizer(PROBLEM, SGD, rng=seed) for seed in range(40)]
    assert {run.shortcut for run in runs} == {"control variates"}
    found = np.array([scores(run) for run in runs])
    assert np.abs(found.mean(axis=0)).max() < 4 / np.sqrt(len(runs))
    assert 0.85 < found.std() < 1.15


@pytest.mark.parametrize("wrong", ["drift", "noise gain"])
def test_a_wrong_chain_does_not_move_the_estimate(monkeypatch, wrong):
    right = plans.optimizer_surrogate

    def mistaken(*arguments, **options):
        response = right(*arguments, **options)
        if wrong == "noise gain":
            return response._replace(noise_gain=1.3 * response.noise_gain)
        process = response.process
        return response._replace(process=ss.OrnsteinUhlenbeck(0.75 * process.drift, process.diffusion, process.forcing))

    monkeypatch.setattr(plans, "optimizer_surrogate", mistaken)
    run = ss.run_optimizer(PROBLEM, SGD, rng=0)
    assert run.shortcut == "control variates"
    assert np.abs(scores(run)).max() < 4
    assert ss.compare(run, EXACT).sampling_error < 0.03


def test_a_useless_chain_is_found_out(monkeypatch):
    right = plans.optimizer_surrogate
    monkeypatch.setattr(
        plans,
        "optimizer_surrogate",
        lambda *a, **k: (it := right(*a, **k))._replace(noise_gain=-1 * it.noise_gain),
    )
    assert ss.run_optimizer(PROBLEM, SGD, rng=0).shortcut is None


@pytest.mark.parametrize("kind", [ss.AdamW, ss.AdamL2])
def test_adam_gets_the_plain_answer_from_far_fewer_steps(kind):
    optimizer = kind(lr=0.004, weight_decay=[0.1, 0.1, 0], lr_scale=[1, 0.5, 1], batch_size=16)
    quick, plain = (ss.run_optimizer(PROBLEM, optimizer, shortcut=choice, rng=0) for choice in ("auto", None))
    assert (quick.shortcut, plain.shortcut) == ("control variates", None)
    assert 4 * quick.paths * quick.steps < plain.paths * plain.steps
    check = ss.compare(quick, plain.estimate)
    assert check and check.sampling_error <= ss.compare(plain, plain.estimate).sampling_error


def test_the_nonlinear_sde_takes_them_too():
    process = ss.sde(PROBLEM, ss.AdamL2(lr=0.002, weight_decay=0.1, batch_size=16), model="nonlinear")
    quick, plain = (ss.simulate(process, shortcut=choice, rng=0) for choice in ("auto", None))
    assert (quick.shortcut, plain.shortcut) == ("control variates", None)
    assert ss.compare(quick, plain.estimate)


@pytest.mark.parametrize("given", [{"steps": 50}, {"paths": 64}, {"burn_in": 10}, {"record_every": 10**6}])
def test_what_the_caller_chose_is_run_plainly(given):
    assert ss.run_optimizer(PROBLEM, SGD, rng=0, **given).shortcut is None


def test_threads_and_saving_change_nothing(tmp_path):
    one, two = (ss.run_optimizer(PROBLEM, SGD, threads=threads, rng=3) for threads in (1, 2))
    one.save(tmp_path / "run.npz")
    loaded = ss.load_run(tmp_path / "run.npz")
    assert (loaded.shortcut, loaded.steps) == (two.shortcut, two.steps)
    np.testing.assert_allclose(loaded.estimate.covariance, two.estimate.covariance, rtol=1e-8)


@pytest.mark.validation
def test_the_advice_on_a_longer_run_works():
    check = ss.compare(ss.run_optimizer(PROBLEM, SGD, rng=0), EXACT, tolerance=0.01)
    assert check.verdict == "inconclusive"
    lengths = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", check.reason)}
    assert ss.compare(ss.run_optimizer(PROBLEM, SGD, **lengths, rng=1), EXACT, tolerance=0.01)
