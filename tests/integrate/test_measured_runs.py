"""Runs that no theory covers: their lengths come from trial runs, and their burn-in is judged by their own paths."""

from dataclasses import dataclass

import numpy as np
import pytest
import scipy.special
import scipy.stats

import sde_sim as ss


@dataclass(frozen=True, kw_only=True)
class Descent(ss.Optimizer):
    """Plain SGD, whose law is known to the tests and not to the package."""

    @staticmethod
    def update(c, x, gradient):
        return -c.lr * gradient


PROBLEM, DESCENT = ss.Quadratic.from_diagonal([0.2, 1.0], minimum=[1, -1]), Descent(lr=0.05, batch_size=4)
LAW = ss.Gaussian([1, -1], 0.05 / 4 / (2 - 0.05 * PROBLEM.hessian))


@pytest.mark.parametrize("x0", [None, [300, 300]])
def test_default_lengths_are_decisive(x0):
    run = ss.run_optimizer(PROBLEM, DESCENT, x0=x0, rng=0)
    assert ss.compare(run, LAW).verdict == "agree"
    assert ss.compare(run, ss.Gaussian(LAW.mean, 1.1 * LAW.variances)).verdict == "disagree"


@pytest.mark.parametrize("x0", [None, [3, 3], [300, 300]])
def test_no_unfinished_burn_in_refutes_the_true_law(x0):
    verdicts = {
        ss.compare(ss.run_optimizer(PROBLEM, DESCENT, x0=x0, burn_in=burn_in, steps=steps, rng=steps), LAW).verdict
        for burn_in in (0, 30, 300, 3000)
        for steps in (1, 10, 100, 1000, 20_000)
    }
    assert verdicts == {"agree", "inconclusive"}


def test_a_steady_march_is_not_taken_for_a_law():
    # Every path moves by lr a step, so their time averages agree closely. Only the halves of the run differ.
    run = ss.run_optimizer(PROBLEM, ss.SignSGD(lr=1e-3, batch_size=4), x0=[50, 50], burn_in=100, steps=5000, rng=0)
    assert "not forgotten their start" in ss.compare(run, LAW).reason


def test_sign_descent_settles_at_its_birth_and_death_chains_law():
    lr, batch = 0.02, 4
    sites = lr * np.arange(-200, 201)
    up = scipy.stats.norm.logcdf(-sites * batch**0.5)
    down = scipy.stats.norm.logcdf(sites * batch**0.5)
    weights = scipy.special.softmax(np.concatenate([[0], np.cumsum(up[:-1] - down[1:])]))
    law = ss.Gaussian([0], [weights @ sites**2])
    run = ss.run_optimizer(ss.Quadratic.from_diagonal([1.0]), ss.SignSGD(lr=lr, batch_size=batch), rng=0)
    assert ss.compare(run, law).verdict == "agree"


def test_such_a_run_is_saved_with_what_it_measured(tmp_path):
    for steps in (100, 20_000):
        run = ss.run_optimizer(PROBLEM, DESCENT, burn_in=1000, steps=steps, rng=0)
        run.save(tmp_path / "run.npz")
        assert repr(ss.compare(ss.load_run(tmp_path / "run.npz"), LAW)) == repr(ss.compare(run, LAW))


def test_an_objective_settles_where_the_same_quadratic_does():
    def noisy(x, rng):
        return PROBLEM.hessian * (x - PROBLEM.minimum) + np.sqrt(PROBLEM.hessian) * rng.normal(size=x.shape)

    objective = ss.Objective(loss=np.sum, gradient=np.sum, stochastic_gradient=noisy, vectorised=True)
    run = ss.run_optimizer(objective, DESCENT, x0=[0, 0], paths=256, burn_in=1500, steps=4000, rng=0)
    assert (run.backend, ss.compare(run, LAW, tolerance=0.15).verdict) == ("numba", "agree")
    transposed = ss.Objective(loss=np.sum, gradient=np.sum, stochastic_gradient=lambda x, _: x.T, vectorised=True)
    with pytest.raises(ss.InputError, match=r"gave shape \(2, (\d+)\), where \(\1, 2\) was expected"):
        ss.run_optimizer(transposed, DESCENT, x0=[0, 1], paths=3, steps=1)
    for missing, words in (({"steps": 5}, "Give x0"), ({"x0": [0, 0]}, "Give steps")):
        with pytest.raises(ss.InputError, match=words):
            ss.run_optimizer(objective, DESCENT, **missing)


def test_a_center_that_cannot_be_balanced_is_refused():
    with pytest.raises(ss.InputError, match="not known for Lion"):
        ss.run_optimizer(ss.Quadratic.from_diagonal([1.0], center=[1.0]), ss.Lion(weight_decay=0.1, batch_size=1))
