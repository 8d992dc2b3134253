import dataclasses

import numpy as np
import pytest
import scipy.integrate
import scipy.linalg

import sde_sim as ss

DRIFT = np.array([[1.0, 2.0, 0.0], [-0.5, 0.7, 0.3], [0.0, 0.1, 2.0]])  # not normal, with complex rates
DIFFUSION = np.array([[1.0, 0.2], [0.0, 0.5], [0.3, -0.4]])
FORCING = np.array([1.0, -1.0, 0.5])


@pytest.mark.parametrize("drift", [DRIFT, np.array([0.0, 0.5, 3.0]), DRIFT + DRIFT.T])
@pytest.mark.parametrize("diffusion", [DIFFUSION, np.array([1.0, 2.0, 0.0])])
def test_the_law_at_a_time_solves_the_moment_equations(drift, diffusion):
    a, b = (np.diag(part) if part.ndim == 1 else part for part in (drift, diffusion))

    def slope(_, state):
        mean, covariance = state[:3], state[3:].reshape(3, 3)
        return np.r_[FORCING - a @ mean, (b @ b.T - a @ covariance - covariance @ a.T).ravel()]

    end = scipy.integrate.solve_ivp(slope, (0, 2.5), np.r_[1, 2, 3, np.zeros(9)], rtol=1e-11, atol=1e-13).y[:, -1]
    law = ss.OrnsteinUhlenbeck(drift, diffusion, FORCING).at(2.5, x0=[1, 2, 3])
    np.testing.assert_allclose(np.r_[law.mean, law.covariance.ravel()], end, atol=1e-8)


@pytest.mark.parametrize("drift", [DRIFT, DRIFT @ DRIFT.T / 4])
def test_stationary_laws_match_scipy(drift):
    process, noise = ss.OrnsteinUhlenbeck(drift, DIFFUSION, FORCING), DIFFUSION @ DIFFUSION.T
    np.testing.assert_allclose(process.stationary().covariance, scipy.linalg.solve_continuous_lyapunov(drift, noise))
    np.testing.assert_allclose(process.at(1e4).covariance, process.stationary().covariance)
    np.testing.assert_allclose(drift @ process.stationary().mean, FORCING)
    chain = scipy.linalg.solve_discrete_lyapunov(np.eye(3) - 0.3 * drift, 0.3 * noise)
    np.testing.assert_allclose(process.euler_stationary(0.3).covariance, chain)
    np.testing.assert_allclose(process.transition(0.7).matrix, scipy.linalg.expm(-0.7 * drift))


def test_the_stability_limit_is_where_the_step_stops_contracting():
    process = ss.OrnsteinUhlenbeck(DRIFT, DIFFUSION)
    radius = np.abs(np.linalg.eigvals(np.eye(3) - process.max_stable_dt * DRIFT)).max()
    assert radius == pytest.approx(1)
    np.testing.assert_allclose(ss.OrnsteinUhlenbeck([2, 5], 1).relaxation_times, [0.5, 0.2])


def test_a_short_step_keeps_slow_modes(rotate):
    step = ss.OrnsteinUhlenbeck(np.diag([1e-9, 1e3]), np.eye(2)).transition(1e-4)
    assert step.change[0, 0] == pytest.approx(-1e-13, rel=1e-12)


@pytest.mark.parametrize("drift", [[1.0, -0.1], [1.0, 0.0], [[0.0, 1.0], [-1.0, 0.0]]])
def test_an_unstable_drift_has_no_stationary_law(drift):
    process = ss.OrnsteinUhlenbeck(drift, [1.0, 1.0])
    for call in (process.stationary, lambda: ss.simulate(process)):
        with pytest.raises(ValueError, match="unstable"):
            call()


@pytest.mark.parametrize(
    "arguments", [([1, 2], [1, 2, 3]), ([1, 2], np.ones((3, 2))), (np.ones((2, 3)), [1, 1]), ([1, 2], 1, [1, 2, 3])]
)
def test_mismatched_shapes(arguments):
    with pytest.raises(ValueError, match="shape"):
        ss.OrnsteinUhlenbeck(*arguments)


def test_gaussian_samples_have_its_moments(rotate):
    law = ss.Gaussian([1, 2, 3], rotate([0.5, 1, 2]))
    draws = law.sample(200_000, rng=0)
    np.testing.assert_allclose(draws.mean(axis=0), law.mean, atol=5 * np.sqrt(2 / 2e5))
    np.testing.assert_allclose(np.cov(draws.T), law.covariance, atol=5 * 2 * np.sqrt(2 / 2e5))


def test_gaussians_are_frozen_and_leave_the_callers_arrays_alone():
    mean = np.zeros(2)
    law = ss.Gaussian(mean, [1, 2])
    mean[0] = 5
    assert law.mean[0] == 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        law.mean = mean
    with pytest.raises(ValueError, match="semidefinite"):
        ss.Gaussian([0, 0], [[1, 2], [2, 1]])
