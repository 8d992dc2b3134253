"""Rounding never refutes a correct law, and never excuses a wrong one."""

import numpy as np
import pytest

import sde_sim as ss

ADAMW = ss.AdamW(weight_decay=0.1, batch_size=64)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("reach", [1e11, 1e13, 1e15, 1e18])
@pytest.mark.parametrize("hessian", [[[4, 1], [1, 1]], [4, 1]], ids=["matrix", "diagonal"])
def test_rounding_never_refutes_a_correct_law(hessian, reach, dtype):
    make = ss.Quadratic.from_matrix if np.ndim(hessian) == 2 else ss.Quadratic.from_diagonal
    problem = make(hessian, minimum=[reach, -2 * reach])
    check = ss.compare(ss.simulate(ss.sde(problem, ADAMW), dtype=dtype, rng=0), ss.lemma4(problem, ADAMW))
    assert check or (check.verdict == "inconclusive" and "precision" in check.reason)


def test_an_exact_fit_has_only_rounding_for_noise():
    rng = np.random.default_rng(0)
    problem = ss.Quadratic.from_least_squares(rng.normal(size=(4, 7)), rng.normal(size=4))
    process = ss.sde(problem, ss.AdamW(weight_decay=1e-6, batch_size=64), model="diagonal", noise="problem")
    assert "precision" in ss.compare(ss.simulate(process, rng=0), process.stationary()).reason


def test_a_far_minimum_does_not_excuse_a_law_that_is_plainly_wrong(rotate):
    problem = ss.Quadratic.from_matrix(rotate([1e-4, 1, 100]), minimum=1e4)
    law = ss.lemma4(problem, ADAMW)
    run = ss.simulate(ss.sde(problem, ADAMW), rng=0)
    assert ss.compare(run, ss.Gaussian(law.mean, 1.1 * law.covariance)).verdict == "disagree"
