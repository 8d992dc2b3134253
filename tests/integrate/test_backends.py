"""What every back end must do."""

import numpy as np
import pytest

import sde_sim as ss


def euler_law(process, dt, steps):
    """The chain's law from the textbook recursion."""
    a, b = (np.diag(part) if part.ndim == 1 else part for part in (process.drift, process.diffusion))
    step, mean, covariance = np.eye(len(a)) - dt * a, process.start, np.zeros_like(a)
    for _ in range(steps):
        mean, covariance = step @ mean + dt * process.forcing, step @ covariance @ step.T + dt * b @ b.T
    return ss.Gaussian(mean, covariance)


def assert_sampled_from(points, law):
    whitened = np.linalg.solve(np.linalg.cholesky(law.covariance), (points - law.mean).T)
    assert np.abs(whitened.mean(axis=1)).max() < 4.5 / np.sqrt(len(points))
    assert np.abs(np.cov(whitened) - np.eye(law.dim)).max() < 4.5 * np.sqrt(2 / len(points))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_end_states_follow_the_euler_recursion(engine, process, dtype):
    run = engine.simulate(process, dt=0.3, burn_in=3, steps=2, paths=40_000, dtype=dtype, rng=0)
    assert_sampled_from(run.final, euler_law(process, 0.3, 5))
    assert (run.backend, run.dtype) == (engine.backend, dtype)


def test_exact_steps_follow_the_sde_at_any_step_size(engine, process):
    run = engine.simulate(process, method="exact", dt=1.1, burn_in=0, steps=2, paths=40_000, rng=0)
    assert_sampled_from(run.final, process.at(2.2))


def test_weak_order_one(engine, process):
    sizes, exact, errors = np.array([1 / 4, 1 / 8, 1 / 16]), process.at(1.0, x0=[30, 60, 90]), []
    for dt in sizes:
        run = engine.simulate(process, dt=dt, steps=round(1 / dt), burn_in=0, x0=[30, 60, 90], paths=10_000, rng=0)
        errors.append(abs((run.final**2).sum(axis=1).mean() - exact.mean @ exact.mean - exact.variances.sum()))
    assert np.polyfit(np.log(sizes), np.log(errors), 1)[0] == pytest.approx(1, abs=0.15)


def test_weak_order_one_in_the_stationary_variance(engine):
    sizes, process = np.array([0.4, 0.2, 0.1]), ss.OrnsteinUhlenbeck(np.ones(64), np.sqrt(2))
    biases = [
        engine.simulate(process, dt=dt, steps=200, paths=512, rng=0).estimate.variances.mean() - 1 for dt in sizes
    ]
    assert np.polyfit(np.log(sizes), np.log(biases), 1)[0] == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("paths", [7, 150])
def test_streamed_moments_are_those_of_the_trajectories(engine, process, paths):
    run = engine.simulate(process, dt=0.4, burn_in=5, steps=150, paths=paths, record_every=1, rng=0)
    states = run.trajectories[1:].reshape(-1, 3)
    np.testing.assert_allclose(run.estimate.mean, states.mean(axis=0), atol=1e-10)
    # The estimate adds back the variance of the mean, which the groups of paths measure.
    groups = min(paths, 64)
    sizes = np.diff(np.arange(groups + 1) * paths // groups)
    means = np.add.reduceat(run.trajectories[1:].mean(axis=0), np.cumsum(sizes) - sizes) / sizes[:, None]
    expected = np.cov(states.T, ddof=0) + np.cov(means.T, aweights=sizes, ddof=0) / (groups - 1)
    expected = np.diag(np.diag(expected)) if process.is_diagonal else expected
    np.testing.assert_allclose(run.estimate.covariance, expected, atol=1e-10)
    np.testing.assert_allclose(run.times, 0.4 * np.arange(5, 156))
    np.testing.assert_array_equal(run.trajectories[-1], run.final)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_one_seed_gives_the_same_paths_however_the_run_is_cut(engine, process, dtype):
    settings = {"dt": 0.05, "burn_in": 21, "steps": 75, "paths": 701, "dtype": dtype, "rng": 3}
    expected = engine.simulate(process, threads=1, **settings).final
    rounding = 0 if process.is_diagonal else 100 * np.finfo(dtype).eps
    for change in ({"threads": 2}, {"threads": 7}, {"progress": True}, {"record_every": 1}, {"record_every": 13}):
        np.testing.assert_allclose(
            engine.simulate(process, **settings, **change).final, expected, rtol=0, atol=rounding
        )
    assert not np.isclose(engine.simulate(process, **{**settings, "rng": 4}).final, expected).all()


def test_a_recorded_seed_repeats_the_run(engine, process):
    settings = {"dt": 0.1, "burn_in": 0, "steps": 3, "paths": 4}
    before = np.random.get_state()[1].copy()  # noqa: NPY002
    first = engine.simulate(process, **settings)
    for rng in (first.seed, np.random.default_rng(first.seed)):
        np.testing.assert_array_equal(engine.simulate(process, rng=rng, **settings).final, first.final)
    np.testing.assert_array_equal(np.random.get_state()[1], before)  # noqa: NPY002


def test_each_path_can_have_its_own_start(engine, process):
    starts = np.arange(15.0).reshape(5, 3)
    quiet = ss.OrnsteinUhlenbeck(process.drift, 0.0, process.forcing)
    run = engine.simulate(quiet, x0=starts, method="exact", dt=0.01, steps=70, burn_in=0)
    np.testing.assert_allclose(run.final, [quiet.at(0.7, x0=start).mean for start in starts], atol=1e-12)


def test_float32_keeps_the_variance_far_from_zero(engine, process):
    far = ss.OrnsteinUhlenbeck(process.drift, process.diffusion, 1e7 * process.forcing + 1e7)
    run = engine.simulate(far, dt=0.25, paths=4096, steps=300, dtype="float32", rng=0)
    assert ss.compare(run, far.euler_stationary(0.25)).verdict == "agree"


@pytest.mark.parametrize("rate", [1e11, 1e-11])
def test_extreme_time_scales(engine, process, rate):
    scaled = ss.OrnsteinUhlenbeck(rate * process.drift, process.diffusion, rate * process.forcing)
    run = engine.simulate(scaled, dt=0.25 / rate, paths=4096, steps=300, rng=0)
    assert ss.compare(run, scaled.euler_stationary(0.25 / rate)).verdict == "agree"
