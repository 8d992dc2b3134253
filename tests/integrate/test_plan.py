import numpy as np
import pytest

import sde_sim as ss

OPTIMIZER = ss.AdamW(weight_decay=0.1, batch_size=64)
STIFF = np.geomspace(0.1, 1e8, 5)


def test_a_mild_problem_takes_plain_steps_and_records_its_choices():
    process = ss.OrnsteinUhlenbeck([1.0, 2.0], 1.0, [5.0, 0.0])
    run = ss.simulate(process, rng=0)
    assert (run.shortcut, run.jump, run.trajectories) == (None, 1, None)
    again = ss.simulate(process, dt=run.dt, steps=run.steps, burn_in=run.burn_in, paths=run.paths, rng=run.seed)
    np.testing.assert_array_equal(again.final, run.final)


@pytest.mark.parametrize("kind", [ss.AdamW, ss.AdamL2])
@pytest.mark.parametrize(
    ("values", "dense", "shortcut"),
    [
        (STIFF, False, "per-mode steps"),
        (np.r_[0, 0, np.geomspace(1e-8, 1, 400)], False, "per-mode steps + jumps"),
        (np.r_[0, STIFF], True, "jumps"),
        (np.r_[0, np.geomspace(1e-3, 10, 400)], True, "eigenbasis + per-mode steps + jumps"),
    ],
)
def test_shortcuts_are_named_and_agree(rotate, kind, values, dense, shortcut):
    build = ss.Quadratic.from_matrix if dense else ss.Quadratic.from_diagonal
    problem = build(rotate(values) if dense else values, minimum=np.ones(len(values)))
    optimizer = kind(weight_decay=0.1, batch_size=64)
    run, law = ss.simulate(ss.sde(problem, optimizer), rng=0), ss.lemma4(problem, optimizer)
    check = ss.compare(run, law)
    assert (run.shortcut, check.verdict) == (shortcut, "agree")
    assert check.pinned == (values == 0).sum() * (kind is ss.AdamL2)
    assert np.abs(run.final.mean(axis=0) - law.mean).max() < 5 * np.sqrt(law.variances.max() / run.paths)
    assert ss.compare(run, ss.Gaussian(law.mean, 1.1 * law.covariance)).verdict == "disagree"


def test_a_jump_is_many_euler_steps(rotate):
    process = ss.OrnsteinUhlenbeck(rotate([1.0, 1e4]), [0.0, 1e-200], [1.0, 2.0], start=[3.0, 4.0])
    run = ss.simulate(process, steps=1, burn_in=0, paths=2)
    step = np.linalg.matrix_power(np.eye(2) - run.dt * process.drift, run.jump)
    mean = np.linalg.solve(process.drift, process.forcing)
    np.testing.assert_allclose(run.final[0], mean + step @ (process.start - mean), rtol=1e-7)
    assert run.jump * run.dt * process.rates.min() <= 0.5 + 1e-12


@pytest.mark.parametrize("options", [{"shortcut": None}, {"dt": 1e-5}, {"record_every": 5}])
def test_plain_steps_can_be_forced(options):
    process = ss.sde(ss.Quadratic.from_diagonal(STIFF), OPTIMIZER)
    assert ss.simulate(process, steps=10, burn_in=0, **options).shortcut is None


def test_paths_start_at_the_minimum_not_at_the_mean(reference_problem):
    run = ss.simulate(ss.sde(reference_problem, OPTIMIZER), steps=1, burn_in=0, paths=3, record_every=1)
    np.testing.assert_array_equal(run.trajectories[0], [[1, -2]] * 3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dt": 0.5}, r"stability limit of 0\.5"),
        ({"dt": 0}, "dt"),
        ({"dt": 1e-12}, "Give steps"),
        ({"dt": 1e-14, "steps": 10}, "Give burn_in"),
        ({"steps": 0}, "steps"),
        ({"paths": 1.5}, "whole"),
        ({"x0": [1, 2, 3]}, "x0 has shape"),
        ({"method": "leapfrog"}, "method"),
        ({"method": "milstein"}, "Give dt"),
        ({"dtype": "float16"}, "dtype"),
        ({"backend": "cupy"}, "backend"),
        ({"device": "cuda"}, "CPU"),
        ({"rng": -1}, "rng"),
        ({"steps": 10**9, "record_every": 1}, "memory limit"),
        ({"paths": 10**12, "steps": 1, "burn_in": 0}, "memory limit"),
    ],
)
def test_bad_requests(options, cause):
    with pytest.raises(ss.InputError, match=cause):
        ss.simulate(ss.OrnsteinUhlenbeck([1.0, 4.0], 1.0), **options)


def test_the_limit_counts_a_minibatchs_cost():
    table = np.random.default_rng(0).normal(size=(200, 11))
    problem = ss.Quadratic.from_least_squares(table[:, 1:], table[:, 0])
    with pytest.raises(ss.InputError, match="lower batch_size"):
        ss.run_optimizer(problem, ss.SGD(lr=1e-3, batch_size=4096))
    with pytest.raises(ss.InputError, match="Give burn_in"):
        ss.run_optimizer(problem, ss.SGD(lr=1e-4, batch_size=4096), steps=1)
