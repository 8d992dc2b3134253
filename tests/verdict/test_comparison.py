import numpy as np
import pytest
import scipy.linalg

import sde_sim as ss

DIABETES = ss.example_quadratic()
ADAMW, ADAM_L2 = (kind(weight_decay=0.1, batch_size=64) for kind in (ss.AdamW, ss.AdamL2))
LINE = ss.OrnsteinUhlenbeck([1.0, 2.0], 1.0, [50.0, 0.0])
PLANE = ss.OrnsteinUhlenbeck([[1.0, 0.5], [0.0, 2.0]], 1.0, [50.0, 0.0])


@pytest.fixture(scope="module", params=[(ADAMW, ADAM_L2), (ADAM_L2, ADAMW)], ids=["adamw", "adam-l2"])
def diabetes(request):
    own, other = request.param
    return ss.simulate(ss.sde(DIABETES, own), rng=0), ss.lemma4(DIABETES, own), ss.lemma4(DIABETES, other)


def test_lemma4_agrees_on_plain_steps(diabetes):
    run, law, _ = diabetes
    check = ss.compare(run, law)
    assert (check.verdict, run.shortcut) == ("agree", None)
    ratios = scipy.linalg.eigvalsh(run.estimate.covariance, law.covariance)
    assert check.max_relative_error == pytest.approx(np.abs(ratios - 1).max())
    assert check.step_bias == pytest.approx(1 / (1 - run.dt * run.errors.chain.process.rates.max() / 2) - 1)


def test_the_other_optimizers_law_disagrees(diabetes):
    run, _, other = diabetes
    check = ss.compare(run, other)
    assert check.verdict == check.covariance_verdict == check.mean_verdict == "disagree"


@pytest.mark.parametrize("factor", [0.9, 1.1])
def test_ten_percent_in_any_one_direction_disagrees(diabetes, factor):
    run, law, _ = diabetes
    values, axes = np.linalg.eigh(law.covariance)
    oblique = np.random.default_rng(0).normal(size=(10, 10))
    for direction in np.vstack([np.eye(10), oblique / np.linalg.norm(oblique, axis=1, keepdims=True)]):
        spike = axes @ (np.sqrt(values) * direction)
        check = ss.compare(run, ss.Gaussian(law.mean, law.covariance + (factor - 1) * np.outer(spike, spike)))
        assert (check.verdict, check.mean_verdict) == ("disagree", "agree")


def test_the_mean_left_at_the_minimum_disagrees(diabetes):
    run, law, _ = diabetes
    check = ss.compare(run, ss.Gaussian(DIABETES.minimum, law.covariance))
    assert (check.verdict, check.covariance_verdict) == ("disagree", "agree")


def test_wrong_cross_terms_disagree(diabetes):
    run, law, _ = diabetes
    signs = np.resize([1.0, -1.0], 10)
    for covariance in (law.variances, law.covariance * np.outer(signs, signs)):
        assert ss.compare(run, ss.Gaussian(law.mean, covariance)).verdict == "disagree"


def test_a_mean_error_spread_thin_over_many_modes_disagrees():
    process = ss.OrnsteinUhlenbeck(np.ones(100), np.sqrt(2))
    check = ss.compare(ss.simulate(process, method="exact", rng=0), ss.Gaussian(0.02, np.ones(100)))
    assert check.mean_verdict == "disagree"
    assert check.mean_interval[0] < 0.2 < check.mean_interval[1]


def test_a_diagonal_run_refutes_correlations():
    run = ss.simulate(ss.OrnsteinUhlenbeck([1.0, 1.0], np.sqrt(2)), rng=0)
    assert ss.compare(run, ss.Gaussian([0, 0], np.eye(2))).verdict == "agree"
    assert ss.compare(run, ss.Gaussian([0, 0], [[1, 0.1], [0.1, 1]])).verdict == "disagree"


def test_movement_where_the_law_is_pinned_disagrees():
    run = ss.simulate(ss.OrnsteinUhlenbeck([1.0, 1.0], np.sqrt(2)), rng=0)
    assert ss.compare(run, ss.Gaussian([0, 0], [1, 0])).verdict == "disagree"


@pytest.mark.parametrize("process", [LINE, PLANE])
class TestInconclusive:
    def test_an_unfinished_burn_in_with_advice_that_works(self, process):
        settings = {"dt": 0.005, "steps": 400, "paths": 40_000, "rng": 0}
        check = ss.compare(ss.simulate(process, burn_in=100, **settings), process.stationary())
        assert check.verdict == "inconclusive" and "burn_in" in check.reason
        advised = int(check.reason.rstrip(".").split()[-1].replace(",", ""))
        assert ss.compare(ss.simulate(process, burn_in=advised, **settings), process.stationary()).verdict == "agree"

    def test_variance_that_has_not_built_up(self, process):
        law = process.stationary()
        run = ss.simulate(process, x0=law.mean, dt=0.01, burn_in=0, steps=50, paths=20_000, rng=0)
        check = ss.compare(run, law)
        assert check.max_relative_error > 0.3 and check.verdict == "inconclusive"

    def test_a_long_step_is_reported_not_held_against_the_law(self, process):
        run = ss.simulate(process, dt=0.3, steps=4000, rng=0)
        check = ss.compare(run, process.stationary())
        assert check.verdict == "inconclusive" and "Lower dt" in check.reason
        assert check.step_bias == pytest.approx(check.max_relative_error, abs=check.sampling_error)
        assert ss.compare(run, process.euler_stationary(0.3)).verdict == "agree"

    @pytest.mark.parametrize(("paths", "steps"), [(1, 10_000), (2, 1), (4, 1), (8, 3), (64, 100)])
    def test_too_little_data(self, process, paths, steps):
        for seed in range(20):
            check = ss.compare(ss.simulate(process, paths=paths, steps=steps, rng=seed), process.stationary())
            assert check.verdict == "inconclusive" and "paths" in check.reason


def test_fewer_samples_than_dimensions_refute_nothing(rotate):
    process = ss.OrnsteinUhlenbeck(rotate(np.linspace(1, 2, 40)), 1.0)
    for paths in (8, 30, 64, 200, 1000):
        run = ss.simulate(process, method="exact", paths=paths, steps=1, rng=0)
        assert ss.compare(run, process.stationary()).verdict == "inconclusive"


def test_bad_arguments():
    run = ss.simulate(LINE, steps=1)
    with pytest.raises(ValueError, match="2 coordinates and the law 1"):
        ss.compare(run, ss.Gaussian([0], [1]))
    with pytest.raises(ValueError, match="tolerance"):
        ss.compare(run, LINE.stationary(), tolerance=0)


@pytest.mark.parametrize("method", ["euler", "exact"])
def test_a_run_made_for_a_tighter_tolerance_decides_at_it(reference_problem, method):
    optimizer = ss.AdamL2(weight_decay=0.1, batch_size=64)
    run = ss.simulate(ss.sde(reference_problem, optimizer), tolerance=0.01, method=method, rng=0)
    law = ss.lemma4(reference_problem, optimizer)
    assert ss.compare(run, law, tolerance=0.01).verdict == "agree"
    assert ss.compare(run, ss.Gaussian(law.mean, 1.025 * law.covariance), tolerance=0.01).verdict == "disagree"


def test_only_agree_is_true():
    process = ss.OrnsteinUhlenbeck([2.0], [1.0])
    run, short = ss.simulate(process, rng=0), ss.simulate(process, steps=3, paths=8, rng=0)
    checks = [
        ss.compare(run, process.stationary()),
        ss.compare(run, ss.Gaussian(0, 1)),
        ss.compare(short, run.estimate),
    ]
    assert {check.verdict: bool(check) for check in checks} == {"agree": True, "disagree": False, "inconclusive": False}


def test_a_run_from_a_gpu_is_judged_on_a_machine_without_that_gpu(tmp_path, rotate):
    process = ss.OrnsteinUhlenbeck(rotate(np.linspace(1, 2, 512)), 1.0)
    run = ss.simulate(process, dt=0.1, steps=2, burn_in=0, paths=2, rng=0)
    vars(run)["device"] = "cuda:99"
    run.save(tmp_path / "run.npz")
    assert ss.compare(ss.load_run(tmp_path / "run.npz"), process.stationary()).verdict == "inconclusive"
