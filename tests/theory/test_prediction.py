import numpy as np
import pytest
import scipy.linalg

import sde_sim as ss
from sde_sim.theory.prediction.fixed_point import RegularisedQuadratic
from sde_sim.theory.prediction.linearised import LinearisedStep, StateMoments
from sde_sim.theory.prediction.predict import solve_stationary_state

VALUES = [0.05, 0.3, 1, 4]


def test_sgd_with_momentum_has_the_heavy_balls_variance():
    h, lr, beta, decay, noise = np.array([0.5, 30.0]), 0.1, 0.9, 0.2, np.array([2.0, 3.0])
    law = ss.predict(
        ss.Quadratic.from_diagonal(h, noise=noise, minimum=1.0),
        ss.SGD(lr=lr, momentum=beta, weight_decay=decay, batch_size=4),
    )
    g = h + decay  # x is then an AR(2) process
    np.testing.assert_allclose(law.variances, lr * noise / 4 * (1 + beta) / ((1 - beta) * g * (2 + 2 * beta - lr * g)))
    np.testing.assert_allclose(law.mean, h / g)


def test_nesterovs_variance_and_stability_limit_are_those_of_its_recursion():
    h, lr, beta = 13.0, 0.1, 0.9  # the limit is lr h = 2 (1 + β) / (1 + 2β) = 1.357
    optimizer = ss.SGD(lr=lr, momentum=beta, nesterov=True, batch_size=1)
    step, kick = np.array([[1 - lr * (1 + beta) * h, -lr * beta**2], [h, beta]]), np.array([-lr * (1 + beta), 1])
    expected = scipy.linalg.solve_discrete_lyapunov(step, np.outer(kick, kick))[0, 0]
    assert ss.predict(ss.Quadratic.from_diagonal([h], noise=1.0), optimizer).variances == pytest.approx(expected)
    with pytest.raises(ss.OutOfRangeError, match="edge of stability"):
        ss.predict(ss.Quadratic.from_diagonal([13.6]), optimizer)


@pytest.mark.parametrize("kind", [ss.AdamW, ss.AdamL2, ss.RMSprop])
def test_the_diagonal_and_the_dense_solver_agree(kind):
    options, optimizer = (
        {"minimum": [1, -1, 0.5, 0], "noise": [1, 1, 2, 3]},
        kind(lr=0.01, weight_decay=0.5, batch_size=64),
    )
    diagonal = ss.predict(ss.Quadratic.from_diagonal(VALUES, **options), optimizer)
    dense = ss.predict(ss.Quadratic.from_matrix(np.diag(VALUES), **options), optimizer)
    assert diagonal.is_diagonal
    np.testing.assert_allclose(dense.covariance, diagonal.covariance, rtol=1e-5, atol=1e-15)
    np.testing.assert_allclose(dense.mean, diagonal.mean, rtol=1e-5, atol=1e-12)


def test_predict_matches_torch_itself_where_lemma4_is_far_off(rotate):
    torch = pytest.importorskip("torch")
    hessian, minimum, generator = rotate([1.0, 4.0]), np.array([1.0, 1.0]), torch.Generator().manual_seed(0)
    h, root = torch.tensor(hessian), torch.tensor(scipy.linalg.sqrtm(hessian / 64))
    x = torch.ones(1024, 2, dtype=torch.float64)
    theirs, samples = torch.optim.AdamW([x], lr=0.01, weight_decay=0.5, betas=(0.9, 0.995)), []
    for step in range(4000):
        x.grad = (x - 1) @ h + torch.randn(x.shape, dtype=x.dtype, generator=generator) @ root
        theirs.step()
        samples += [x.numpy().copy()] * (step >= 1500 and step % 5 == 0)
    measured = np.cov(np.concatenate(samples).T)
    problem, optimizer = ss.Quadratic.from_matrix(hessian, minimum=minimum), ss.AdamW.from_torch(theirs, batch_size=64)
    np.testing.assert_allclose(scipy.linalg.eigvalsh(ss.predict(problem, optimizer).covariance, measured), 1, atol=0.05)
    assert scipy.linalg.eigvalsh(ss.lemma4(problem, optimizer).covariance, measured).max() < 0.25


def test_the_self_consistent_sde_has_adams_preconditioner():
    problem = ss.Quadratic.from_diagonal(VALUES, noise=[1, 2, 3, 4])
    optimizer = ss.AdamW(lr=1e-5, weight_decay=0.1, batch_size=16)
    process = ss.sde(problem, optimizer, model="self-consistent")
    np.testing.assert_allclose(process.rates, np.array(VALUES) * np.sqrt(16 / problem.noise) + 0.1, rtol=1e-4)
    np.testing.assert_allclose(process.stationary().variances, ss.predict(problem, optimizer).variances, rtol=1e-4)


def test_the_second_moment_varies_as_a_running_mean_of_squared_normals():
    beta = 0.99
    state = solve_stationary_state(
        ss.Quadratic.from_diagonal([1.0], noise=3.0),
        ss.AdamW(lr=1e-7, betas=(0.9, beta), batch_size=4),
    )
    # v is an AR(1) process driven by χ²₁, whose variance is 2. Its root varies half as much.
    relative_variance = 2 * (1 - beta) / (1 + beta)
    np.testing.assert_allclose(state.fluctuations.w_variance, relative_variance / 4, rtol=1e-4)


def test_a_flat_quiet_direction_is_pinned():
    law = ss.predict(ss.Quadratic.from_diagonal([0.0, 1.0], minimum=1.0), ss.AdamW(weight_decay=0.1, batch_size=1))
    assert (law.mean[0], law.variances[0]) == (0, 0)


@pytest.mark.parametrize(
    ("options", "optimizer", "words"),
    [
        ({}, ss.SGD(lr=2.1, batch_size=1), "edge of stability"),
        ({}, ss.AdamW(lr=0.1, batch_size=10**7), "edge of stability"),
        ({"noise": 0.0}, ss.AdamL2(batch_size=1), "edge of stability"),
        ({"minimum": 30.0}, ss.AdamW(weight_decay=0.5, batch_size=64), "too small beside the mean gradient"),
        ({"center": 3.0}, ss.AdamW(weight_decay=0.5, batch_size=64), "cannot rest"),
        ({}, ss.AdamW(betas=(0.9, 0.8), batch_size=1), "unsteady"),
    ],
)
def test_out_of_range(options, optimizer, words):
    with pytest.raises(ss.OutOfRangeError, match=words):
        ss.predict(ss.Quadratic.from_diagonal([1.0], **options), optimizer)


def test_minibatch_noise_that_feeds_itself_is_out_of_range():
    # The mean step is stable, as lr H = 0.5, but E (1 − lr f²)² = 2.5 for one example.
    problem = ss.Quadratic.from_least_squares([[10**0.5]] * 2 + [[0.0]] * 18, np.arange(20.0))
    with pytest.raises(ss.OutOfRangeError, match="does not converge"):
        ss.predict(problem, ss.SGD(lr=0.5, batch_size=1))


@pytest.mark.parametrize("call", [ss.predict, ss.run_optimizer, lambda *pair: ss.sde(*pair, model="nonlinear")])
def test_a_spectrum_is_refused(call):
    with pytest.raises(ValueError, match="from_diagonal"):
        call(ss.Quadratic.from_spectrum(VALUES), ss.AdamW(batch_size=1))


def test_least_squares_gives_the_covariance_of_its_examples_gradients():
    rng = np.random.default_rng(0)
    features, targets, point = rng.normal(size=(30, 3)), rng.normal(size=30), rng.normal(size=3)
    problem = ss.Quadratic.from_least_squares(features, targets)
    gradients = [(row @ point - target) * row for row, target in zip(features, targets, strict=True)]
    np.testing.assert_allclose(problem.gradient_covariance(point), np.cov(np.transpose(gradients), bias=True))
    np.testing.assert_allclose(problem.hessian @ (point - problem.minimum), np.mean(gradients, axis=0))
    with pytest.raises(ValueError, match=r"\(30, 3\) and \(29,\)"):
        ss.Quadratic.from_least_squares(features, targets[1:])


def skewed_least_squares(size):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(10 * size, size))
    return ss.Quadratic.from_least_squares(features, features.mean(axis=1) + rng.exponential(size=10 * size))


@pytest.mark.parametrize(
    "optimizer",
    [
        ss.SGD(lr=0.02, batch_size=16),
        ss.SGD(lr=0.002, momentum=0.9, nesterov=True, lr_scale=np.linspace(0.5, 2, 30), batch_size=16),
        ss.AdamW(lr=1e-3, weight_decay=3, batch_size=16),
        ss.AdamL2(lr=1e-3, weight_decay=0.1, lr_scale=np.linspace(0.5, 2, 30), batch_size=16),
        ss.RMSprop(lr=1e-3, batch_size=16),
    ],
)
def test_the_solution_in_the_eigenbasis_is_scipys_for_the_whole_step(optimizer, monkeypatch):
    system = RegularisedQuadratic(skewed_least_squares(30), optimizer)
    step = LinearisedStep(system, system.solve_fixed_point())
    whole = step.transition()
    expected = StateMoments.of_matrix(scipy.linalg.solve_discrete_lyapunov(whole.matrix, whole.covariance))
    monkeypatch.delattr(LinearisedStep, "transition")  # so that whole matrices cannot stand in
    for found, moment in zip(step.stationary_moments(), expected, strict=True):
        np.testing.assert_allclose(found, moment, atol=1e-9 * np.abs(moment).max())


def test_unscaled_columns_lose_no_digits(rotate):
    scales = np.geomspace(1, 1e-6, 4)[[2, 0, 3, 1]]
    hessian = scales[:, None] * rotate([0.3, 0.5, 0.8, 1]) * scales
    law = ss.predict(ss.Quadratic.from_matrix(hessian), ss.SGD(lr=0.5, batch_size=1))
    np.testing.assert_allclose(law.covariance, 0.5 * np.linalg.inv(2 * np.eye(4) - 0.5 * hessian), atol=1e-10)


def test_the_linearised_step_is_the_jacobian_of_adamws_update(rotate):
    hessian, minimum, scale = rotate([1.0, 4.0]), np.array([1.0, -0.5]), np.array([1.0, 3.0])
    optimizer = ss.AdamW(lr=0.01, weight_decay=0.5, betas=(0.8, 0.99), eps=0.05, lr_scale=scale, batch_size=8)
    system = RegularisedQuadratic(ss.Quadratic.from_matrix(hessian, minimum=minimum), optimizer)
    point = system.solve_fixed_point(tolerance=1e-13)
    q, v = point.preconditioner, point.second_moment
    rest = np.array([point.mean, point.gradient, v])
    units = np.array([[0.01, 0.01], 1 / (scale * q), 2 * np.sqrt(v) / q])

    def update(state_and_sources):
        x, m, second = rest + units * state_and_sources[:3]
        gradient = hessian @ (x - minimum) + state_and_sources[3]
        m = 0.8 * m + 0.2 * gradient
        second = 0.99 * second + 0.01 * (gradient**2 + v - point.gradient**2 + state_and_sources[4])
        x = x - 0.01 * scale * (0.5 * x + m / (np.sqrt(second) + 0.05))
        return ((np.array([x, m, second]) - rest) / units).ravel()

    jacobian = np.array([update(1e-30j * unit.reshape(5, 2)).imag / 1e-30 for unit in np.eye(10)]).T
    step = LinearisedStep(system, point).transition()
    np.testing.assert_allclose(np.hstack([step.matrix, step.offset]), jacobian, atol=1e-10)


def test_the_self_consistent_sdes_rates_are_its_drifts_eigenvalues(rotate):
    problem = ss.Quadratic.from_matrix(rotate(VALUES), minimum=0.5)
    optimizer = ss.AdamW(weight_decay=[0, 0.1, 0.2, 0.3], lr_scale=[1, 2, 3, 4], batch_size=16)
    process = ss.sde(problem, optimizer, model="self-consistent")
    np.testing.assert_allclose(np.sort(process.rates), np.sort(np.linalg.eigvals(process.drift)))


def test_a_mean_gradient_too_strong_to_iterate_on_is_solved_as_a_whole(rotate):
    problem = ss.Quadratic.from_matrix(rotate(np.geomspace(0.3, 1, 30)), center=np.full(30, 0.9))
    system = RegularisedQuadratic(problem, ss.AdamW(weight_decay=1, batch_size=16))
    step = LinearisedStep(system, system.solve_fixed_point())
    whole = step.transition()
    expected = scipy.linalg.solve_discrete_lyapunov(whole.matrix, whole.covariance)[:30, :30]
    np.testing.assert_allclose(step.stationary_moments().x, expected, atol=1e-9 * expected.max())
