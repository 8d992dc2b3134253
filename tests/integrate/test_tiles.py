"""Traced steps in machine code against loops in NumPy, however the paths are cut into tiles and blocks."""

import pickle

import numpy as np
import pytest
import scipy.linalg

import sde_sim as ss

MIXING = np.array([[0.3, 0.1, 0.0], [0.2, 0.5, -0.4]])
DT, STEPS, PATHS = 0.01, 150, 333
STARTS = np.random.default_rng(0).normal(size=(PATHS, 2))
INCREMENTS = np.random.default_rng(1).normal(0, DT**0.5, (STEPS, PATHS, 3))


def duffing(t, x):
    return np.array([x[1], x[0] - x[0] ** 3 - 0.5 * x[1] + np.cos(t)])


def eulers_paths():
    paths = [STARTS]
    for step, dw in enumerate(INCREMENTS):
        paths.append(paths[-1] + DT * duffing(step * DT, paths[-1].T).T + dw @ MIXING.T)
    return np.array(paths)


@pytest.fixture(params=[1, 4, 32])
def simulate(request, monkeypatch):
    """Simulate in tiles of this many paths, and in several blocks whose last tiles are not full."""
    monkeypatch.setattr("sde_sim.integrate.backends.numba.tiles.tile_lanes", lambda *_: request.param)
    monkeypatch.setattr("sde_sim.integrate.run_paths._WORTH_A_THREAD", 1)

    def run(**options):
        process = ss.Diffusion(duffing, MIXING, dim=2)
        result = ss.simulate(process, x0=STARTS, dt=DT, increments=INCREMENTS, threads=2, **options)
        assert result.backend == "numba"
        return result

    return run


@pytest.mark.parametrize(("burn_in", "every"), [(0, 1), (11, 7)])
def test_recorded_paths_follow_the_given_increments(simulate, burn_in, every):
    run, expected = simulate(burn_in=burn_in, record_every=every), eulers_paths()
    np.testing.assert_allclose(run.trajectories, expected[burn_in::every], rtol=0, atol=1e-12)
    np.testing.assert_allclose(run.final, expected[-1], rtol=0, atol=1e-12)


def test_observed_functions_see_each_path_once(simulate):
    observe = {"energy": lambda x: x @ x}
    energies = np.square(eulers_paths()).sum(axis=2)
    at_times = simulate(observe=observe, record_every=10).observed["energy"]
    np.testing.assert_allclose(at_times.mean, energies[::10].mean(axis=1))
    np.testing.assert_allclose(at_times.standard_error, energies[::10].std(axis=1, ddof=1) / PATHS**0.5)
    np.testing.assert_allclose(simulate(observe=observe).observed["energy"].path_means, energies[1:].mean(axis=0))


@pytest.mark.parametrize("backend", ["numba", "torchsde"])
@pytest.mark.parametrize(("dim", "groups"), [(3, 64), (20, 64), (300, 16)])
def test_the_covariance_is_that_of_the_recorded_paths_and_survives_pickling(dim, groups, backend):
    """So short a run has its moments summed at every step, for this many groups of paths."""
    ring = ss.Diffusion(lambda x: np.roll(x, 1) - 2 * x + 100, 1.0, dim=dim)
    settings = {"x0": 100, "dt": 0.01, "burn_in": 5, "steps": 16, "paths": 75, "rng": 0}
    run = pickle.loads(pickle.dumps(ss.simulate(ring, record_every=1, backend=backend, **settings)))
    points = run.trajectories[1:].reshape(-1, dim)
    assert run.backend == backend
    np.testing.assert_allclose(run.estimate.mean, points.mean(axis=0), rtol=1e-13)
    # The estimate adds back the variance of the mean, which the groups measure.
    edges = np.arange(groups + 1) * 75 // groups
    means = np.add.reduceat(run.trajectories[1:].mean(axis=0), edges[:-1]) / np.diff(edges)[:, None]
    expected = np.cov(points.T, ddof=0) + np.cov(means.T, aweights=np.diff(edges), ddof=0) / (groups - 1)
    np.testing.assert_allclose(run.estimate.covariance, expected, rtol=0, atol=1e-12)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(run)).estimate.covariance, run.estimate.covariance)


@pytest.mark.parametrize("tier", ["numba", "arrays", "torchsde"])
@pytest.mark.parametrize("step", [1, 2, 38, 301])
def test_divergence_is_dated_to_its_step(tier, step, request):
    """One path counts down to where the root is not real. The others start too high to get there."""
    if tier == "arrays":
        request.getfixturevalue("on_arrays")
    process = ss.Diffusion(lambda x: -1 + 0 * np.sqrt(x), 0.0)
    starts = np.full((100, 1), 1000.0)
    starts[77] = step - 0.5
    with pytest.raises(ss.DivergenceError, match=rf"step {step + 1}\b.*\[-0\.5\]"):
        ss.simulate(process, x0=starts, dt=1.0, steps=900, backend=tier.replace("arrays", "numba"))


@pytest.mark.parametrize("backend", ["numba", "torchsde"])
@pytest.mark.parametrize("method", ["euler", "milstein", "heun", "srk"])
def test_float32_keeps_steps_that_are_below_the_points_rounding(method, backend):
    # Near 1e5, float32's numbers are 0.008 apart.
    process = ss.Diffusion(lambda x: 1 + 0 * x, 0.01)
    settings = {"x0": 1e5 + 0.001, "dt": 1e-3, "steps": 300, "paths": 8, "method": method, "backend": backend, "rng": 0}
    single, double = (ss.simulate(process, dtype=dtype, **settings) for dtype in ("float32", "float64"))
    assert single.dtype == "float32" and double.final.mean() - 1e5 == pytest.approx(0.301, abs=0.01)
    np.testing.assert_allclose(single.final, double.final, rtol=0, atol=1e-5)
    np.testing.assert_allclose(single.estimate.variances, double.estimate.variances, rtol=1e-3)


@pytest.mark.parametrize("size", [3, 7, 10, 21])
@pytest.mark.parametrize("paths", [1, 4, 100])
def test_a_product_of_any_height_is_numpys(size, paths):
    rng = np.random.default_rng(size)
    matrix, start = rng.normal(size=(size, size)), rng.normal(size=(paths, size))
    process = ss.Diffusion(lambda x: matrix @ x, 0.0, dim=size)
    run = ss.simulate(process, x0=start, dt=0.5, increments=np.zeros((1, paths, size)))
    np.testing.assert_allclose(run.final, start + 0.5 * start @ matrix.T, atol=1e-13)


def test_a_long_dense_linear_run_settles_where_eulers_chain_does():
    drift, diffusion, dt = np.array([[1.0, 0.6], [-0.2, 0.8]]), np.array([[1.0, 0.2], [0.0, 0.9]]), 0.1
    run = ss.simulate(ss.OrnsteinUhlenbeck(drift, diffusion), dt=dt, burn_in=200, steps=40_000, paths=512, rng=0)
    expected = scipy.linalg.solve_discrete_lyapunov(np.eye(2) - dt * drift, dt * diffusion @ diffusion.T)
    np.testing.assert_allclose(run.estimate.covariance, expected, atol=0.003)  # about five standard errors
